"""What a tape holds on to, and what it lets go."""

import cProfile
import gc
import io
import platform
import pstats
import weakref

import pytest
import torch
from torch import nn

import nbtensor as nt


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def count_tensors(shape):
    return sum(type(found) is torch.Tensor and found.shape == shape for found in gc.get_objects())


def test_a_chain_of_thirty_thousand_ops_is_recorded_read_and_dropped(same):
    x = torch.tensor(0.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x + 1
        for _ in range(14_999):
            y = y + 1
        for _ in range(15_000):
            y += 1
        y.backward()
    assert (len(tape.ops), len(tape.steps)) == (30_000, 60_000)
    same(tape["y"].data, 30_000.0)
    same(tape[x].grad, 1.0)
    assert "30,000" in str(tape)


def test_a_tape_that_nobody_read_is_freed_without_the_collector(no_collector):
    x = torch.ones(700, 1300, requires_grad=True)  # the copy of a small one would be an array
    before = count_tensors(x.shape)
    with nt.GradientTape() as tape:
        loss = (x + 1).sum()
        torch.autograd.grad(loss, x)
    assert count_tensors(x.shape) > before
    del tape
    assert count_tensors(x.shape) == before


USES = {
    "read": lambda tape: tape.steps,
    "printed": str,
    "shown": lambda tape: tape._repr_mimebundle_(),
    "diagnosed": lambda tape: tape.diagnose(),
    "explained": lambda tape: tape.explain(tape.ops[0]),
    "replayed": lambda tape: tape.what_if({"x": 2.0}).steps,
    "saved": lambda tape: tape.save(io.BytesIO()),
    "drawn": lambda tape: tape.export(io.BytesIO(), format="svg"),
}


def trained_once(rows):
    model, x = nn.Sequential(nn.Linear(41, 41), nn.Tanh()), torch.ones(rows, 41)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with nt.GradientTape() as tape:
        loss = model(x).sum()
        if loss > -1e9:
            loss.backward()
        optimizer.step()
    return tape


@pytest.mark.parametrize("use", USES)
def test_a_tape_that_was_used_is_freed_without_the_collector(no_collector, use):
    trained_once(1)  # the first optimiser imports more of torch, which leaves its callers' frames in a cycle
    tape = trained_once(73)
    USES[use](tape)
    assert count_tensors((73, 41)) > 0
    del tape
    assert count_tensors((73, 41)) == 0


def test_a_tape_that_ends_inside_torchs_own_code_is_freed_without_the_collector(no_collector):
    with nt.GradientTape() as tape:
        torch.distributions.Normal(torch.zeros(5), 1.0).log_prob(torch.ones(5))
    last = weakref.ref(tape.values[-1].data)
    del tape
    assert last() is None


@pytest.mark.parametrize(
    ("hold", "first_input"),
    [
        (lambda tape: tape["loss"], lambda value: value.recording.ops[0].inputs[0]),
        (lambda tape: tape.ops[0], lambda op: op.inputs[0]),
        (lambda tape: tape.ops[0].inputs, lambda inputs: inputs[0]),
        (lambda tape: tape.ops[0].args, lambda args: args[0]),
        (lambda tape: tape.steps, lambda steps: steps[0].op.inputs[0]),
        (lambda tape: tape["model.0.bias"].gradients, lambda found: found[0].contributions[0].op.inputs[0]),
    ],
    ids=["value", "op", "inputs", "args", "steps", "gradients"],
)
def test_any_part_that_the_program_holds_keeps_the_whole_recording(no_collector, same, hold, first_input):
    part = hold(trained_once(3))
    assert trained_once(3).steps  # dropping another tape tries once more to free the first
    x = first_input(part)
    same(x.data, torch.ones(3, 41))
    same(x.recording.names["loss"].grad, 1.0)
    assert (x.op, x.recording.names["loss"].op.name) == (None, "sum")


def test_a_loop_that_holds_a_value_of_each_tape_does_not_pile_them_up(no_collector):
    for _ in range(6):
        tape = trained_once(79)
        value = tape["x"]
    del tape, value
    tape = trained_once(79)
    assert tape.steps
    of_one = count_tensors((79, 41))
    del tape
    assert (of_one > 0, count_tensors((79, 41))) == (True, 0)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is glibc's heap that fragments")
def test_training_past_max_bytes_does_not_fragment_the_heap(fresh_python):
    """Each step frees megabytes of temporaries. Small copies among them would keep that from being reused."""
    script = """
        import resource, torch, nbtensor as nt
        from torch import nn

        layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
        model, x, labels = nn.Sequential(*layers), torch.randn(64, 784), torch.arange(64) % 10
        optimizer = torch.optim.Adam(model.parameters())

        def peak_after(steps):
            for _ in range(steps):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), labels).backward()
                optimizer.step()
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

        with nt.GradientTape(max_bytes=2**25) as tape:
            before = peak_after(20)
            print((peak_after(200) - before) / 200)
    """
    mib_per_step = float(fresh_python(script))
    assert mib_per_step < 0.33  # the log itself takes 0.21, and with plain clones it is 0.4 to 0.7


def test_a_tape_that_was_read_is_collected_while_its_graph_and_model_live(same):
    model, x = nn.Linear(2, 2), torch.ones(2)
    with nt.GradientTape() as tape:
        loss = model(x).sum()
        loss.backward(retain_graph=True)
    held = [weakref.ref(kept) for kept in (tape, tape[x].data, tape[model.weight].grad, tape.ops[0])]
    del tape
    gc.collect()
    assert [reference() for reference in held] == [None] * 4
    loss.backward()
    same(model.bias.grad, [2.0, 2.0])


def test_a_tape_that_ended_in_an_exception_is_collected():
    def record():
        with pytest.raises(RuntimeError), nt.GradientTape() as tape:
            torch.ones(2).view(3)
        return weakref.ref(tape.values[0].data)

    reference = record()
    gc.collect()
    assert reference() is None


def test_values_outlive_their_tape(same):
    x = torch.tensor(3.0, requires_grad=True)
    with nt.GradientTape() as tape:
        (x * x).backward()
    value = tape[x]
    del tape
    gc.collect()
    same(value.grad, 6.0)


def test_a_tape_does_not_keep_the_programs_tensors_alive(no_collector):
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * 2
        z = nn.Tanh()(y) + x
        assert str(tape)
        references = weakref.ref(y), weakref.ref(z)
        del y, z
        assert [reference() for reference in references] == [None, None]


def test_a_tape_does_not_keep_what_autograd_saved(no_collector):
    class Packed:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            alive.add(self)

    alive, x = weakref.WeakSet(), torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape, torch.autograd.graph.saved_tensors_hooks(Packed, lambda p: p.tensor):
        y = x.exp().sin()
    assert (len(tape.ops), len(alive)) == (2, 2)
    del y
    assert len(alive) == 0


def test_a_tape_does_not_keep_the_frame_of_its_block(no_collector):
    def record():
        unrelated = nn.Identity()
        with nt.GradientTape() as tape:
            torch.ones(1)
        return tape, weakref.ref(unrelated)

    tape, reference = record()
    assert (len(tape.ops), reference()) == (1, None)


def test_no_hook_stays_on_a_parameter_or_a_module():
    model = nn.Linear(2, 2)
    attributes = {name: repr(value) for name, value in vars(model).items()}
    with nt.GradientTape() as tape:
        model(torch.ones(2)).sum().backward()
    assert tape[model.weight].grad is not None
    assert not model.weight._backward_hooks
    assert not model.weight._post_accumulate_grad_hooks
    assert vars(model.weight) == {}
    assert {name: repr(value) for name, value in vars(model).items()} == attributes


@pytest.mark.parametrize(
    "make", [lambda x: x, lambda x: x * 2, lambda x: x.view(3), lambda x: torch.ones(3, requires_grad=True)]
)
def test_a_finished_tape_does_not_stop_a_swap(make, same):
    x, other = torch.ones(3), torch.zeros(3)
    with nt.GradientTape() as tape:
        tensor = make(x)
        y = tensor + 1
    same(tape[tensor].data + 1, y)
    torch.utils.swap_tensors(tensor, other)
    same(tensor, [0.0, 0.0, 0.0])


def test_a_new_tensor_is_not_taken_for_one_that_was_dropped_after_the_block():
    x = torch.arange(4.0)
    with nt.GradientTape() as tape:
        row = x[0]
    assert row in tape
    for _ in range(20):  # Python soon gives the new one the old one's address
        del row
        row = x[1]
        assert row not in tape


def test_a_block_costs_the_same_however_many_came_before():
    def calls_in_a_block():
        profile = cProfile.Profile()
        with profile, tape:
            x = torch.ones(2, requires_grad=True)
            (w * x).sum().backward()
            kept.extend((w * 2, x.detach() + 1))
        return pstats.Stats(profile).total_calls

    w, tape, kept = torch.ones(2, requires_grad=True), nt.GradientTape(), []
    counts = [calls_in_a_block() for _ in range(200)]
    assert min(counts[-5:]) < 1.1 * counts[5]


def test_past_max_ops_the_program_runs_on_and_the_tape_says_so(same, audit):
    x = torch.tensor(1.0, requires_grad=True)
    with pytest.warns(UserWarning, match="max_ops") as caught, nt.GradientTape(max_ops=3) as tape:
        y = x
        for _ in range(5):
            y = y * 2
        y.backward()
    assert (len(tape.ops), len(caught), caught[0].filename) == (3, 1, __file__)
    same(x.grad, 32.0)
    same(tape[x].grad, 32.0)
    assert "max_ops" in str(tape)
    audit(tape)


def test_past_max_bytes_a_value_is_marked_as_not_kept(device, same):
    x = torch.ones(10_000, requires_grad=True)
    with nt.GradientTape(max_bytes=140_000) as tape:
        y = x * 2
        z = y * 2
        loss = z.sum()
        loss.backward()
    same(tape[y].data, y)
    assert (tape[z].data, tape[z].shape, tape[z].dtype) == (None, (10_000,), torch.float32)
    same(tape[loss].data, 40_000.0)
    same(tape[x].grad, torch.full((10_000,), 4.0))
    assert "max_bytes" in str(tape)


def test_a_value_that_was_not_kept_still_gets_a_new_state_for_each_write():
    x = torch.ones(10_000)
    with nt.GradientTape(max_bytes=0) as tape:
        x.data.add_(1)
        y = x * 2
    assert tape[y].op.inputs[0].op.name == "add_"


def test_a_long_graph_is_freed_without_overflowing_the_stack(fresh_python):
    script = """
        import threading, torch, nbtensor as nt

        def run():
            with nt.GradientTape():
                h = w = torch.tensor(0.8, requires_grad=True)
                for _ in range(10_000):
                    h = torch.tanh(h * w)
            del h
            print("freed")

        threading.stack_size(2**21)  # a quarter of the usual, so that a shorter chain will do
        threading.Thread(target=run).start()
    """
    assert fresh_python(script) == "freed\n"

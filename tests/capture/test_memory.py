"""What a tape holds on to, and what it lets go."""

import gc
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
    x = torch.ones(700, 1300, requires_grad=True)  # the copy of a smaller one would be bytes
    before = count_tensors(x.shape)
    with nt.GradientTape() as tape:
        loss = (x + 1).sum()
        torch.autograd.grad(loss, x)
    assert count_tensors(x.shape) > before
    del tape
    assert count_tensors(x.shape) == before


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
    with nt.GradientTape(max_bytes=100_000) as tape:
        y = x * 2
        z = y * 2
        loss = z.sum()
        loss.backward()
    same(tape[y].data, y)
    assert (tape[z].data, tape[z].shape, tape[z].dtype) == (None, (10_000,), torch.float32)
    same(tape[loss].data, 40_000.0)
    same(x.grad, torch.full((10_000,), 4.0))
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

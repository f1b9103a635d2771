"""A tape beside other tapes, threads, modes and tensor subclasses."""

import asyncio
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import nbtensor as nt
from nbtensor.capture.namer import Namer


def names(tape):
    return [op.name for op in tape.ops]


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result(timeout=60)


def test_nested_tapes_each_record_their_own_block(device, same, audit):
    x, layer = torch.ones(1, requires_grad=True), nn.Linear(1, 1)
    with nt.GradientTape() as outer:
        y = x * 2
        with nt.GradientTape() as inner:
            z = layer(y)
        z.sum().backward()
    assert (names(outer), names(inner)) == (["mul", "linear", "sum"], ["linear"])
    for tape in outer, inner:
        same(tape[y].grad, layer.weight[0])
        assert (tape[z].name, tape[z].op.module, tape[z].op.source.expression) == ("z", "layer", "layer(y)")
        audit(tape)


def test_reading_an_inner_tape_records_nothing_on_the_outer(device):
    x = torch.ones(9, requires_grad=True)
    with nt.GradientTape() as outer:
        with nt.GradientTape() as inner:
            (x * x).sum().backward()
        assert "mul" in str(inner)
        assert len(inner[x].contributions) == 2
    assert names(outer) == ["mul", "sum"]


def test_one_pass_reaches_two_tapes_that_followed_each_other(device, same):
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as first:
        y = x * 3
    with nt.GradientTape() as second:
        (y * y).backward()
    same(first[x].grad, 36.0)
    same(first[y].grad, 12.0)
    same(second[y].grad, 12.0)


def test_blocks_can_end_in_any_order():
    def holder():
        with nt.GradientTape() as tape:
            yield tape

    x, generator = torch.ones(1), holder()
    first = next(generator)
    with nt.GradientTape() as second:
        x.sin()
        generator.close()
        x.cos()
    x.tan()
    assert (names(first), names(second)) == (["sin"], ["sin", "cos"])


def test_a_block_can_await():
    async def record():
        with nt.GradientTape() as tape:
            first = torch.ones(1)
            await asyncio.sleep(0)
            second = first * 2
        return tape[first].name, tape[second].name

    # The browser tests leave Playwright's event loop running on the main thread.
    assert in_thread(lambda: asyncio.run(record())) == ("first", "second")


def test_another_threads_work_is_not_recorded():
    layer, x = nn.Linear(2, 2), torch.ones(2)
    with nt.GradientTape() as tape:
        layer(x)
        in_thread(lambda: nn.Sequential(layer)(x).sum().backward())
    assert names(tape) == ["linear"]
    assert tape[layer.weight].grad is None


def test_a_pass_on_another_thread_reaches_the_tape(device, same):
    x = torch.tensor(3.0, requires_grad=True)
    with nt.GradientTape() as tape:
        in_thread((x * x).backward)
    same(tape[x].grad, 6.0)


def test_a_result_from_another_thread_stays_differentiable(same):
    x = torch.tensor(3.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * 2
        z = in_thread(lambda: y * y)
        (z + y).backward()
    same(tape[z].grad, 1.0)
    same(tape[y].grad, 13.0)
    same(tape[x].grad, 26.0)


def test_threads_that_share_a_weight_each_have_their_own_tape():
    layer, barrier = nn.Linear(1, 1), threading.Barrier(2, timeout=60)

    def record(number):
        with nt.GradientTape() as tape:
            y = layer(torch.tensor([number]))
            y.register_hook(lambda grad: grad + 0 * barrier.wait())
            barrier.wait()
            y.sum().backward()
            barrier.wait()
        return names(tape), tape[layer.weight].grad.item()

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(record, [2.0, 3.0]))
    assert results == [(["tensor", "linear", "sum"], 2), (["tensor", "linear", "sum"], 3)]


def test_a_data_loader_gives_the_same_batches(same, audit):
    def batches():
        torch.manual_seed(0)
        data = torch.utils.data.TensorDataset(torch.arange(6.0))
        return torch.stack([batch for (batch,) in torch.utils.data.DataLoader(data, 2, shuffle=True)])

    with nt.GradientTape() as tape:
        result = batches()
    same(result, batches())
    audit(tape)


class Listing(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


class DispatchListing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.append(func)
        return func(*args, **(kwargs or {}))


def small_program():
    x = torch.ones(2, requires_grad=True)
    y = x * x
    y[0] = 1
    y.sum().backward()
    return x


@pytest.mark.parametrize("mode", [Listing, DispatchListing])
@pytest.mark.parametrize("tape_outside", [True, False])
def test_another_mode_sees_what_it_would_without_a_tape(mode, tape_outside, same):
    with mode() as alone:
        small_program()
    tape, other = nt.GradientTape(), mode()
    with tape if tape_outside else other, other if tape_outside else tape:
        x = small_program()
    assert other.seen == alone.seen
    assert names(tape) == ["ones", "mul", "setitem", "sum"]
    assert tape.ops[1].source.expression == "x * x"
    same(tape[x].grad, [0.0, 2.0])


def test_a_default_device_can_be_set_inside_a_block():
    with nt.GradientTape() as tape:
        torch.set_default_device("meta")
        try:
            x = torch.ones(2)
        finally:
            torch.set_default_device(None)
        with torch.device("meta"):
            y = torch.ones(2)
    assert (tape[x].device.type, tape[y].device.type, torch.ones(2).device.type) == ("meta", "meta", "cpu")


def test_a_default_device_that_is_set_inside_a_block_outlasts_it():
    try:
        with nt.GradientTape() as tape:
            torch.set_default_device("meta")
        assert torch.ones(2).is_meta
    finally:
        torch.set_default_device(None)
    assert tape.ops == []


def test_torchs_flop_counter_counts_the_same():
    def flops():
        with FlopCounterMode(display=False) as counter:
            nn.Linear(4, 4)(torch.ones(2, 4)).sum().backward()
        return counter.get_total_flops()

    with nt.GradientTape():
        counted = flops()
    assert counted == flops()


class Tagged(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


def test_a_tensor_subclass_keeps_its_class_and_gets_its_gradients(agrees, device):
    def program():
        x = torch.randn(3, requires_grad=True)
        tagged = x.as_subclass(Tagged)
        y = tagged * 2
        y[0] = 1
        loss = (y**2).sum()
        return locals()

    assert type(agrees(program)["y"].data) is torch.Tensor


def test_a_wrapper_subclass_works_and_its_ops_are_listed(same):
    x = Wrapper(torch.tensor([1.0, 2.0])).requires_grad_()
    with nt.GradientTape() as tape:
        (x * x).sum().backward()
    same(x.grad.inner, [2.0, 4.0])
    assert [step.op.name for step in tape.steps] == ["mul", "sum", "sum", "mul"]
    assert str(tape)


def test_fake_tensors_have_shapes_but_no_numbers():
    with torch._subclasses.FakeTensorMode(), nt.GradientTape() as tape:
        y = nn.Linear(3, 2)(torch.ones(4, 3))
        y.sum().backward()
    assert (tape[y].shape, tape[y].data) == ((4, 2), None)
    assert str(tape)


def test_a_reader_waits_for_another_thread_that_has_taken_the_last_entry_of_the_log(monkeypatch):
    guess, is_guessing, has_guessed = Namer.guess, threading.Event(), threading.Event()

    def slow_guess(self):
        is_guessing.set()
        # Time enough for a reader that does not wait. One that does passes however long this is.
        threading.Event().wait(0.2)
        guess(self)
        has_guessed.set()

    monkeypatch.setattr(Namer, "guess", slow_guess)
    with nt.GradientTape() as tape:
        torch.ones(2).exp()
    (first := threading.Thread(target=lambda: tape.ops)).start()
    assert is_guessing.wait(60)
    assert len(tape.ops) == 2 and has_guessed.is_set()
    first.join()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_tape_that_is_pickled_names_the_way_to_save_it(duplicate):
    with nt.GradientTape() as tape:
        torch.ones(2).exp()
    with pytest.raises(TypeError, match=r"tape\.save"):
        duplicate(tape)

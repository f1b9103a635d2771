"""What `what_if` takes, and what it returns."""

import gc
import re
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.api.auto_backward import AutoBackward
from nbtensor.common.stats import extremes

from ..test_properties import ARITHMETIC, ROUNDING, VIEWS, WRITES, generate, leaves, listing, run


def leaf(numbers):
    return torch.tensor(numbers, requires_grad=True)


def notes(tape):
    return "\n".join(tape._read().notes)


@pytest.fixture
def square():
    x, count = leaf([1.0, 2.0]), torch.tensor([1, 1])
    with nt.GradientTape() as tape:
        h = x * x
        y = (h * count).sum()
        y.backward()
    return tape, x, h


def test_random_programs_replay_as_plain_torch_runs_them(same, audit):
    for seed in range(10):
        program = generate(seed, ARITHMETIC + VIEWS + WRITES + ROUNDING + ["a.detach()"] * 2, 0.1, length=12)
        fresh, pool = leaves(seed + 1000, whole=False), leaves(seed, whole=False)
        with nt.GradientTape() as tape:
            torch.manual_seed(seed)
            run(program, pool).backward()
        new = tape.what_if({old: numbers for old, numbers in zip(pool, fresh, strict=False) if old in tape})
        torch.manual_seed(seed)
        run(program, fresh).backward()

        text = listing(seed, program)
        for index, (tensor, expected) in enumerate(zip(pool, fresh, strict=True)):
            if (tensor in tape and tensor.grad_fn is not None) or index % 4 != 1:
                value = new[tensor]
                while value.next is not None:
                    value = value.next
                same(value.data, expected, f"{text}\ntensor {index}")
        for tensor, expected in zip(pool[:4], fresh, strict=False):
            if tensor in tape and new[tensor].previous is None:
                same(new[tensor].grad, expected.grad, text)
        assert not notes(new), text
        audit(new)


class Producer:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "given", [3, [3, 3], np.array([3.0, 3.0]), leaf([3.0, 3.0]), Producer(np.array([3.0, 3.0]))], ids=type
)
def test_new_values_come_from_whatever_holds_numbers(square, given, same):
    tape, *_ = square
    new = tape.what_if({"x": given})
    same(new["y"].data, 18.0)
    same(new["x"].grad, [6.0, 6.0])
    same(tape["y"].data, 5.0)


def test_the_result_is_a_tape_that_can_be_changed_again(square, same):
    tape, x, h = square
    new = tape.what_if({tape["x"]: 3.0})
    again = new.what_if({new["count"]: [2, 0]})
    same(again[h].data, [9.0, 9.0])
    same(again[x].grad, [12.0, 0.0])
    same(again.what_if({x: 1.0})["y"].data, 2.0)
    same(again.explain(again.ops[0]).terms[0].grad, [6.0, 0.0])
    assert "18" in str(again)
    assert again.show() is not None


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"xx": 1.0}, KeyError, "No value named 'xx'.*'x'"),
        ({torch.ones(2): 1.0}, KeyError, "not on the tape"),
        ({3: 1.0}, TypeError, "not by int"),
        ({"x": [1.0, 2.0, 3.0]}, ValueError, r"x has shape \(3,\), but \(2,\)"),
        ({"x": "three"}, TypeError, "not str"),
        ({"x": None}, TypeError, "not NoneType"),
        ({"x": 1j}, TypeError, "complex"),
        ({"count": 0.5}, TypeError, "count does not fit its dtype, torch.int64"),
        ([("x", 1.0)], TypeError, "must be a dict"),
    ],
)
def test_a_wrong_change_is_refused_with_its_reason(square, changes, error, message):
    with pytest.raises(error, match=message):
        square[0].what_if(changes)


def test_a_value_is_changed_once_and_on_its_own_tape(square):
    tape, x, _ = square
    with pytest.raises(ValueError, match="two new values"):
        tape.what_if({"x": 1.0, x: 2.0})
    with pytest.raises(ValueError, match="another tape"):
        tape.what_if({tape.what_if({})["x"]: 1.0})


@pytest.mark.parametrize("make", [torch.tanh, lambda x: (x * 1).tanh_(), lambda x: (x * 1).add_(1).tanh()])
def test_an_intermediate_is_replaced_and_its_gradient_passes_straight_through(make, device, same):
    x = leaf(0.5)
    with nt.GradientTape() as tape:
        h = make(x)
        (h * h).backward()
    new = tape.what_if({h: 3.0})
    same(new.ops[-1].outputs[0].data, 9.0)
    same(new[h].grad, 6.0)
    same(new[x].grad, torch.autograd.grad(make(x), x, torch.tensor(6.0))[0])


def test_an_intermediate_that_was_written_in_place_is_replaced_for_its_views_too(same):
    x = leaf([1.0, 2.0])
    with nt.GradientTape() as tape:
        h = x * 2
        first = h[0]
        h += x
        y = (h * first).sum()
        y.backward()
    new = tape.what_if({"h": [5.0, 7.0]})
    same(new["y"].data, 60.0)
    same(new["h"].grad, [17.0, 5.0])
    same(new["x"].grad, [51.0, 15.0])


def test_a_write_that_did_nothing_may_now_do_something_and_the_reverse(same, audit):
    x = leaf(-2.0)
    with nt.GradientTape() as tape:
        before = x * 2
        x.data.clamp_(max=1)
        between = x * 3
        x.data.clamp_(min=-1)
        (before + between + x * 4).backward()
    new = tape.what_if({"x": 5.0})
    uses = [op.inputs[0] for op in new.ops if op.name == "mul"]
    assert [(value.data.item(), value.grad.item()) for value in uses] == [(5, 2), (1, 3), (1, 4)]
    same(new.ops[-1].outputs[0].data, 17.0)
    audit(new)


def test_a_tensor_that_was_trained_is_changed_from_its_start(same):
    def train(start=None):
        model = nn.Linear(1, 1, bias=False)
        if start is not None:
            nn.init.constant_(model.weight, start)
        for _ in range(2):
            loss = model(torch.ones(1)).square().sum()
            loss.backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
        return loss

    with nt.GradientTape() as tape:
        loss = train()
    same(tape.what_if({"model.weight": 2.0})[loss].data, train(2.0))


def test_a_leaf_made_in_a_cell_is_changed_and_the_cells_own_pass_replays(same):
    with AutoBackward({}, "cell") as cell:
        x = torch.tensor(2.0, requires_grad=True)
        w = torch.ones(()).requires_grad_()
        y = w * x**3
    tape = cell.tape
    new = tape.what_if({"x": 3.0, "w": 2.0})
    same(new[y].data, 54.0)
    same(new[w].grad, 27.0)
    same(new[x].grad, 54.0)
    assert x.grad is None


def test_watched_tensors_and_gradients_taken_in_and_after_the_block_replay(device, same):
    x = torch.tensor([1.0, 2.0])
    with nt.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = x[x > 0] ** 3
        step = x - tape.gradient(y, x)
    tape.gradient(step, x, [1.0, 2.0])
    new = tape.what_if({"x": [-1.0, 3.0]})
    same(new["step"].data, [-1.0, -24.0])
    same(new[x].gradients[0].total, [0.0, 27.0])
    same(new[x].grad, [1.0, -34.0])
    assert new["y"].shape == (1,)
    assert not x.requires_grad


def test_a_backward_after_the_block_replays_and_one_from_further_on_is_refused(same):
    x = leaf(2.0)
    with nt.GradientTape() as tape:
        y = x * x
    y.backward(retain_graph=True)
    new = tape.what_if({"x": 3.0})
    same(new[x].grad, 6.0)
    assert not notes(new)
    (y * y).backward()
    with pytest.raises(nt.ReplayError, match="began outside the block"):
        tape.what_if({"x": 3.0})


def test_tangents_replay(device, same):
    x, direction = torch.tensor([1.0, 2.0]), torch.tensor([1.0, -2.0])
    with nt.ForwardAccumulator(x, direction) as accumulator:
        y = (x * x).sum() * x
    new = accumulator.what_if({"x": [3.0, 4.0]})
    same(new[y].tangent, [-10 * 3 + 25, -10 * 4 - 50])


def test_a_gradient_from_before_the_tape_stays_in_grad(same):
    w = leaf(1.0)
    w.grad = torch.tensor(100.0)
    with nt.GradientTape() as tape:
        (w * w).backward()
        total = w.grad * 1
    same(tape.what_if({"w": 4.0})[total].data, 108.0)
    same(w.grad, 102.0)


@pytest.mark.parametrize(
    "around",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: nt.override_gradient({"matmul": lambda grad, a, b: (a * 0, b * 0)}),
    ],
)
def test_the_callers_modes_have_no_part_in_a_replay(around, same):
    x = leaf([[1.0]])
    with nt.GradientTape() as tape:
        (x @ x).backward()
    with nt.GradientTape() as outer, around():
        state = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")
        new = tape.what_if({"x": 1.001})
        assert (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu")) == state
    same(new[x].grad, [[2.002]])
    assert not outer.ops and not outer._read().events


def test_a_tape_that_is_still_recording_replays_what_it_has_so_far(same):
    x = leaf(2.0)
    with nt.GradientTape() as tape:
        y = x * x
        early = tape.what_if({"x": 3.0})
        (y * 2).backward()
    assert (len(early.ops), len(tape.ops)) == (1, 2)
    assert early[x].grad is None
    same(tape.what_if({"x": 3.0})[x].grad, 12.0)


def test_a_chain_longer_than_pythons_stack_replays(same):
    x = y = leaf(0.0)
    with nt.GradientTape() as tape:
        y = x + 1
        for _ in range(1100):
            y += 1
        y.backward()
    same(tape.what_if({"x": 1.0})[y].data, 1102.0)


def test_a_replayed_tape_is_freed():
    x = leaf(2.0)
    with nt.GradientTape() as tape:
        (x * x).backward()
    references = weakref.ref(tape.what_if({"x": 1.0})["x"]), weakref.ref(tape["x"])
    del tape
    gc.collect()
    assert [reference() for reference in references] == [None, None]


# The replay keeps all of the smaller size. At the larger one it runs out of room too, and keeps sketches.
@pytest.mark.parametrize("size", [10_000, 2**22])
def test_a_replay_past_max_bytes_shows_the_new_numbers_and_not_the_old_sketches(size, same):
    def program(x):
        y = x * 2
        z = y * y * 3
        return {"x": x, "y": y, "z": z, "loss": z.mean() * size}

    x = torch.ones(size, requires_grad=True)
    with nt.GradientTape(max_bytes=10 * size) as tape:
        taped = program(x)
        taped["loss"].backward()
    assert tape[taped["z"]].data is None and not torch.is_tensor(tape[taped["y"]].gradients[0].kept)
    new = tape.what_if({x: 4.0})

    plain = program(torch.full((size,), 4.0, requires_grad=True))
    grads = torch.autograd.grad(plain["loss"], list(plain.values()))
    rows = str(new).splitlines()[2:]
    for (name, expected), grad in zip(plain.items(), grads, strict=True):
        value = new[taped[name]]
        for kept, tensor in (value.kept, expected.detach()), (value.gradients[0].kept, grad):
            assert extremes(kept) == (tensor.min().item(), tensor.max().item())
            if size == 10_000:
                same(kept, tensor, name)
        if name != "loss":
            shown = [f"all {tensor.unique().item():.4g}" for tensor in (expected.detach(), grad)]
            assert re.search(" +".join(shown), rows[value.index])
    parts = [part.kept for part in new[taped["y"]].contributions]
    assert sum(extremes(part)[0] for part in parts) == grads[1].min()
    assert torch.is_tensor(new[taped["y"]].gradients[0].kept) == (size == 10_000)


def test_a_replay_frees_its_own_recordings_without_the_collector():
    def count():
        return sum(type(item) is nt.Value for item in gc.get_objects())

    x = leaf(2.0)
    with nt.GradientTape() as tape:
        (x * x).sin().backward()
    gc.collect()
    gc.disable()
    try:
        size, before = len(tape.values), count()
        for number in range(3):
            tape.what_if({"x": number})
        assert count() == before + size  # the copy that all its replays share
    finally:
        gc.enable()

"""TensorFlow's behaviour, with numbers from calculus or plain torch."""

from collections import OrderedDict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nbtensor as nt


def leaf(*numbers):
    return torch.tensor(numbers[0] if len(numbers) == 1 else numbers, dtype=torch.float64, requires_grad=True)


class Producer:
    """Speaks DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_the_result_mirrors_the_nesting_of_the_sources():
    Pair = namedtuple("Pair", "left right")
    a, b, c = leaf(1.0), leaf(2.0), leaf(3.0)
    with nt.GradientTape() as tape:
        y = 2 * a + 3 * b + 4 * c
    grads = tape.gradient(y, {"pair": Pair(a, [b]), "rest": OrderedDict(c=(c, a))})
    assert grads == {"pair": Pair(2, [3]), "rest": {"c": (4, 2)}}
    assert type(grads["pair"]) is Pair and type(grads["rest"]) is OrderedDict


def test_a_models_parameters_can_be_passed_as_they_come():
    model, x = nn.Linear(3, 2), torch.randn(4, 3)
    with nt.GradientTape() as tape:
        loss = model(x).square().sum()
    assert_close(
        tape.gradient(loss, model.parameters()), list(torch.autograd.grad(loss, [*model.parameters()]))
    )


def test_an_intermediate_is_a_source_and_the_pass_is_on_the_tape():
    x = leaf(3.0)
    with nt.GradientTape() as tape:
        y = x * x
        z = y * y
    assert tape.gradient(z, y) == 18
    assert tape[y].grad == 18 and tape[x].grad is None


@pytest.mark.parametrize(
    "seed",
    [
        [1.0, 0.1],
        np.array([0.1, 1.0])[::-1],
        [np.array([1.0, 0.1])],
        torch.tensor([1.0, 0.1], dtype=torch.float64),
        Producer(np.array([1.0, 0.1])),
    ],
)
def test_a_seed_may_be_any_holder_of_numbers(seed):
    x = leaf(1.0, 2.0)
    with nt.GradientTape() as tape:
        y = x * x
    assert tape.gradient(y, x, seed).tolist() == [2.0, 0.4]


def test_several_targets_are_summed_each_with_its_seed():
    x = leaf(1.0, 2.0)
    with nt.GradientTape(persistent=True) as tape:
        targets = {"square": x * x, "total": x.sum(), "count": (x > 0).sum()}
    assert tape.gradient(targets, x).tolist() == [3, 5]
    assert tape.gradient(targets, x, {"square": None, "total": 10, "count": None}).tolist() == [12, 14]
    assert tape.gradient(targets["total"], x, [2]).tolist() == [2, 2]


def test_unconnected_unwatched_and_integer_sources_get_none_or_zeros():
    x, unused, constant, whole = leaf(1.0), leaf(1.0, 2.0), torch.tensor(5.0), torch.tensor(2)
    with nt.GradientTape(persistent=True) as tape:
        y = x * constant * whole
    assert tape.gradient(y, [unused, constant, whole, x]) == [None, None, None, 10]
    assert tape.gradient(y, unused, unconnected_gradients="zero").tolist() == [0, 0]
    assert tape.gradient(constant, x) is None


def test_gradient_does_not_flow_through_what_ran_before_the_block():
    w = leaf(2.0)
    before = w * 10
    with nt.GradientTape(persistent=True) as tape:
        y = before * w
    assert tape.gradient(y, [w, before]) == [20, 2]
    assert tape.gradient(before, w) is None
    y.backward()
    assert w.grad == 40


@pytest.mark.parametrize("method", ["gradient", "jacobian", "batch_jacobian"])
def test_a_second_call_needs_a_persistent_tape(method):
    x = torch.ones(2, 2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x + 1
    getattr(tape, method)(y, x)
    with pytest.raises(RuntimeError, match="persistent=True"):
        getattr(tape, method)(y, x)


def test_a_refused_call_does_not_use_the_tape_up():
    x = leaf(1.0, 2.0)
    with nt.GradientTape() as tape:
        y = x * 3
    for arguments, error, words in [
        ((y, x, torch.ones(3)), ValueError, r"output_gradients.*\(3,\).*\(2,\)"),
        (([y, y], x, [1]), ValueError, "output_gradients.*2 tensors.*has 1"),
        ((y, x, "ones"), TypeError, "output_gradients.*not str"),
        ((y, x, 1j), TypeError, "output_gradients.*complex"),
        ((y, x, None, "zeros"), ValueError, 'unconnected_gradients must be "none" or "zero"'),
        ((y, [x, 3.0]), TypeError, r"sources\[1\].*not float"),
        ((y, nn.Linear(1, 1)), TypeError, r"\.parameters\(\)"),
        ((None, x), TypeError, "target"),
    ]:
        with pytest.raises(error, match=words):
            tape.gradient(*arguments)
    assert tape.gradient(y, x).tolist() == [3, 3]


def test_no_grad_attribute_is_touched_and_the_graph_survives():
    x = leaf(2.0)
    with nt.GradientTape() as tape:
        h = x * x
        h.retain_grad()
        y = h.exp()
    tape.gradient(y, x)
    assert x.grad is None and h.grad is None
    y.backward()
    assert_close(x.grad, 4 * y.detach())


def test_watch_sets_the_flag_for_the_block_alone():
    x, nest = torch.tensor(3.0), {"a": [torch.tensor(4.0)]}
    with nt.GradientTape() as tape:
        tape.watch(x)
        tape.watch(nest)
        y = x * x * nest["a"][0]
    assert not x.requires_grad and not nest["a"][0].requires_grad
    assert tape.gradient(y, [x, nest]) == [24, {"a": [9]}]
    assert not x.requires_grad and tape[x].grad == 24


def test_watch_restores_the_flag_after_an_exception_and_keeps_one_that_was_set():
    x, w = torch.tensor(3.0), leaf(1.0)
    with pytest.raises(KeyboardInterrupt), nt.GradientTape() as tape:
        tape.watch([x, w])
        raise KeyboardInterrupt
    assert (x.requires_grad, w.requires_grad) == (False, True)


def test_a_watched_tensor_works_through_a_checkpoint_after_the_block():
    x = torch.tensor([0.5, 1.0])
    with nt.GradientTape() as tape:
        tape.watch(x)
        y = checkpoint(torch.sin, x, use_reentrant=False)
    assert_close(tape.gradient(y, x), x.cos())


def test_watching_an_integer_tensor_is_refused_before_anything_changes():
    x = torch.ones(1)
    with nt.GradientTape() as tape:
        with pytest.raises(TypeError, match=r"tensor\[1\] has dtype torch.int64.*floating"):
            tape.watch([x, torch.tensor(1)])
        assert not x.requires_grad


def test_without_watching_accessed_variables_only_the_watched_count():
    a, b = leaf(2.0), leaf(3.0)
    with nt.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(a)
        from_a, from_b = a * 2, b * 2
        y = from_a * from_b
    assert tape.gradient(y, [a, b, from_a, from_b]) == [12, None, 6, None]
    assert [id(variable) for variable in tape.watched_variables()] == [id(a)]


def test_watched_variables_are_the_trainable_leaves_that_were_used():
    model, x = nn.Linear(2, 2), torch.ones(2)
    model.bias.requires_grad_(False)
    with nt.GradientTape() as tape:
        tape.watch(x)
        model(x)
    assert [id(variable) for variable in tape.watched_variables()] == [id(model.weight)]


def test_watched_variables_come_in_the_order_of_their_first_use():
    model = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3), nn.Linear(3, 1))
    with nt.GradientTape() as tape:
        model(torch.ones(4, 2))
    assert list(map(id, tape.watched_variables())) == list(map(id, model.parameters()))


def test_stop_recording_leaves_ops_off_the_tape_and_out_of_the_gradient():
    x = leaf(3.0)
    with nt.GradientTape() as tape:
        with tape.stop_recording():
            scale = x.exp().floor()
        y = x * scale
    assert [op.name for op in tape.ops] == ["mul"]
    assert tape.gradient(y, x) == 20
    with pytest.raises(ValueError, match="inside"), tape.stop_recording():
        pass


def test_reset_forgets_what_came_before():
    x = leaf(3.0)
    with nt.GradientTape() as outer, nt.GradientTape() as tape:
        loss = x * x
        tape.reset()
        loss = loss + 5 * x
    assert [op.name for op in tape.ops] == ["mul", "add"]
    assert tape.gradient(loss, x) == 5
    assert outer.gradient(loss, x) == 11


def test_a_finished_tape_can_be_entered_again():
    x, tape = torch.tensor(2.0), nt.GradientTape()
    with tape:
        tape.watch(x)
        y = x * x
        with pytest.raises(ValueError, match="still recording"), tape:
            pass
    with tape:
        z = y * x
    assert tape.gradient(z, x) == 12
    with tape:  # used up, so it starts afresh
        tape.watch(x)
        again = x * 7
    assert len(tape.ops) == 1 and tape.gradient(again, x) == 7


def test_nested_tapes_give_higher_derivatives_and_the_outer_shows_the_first_pass():
    x = torch.tensor(2.0)
    with nt.GradientTape() as third:
        third.watch(x)
        with nt.GradientTape() as second:
            with nt.GradientTape() as first:
                first.watch(x)
                y = x**4
            slope = first.gradient(y, x)
        curvature = second.gradient(slope, x)
    assert (slope, curvature, third.gradient(curvature, x)) == (32, 48, 48)
    assert [op.name for op in second.ops] == ["pow", "pow_backward"]
    assert second["slope"].op.kind == "derivative" and second["slope"].grad == 1
    assert not x.requires_grad


def test_a_gradient_is_plain_numbers_unless_a_tape_may_differentiate_it():
    x = leaf(2.0)
    with nt.GradientTape() as tape:
        inside = tape.gradient(x**3, x)
    with nt.GradientTape(persistent=True) as tape:
        slope = tape.gradient(x**3, x)
    assert not inside.requires_grad
    assert tape.gradient(slope, x) == 12


def test_jacobian_has_the_targets_shape_then_the_sources():
    def f(x, w):
        return (x @ w).tanh()

    x, w, unused = (
        torch.randn(2, 3, requires_grad=True),
        torch.randn(3, 4, requires_grad=True),
        leaf(1.0, 2.0),
    )
    passes = []
    with nt.GradientTape(persistent=True) as tape:
        y = f(x, w)
    y.register_hook(passes.append)
    assert_close(tape.jacobian(y, (x, w)), torch.autograd.functional.jacobian(f, (x, w)))
    assert len(passes) == 1
    assert tape.jacobian(y, unused) is None
    assert_close(tape.jacobian(y, unused, "zero"), torch.zeros(2, 4, 2, dtype=torch.float64))


def test_jacobians_of_scalars_and_of_empty_tensors():
    x = leaf(1.0, 2.0)
    with nt.GradientTape(persistent=True) as tape:
        total, nothing = x.square().sum(), x[:0]
    assert tape.jacobian(total, x).tolist() == [2, 4]
    assert tape.jacobian(nothing, x).shape == (0, 2)


def test_jacobian_passes_through_a_backward_that_cannot_be_batched():
    @nt.custom_gradient
    def triple(x):
        return x * 3, lambda upstream: upstream.numpy() * 3

    x = leaf(1.0, 2.0)
    with nt.GradientTape() as tape:
        y = triple(x)
    assert tape.jacobian(y, x).tolist() == [[3, 0], [0, 3]]


@pytest.mark.parametrize("first", ["gradient", "jacobian"])
def test_a_hessian_is_the_jacobian_of_a_gradient(first):
    def f(x):
        return (x.sin() * x.flip(0)).sum()

    x = torch.tensor([0.3, 1.0, 2.0])
    with nt.GradientTape() as outer:
        outer.watch(x)
        with nt.GradientTape() as inner:
            y = f(x)
        slope = getattr(inner, first)(y, x)
    assert_close(outer.jacobian(slope, x), torch.autograd.functional.hessian(f, x))


def test_batch_jacobian_is_one_jacobian_for_each_row():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Unflatten(-1, (2, 2))), torch.randn(5, 3)
    with nt.GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = model(x)
    assert_close(tape.batch_jacobian(y, x), torch.vmap(torch.func.jacrev(model))(x))
    with pytest.raises(ValueError, match=r"batch.*\(2, 2, 2\) and \(5, 3\)"):
        tape.batch_jacobian(y[:2], x)
    with pytest.raises(TypeError, match="source must be one tensor"):
        tape.batch_jacobian(y, [x])


def test_limits_are_checked_and_obeyed():
    with pytest.raises(ValueError, match="max_ops must be at least 1"):
        nt.GradientTape(max_ops=0)
    with pytest.raises(TypeError, match="max_bytes must be a number"):
        nt.GradientTape(max_bytes="1 GB")
    x = torch.ones(2000, requires_grad=True)
    with (
        pytest.warns(UserWarning, match="max_ops") as caught,
        nt.GradientTape(max_ops=3, max_bytes=20_000) as tape,
    ):
        y = x
        for _ in range(6):
            y = y * 2
    assert len(caught) == 1 and caught[0].filename == __file__
    assert [value.data is not None for value in tape.values] == [True, True, False, False]
    assert tape.gradient(y, x).unique().tolist() == [64]


def test_explain_takes_an_op_of_this_tape():
    x = leaf(3.0)
    with nt.GradientTape() as tape, nt.GradientTape() as other:
        y = torch.special.i0(x)
    tape.gradient(y, x)
    assert_close(tape.explain(tape[y].op).terms[0].grad, torch.special.i1(x.detach()))
    with pytest.raises(TypeError, match=r"value\.op"):
        tape.explain(tape[y])
    with pytest.raises(ValueError, match="another"):
        tape.explain(other.ops[0])


def test_a_target_made_after_the_block_adds_no_op_and_the_tape_still_replays():
    x = leaf(1.0, 2.0)
    with nt.GradientTape() as tape:
        y = x * x
    assert tape.gradient(y.sum(), x).tolist() == tape["x"].grad.tolist() == [2, 4]
    assert [op.name for op in tape.ops] == ["mul"] and x.grad is None
    assert tape.what_if({"x": [3, 4]})["x"].grad.tolist() == [6, 8]


def test_a_seed_may_have_either_byte_order():
    x = leaf(1.0, 2.0)
    for dtype in "<f4", ">f4":
        with nt.GradientTape() as tape:
            y = x * 3
        assert tape.gradient(y, x, np.array([1, 2], dtype)).tolist() == [3, 6]

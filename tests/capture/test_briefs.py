"""A call that repeats is logged a short way, which must tell what the long way tells."""

import warnings
import weakref
from contextlib import nullcontext
from itertools import islice

import numpy as np
import pytest
import torch
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nbtensor as nt
from nbtensor.capture.briefs import Brief
from nbtensor.capture.ledger import Ledger
from nbtensor.capture.shortcut import Shortcut, patterns


def facts(tape):
    def numbers(tensor):
        return None if tensor is None else str(tensor.to_dense().resolve_conj().tolist())

    def index(value):
        return value and value.index

    def told(arg):
        return arg.index if isinstance(arg, nt.Value) else repr(arg)

    ops = [
        (
            (op.name, op.source, op.grad_enabled, op.differentiable),
            [told(arg) for arg in tree_leaves((op.args, list(op.kwargs.items())))],
            numbers(op.random_state),
            [value.index for value in op.inputs + op.outputs],
            [(saved.name, saved.shape, saved.dtype, index(saved.value)) for saved in op.saved],
        )
        for op in tape.ops
    ]
    values = [
        (
            (value.name, value.kind, value.requires_grad, numbers(value.data), numbers(value.grad)),
            (value.memory, value.hooked, index(value.grad_of), index(value.previous)),
            [(part.op.index, part.positions, numbers(part.grad)) for part in value.contributions],
        )
        for value in tape.values
    ]
    return ops, values, [(step.phase, step.op.index) for step in tape.steps]


@pytest.fixture
def both_ways(monkeypatch):
    """Asserts that a program's tape is the same without the short way, and counts the calls that take it."""

    def record(program):
        torch.manual_seed(0)
        with nt.GradientTape() as tape:
            program()
        return sum(type(entry) is Brief for entry in tape._recorder.ledger.log), facts(tape)

    def check(program):
        patterns.clear()
        (_, first), (briefs, second) = record(program), record(program)
        patterns.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Shortcut, "learn", lambda *_: None)
            patch.setattr(Ledger, "admit", lambda *_: None)
            assert record(program) == (0, first)
        assert second == first
        return briefs

    return check


def test_the_operators_of_torchs_database_are_told_alike(both_ways):
    shortened = 0
    for info in op_db[::3]:
        if not info.supports_autograd or torch.float64 not in info.supported_backward_dtypes("cpu"):
            continue
        with warnings.catch_warnings(action="ignore"):
            samples = list(islice(info.sample_inputs("cpu", torch.float64, requires_grad=True), 3))
            samples = [s for s in samples if torch.is_tensor(s.input) and s.input.numel() < 200]

            def program(info=info, samples=samples):
                results = [info.op(sample.input, *sample.args, **sample.kwargs) for sample in samples]
                outputs = [r for r in tree_leaves(results) if torch.is_tensor(r) and r.requires_grad]
                if outputs:
                    torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])

            # The first two change their samples, and the others take no seed of ones.
            if not any(word in info.name for word in ("batch_norm", "instance_norm", "sparse", "linalg.eig")):
                shortened += both_ways(program) > 0
    assert shortened > 80


def test_a_pattern_is_not_used_for_a_call_that_only_looks_the_same(both_ways):
    def program():
        x, w = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
        narrow, terms = x.float(), []
        for a, b in (x, w), (x, w), (x, x), (w, x.detach()), (x.detach(), w), (x.double(), w), (x[0], w):
            terms += [a * b, a - b, 2 / a, a**2, a * 2.5, a * 2, a.sum(), a.to(torch.float32), a.contiguous()]
            with torch.no_grad():
                terms += [a * b, a.view(-1)]
        sum(term.sum() for term in [narrow, *terms]).backward()

    assert both_ways(program) > 30


def test_writes_hooks_and_later_passes_reach_calls_that_were_logged_briefly(both_ways):
    def program():
        x = torch.randn(4, requires_grad=True)
        h, history = x, []
        for turn in range(6):
            h = (h * x + 1).sin() * 2
            history.append(h)
            if turn == 2:
                h.register_hook(lambda grad: grad.mul_(3))
            if turn == 3:
                h.view(2, 2)[0].add_(1)
        torch.autograd.grad(h.sum(), history[1], retain_graph=True)
        (slope,) = torch.autograd.grad(h.sum(), x, create_graph=True)
        (slope * slope).sum().backward()

    assert both_ways(program) > 10


def test_a_call_with_many_nodes_nested_arguments_and_two_results_is_told_alike(both_ways):
    cell = torch.nn.LSTMCell(3, 4)

    def program():
        state = None
        for item in torch.randn(5, 2, 3):
            state = cell(item, state)
        state[0].sum().backward()

    assert both_ways(program) >= 5


def test_a_repeated_call_that_raises_is_marked():
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match="must match"), nt.GradientTape() as tape:
        for other in torch.ones(2), torch.ones(2), torch.ones(3):
            x * other
    assert [value.shape for value in tape.ops[-1].inputs] == [(2,), (3,)]
    assert "must match" in tape.ops[-1].error


def test_a_call_given_one_tensor_twice_does_not_mislead_a_later_one_given_two():
    a, b = (torch.ones((), requires_grad=True) for _ in range(2))
    with nt.GradientTape() as tape:
        left, right = a * 1, b * 1
        left.__rsub__(left)
        left.__rsub__(right).backward()
    assert [tape[side].contributions[0].grad for side in (left, right)] == [a.grad, b.grad] == [-1, 1]


def test_a_later_tape_uses_the_patterns_of_an_earlier_one_and_keeps_nothing_of_it(same):
    def record(number):
        x = torch.full((2,), number, requires_grad=True)
        with nt.GradientTape() as tape:
            (x * x).sum().backward()
        return tape, x

    earlier = weakref.ref(record(1.0)[1])
    tape, x = record(3.0)
    assert earlier() is None
    assert sum(type(entry) is Brief for entry in tape._recorder.ledger.log) == 2
    same(tape[x].grad, [6, 6])


def test_keywords_slices_and_random_draws_are_told_alike(both_ways):
    def program():
        x, terms = torch.randn(4, 4, requires_grad=True), []
        for turn in 0, 1, 0, 1:
            terms += [x.sum(dim=turn), x.sum(turn, keepdim=True), x[turn:, ::2], x[..., turn]]
            terms += [x.clamp(min=turn / 2), x.clamp(max=turn / 2), torch.add(x, other=x.T, alpha=0.5 + turn)]
            terms += [F.dropout(x, 0.5), F.dropout(x, 0.0), torch.rand_like(x) * x]
        sum(term.sum() for term in terms).backward()

    assert both_ways(program) > 60


def test_results_whose_size_depends_on_the_numbers_are_told_alike(both_ways):
    def program():
        x = torch.arange(4.0, requires_grad=True)
        masks = [x > limit for limit in (0.5, 0.5, 1.5, 9.0, 0.5)]
        sum(x[mask].sum() + x.masked_select(mask).sum() + mask.nonzero().sum() for mask in masks).backward()

    assert both_ways(program) > 10


@pytest.mark.parametrize("size", [4, 40], ids=["small", "large"])
def test_views_and_gradients_in_any_layout_are_told_alike(both_ways, size):
    def program():
        x, terms = torch.randn(size, size, requires_grad=True), []
        for _ in range(3):
            h = x.sin()
            terms += [h.T.cos(), h[1:, ::2].T, h[2].expand(size, -1), h.view(-1)[3:], *h.chunk(2, 1)]
            terms += [torch._neg_view(h.exp()), h.diagonal(), h.to_sparse().to_dense(), h.double()]
        sum((term * term).sum() + term.sum() for term in terms).backward()

    assert both_ways(program) > 50


def test_a_flag_that_changes_between_calls_is_noticed(both_ways):
    def program():
        w, terms = torch.randn(3, requires_grad=True), []
        for _ in range(3):
            late, other = torch.randn(3) * 2, torch.randn(3, requires_grad=True)
            with torch.no_grad():
                other * w
            terms += [late * w, late.requires_grad_() * w, other * w, other.requires_grad_(False) * w]
        sum(terms).sum().backward()

    assert both_ways(program) > 10


def test_numbers_that_change_out_of_sight_are_noticed(both_ways):
    def program():
        w, x, terms = torch.randn(3, requires_grad=True), torch.ones(3), []
        for change in (
            lambda: x.data.add_(1),
            lambda: setattr(x, "data", torch.randn(3)),
            lambda: torch.utils.swap_tensors(x, torch.randn(1)),
            lambda: x.numpy().fill(7),
        ):
            terms += [w + x, w + x]
            change()
        sum([*terms, w + x]).sum().backward()

    assert both_ways(program) > 5


def test_tensors_from_before_the_block_are_told_alike(both_ways):
    array = np.ones(3, dtype=np.float32)
    norm, shared, table = torch.nn.BatchNorm1d(3).eval(), torch.from_numpy(array), torch.randn(2, 3)
    w, hooked = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    hooked.register_hook(lambda grad: 2 * grad)
    row, alias, earlier = table[1], table.detach(), w + 1
    frozen = torch.nn.Parameter(torch.randn(3), requires_grad=False)

    def program():
        array[:], w.grad = 1, torch.ones(3)
        terms = [w * shared, w * hooked, w * row, w * alias, w * earlier, w * frozen, w * w.grad, norm(table)]
        array[0] = 5
        sum(term.sum() for term in [*terms, shared + hooked.detach()]).backward(inputs=[hooked, norm.weight])

    assert both_ways(program) > 15


def test_large_gradients_through_calls_with_many_nodes_are_told_alike(both_ways):
    cell, layer = torch.nn.LSTMCell(40, 40), torch.nn.Linear(40, 40)

    def program():
        state = None
        for item in torch.randn(2, 32, 40):
            state = cell(item, state)
        first, _ = layer(state[0].view(2, 16, 40)).chunk(2)
        first.square().sum().backward()

    assert both_ways(program) > 5


def test_a_hook_on_a_node_that_has_ours_runs_and_can_be_removed(same):
    x, calls = torch.ones(2, requires_grad=True), []
    with nt.GradientTape() as tape:
        y = x.exp().exp()
        handle = y.grad_fn.register_hook(lambda *_: calls.append("hook"))
        y.sum().backward(retain_graph=True)
        handle.remove()
        y.sum().backward()
    assert calls == ["hook"]
    same(tape[x].grad, x.grad / 2)


def test_another_mode_sees_the_programs_calls_alone():
    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func.__name__)
            return func(*args, **kwargs or {})

    x, seen = torch.ones(2, requires_grad=True), []
    with nt.GradientTape() as earlier:
        x.sin().sin().sum()
    with Spy(), nt.GradientTape() as tape:
        loss = x.sin().sin().sum()
    with Spy():
        torch.autograd.graph._engine_run_backward((loss,), (torch.ones(()),), False, False, (), True, True)
    assert seen == ["sin", "sin", "sum", "ones"]
    assert [op.name for op in tape.ops] == [op.name for op in earlier.ops]


def test_attention_saves_each_of_three_views_of_one_tensor_as_itself():
    x = torch.randn(1, 2, 4, 24, requires_grad=True)
    for _ in range(2):
        with nt.GradientTape() as tape:
            query, key, value = (x * 2).split(8, -1)
            F.scaled_dot_product_attention(query, key, value)
        saved = {saved.name: saved.value for saved in tape.ops[-1].saved}
        assert [saved["query"], saved["key"], saved["value"]] == [tape[query], tape[key], tape[value]]


def test_operands_that_shared_memory_do_not_mislead_a_later_call_about_what_it_saved():
    x, mask = torch.randn(3, requires_grad=True), torch.ones(3)
    with nt.GradientTape() as tape:
        x.detach() * x
        y = mask * x
    assert y.grad_fn._saved_self is mask
    assert [saved.value for saved in tape[y].op.saved] == [tape[mask]]


def test_a_dropout_of_one_does_not_mislead_a_later_one_about_what_it_saved():
    x = torch.randn(5, requires_grad=True)
    with nt.GradientTape() as tape:
        results = [F.dropout(x, p) for p in (1.0, 0.5, 1.0)]
    assert [op.saved[0].shape for op in tape.ops] == [y.grad_fn._saved_other.shape for y in results]


def test_what_another_mode_made_of_a_call_does_not_mislead_a_later_tape(same):
    class Swapping(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*(args[::-1] if func is torch.sub else args), **(kwargs or {}))

    x, w = torch.randn(3, requires_grad=True), torch.randn(3, requires_grad=True)
    with Swapping(), nt.GradientTape():
        torch.sub(x, w)
    with nt.GradientTape() as tape:
        torch.sub(x, w).sum().backward()
    same(tape[x].contributions[0].grad, x.grad)


@pytest.mark.parametrize("modal_turn", [0, 1], ids=["learnt in it", "used in it"])
def test_a_dispatch_mode_that_lays_a_pointwise_result_out_otherwise_misleads_no_call(same, modal_turn):
    class ByColumn(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return result.T.contiguous().T if func is torch.ops.aten.sin.default else result

    patterns.clear()
    x = torch.randn(2, 3, requires_grad=True)
    for turn in 0, 1:
        with nt.GradientTape() as tape, ByColumn() if turn == modal_turn else nullcontext():
            y = x.sin()
        same(tape[y].data, x.detach().sin())


def test_a_pointwise_call_is_told_alike_whatever_its_floats_and_layouts(both_ways):
    def program():
        x, terms = torch.rand(3, 3, requires_grad=True), []
        for h in x * 1, x.T, x[:1].expand(3, 3), x[:, :1]:
            for number in 2.0, 1.0, 0.0, 0.5, -1.0:
                terms += [h**number, number**h, h * number, h.clamp(max=number), h.lerp(x, number), h + x]
        sum(term.sum() for term in terms).backward()

    assert both_ways(program) > 100


def test_a_layer_that_a_loop_takes_from_a_list_is_named_by_the_list():
    layers, head = [torch.nn.Linear(2, 2) for _ in range(2)], torch.nn.Linear(2, 1)
    h = torch.ones(2)
    with nt.GradientTape() as tape:
        for layer in layers:
            h = layer(h)
        head(h)
    assert [op.inputs[1].name for op in tape.ops] == ["layers[0].weight", "layers[1].weight", "head.weight"]

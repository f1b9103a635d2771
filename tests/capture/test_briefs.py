"""A call that repeats is logged a short way, which must tell what the long way tells."""

import warnings
from itertools import islice

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

import nbtensor as nt
from nbtensor.capture.briefs import Brief
from nbtensor.capture.shortcut import Shortcut


def facts(tape):
    def numbers(tensor):
        return None if tensor is None else str(tensor.to_dense().resolve_conj().tolist())

    def index(value):
        return value and value.index

    ops = [
        (
            (op.name, op.source, op.grad_enabled, op.differentiable),
            [arg.index if isinstance(arg, nt.Value) else type(arg) for arg in op.args],
            [value.index for value in op.inputs + op.outputs],
            [(saved.name, saved.shape, saved.dtype, index(saved.value)) for saved in op.saved],
        )
        for op in tape.ops
    ]
    values = [
        (
            (value.name, value.kind, value.requires_grad, numbers(value.data), numbers(value.grad)),
            [(part.op.index, part.positions, numbers(part.grad)) for part in value.contributions],
        )
        for value in tape.values
    ]
    return ops, values, [(step.phase, step.op.index) for step in tape.steps]


@pytest.fixture
def both_ways(monkeypatch):
    """Asserts that a program's tape is the same without the short way, and counts the calls that took it."""

    def record(program):
        torch.manual_seed(0)
        with nt.GradientTape() as tape:
            program()
        return sum(type(entry) is Brief for entry in tape._recorder.ledger.log), facts(tape)

    def check(program):
        briefs, short = record(program)
        with monkeypatch.context() as patch:
            patch.setattr(Shortcut, "match", lambda *_: None)
            assert record(program) == (0, short)
        return briefs

    return check


def test_the_operators_of_torchs_database_are_told_alike(both_ways):
    shortened = 0
    for info in op_db[::3]:
        if not info.supports_autograd or torch.float64 not in info.supported_backward_dtypes("cpu"):
            continue
        with warnings.catch_warnings(action="ignore"):
            samples = list(islice(info.sample_inputs("cpu", torch.float64, requires_grad=True), 3))
            samples = [
                s for s in samples if torch.is_tensor(s.input) and s.input.numel() < 200 and not s.kwargs
            ]

            def program(info=info, samples=samples):
                # The first round learns patterns, and the second uses them.
                results = [info.op(sample.input, *sample.args) for sample in samples * 2]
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

    assert both_ways(program) == 3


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

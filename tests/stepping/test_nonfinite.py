"""Where "Stop at the first NaN or infinity" stops, and what Findings says there."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtensor as nt

N = 40
FUTURE = torch.ones(N, N, dtype=torch.bool).triu(1)
ADDITIVE = torch.zeros(N, N).masked_fill(FUTURE, -math.inf)
BAD_DATA = torch.full((N, N), math.inf)
each_budget = pytest.mark.parametrize("max_bytes", [2**30, 0], ids=["copies", "sketches"])


def masked(x):
    return x.masked_fill(FUTURE, -math.inf)


def written(x):
    y = x.clone()
    y[:, 1:][FUTURE[:, 1:]] = -math.inf
    return y


def attention(x):
    mask = nn.Transformer.generate_square_subsequent_mask(N)
    return nn.MultiheadAttention(N, 2)(x, x, x, attn_mask=mask)[0]


MASKS = {
    "masked_fill": masked,
    "in place": lambda x: (x * 1).masked_fill_(FUTURE, -math.inf),
    "setitem": written,
    "where": lambda x: torch.where(FUTURE, -math.inf, x),
    "where of a tensor": lambda x: torch.where(FUTURE, torch.tensor(-math.inf), x),
    "triu of full": lambda x: x + torch.full((N, N), -math.inf).triu(1),
    "full_like": lambda x: x + torch.full_like(x, -math.inf).triu(1),
    "positive": lambda x: x - torch.tensor([0.0] + [math.inf] * (N - 1)),
    "passed in": lambda x: x + ADDITIVE,
    "two masks": lambda x: masked(x) + ADDITIVE.roll(1, 0).triu(1),
    "log of tril": lambda x: x + torch.ones(N, N).tril().log(),
    "log of bool": lambda x: x + (~FUTURE).float().log(),
    "addmm": lambda x: torch.addmm(ADDITIVE, x, x),
    "carried": lambda x: (masked(x)[None].expand(2, N, N) / 8).double().reshape(-1, N).log_softmax(-1),
    "exp": lambda x: masked(x).exp(),
    "pad": lambda x: F.pad(x, (0, 1), value=-math.inf),
    "attention": attention,
}
FAULTS = {
    "overflow": (lambda x: (x * 100).exp(), "exp"),
    "log of 0": (lambda x: (x * 0).log(), "log"),
    "log of data": (lambda x: x + (x.detach() * 0).log(), "log"),
    "division": (lambda x: x / 0, "div"),
    "half": (lambda x: (x * 1e5).half(), "half"),
    "bad data": (lambda x: x + BAD_DATA, "add"),
    "masked row": (lambda x: x.masked_fill(FUTURE | FUTURE[:, -1:], -math.inf).softmax(-1), "softmax"),
    "zero times mask": (lambda x: x + FUTURE * -math.inf, "mul"),
    "overflow beside a mask": (lambda x: masked(x * 100).exp(), "exp"),
    "division beside a mask": (lambda x: masked(x) / 0, "div"),
    "masked target": (lambda x: F.cross_entropy(masked(x), torch.full((N,), 1)), "cross_entropy"),
}


def ones():
    return torch.ones(N, N, requires_grad=True)


@each_budget
@pytest.mark.parametrize("name", MASKS)
def test_an_infinity_that_was_written_on_purpose_is_no_stop(name, max_bytes):
    x = ones()
    with nt.live(lambda: MASKS[name](x).softmax(-1)[:, 0].sum().backward(), max_bytes=max_bytes) as session:
        session.break_at(when="nonfinite")
        assert session.resume() is None
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("name", MASKS)
def test_a_pause_on_a_mask_has_no_findings(name):
    with nt.live(MASKS[name], ones()) as session:
        for _ in iter(session.step, None):
            assert [found for found in session.tape.diagnose() if found.kind.startswith("nan")] == []


@each_budget
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_stops_at_its_own_op_and_findings_name_that(name, max_bytes):
    function, op = FAULTS[name]
    assert not function(ones()).isfinite().all()
    with nt.live(lambda x: function(x).neg().sum(), ones(), max_bytes=max_bytes) as session:
        session.break_at(when="nonfinite")
        step = session.resume()
        assert step.op.name == op
        assert [(found.kind, found.op) for found in session.tape.diagnose()] == [("nan-forward", step.op)]


@pytest.mark.parametrize("max_ops", [1000, 20])
def test_uninitialised_memory_is_no_stop_and_is_not_kept_even_after_a_drop(max_ops):
    def program():
        rows = torch.empty(50, 3)
        for turn in range(40):
            rows[turn] = turn
        return nn.Linear(3, 3)(rows[:40])

    torch.use_deterministic_algorithms(True)  # torch then fills such memory with NaN
    try:
        assert torch.empty(2).isnan().all()
        with nt.live(program, max_ops=max_ops) as session:
            session.break_at(when="nonfinite")
            assert session.resume() is None
        assert not any(value.data.isnan().any() for value in session.tape.values if value.data is not None)
    finally:
        torch.use_deterministic_algorithms(False)


@each_budget
def test_findings_name_a_gradient_that_has_yet_to_reach_a_leaf(max_bytes):
    with nt.live(lambda x: (x - 1).sqrt().sum().backward(), x := ones(), max_bytes=max_bytes) as session:
        session.break_at(when="nonfinite")
        step = session.resume()
        assert (step.phase, step.op.name, x.grad) == ("backward", "sqrt", None)
        assert [(found.kind, found.op) for found in session.tape.diagnose()] == [("nan-backward", step.op)]


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_finding_goes_once_the_nan_is_edited_or_proves_harmless(is_edited):
    def program(x):
        x.sum().backward()
        metric = x.detach().neg().sqrt()
        return metric > 0

    with nt.live(program, ones()) as session:
        session.break_at(when="nonfinite")
        assert [found.op for found in (session.resume() and session.tape.diagnose())] == session.tape.ops[-1:]
        session.set_value("metric", 0.0) if is_edited else session.resume()
        assert session.tape.diagnose() == [] and "was stopped" not in str(session.tape)

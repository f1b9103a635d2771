"""Every rule against autograd, and every formula against its rule. The guard is off throughout."""

import re
import warnings
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import combinations
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import nbtensor as nt
from nbtensor.common.torch_versions import CLAMP_PASSES_ON_BOUND
from nbtensor.explain import explain as explaining
from nbtensor.explain.arguments import ORDERS
from nbtensor.explain.rules import RULES
from nbtensor.export.typeset import strictly_typeset

from .reader import Unreadable, read
from .samples import DATABASE, OWN

CASES = DATABASE | OWN
ROOT = Path(__file__).parents[2]


def is_complex(op):
    return op.inputs[0].dtype.is_complex


def is_matrix_norm(op):
    order = op.kwargs.get("p", op.kwargs.get("ord", (*op.args, None)[1]))
    dim = op.kwargs.get("dim")
    axes = len(op.inputs[0].shape) if dim is None else 1 if isinstance(dim, int) else len(dim)
    return order in ("nuc", 0) or (op.name == "linalg_norm" and axes == 2 and order not in (None, "fro"))


def is_halved_at_a_tie(op):
    pairs = combinations([value.data for value in op.inputs], 2)
    return not CLAMP_PASSES_ON_BOUND and any((a == b).any() for a, b in pairs)


#: The only calls of an op with a rule that may get the general term.
UNCLAIMED = {
    "batch_norm": lambda op, term: op.inputs[0].shape == (0,),
    "binary_cross_entropy_with_logits": lambda op, term: (
        term.positions == (1,) and op.kwargs["pos_weight"] is not None
    ),
    **dict.fromkeys(["clamp", "clip", "clamp_min", "clamp_max"], lambda op, term: is_halved_at_a_tie(op)),
    "cosine_similarity": lambda op, term: op.inputs[0].shape != op.inputs[1].shape,
    **dict.fromkeys(
        ["soft_margin_loss", "hinge_embedding_loss", "poisson_nll_loss"],
        lambda op, term: term.positions == (1,),
    ),
    "linear": lambda op, term: len(op.inputs[1].shape) == 1,
    "margin_ranking_loss": lambda op, term: term.positions == (2,),
    "cumprod": lambda op, term: not op.inputs[0].data.all(),
    "multi_head_attention_forward": lambda op, term: op.args[7] is not None,
    "normalize": lambda op, term: is_complex(op) or op.kwargs["p"] != 2,
    **dict.fromkeys(["rms_norm", "softsign"], lambda op, term: is_complex(op)),
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm"], lambda op, term: is_matrix_norm(op)),
}

#: The first op of each rule whose formula names an operation, such as a scatter, that the reader lacks.
WORDED = """
    broadcast_tensors constant_pad_nd
    adaptive_avg_pool1d avg_pool1d conv1d conv_transpose1d cummax cumprod cumsum einsum embedding glu
    group_norm index_add index_copy index_fill index_put inner interpolate kthvalue masked_scatter max
    max_pool1d movedim multi_head_attention_forward pad permute prelu reshape scaled_dot_product_attention
    scatter select setitem sort split tensordot topk trace tril triu unbind unfold view_as_complex
    view_as_real
"""


@dataclass
class Checked:
    """The (op name, rule) pairs that agreed with autograd, the rules that were read, and all LaTeX."""

    agreed: set = field(default_factory=set)
    read: set = field(default_factory=set)
    latex: set = field(default_factory=set)
    formulas: set = field(default_factory=set)


def record(run, leaves):
    """A tape of the call and a pass from random gradients, and what autograd gave the leaves."""
    # Under another mode, multi-head attention stays the one op that its rule is for.
    with torch.overrides.BaseTorchFunctionMode(), nt.GradientTape() as tape:
        outputs = [y for y in tree_leaves(run()) if torch.is_tensor(y) and y.requires_grad]
    seeds = [torch.randn_like(y) for y in outputs]
    return tape, torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)


def explain_unguarded(op):
    """The terms of an op, and the outcomes of the rules behind those in closed form."""
    with (
        mock.patch.object(explaining, "agrees", lambda *_: True),
        mock.patch.object(explaining, "closed_form_term", wraps=explaining.closed_form_term) as written,
    ):
        explanation = explaining.explain(op)
    outcomes = iter(call.args[0] for call in written.call_args_list)
    return explanation, [(term, next(outcomes) if term.closed_form else []) for term in explanation.terms]


def assert_same(actual, expected, op):
    coarse = any(
        value.dtype not in (torch.float64, torch.complex128)
        for value in op.outputs[:1] + op.inputs[:1]
        if value.requires_grad
    )
    tolerance = 1e-2 if coarse else 1e-7
    torch.testing.assert_close(
        actual,
        expected.to_dense(),
        rtol=tolerance,
        atol=tolerance / 10,
        equal_nan=True,
        msg=lambda m: f"{op}: {m}",
    )


def onehot(labels, shape):
    axis = min(1, len(shape) - 1)
    return (labels == torch.arange(shape[axis]).reshape(-1, *[1] * (len(shape) - axis - 1))).double()


def with_numbered_axes(latex, op):
    """The reader knows axes by number. A name is that of an axis of the op's first input or its result."""

    def numbered(match):
        for value in sorted((op.inputs[0], op.outputs[0]), key=lambda value: -len(value.shape)):
            places = {
                word: at
                for at, name in enumerate(value.axes)
                for word in (name, f"axis {at}", f"{name} (axis {at})")
            }
            words = re.split(", | and ", match[1])
            if all(word in places for word in words):
                return rf"_{{\text{{axes {', '.join(str(places[word]) for word in words)}}}}}"
        return match[0]

    return re.sub(r"_\{\\text\{([^{}]+)\}\}", numbered, latex)


def formula_agrees(term, outcome):
    """Whether the formula could be read. It must then give the rule's result, away from kinks."""
    op = outcome.application.op
    if term.input is not outcome.application.input or (outcome.kinks is not None and outcome.kinks.any()):
        return False
    known = {rf"\mathrm{{{value.name}}}": value.data for value in (*op.inputs, *op.outputs)}
    result = rf"\mathrm{{{op.outputs[0].name}}}"
    if op.name in ("cross_entropy", "nll_loss") and not op.inputs[1].dtype.is_floating_point:
        labels = op.inputs[1]
        known[rf"\mathrm{{{labels.name}}}"] = labels.data.unsqueeze(min(1, len(labels.shape)))
    known |= {"∂" + result: outcome.above, result: op.outputs[0].data.reshape(outcome.above.shape)}
    if op.name in ("batch_norm", "instance_norm", "group_norm", "prelu", "cross_entropy", "nll_loss"):
        spatial = [1] * (len(op.inputs[0].shape) - 2)
        per_channel = (
            value for value in op.inputs[1:] if len(value.shape) == 1 and value.dtype.is_floating_point
        )
        known |= {rf"\mathrm{{{value.name}}}": value.data.reshape(-1, *spatial) for value in per_channel}
    if not term.grad.numel() or not all(
        x.numel() and x.isfinite().all() for x in (*known.values(), term.grad)
    ):
        return False
    known[r"\operatorname{onehot}"] = lambda labels: onehot(labels, op.inputs[0].shape)
    rule = with_numbered_axes(term.latex, op).split(r", \quad ")
    try:
        value = read(rule[0].split("= ", 1)[1], known, rule[1:])
    except Unreadable:
        return False
    value = (
        value.reshape(term.grad.shape)
        if value.numel() == term.grad.numel()
        else value.expand(term.grad.shape)
    )
    assert value.is_complex() <= term.grad.is_complex(), term.latex
    tolerance = max(1e-4, 4 * torch.finfo(term.grad.dtype).eps)
    assert torch.allclose(value.to(term.grad.dtype), term.grad, rtol=tolerance, atol=tolerance), term.latex
    return True


def check(run, leaves, checked):
    tape, expected = record(run, leaves)
    for value in tape.values:
        value.name = f"v{value.index}"
    received = {}
    for op in tape.ops:
        explanation, terms = explain_unguarded(op)
        name = op.name if op.name in RULES else op.name.removesuffix("_")
        checked.latex.add(explanation.latex)
        checked.formulas |= {part.formula for part in (*explanation.terms, *explanation.sums)}
        for term, outcomes in terms:
            claimed = name in RULES and not UNCLAIMED.get(name, lambda *_: False)(op, term)
            assert term.closed_form or not claimed, f"{op} {op.args} {op.kwargs}: {term.reason}"
            [part] = (p for p in term.input.contributions if p.op is op and p.positions == term.positions)
            assert_same(term.grad.to_dense(), part.grad, op)
            assert "{" not in term.text, term.text
            received[term.input] = received.get(term.input, 0) + term.grad.to_dense()
            checked.agreed |= {(name, outcome.application.rule) for outcome in outcomes}
            if len(outcomes) == 1 and formula_agrees(term, outcomes[0]):
                checked.read.add(outcomes[0].application.rule)
            checked.latex.add(term.formula.rule + "=" + term.formula.numbers)
    for leaf, grad in zip(leaves, expected, strict=True):
        if grad is not None and leaf in tape and tape[leaf] in received:
            assert_same(received[tape[leaf]], grad, tape.ops[0])


def torch_can_differentiate(run, leaves):
    try:
        outputs = [y for y in tree_leaves(run()) if torch.is_tensor(y) and y.requires_grad]
        torch.autograd.grad(outputs, leaves, [torch.ones_like(y) for y in outputs], allow_unused=True)
    except (RuntimeError, TypeError, ValueError):
        return False
    return True


@cache
def check_case(name):
    checked = Checked()
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        for run, leaves in CASES[name]():
            if name in OWN or torch_can_differentiate(run, leaves):
                check(run, leaves, checked)
    return checked


def everything(attribute):
    return set().union(*(getattr(check_case(name), attribute) for name in CASES))


@pytest.mark.parametrize("name", CASES)
def test_rules_agree_with_autograd_and_with_their_formulas(name):
    check_case(name)


def test_every_rule_has_samples_under_each_of_its_names():
    registered = {(name, rule) for name, rules in RULES.items() for rule in rules if rule.built_in}
    missing = sorted(f"{name} by {rule.wrt}" for name, rule in registered - everything("agreed"))
    assert missing == ["cpu by x", "cuda by x"]  # these need a GPU, and share their rule with `to`


def test_every_formula_was_read_unless_it_is_in_words():
    rules = {rule for rules in RULES.values() for rule in rules if rule.built_in}
    unread = {rule.names[0] for rule in rules - everything("read")}
    assert unread == set(WORDED.split())


def test_reordered_functions_exist():
    for name in ORDERS:
        assert torch.overrides.resolve_name(eval(name)) == name


@pytest.mark.parametrize(
    "fault",
    [{"function": lambda x, y: 1 - y}, {"latex": "1 + {y}^2"}, {"function": lambda x, y: None}],
    ids=["wrong arithmetic", "wrong formula", "declines"],
)
def test_the_checker_rejects_a_faulty_rule(fault, monkeypatch):
    x = torch.randn(3, dtype=torch.float64, requires_grad=True)
    check(x.tanh, [x], Checked())
    monkeypatch.setitem(RULES, "tanh", [replace(RULES["tanh"][0], **fault)])
    with pytest.raises(AssertionError):
        check(x.tanh, [x], Checked())


def test_every_formula_parses_in_strict_katex(katex_errors):
    assert katex_errors(everything("latex")) == []


def test_every_formula_can_be_set_in_print():
    """Of those that differ only in their digits and their matrices, the shortest stands for all."""
    formulas = everything("formulas")
    lines = {line for one in formulas for line in (one.rule, f"{{}}= {one.numbers}", *one.where)}
    varying = r"\\begin\{bmatrix\}.*?\\end\{bmatrix\}|\[[\d ]+(\\times[\d ]+)*\]|-?[\d.]+"
    kinds = {re.sub(varying, "0", line): line for line in sorted(lines, key=lambda s: (-len(s), s))}
    for line in kinds.values():
        shapes = [shape for block in strictly_typeset(line, 600) for shape in block.shapes()]
        assert shapes and not any("\\" in getattr(shape, "text", "") for shape in shapes), line

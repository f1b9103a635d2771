"""Writes up a rule's outcome as a term: its formula, its sentence and its picture."""

from dataclasses import replace

import torch
from torch import Tensor

from nbtensor.common.nests import leaves
from nbtensor.explain import notation
from nbtensor.explain.arguments import Slot
from nbtensor.explain.evaluation import Outcome
from nbtensor.explain.explanation import Panel, Picture, Term, joined
from nbtensor.explain.formula import Formula
from nbtensor.explain.names import Names
from nbtensor.explain.templates import Templates


def closed_form_term(outcomes: list[Outcome], positions: tuple[int, ...], grad: Tensor, names: Names) -> Term:
    """There is one outcome, or one for each use that torch merged into a single contribution."""
    first, value = outcomes[0], outcomes[0].application.input
    fills = [Templates(outcome, names) for outcome in outcomes]
    parts = list(map(_right_side, outcomes, fills))
    result = grad[:, None] if _is_matrix_times_vector(first) else grad
    formula = Formula(
        names.equation(value, " + ".join(part.rule for part in parts)),
        " + ".join(part.numbers for part in parts) + " = " + notation.number_or_shape(result, grad.shape),
        tuple(dict.fromkeys(definition for part in parts for definition in part.where)),
    )
    text, row = _sentence(first, fills[0]), _picture(first, fills[0])
    if len(outcomes) > 1:
        text = (
            f"{names.word(value)} was {len(outcomes)} of the arguments of {names.op.name}, so parts add up."
        )
        panels = [Panel(f"as {outcome.application.rule.wrt}", outcome.grad, "result") for outcome in outcomes]
        row = (*joined(panels, "+"), "=", Panel("passed on", grad, "result"))
    return Term(value, positions, grad, True, text, formula, row, first.summed_axes)


def _right_side(outcome: Outcome, fill: Templates) -> Formula:
    rule, worked = outcome.application.rule, outcome.worked
    latex = worked.latex or rule.latex
    if outcome.slope is None:
        sides = [fill.symbols(latex), fill.numbers(latex, grad_as_column=_is_matrix_times_vector(outcome))]
    else:
        slope = fill.symbols(latex, colour=False)
        slope = rf"\overline{{{slope}}}" if _conjugates(outcome) else notation.factor(slope)
        if worked.averaged != 1:
            slope = rf"\frac{{1}}{{{notation.number(worked.averaged, digits=6)}}} \cdot {slope}"
        above, local = (notation.number_or_shape(part, part.shape) for part in (outcome.above, outcome.slope))
        above = notation.factor(above) if outcome.above.is_complex() else above
        sign = r"\odot" if _sign(outcome) == "⊙" else r"\cdot"
        sides = [
            rf"{fill.symbols('{grad}')} {sign} \local{{{slope}}}",
            rf"\upstream{{{above}}} {sign} \local{{{notation.factor(local)}}}",
        ]
    if outcome.summed_axes:
        axes = notation.text(_summed(outcome, fill.names))
        sides = [rf"\sum_{{{axes}}} {notation.factor(side)}" for side in sides]
    if _takes_real_part(outcome):
        sides = [rf"\operatorname{{Re}}\left({side}\right)" for side in sides]
    return Formula(sides[0], sides[1], tuple(fill.symbols(line) for line in worked.where or rule.where))


def _is_matrix_times_vector(outcome: Outcome) -> bool:
    """Then the vector and the product are written as columns, as on paper. Any other vector is a row."""
    latex = outcome.worked.latex or outcome.application.rule.latex
    return latex.endswith("@ {grad}") and outcome.above.ndim == outcome.grad.ndim == 1


def _sentence(outcome: Outcome, fill: Templates) -> str:
    rule = outcome.application.rule
    template = outcome.worked.text or rule.text
    if outcome.slope is None:
        clauses = [fill.opening(template)]
    elif rule.form == "gate":
        clauses = [
            fill.words(f"{{op}} passes the gradient {template}", numbers=False)
            + _gate_in_words(outcome, fill)
        ]
    else:
        if outcome.worked.averaged != 1:
            template += f", over {notation.number_in_words(outcome.worked.averaged)} for the mean"
        clauses = [fill.opening(f"{{grad}}, times {template}") + _range_in_words(outcome.slope)]
        if _conjugates(outcome):
            clauses.append("torch conjugates a complex slope")
    if outcome.summed_axes:
        axes = _summed(outcome, fill.names)
        clauses.append(fill.words("{wrt} was broadcast", numbers=False) + f", so this is summed over {axes}")
    if _takes_real_part(outcome):
        clauses.append(fill.words("{wrt} is real, so it takes the real part", numbers=False))
    if rule.kink and outcome.kinks is not None and outcome.kinks.any():
        count = f" ({notation.count_in_words(outcome.kinks)})" if outcome.kinks.numel() > 1 else ""
        clauses.append(fill.words(rule.kink[1], numbers=False) + count)
    return "; ".join(clauses) + "."


def _picture(outcome: Outcome, fill: Templates) -> Picture:
    above, passed = Panel("from above", outcome.above, "upstream"), Panel("passed on", outcome.grad, "result")
    row = tuple(
        fill.words(item)
        if isinstance(item, str)
        else replace(item, label=fill.words(item.label, numbers=False))
        for item in outcome.worked.picture
    )
    if outcome.slope is not None and outcome.summed_axes and _is_identity(outcome):
        row = ()
    elif outcome.slope is not None:
        slope = outcome.slope.float() if outcome.application.rule.form == "gate" else outcome.slope
        row = (above, _sign(outcome), Panel("local slope", slope, "local"))
    if not outcome.summed_axes:
        return (*row, "=", passed) if row else (*_from_above(outcome, fill.names), "→", passed)
    unsummed = (*row, "=", Panel("before summing", outcome.product, "result")) if row else (above,)
    return (*unsummed, f"Σ {_summed(outcome, fill.names)}", passed)


def _summed(outcome: Outcome, names: Names) -> str:
    """An input is broadcast along axes of the result: in a product of matrices, along its leading ones."""
    result, axes, shape = names.op.outputs[0], outcome.summed_axes, outcome.product.shape
    is_leading = max(axes) < len(shape) - 2 and shape[:-2] == result.shape[:-2]
    return names.axes(result, axes) if is_leading or shape == result.shape else notation.axes_in_words(axes)


def _from_above(outcome: Outcome, names: Names) -> list[Panel]:
    pairs = zip(names.op.outputs, outcome.upstream, strict=True)
    reached = [(value, grad) for value, grad in pairs if grad is not None]
    return [
        Panel(f"from {names.word(v)}" if len(reached) > 1 else "from above", g, "upstream")
        for v, g in reached
    ]


def _is_identity(outcome: Outcome) -> bool:
    return notation.scalar(outcome.slope) == 1 and outcome.above.shape == outcome.product.shape


def _sign(outcome: Outcome) -> str:
    assert outcome.slope is not None
    return "·" if 1 in (outcome.above.numel(), outcome.slope.numel()) else "⊙"


def _conjugates(outcome: Outcome) -> bool:
    return outcome.slope is not None and outcome.slope.is_complex() and outcome.above.is_complex()


def _takes_real_part(outcome: Outcome) -> bool:
    return outcome.product.is_complex() and not outcome.grad.is_complex()


def _gate_in_words(outcome: Outcome, fill: Templates) -> str:
    assert outcome.slope is not None
    if outcome.product.numel() != 1:
        return f": {notation.count_in_words(outcome.slope.expand(outcome.product.shape))}"
    known = [
        slot.value
        for slot in leaves(outcome.application.binding.arguments, Slot)
        if slot.value.data is not None
    ]
    here = " and ".join(fill.word(value) for value in dict.fromkeys(known))
    return f": here{f', at {here},' if here else ''} it {'passes' if outcome.slope.item() else 'is stopped'}"


def _range_in_words(slope: Tensor) -> str:
    if slope.numel() <= 1 or slope.is_complex() or not any(slope.stride()):  # all strides 0: one number
        return ""
    low, high = (notation.number_in_words(end.item()) for end in torch.aminmax(slope))
    if low == "NaN":
        return f": the slope is NaN at {notation.count_in_words(slope.isnan())}"
    return f": every slope is {low}" if low == high else f": the slopes range from {low} to {high}"

"""The chain rule in forward mode: each input's tangent, times the local slope, adds to the result's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nbtensor.explain import notation
from nbtensor.explain.agreement import agrees, op_precision
from nbtensor.explain.evaluation import Declined, applications, evaluate, plain_arithmetic
from nbtensor.explain.explanation import Panel, Picture
from nbtensor.explain.formula import Formula
from nbtensor.explain.names import Names
from nbtensor.explain.templates import Templates
from nbtensor.recording import Op, Value

MAX_INPUTS = 6


@dataclass(frozen=True, slots=True, eq=False)
class Tangent:
    """How an op made the tangent of its first result."""

    text: str
    formula: Formula
    picture: Picture


@dataclass(frozen=True, slots=True, eq=False)
class _Part:
    """An input with a tangent, and the slope in it if the op acts on each element alone."""

    value: Value
    tangent: Tensor
    latex: str
    slope: Tensor | None = None


def explain_tangent(op: Op) -> Tangent | None:
    """None unless a result and an input both have tangents."""
    result = next((value for value in op.outputs if value.tangent is not None), None)
    names = Names(op, pass_index=-1)
    if result is None or result.tangent is None:
        return None
    general = {
        position: _Part(value, value.tangent, notation.partial(names.symbol(result), names.symbol(value)))
        for position, value in enumerate(op.inputs)
        if value.tangent is not None
    }
    if not general:
        return None
    if len(general) > MAX_INPUTS:
        rule = rf"{_dot(result, names)} = \sum_i \local{{J_i}} \cdot \upstream{{\dot{{x}}_i}}"
        text = (
            f"For each of the {len(general):,} inputs of {op.name}, its Jacobian times its tangent, added up."
        )
        return Tangent(text, Formula(rule, _number(result.tangent)), (_panel(result, names),))
    with plain_arithmetic(op):
        parts = [_with_slope(part, position, result, names) for position, part in general.items()]
        if _reproduces(parts, result.tangent, op):
            return _elementwise(parts, result, names)
    return _general(list(general.values()), result, names)


def _with_slope(part: _Part, position: int, result: Value, names: Names) -> _Part:
    op = names.op
    ones = [torch.ones_like(value.tangent) if value.tangent is not None else None for value in op.outputs]
    for application in applications(op, position):
        try:
            outcome = evaluate(application, ones)
        except Declined:
            continue
        worked, slope = outcome.worked, outcome.slope
        if slope is None or worked.reduced or worked.averaged != 1 or outcome.product.shape != result.shape:
            continue
        latex = Templates(outcome, names).symbols(worked.latex or application.rule.latex, colour=False)
        slope = slope.float() if application.rule.form == "gate" else slope
        return _Part(part.value, part.tangent, notation.factor(latex), slope)
    return part


def _reproduces(parts: list[_Part], recorded: Tensor, op: Op) -> bool:
    """Whether the rules' slopes give the tangent that torch computed."""
    if any(part.slope is None for part in parts) or any(v.dtype.is_complex for v in op.inputs + op.outputs):
        return False
    products = [part.slope * part.tangent for part in parts if part.slope is not None]
    total = sum(products, torch.zeros_like(recorded))
    return agrees(total, recorded, products, op_precision(op))


def _elementwise(parts: list[_Part], result: Value, names: Names) -> Tangent:
    sign, drawn = (r"\cdot", "·") if result.shape.numel() == 1 else (r"\odot", "⊙")
    row: list[Panel | str] = []
    for part in parts:
        row += ["+", Panel("local slope", part.slope, "local"), drawn, _panel(part.value, names)]
    numbers = (
        rf"\local{{{_number(part.slope)}}} {sign} \upstream{{{_number(part.tangent)}}}" for part in parts
    )
    text = _sentence("slope", parts, names)
    formula = _formula(parts, sign, " + ".join(numbers) + " = ", result, names)
    return Tangent(text, formula, (*row[1:], "=", _panel(result, names)))


def _general(parts: list[_Part], result: Value, names: Names) -> Tangent:
    distinct = list({part.value: part for part in parts}.values())
    row: Picture = (*(_panel(part.value, names) for part in distinct), "→", _panel(result, names))
    return Tangent(
        _sentence("Jacobian", distinct, names), _formula(distinct, r"\cdot", "", result, names), row
    )


def _sentence(factor: str, parts: list[_Part], names: Names) -> str:
    if len(parts) == 1:
        return f"The {factor} of {names.op.name}, times the tangent of {names.word(parts[0].value)}."
    return f"For each input of {names.op.name}, its {factor} times its tangent, all added up."


def _formula(parts: list[_Part], sign: str, numbers: str, result: Value, names: Names) -> Formula:
    products = (rf"\local{{{part.latex}}} {sign} \upstream{{{_dot(part.value, names)}}}" for part in parts)
    rule = f"{_dot(result, names)} = {' + '.join(products)}"
    return Formula(rule, numbers + notation.number_or_shape(result.tangent, result.shape))


def _dot(value: Value, names: Names) -> str:
    return rf"\dot{{{names.symbol(value)}}}"


def _number(tensor: Tensor | None) -> str:
    return notation.factor(notation.number_or_shape(tensor, () if tensor is None else tensor.shape))


def _panel(value: Value, names: Names) -> Panel:
    label = f"tangent of {names.word(value)}"
    return Panel(label, value.tangent, "result" if value in names.op.outputs else "upstream")

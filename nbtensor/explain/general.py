"""The term for an op that no rule covers: a vector-Jacobian product, with the gradient torch computed."""

from torch import Tensor

from nbtensor.explain import notation
from nbtensor.explain.explanation import Panel, Picture, Term
from nbtensor.explain.formula import Formula
from nbtensor.explain.jacobian import Reached, checked
from nbtensor.explain.names import Names
from nbtensor.recording import Contribution, Value
from nbtensor.recording.op_facts import float_results


def general_term(
    value: Value, part: Contribution, upstream: Reached, jacobian: Tensor | None, reason: str, names: Names
) -> Term:
    op = names.op
    reached = list(upstream.items()) or [(op.outputs[0], None)]
    found = checked(names, value, float_results(op), upstream, jacobian, part.data)
    jacobian = found.matrix if found else None
    passed = Panel("passed on", part.data, "result")
    picture: Picture = (*(Panel("from above", grad, "upstream") for _, grad in reached), "→", passed)
    if found:
        factors = Panel("from above", found.above, "upstream"), "@", Panel("Jacobian", jacobian, "local")
        picture = (*factors, "=", passed)
    rule, numbers = zip(*(_product(*pair, value, jacobian, names) for pair in reached), strict=True)
    formula = Formula(
        names.equation(value, " + ".join(rule)),
        " + ".join(numbers) + " = " + notation.number_or_shape(part.data, value.shape),
    )
    text = _sentence(value, part.data, reason, names)
    find_jacobian = (lambda: found) if found else None
    return Term(value, part.positions, part.data, False, text, formula, picture, (), reason, find_jacobian)


def _sentence(value: Value, grad: Tensor | None, reason: str, names: Names) -> str:
    op, result = names.op, notation.scalar_in_words(grad, ", which is {}")
    if op.kind == "derivative":
        return (
            f"{op.name} was a step of an earlier backward pass, and is now differentiated like any other op: "
            f"{names.word(value)} gets the gradient from above times its Jacobian{result}."
        )
    what = (
        f"what the rule that overrides {op.name} made of the gradient from above"
        if op.overridden
        else f"what the backward of {op.name} returned as its vector-Jacobian product"
        if op.kind == "custom"
        else f"the vector-Jacobian product of {op.name}, the gradient from above times its Jacobian"
    )
    return f"{names.word(value)} gets {what}{result}; no closed form is shown, since {reason}."


def _product(
    output: Value, grad: Tensor | None, value: Value, jacobian: Tensor | None, names: Names
) -> tuple[str, str]:
    """One output's part, in names and in numbers."""
    local = notation.partial(names.symbol(output), names.symbol(value))
    if output.dtype.is_complex or value.dtype.is_complex or names.op.overridden:
        # Write vjp(…), since neither a complex op's backward nor an overridden one need be a Jacobian.
        name = rf"\local{{\operatorname{{vjp}}_{{{notation.symbol(names.op.name)}}}}}"
        above = (names.gradient(output), notation.number_or_shape(grad, output.shape))
        rule, numbers = (rf"{name}\left(\upstream{{{side}}}\right)" for side in above)
        return rule, numbers
    rows, columns = output.shape.numel(), value.shape.numel()
    sign = r"\cdot" if rows == 1 else r"\mathbin{@}"
    # With several results, the Jacobian has the rows of them all.
    jacobian = jacobian if jacobian is not None and len(jacobian) == rows else None
    matrix = notation.factor(notation.number_or_shape(jacobian, (rows, columns)))
    above_as_row = grad.to_dense().flatten() if grad is not None and rows <= notation.MAX_SIDE else None
    if jacobian is None and rows == columns == 1:
        matrix = local
    return (
        rf"\upstream{{{names.gradient(output)}}} {sign} \local{{{local}}}",
        rf"\upstream{{{notation.number_or_shape(above_as_row, (rows,))}}} {sign} \local{{{matrix}}}",
    )

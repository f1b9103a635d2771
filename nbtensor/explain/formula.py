"""An equation of the chain rule, in names and in numbers."""

from dataclasses import dataclass

from nbtensor.explain.notation import uncoloured


@dataclass(frozen=True, slots=True)
class Formula:
    r"""LaTeX in which `\upstream{…}` and `\local{…}` mark the parts for a viewer to colour.

    `rule` is the equation in the user's names. `numbers` continues it after an equals sign, with the
    numbers of each small tensor and the shape of each larger one. `where` defines any other symbols.
    """

    rule: str
    numbers: str
    where: tuple[str, ...] = ()


def equations(formulas: list[Formula]) -> str:
    """The formulas one under another, in LaTeX that needs only amsmath."""
    lines = [line for formula in formulas for line in _lines(formula)]
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}" if lines else ""


def _lines(formula: Formula) -> list[str]:
    where = [rf"& \quad \text{{where }} {definition}" for definition in formula.where]
    # Matrices are wide, so they get a line of their own.
    between = " \\\\\n& \\quad = " if r"\begin" in formula.numbers else " = "
    return [uncoloured(line) for line in (f"& {formula.rule}{between}{formula.numbers}", *where)]

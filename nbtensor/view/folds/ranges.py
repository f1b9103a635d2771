"""Ways to shorten a row of children that has no structure of its own."""

import math

from nbtensor.recording import Op
from nbtensor.view.folds.fold import Child, Fold, around, first_of, last_of


def by_position(children: list[Child], limit: int) -> list[Child]:
    """At most so many ranges, each of which opens into ten or fewer."""
    while len(children) > limit:
        size = min(10, math.ceil(len(children) / limit))
        children = [_range(children[i : i + size]) for i in range(0, len(children), size)]
    return children


def by_variable(children: list[Child]) -> list[Child]:
    """A range for the ops that lead up to each assignment."""
    runs: list[list[Child]] = [[]]
    for child in children:
        runs[-1].append(child)
        if isinstance(child, Fold) or _variable(child):
            runs.append([])
    return [_range(run, _variable(run[-1])) for run in runs if run]


def by_layer(children: list[Child]) -> list[Child]:
    """A range for each group or layer with parameters, with the ops that lead up to it or end the row."""
    runs: list[list[Child]] = [[]]
    for child in children:
        runs[-1].append(child)
        if _layer(child):
            runs.append([])
    # Outside a module, the last op is likely to be the loss, which keeps its own card.
    if len(runs) > 1 and len(runs[-1]) == 1 and isinstance(runs[-1][0], Op) and runs[-1][0].module:
        runs[-2:] = [runs[-2] + runs[-1]]
    return [_range(run, _name(run)) for run in runs if run]


def as_one(children: list[Child]) -> list[Child]:
    return [_range(children, _name(children))] if children else []


def _range(children: list[Child], name: str = "") -> Child:
    if len(children) == 1:
        return children[0]
    return around(children, "range", name or f"ops {first_of(children[0]) + 1}–{last_of(children[-1]) + 1}")


def _variable(child: Child) -> str:
    name = child.outputs[0].name if isinstance(child, Op) and child.outputs else ""
    return name if name.isidentifier() else ""


def _layer(child: Child) -> str:
    if isinstance(child, Fold):
        return child.name
    return child.module if any(value.kind == "parameter" for value in child.inputs) else ""


def _name(children: list[Child]) -> str:
    """After the layers in a run, or else after its result."""
    first, *others = [name for child in children if (name := _layer(child))] or [_variable(children[-1])]
    return f"{first} … {others[-1].rpartition('.')[2]}" if others else first

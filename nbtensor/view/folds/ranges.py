"""Ways to shorten a row of children that has no structure of its own."""

import math
from collections.abc import Callable
from itertools import groupby

from nbtensor.recording import Op
from nbtensor.view.folds.fold import Child, Fold, around, first_of, last_of


def by_position(children: list[Child], most: int) -> list[Child]:
    """At most so many ranges, each of which opens into ten or fewer."""
    while len(children) > most:
        size = min(10, math.ceil(len(children) / most))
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


def between(children: list[Child], is_landmark: Callable[[Child], bool]) -> list[Child]:
    """A range for whatever lies between one landmark and the next."""
    kept: list[Child] = []
    for landmarks, found in groupby(children, is_landmark):
        run = list(found)
        kept += run if landmarks else [_range(run, _variable(run[-1]) or _summary(run))]
    return kept


def _range(children: list[Child], name: str = "") -> Child:
    if len(children) == 1:
        return children[0]
    return around(children, "range", name or f"ops {first_of(children[0]) + 1}–{last_of(children[-1]) + 1}")


def _variable(child: Child) -> str:
    name = child.outputs[0].name if isinstance(child, Op) and child.outputs else ""
    return name if name.isidentifier() else ""


def _summary(children: list[Child]) -> str:
    names = list(dict.fromkeys(child.name.rpartition(".")[2] for child in children))
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} … {names[-1]}"

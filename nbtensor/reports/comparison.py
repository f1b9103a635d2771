"""The differences between two tapes, in words, as a table, and with the first of them drawn."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor

from nbtensor.checks.compare.closeness import Distance
from nbtensor.checks.compare.differences import FORWARD_MODE_FAILED, NOT_KEPT, SKETCHED, Difference, Outcome
from nbtensor.common.elements import dense, ordered
from nbtensor.common.words import capitalised, counted, first_few, number_text, shorten
from nbtensor.recording import Op, Source
from nbtensor.reports.gradcheck import heat_map, picture_size
from nbtensor.reports.table import Cell, TableReport

_HEADINGS = ("what", "name", "op", "line", "elements", "largest", "relative")
_FIRST_ROWS, _LAST_ROWS = 12, 4
#: A bar spans this many powers of ten, up to a relative difference of 1.
_DECADES = 8


def summarize(outcome: Outcome) -> TableReport:
    found, notes = outcome.differences, list(_notes(outcome))
    if not found:
        return TableReport(not outcome.unchecked, *_agreement(outcome), notes=notes)
    hidden = len(found) - _FIRST_ROWS - _LAST_ROWS
    rows = list(map(_row, found if hidden < 2 else found[:_FIRST_ROWS] + found[-_LAST_ROWS:]))
    if hidden >= 2:
        rows.insert(_FIRST_ROWS, [Cell(f"… {hidden:,} more …", "note")])
    first = found[0]
    headline = f"The tapes first differ at {_subject(first)}"
    return TableReport(False, headline, _detail(first), _HEADINGS, rows, notes, _quotes(first))


def pictures(difference: Difference | None) -> dict[str, Any] | None:
    """Both tensors and their difference, with all leading axes down the page."""
    if difference is None or difference.distance is None or not (difference.a and difference.b):
        return None
    index, values = difference.pass_index, (difference.a, difference.b)
    if difference.kind == "tangent":
        sides = [value.tangent for value in values]
    else:
        sides = [value.data if index is None else value.gradients[index].total for value in values]
    matrices = [_matrix(side) for side in sides if side is not None and side.numel() > 1]
    if len(matrices) < 2:
        return None
    with np.errstate(all="ignore"):
        same = (matrices[0] == matrices[1]) | (np.isnan(matrices[0]) & np.isnan(matrices[1]))
        gap = np.where(same, 0, matrices[1] - matrices[0])
    shared, own = (max(abs(m[np.isfinite(m)]).max(initial=0) for m in group) for group in (matrices, [gap]))
    panels = ("a", matrices[0], shared), ("b", matrices[1], shared), ("b − a", gap, own)
    return {
        "name": _subject(difference),
        "panels": [
            (title, heat_map(matrix, limit), number_text(limit, 3)) for title, matrix, limit in panels
        ],
        **picture_size(gap),
    }


def _matrix(tensor: Tensor) -> Any:
    return ordered(dense(tensor)).cpu().double().reshape(-1, tensor.shape[-1]).numpy()


def _agreement(outcome: Outcome) -> tuple[str, str]:
    counts = [counted(outcome.values, "value"), counted(outcome.gradients, "gradient")]
    counts += [counted(outcome.tangents, "tangent")] if outcome.tangents else []
    compared = f"{', '.join(counts[:-1])} and {counts[-1]}"
    if outcome.unchecked:
        return "The tapes could not be compared in full", "What they hold shows no difference."
    if (furthest := outcome.furthest_apart) is None or furthest.relative is None:
        are_equal = "match" if outcome.rounded else "are equal"
        return "The tapes agree", f"{compared} {are_equal}."
    return "The tapes agree", (
        f"{compared} are within tolerance. The furthest apart is {_subject(furthest)}, "
        f"with a relative difference of {number_text(furthest.relative, 2)}."
    )


def _subject(difference: Difference) -> str:
    name = shorten(difference.name, 60)
    later = f" in backward pass {difference.pass_index + 1}" if difference.pass_index else ""
    return f"the {difference.kind} of {name}{later}" if difference.kind in ("gradient", "tangent") else name


def _detail(difference: Difference) -> str:
    apart, value = difference.distance, difference.a
    if apart is None or value is None:
        return capitalised(difference.detail) + "."
    ours, theirs = _distinct_numbers(apart)
    sides = f"{ours} in a, and {theirs} in b"
    if apart.statistic:
        return f"Its {apart.statistic} is {sides}."
    if value.shape.numel() == 1:
        return f"It is {sides}."
    differ = f"{apart.count:,} of {value.shape.numel():,} elements differ{'s' * (apart.count == 1)}"
    return f"{differ}. At {list(apart.index)} it is {sides}."


def _distinct_numbers(apart: Distance) -> list[str]:
    """Both numbers, with enough digits to look different."""
    for digits in 4, 8, 17:
        texts = [number_text(side + 0.0, digits) for side in apart.numbers]
        if texts[0] != texts[1]:
            return texts
    return list(map(str, apart.numbers))


def _quotes(difference: Difference) -> list[tuple[str, str]]:
    """The code behind the difference: once, or from each tape where it is not the same."""
    ops: list[Op | None] = [difference.op]
    a, b = difference.a, difference.b
    if difference.kind != "gradient" and a and b and a.op and b.op:
        ops = [a.op, b.op]
    quoted = [(op, op.source) for op in ops if op and op.source and op.source.text]
    if len({source.text for _, source in quoted}) == 2:
        return [(f"{tape}, {_place(*pair)}", _code(pair[1])) for tape, pair in zip("ab", quoted, strict=True)]
    if not quoted:
        return []
    op, source = quoted[0]
    role = "sent by " if difference.kind == "gradient" else "first used on " if _is_input(difference) else ""
    outer = [
        (f"called from line {s.line}", _code(s)) for s in op.callers[-1:] if s.file != source.file and s.text
    ]
    return [(role + _place(op, source), _code(source)), *outer]


def _place(op: Op, source: Source) -> str:
    elsewhere = op.callers and op.callers[-1].file != source.file and not PurePath(source.file).stem.isdigit()
    file = f" of {PurePath(source.file).name}" if elsewhere else ""
    return f"line {source.line}{file}" + (f", in {op.module}" if op.module else "")


def _is_input(difference: Difference) -> bool:
    return difference.a is not None and difference.a.op is None


def _code(source: Source) -> str:
    return shorten(" ".join(source.text.split()), 120)


def _row(difference: Difference) -> list[Cell]:
    op, apart, value = difference.op, difference.distance, difference.a
    made_by = op.name if op else ""
    if value is not None and difference.kind != "gradient" and _is_input(difference):
        made_by = value.kind
    place = [
        Cell(difference.kind + (f" {difference.pass_index + 1}" if difference.pass_index else ""), "note"),
        Cell(shorten(difference.name, 40), "name"),
        Cell(made_by, "code"),
        Cell(str(difference.source.line) if difference.source else "", "number"),
    ]
    if apart is None or value is None:
        return [*place, Cell(shorten(difference.detail), "fault")]
    return [
        *place,
        Cell("by statistics" if apart.statistic else f"{apart.count:,} of {value.shape.numel():,}", "number"),
        Cell(number_text(apart.largest, 3), "number"),
        Cell(number_text(apart.relative, 2), "number", _bar_length(apart.relative)),
    ]


def _bar_length(relative: float) -> float:
    return min(1, max(0.02, 1 + math.log10(max(relative, 10**-_DECADES)) / _DECADES))


def _notes(outcome: Outcome) -> Iterator[str]:
    if kinds := Counter(difference.kind for difference in outcome.differences):
        yield "Differences: " + ", ".join(f"{count:,} of {kind}" for kind, count in kinds.items()) + "."
    if outcome.casts:
        casts = counted(outcome.casts, "cast, transfer or copy", "casts, transfers or copies")
        yield f"Passed over: {casts}."
    if outcome.cut:
        tapes = "Both tapes" if len(outcome.cut) == 2 else f"Tape {outcome.cut}"
        yield f"{tapes} stopped recording at max_ops, so what came later was not compared. Raise max_ops."
    if any(pair.detail == FORWARD_MODE_FAILED for pair in outcome.unchecked):
        yield "Forward mode failed on a tape, so no tangents were compared. Its jvp raises the cause."
    if names := [_subject(pair) for pair in outcome.unchecked if pair.detail == SKETCHED]:
        yield (
            f"Past max_bytes, so compared by statistics alone: {first_few(names)}. "
            "Raise max_bytes to compare their elements."
        )
    if names := [_subject(pair) for pair in outcome.unchecked if pair.detail == NOT_KEPT]:
        yield f"Not compared, since their numbers were not kept: {first_few(names)}."

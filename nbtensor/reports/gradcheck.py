"""A gradient check as text and as HTML."""

import math
from collections import Counter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from nbtensor.checks.gradcheck.verdicts import PASSING, VERDICTS, Array, Block, Comparison, Entry, Verdict
from nbtensor.common.assets import template
from nbtensor.common.data_urls import png_url
from nbtensor.common.words import number_text, shape_text

_HEADLINES: dict[Verdict, str] = {
    "agrees": "Gradients agree",
    "kink": "Gradients agree, with a kink",
    "jump": "Gradients agree, with a jump",
    "unresolved": "Cannot tell",
    "undefined": "No gradient to check",
    "wrong": "Wrong gradient",
    "missing": "Missing gradient",
}
_COUNTED: dict[Verdict, str] = {"agrees": "agree", "kink": "at a kink", "jump": "at a jump"}
#: The viewer's hues for gradients. Magnitude is shown by opacity, so one picture suits both themes.
_NEGATIVE, _POSITIVE, _NOT_FINITE = (124, 82, 214), (234, 108, 10), (255, 214, 0)
_MARKS = {"fault": (226, 44, 88, 255), "corner": (8, 150, 140, 255), "": (0, 0, 0, 0)}
_TABLE_ROWS, _TABLE_COLUMNS, _PICTURE_SIDE, _MAX_DRAWN = 12, 6, 100, 24


def text(comparison: Comparison) -> str:
    table = [(block.name, _shape(block), _counts_text(block)) for block in comparison.blocks]
    names, shapes = (max(len(row[at]) for row in table) for at in (0, 1))
    lines = [f"  {name:<{names}}  {shape:<{shapes}}  {tally}" for name, shape, tally in table]
    headline = f"{_headline(comparison.worst)}. {_detail(comparison.worst)}"
    return "\n".join([headline, *lines, *comparison.notes])


def html(comparison: Comparison) -> str:
    worst = comparison.worst
    drawn = [worst, *(block for block in comparison.blocks if block is not worst)][:_MAX_DRAWN]
    sections = [
        {
            "name": block.name,
            "shape": _shape(block),
            "tally": _counts_text(block),
            "mark": _mark(block.worst.verdict) if block.proportional else "fault",
            "open": block is worst or len(comparison.blocks) <= 2,
            **(_figures(block, comparison.rows) if any(block is other for other in drawn) else {}),
        }
        for block in comparison.blocks
    ]
    return template("reports", "gradcheck.html").render(
        ok=worst.ok,
        headline=_headline(worst),
        detail=_detail(worst),
        sections=sections,
        notes=comparison.notes,
    )


def _ignores_upstream(block: Block) -> bool:
    return not block.proportional and block.worst.verdict in PASSING


def _headline(block: Block) -> str:
    return _HEADLINES["wrong" if _ignores_upstream(block) else block.worst.verdict]


def _detail(block: Block) -> str:
    if _ignores_upstream(block):
        return (
            f"The gradient of {block.name} is right when the gradient from above is 1, but not in proportion "
            "to it. A backward function must multiply by the gradient that it is given."
        )
    entry = block.worst
    slope, (claimed, measured) = f"∂{entry.output}/∂{entry.input}", _distinct_numbers(entry)
    left, right = number_text(entry.left), number_text(entry.right)
    sides = f"{left} on the left and {right} on the right"
    match entry.verdict:
        case "kink":
            return f"{slope} is {sides}. Autograd gives {claimed}, which lies between them."
        case "jump":
            return (
                f"{entry.output} jumps by {number_text(entry.jump)} at {entry.input}, so it has no slope "
                f"there. Beside the jump the slope is {sides}, and autograd gives {claimed}."
            )
        case "unresolved":
            return (
                f"Autograd gives {claimed} for {slope}, but rounding blurs finite differences to "
                f"{measured} ± {entry.error:.2g}. Take any large constant or low-precision step out of fn."
            )
        case "undefined":
            cause = f"has no finite slope along {entry.input}"
            cause = cause if math.isfinite(entry.value) else f"is {number_text(entry.value)}"
            return (
                f"{entry.output} {cause}, and autograd gives {claimed} for {slope}. "
                "Check at a point inside the function's domain."
            )
        case "missing":
            return (
                f"Finite differences give {measured} for {slope}, but autograd has no path from "
                f"{block.name} to that output. Look for detach(), .data, .item(), .numpy(), no_grad "
                "or a backward that returns None."
            )
        case "wrong":
            measured = measured if left == right else sides
            return f"Autograd gives {claimed} for {slope}, but finite differences give {measured}."
    return f"They differ most at {slope}: {claimed} by autograd, {measured} by finite differences."


def _distinct_numbers(entry: Entry) -> tuple[str, str]:
    """Both numbers, with more digits where a wrong one would look the same as the right one."""
    same = number_text(entry.autograd) == number_text(entry.difference)
    digits = 6 if same and entry.verdict == "wrong" else 4
    return number_text(entry.autograd, digits), number_text(entry.difference, digits)


def _shape(block: Block) -> str:
    return f"shape {shape_text(block.shape)}" if block.shape else "scalar"


def _counts_text(block: Block) -> str:
    counts: Counter[Verdict] = block.counts
    parts = [f"{counts[v]:,} {_COUNTED.get(v, v)}" for v in reversed(VERDICTS) if v in counts]
    parts = ["1 agrees" if part == "1 agree" else part for part in parts]
    return ", ".join(parts) + ("" if block.proportional else "; out of proportion to the gradient from above")


def _mark(verdict: Verdict) -> str:
    return "fault" if verdict not in PASSING else "corner" if verdict in ("kink", "jump") else ""


def _figures(block: Block, rows: list[str]) -> dict[str, Any]:
    matrices = {"Autograd": block.autograd, "Finite differences": block.differences}
    both = np.abs([*matrices.values()])
    limit = float(both[np.isfinite(both)].max(initial=0))
    if len(rows) <= _TABLE_ROWS and len(block.columns) <= _TABLE_COLUMNS:
        tables = {title: _table(matrix, block, limit) for title, matrix in matrices.items()}
        return {"tables": tables, "rows": rows, "columns": [index or block.name for index in block.columns]}
    pictures = {title: heat_map(matrix, limit) for title, matrix in matrices.items()}
    if _mark(block.worst.verdict):
        palette = np.array([_MARKS[_mark(verdict)] for verdict in VERDICTS], dtype=np.uint8)
        pictures["Where they differ"] = png_url(Image.fromarray(palette[_shrink(block.verdicts)]))
    return {
        "pictures": pictures,
        **picture_size(block.verdicts),
        "limit": number_text(limit, 3),
        "extent": (len(rows), len(block.columns)),
    }


def heat_map(matrix: Array, limit: float) -> str:
    return png_url(Image.fromarray(_colours(_shrink(matrix), limit)))


def picture_size(matrix: NDArray[Any]) -> dict[str, int]:
    height, width = _shrink(matrix).shape
    cell = min(20, 220 // max(height, width))
    return {"width": max(width * cell, 16), "height": max(height * cell, 16)}


def _table(matrix: Array, block: Block, limit: float) -> list[list[dict[str, str]]]:
    def cell(row: int, column: int) -> dict[str, str]:
        (red, green, blue, alpha), verdict = colours[row, column], VERDICTS[block.verdicts[row, column]]
        colour = f"rgba({red}, {green}, {blue}, {0.4 * alpha / 255:.2f})"
        text = number_text(matrix[row, column])
        return {"text": text, "colour": colour, "verdict": verdict, "mark": _mark(verdict)}

    colours = _colours(matrix, limit)
    return [[cell(row, column) for column in range(matrix.shape[1])] for row in range(len(matrix))]


def _colours(matrix: Array, limit: float) -> NDArray[np.uint8]:
    finite = np.isfinite(matrix)[..., None]
    hues = np.where(finite, np.where(matrix[..., None] < 0, _NEGATIVE, _POSITIVE), _NOT_FINITE)
    strength = np.where(finite, abs(matrix[..., None]) / (limit or 1), 1)
    return np.concatenate([hues, 255 * strength], axis=-1).astype(np.uint8)


def _shrink(matrix: NDArray[Any]) -> NDArray[Any]:
    """Keeps the largest of each patch, so that one bad entry among a million still shows."""
    for _ in range(2):
        patch = math.ceil(len(matrix) / _PICTURE_SIDE)
        patches = np.pad(matrix, ((0, -len(matrix) % patch), (0, 0))).reshape(-1, patch, matrix.shape[1])
        matrix = np.take_along_axis(patches, abs(patches).argmax(axis=1, keepdims=True), axis=1)[:, 0].T
    return matrix

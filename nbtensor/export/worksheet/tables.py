"""A tensor on paper: a grid with its numbers, or an empty one to write in."""

import math
from itertools import product

from torch import Tensor

from nbtensor.common.elements import matrix_shape
from nbtensor.export.blocks import Block, drawn, label, lines_of, stacked
from nbtensor.export.cards import empty_grid
from nbtensor.export.shapes import INK, MUTED, Area, Shape, Text
from nbtensor.export.text_metrics import NUMBER, SMALL, format_number, width_of
from nbtensor.view.numbers import encode_all

#: A cell to write in is about 16 mm by 7 mm.
_BLANK_WIDTH, _BLANK_HEIGHT, _ROW_HEIGHT = 64, 28, 20
#: Cells are made this narrow before a row goes on in a second grid.
_MIN_BLANK_WIDTH = 48
_GIVEN_DIGITS, _TYPED_DIGITS = 4, 6


def given(tensor: Tensor, room: float) -> Block:
    """Numbers to work from: as they were typed if that took few digits, else one more than an answer has."""
    elements = tensor.reshape(-1)
    if not tensor.is_floating_point():
        return numbers(tensor, room, _GIVEN_DIGITS)
    typed = elements.new_tensor([float(f"{number:.{_TYPED_DIGITS}g}") for number in elements.tolist()])
    is_typed = tensor.dtype.itemsize > 2 and typed.equal(elements)
    return numbers(tensor, room, _TYPED_DIGITS if is_typed else _GIVEN_DIGITS)


def numbers(tensor: Tensor, room: float, digits: int = 3) -> Block:
    cells = [format_number(number, digits) for number in encode_all(tensor.reshape(-1))]
    width = max((width_of(cell, NUMBER) for cell in cells), default=0) + 12
    return _grids(tuple(tensor.shape), cells, width, _ROW_HEIGHT, room)


def blanks(shape: tuple[int, ...], room: float) -> Block:
    columns = matrix_shape(shape)[1] or 1
    width = max(_MIN_BLANK_WIDTH, min(_BLANK_WIDTH, room // columns)) if math.prod(shape) > 1 else 100
    return _grids(shape, [""] * math.prod(shape), width, _BLANK_HEIGHT, room)


def _grids(shape: tuple[int, ...], cells: list[str], width: float, height: float, room: float) -> Block:
    """A grid for each matrix of the tensor, or several if it is too wide, each then with its index."""
    if not cells:
        return label("no elements", SMALL, MUTED)
    (rows, columns), across = matrix_shape(shape), max(1, int(room // width))
    grids = []
    for matrix, index in enumerate(product(*map(range, shape[:-2]))):
        for first in range(0, columns, across):
            part = range(first, min(first + across, columns))
            starts = ((matrix * rows + row) * columns for row in range(rows))
            grid = _grid([[cells[start + column] for column in part] for start in starts], width, height)
            where = [*map(str, index), *[":"] * (len(shape) > 1), f"{part.start}:{part.stop}"]
            caption = f"[{', '.join(where if columns > across else where[:-2])}]"
            is_whole = len(cells) == rows * len(part)
            grids.append(grid if is_whole else stacked([grid, label(caption, SMALL, MUTED)], 1))
    return stacked(lines_of(grids, room, 12), 6)


def _grid(rows: list[list[str]], width: float, height: float) -> Block:
    area = Area(0, 0, width * len(rows[0]), height * len(rows))
    shapes: list[Shape] = list(empty_grid(area, len(rows), len(rows[0])))
    for row, cells in enumerate(rows):
        y = (row + 0.5) * height + 4.5
        shapes += (
            Text((at + 1) * width - 6, y, text, NUMBER, INK, "end") for at, text in enumerate(cells) if text
        )
    return drawn(area.width, area.height, shapes, area.height / 2 + 4.5)

"""The tensors of a chain rule's picture, as the viewer draws them."""

import math

from torch import Tensor

from nbtensor.common.elements import grid, matrix_shape, readable, why_unreadable
from nbtensor.view.preview import heat, listed, nonfinite_counts
from nbtensor.view.schema import Json

MAX_CELLS = (32, 64)
MAX_NUMBERS = 128


def as_panel(tensor: Tensor | None, *, digits: int, crop: bool, all_numbers: bool = False) -> Json:
    """A tensor's shape and preview, with `part` saying what is drawn if it is not every element.

    A small tensor is reshaped to a matrix, so that cell i is element i. A large one is pooled or, with
    `crop`, cut down to a corner: pooled cells would not multiply out as an elementwise product says.
    """
    if tensor is None:
        return {"shape": None, "glance": {"missing": "not kept"}}
    if reason := why_unreadable(tensor):
        return {"shape": None, "glance": {"missing": reason}}
    tensor = readable(tensor)
    shape, (rows, columns) = list(tensor.shape), matrix_shape(tensor.shape)
    found = nonfinite_counts(tensor)
    for split in range(0 if tensor.is_sparse else max(1, len(shape)))[::-1]:
        height, width = math.prod(shape[:split]), math.prod(shape[split:])
        if height <= MAX_CELLS[0] and width <= MAX_CELLS[1]:
            matrix = tensor.reshape(height, width).cpu()
            is_listed = all_numbers or matrix.numel() <= MAX_NUMBERS
            return {"shape": shape, "glance": (listed(matrix, digits) if is_listed else heat(matrix)) | found}
    fits = rows <= MAX_CELLS[0] and columns <= MAX_CELLS[1]
    if crop:
        rows, columns = min(rows, MAX_CELLS[0]), min(columns, MAX_CELLS[1])
    drawn = grid(tensor, [0] * (len(shape) - 2), range(rows), range(columns), MAX_CELLS)
    part = "first matrix" if fits else "one corner" if crop else "scaled down"
    if not fits and not crop and math.prod(shape[:-2]) > 1:
        part = "first, scaled down"
    cells = listed(drawn.cells, digits) if all_numbers else heat(drawn.cells)
    return {"shape": shape, "glance": cells | found, "part": part, "block": list(drawn.block)}

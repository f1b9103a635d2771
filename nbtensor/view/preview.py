"""What a node shows of a tensor: its numbers if they are few, and else a thumbnail."""

import base64
import json

import numpy as np
from torch import Tensor

from nbtensor.common.elements import (
    matrix_shape,
    ordered,
    readable,
    stored,
    thumbnail,
    unexpanded,
    why_unreadable,
)
from nbtensor.common.stats import Kept, Sketch
from nbtensor.recording import Value
from nbtensor.recording.lookup import why_missing
from nbtensor.view.elements import Json, encode

MAX_NUMBERS = 36
#: A thumbnail has a byte per cell: 0 to 252 run from -limit to +limit, and these mark the rest.
ZERO, INFINITE, NAN = 126, 254, 255


def preview(tensor: Kept, missing: str = "not kept") -> Json:
    if tensor is None:
        return {"missing": missing}
    if isinstance(tensor, Sketch):
        figures = tensor.stats
        return {**heat(tensor.thumbnail), **_counted(figures.nan, figures.inf)}
    if reason := why_unreadable(tensor):
        return {"missing": reason}
    tensor = readable(tensor)
    if tensor.numel() == 1 or (tensor.numel() <= MAX_NUMBERS and tensor.dim() <= 2):
        rows, columns = matrix_shape(tensor.shape)
        numbers = [encode(number) for number in tensor.flatten().tolist()]
        return {"rows": rows, "columns": columns, "numbers": numbers, **faults(tensor)}
    return {**heat(thumbnail(tensor).cells), **faults(tensor)}


def heat(matrix: Tensor) -> Json:
    """A small matrix, as a byte per cell."""
    cells = ordered(matrix.cpu()).double().numpy()
    finite = np.where(np.isfinite(cells), cells, 0)
    levels = np.rint(finite / (np.abs(finite).max() or 1) * ZERO).astype(np.int16) + ZERO
    levels[np.isinf(cells)], levels[np.isnan(cells)] = INFINITE, NAN
    encoded = base64.b64encode(levels.astype(np.uint8).tobytes()).decode()
    return {"rows": cells.shape[0], "columns": cells.shape[1], "cells": encoded}


def faults(tensor: Tensor) -> Json:
    """Counted over the whole tensor, so that a NaN outside the thumbnail still marks its node."""
    elements = ordered(unexpanded(stored(tensor)))
    if not elements.is_floating_point() or elements.sum().isfinite():
        return {}
    repeats = stored(tensor).numel() // elements.numel()
    return _counted(int(elements.isnan().sum()) * repeats, int(elements.isinf().sum()) * repeats)


def _counted(nan: int, inf: int) -> Json:
    return {fault: count for fault, count in (("nan", nan), ("inf", inf)) if count}


class PreviewTable:
    """The scene's table of glances. Equal ones, such as a gradient and its only contribution, share a row."""

    def __init__(self, traced: bool) -> None:
        self._traced = traced
        self.rows: list[Json] = []
        self._by_content: dict[str, int] = {}
        # The tensor is held so that its id cannot be used again.
        self._by_id: dict[int, tuple[Kept, int]] = {}

    def add(self, tensor: Kept, value: Value) -> int:
        """The row for a tensor that is the value's data, or a derivative of it."""
        if tensor is None:
            return self.add_temporary(None, value)
        if id(tensor) not in self._by_id:
            self._by_id[id(tensor)] = (tensor, self.add_temporary(tensor, value))
        return self._by_id[id(tensor)][1]

    def add_temporary(self, tensor: Kept, value: Value) -> int:
        """Like `add`, without keeping the tensor alive."""
        row = preview(tensor, why_missing(value, self._traced))
        index = self._by_content.setdefault(json.dumps(row), len(self.rows))
        if index == len(self.rows):
            self.rows.append(row)
        return index

"""What a card shows of a tensor: its numbers if they are few, and else a thumbnail."""

import base64

import msgspec
import numpy as np
from torch import Tensor

from nbtensor.common.elements import matrix_shape, ordered, readable, thumbnail, why_unreadable
from nbtensor.common.stats import Kept, Sketch, count_nonfinite
from nbtensor.recording import Value
from nbtensor.recording.graph import is_uninitialised, uninitialised_text
from nbtensor.recording.lookup import why_missing
from nbtensor.view.numbers import encode_all
from nbtensor.view.schema import Preview

MAX_NUMBERS = 36
#: A thumbnail has a byte per cell: 0 to 252 run from -limit to +limit, and these mark the rest.
ZERO, INFINITE, NAN = 126, 254, 255

#: Previews by the `id` of their tensor, which is held too, so that no other gets that `id`.
PreviewCache = dict[int, tuple[Kept, Preview]]


def preview(kept: Kept, missing: str = "not kept") -> Preview:
    if kept is None:
        return {"missing": missing}
    if isinstance(kept, Sketch):
        return heat(kept.thumbnail) | nonfinite_counts(kept)
    if reason := why_unreadable(kept):
        return {"missing": reason}
    tensor = readable(kept)
    if tensor.numel() == 1 or (tensor.numel() <= MAX_NUMBERS and tensor.dim() <= 2):
        return listed(tensor) | nonfinite_counts(tensor)
    return heat(thumbnail(tensor).cells) | nonfinite_counts(tensor)


def listed(matrix: Tensor, digits: int | None = None) -> Preview:
    rows, columns = matrix_shape(matrix.shape)
    return {"rows": rows, "columns": columns, "numbers": encode_all(matrix, digits)}


def heat(matrix: Tensor) -> Preview:
    """A small matrix, as a byte per cell."""
    cells = ordered(matrix.cpu()).double().numpy()
    finite = np.where(np.isfinite(cells), cells, 0)
    levels = np.rint(finite / (np.abs(finite).max() or 1) * ZERO).astype(np.int16) + ZERO
    levels[np.isinf(cells)], levels[np.isnan(cells)] = INFINITE, NAN
    encoded = base64.b64encode(levels.astype(np.uint8).tobytes()).decode()
    return {"rows": cells.shape[0], "columns": cells.shape[1], "cells": encoded}


def nonfinite_counts(kept: Kept) -> Preview:
    """Counted over the whole tensor, so that a NaN outside the thumbnail still marks its card."""
    nan, inf = count_nonfinite(kept)
    return (Preview(nan=nan) if nan else Preview()) | (Preview(inf=inf) if inf else Preview())


class PreviewTable:
    """One scene's previews. Equal ones, such as a gradient and its only contribution, share a row."""

    def __init__(self, cache: PreviewCache, traced: bool) -> None:
        self._cache, self._traced = cache, traced
        self.rows: list[Preview] = []
        self._by_content: dict[bytes, int] = {}

    def add_data(self, value: Value) -> int:
        """The row for a value's own numbers."""
        if is_uninitialised(value):
            return self._row({"missing": uninitialised_text(value)})
        return self.add(value.kept, value)

    def add(self, kept: Kept, value: Value) -> int:
        """The row for a tensor of the recording, such as a derivative of this value."""
        if kept is None:
            return self.add_temporary(None, value)
        if id(kept) not in self._cache:
            self._cache[id(kept)] = kept, preview(kept)
        return self._row(self._cache[id(kept)][1])

    def add_temporary(self, kept: Kept, value: Value) -> int:
        """Like `add`, for a tensor that is not to be kept alive, such as a running sum."""
        return self._row(preview(kept, why_missing(value, self._traced)))

    def _row(self, row: Preview) -> int:
        index = self._by_content.setdefault(msgspec.json.encode(row), len(self.rows))
        if index == len(self.rows):
            self.rows.append(row)
        return index

"""A tape's values as a table."""

from typing import Any

from nbtensor.common.data_frames import data_frame
from nbtensor.common.stats import norm
from nbtensor.common.words import dtype_text
from nbtensor.recording import Recording, Value

_MEASURES = ("norm", "grad_norm")
_COLUMNS = ("name", "op", "module", "kind", "shape", "axes", "dtype", "device", *_MEASURES, "has_grad")


def value_table(recording: Recording) -> Any:
    """Row i is `tape.values[i]`."""
    rows = list(map(_row, recording.values))
    return data_frame(rows, columns=_COLUMNS).astype(dict.fromkeys(_MEASURES, float))


def _row(value: Value) -> tuple[object, ...]:
    op, gradient = value.op, value.gradients[max(value.gradients)].kept if value.gradients else None
    owner = value.name.rpartition(".")[0] if value.kind in ("parameter", "buffer") else op and op.module
    place = value.name, op and op.name, owner or None, value.kind
    form = tuple(value.shape), value.axes, dtype_text(value.dtype), str(value.device)
    return *place, *form, norm(value.kept), norm(gradient), value.has_grad

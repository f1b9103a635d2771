"""One example of a batch, shown as itself. `Example` in extension/src/viewer/why/answer.ts has the fields."""

from collections.abc import Iterator

from torch import Tensor

from nbtensor.axes import axes_of, meaning_of
from nbtensor.axes.batches import batch_parts
from nbtensor.common.elements import dense, why_unreadable
from nbtensor.common.words import shorten
from nbtensor.recording import Recording, Value
from nbtensor.view.numbers import encode_all
from nbtensor.view.requests import tensor_for
from nbtensor.view.schema import Json

_MAX_INPUTS, _MAX_NUMBERS, _MAX_TOKENS = 3, 6, 64


def example(recording: Recording, identity: int, row: int) -> Json:
    """Its first image or text, its label, and its rows of the small tensors that the batch starts from."""
    found: Json = {"inputs": []}
    for value, axis, is_start in _with_batch(recording, identity):
        meaning, kept = meaning_of(value), value.kept
        if (labels := meaning.labels[axis]) and labels.by is None:
            found.setdefault("label", shorten(labels.rows[0][row]))
        is_small = value.shape.numel() <= _MAX_NUMBERS * value.shape[axis]
        if meaning.is_image or meaning.text_axis() not in (None, axis):
            if not found.keys() & {"image", "tokens"}:
                layout = [*meaning.layout[:axis], row, *meaning.layout[axis + 1 :]]
                request = {"value": value.index, "of": "data", "layout": layout}
                found |= _picture(tensor_for(recording, request))
        elif is_start and is_small and isinstance(kept, Tensor) and not why_unreadable(kept):
            found["inputs"].append([shorten(value.name), encode_all(dense(kept).select(axis, row))])
    return found | {"inputs": found["inputs"][:_MAX_INPUTS]}


def _picture(detail: Json) -> Json:
    if "image" in detail:
        return {"image": detail["image"]["files"][0]}
    if "text" not in detail:
        return {}
    tokens = detail["text"]["tokens"]
    return {"tokens": tokens if len(tokens) <= _MAX_TOKENS else [*tokens[:_MAX_TOKENS], "…"]}


def _with_batch(recording: Recording, identity: int) -> Iterator[tuple[Value, int, bool]]:
    """Each value that has the batch as a whole axis, that axis, and whether none of its inputs had it."""
    axes, seen = axes_of(recording, recording.declarations), set[Value]()
    for value in recording.values:
        for part in batch_parts(axes, value)[:1]:
            if part.identity == identity:
                if part.size == value.shape[part.axis]:
                    yield value, part.axis, not value.op or seen.isdisjoint(value.op.inputs)
                seen.add(value)

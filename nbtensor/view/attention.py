"""The attentions of a tape, for the viewer's Attention tab."""

from torch import Tensor

from nbtensor.axes import Meaning, axes_of, meaning_of_attention
from nbtensor.common.words import shorten
from nbtensor.explain.attention_weights import attention_ops, attention_weights, count_weights
from nbtensor.recording import Op, Recording
from nbtensor.view import schema

_MAX_LISTED = 100
#: Fused attention never held its weights, which merely looking at a tape must not run out of memory for.
_MAX_WEIGHTS = 50_000_000


def list_attention(recording: Recording) -> list[schema.Attention]:
    """The newest, if there are very many."""
    return [
        {"op": op.index, "value": op.outputs[0].index, "name": shorten(op.module or op.outputs[0].name)}
        for op in attention_ops(recording)[-_MAX_LISTED:]
    ]


def weights_at(recording: Recording, op: Op) -> tuple[Tensor, Meaning]:
    """The newest answer is kept, since the next request is most likely for another of its heads."""
    if count_weights(op) > _MAX_WEIGHTS:
        raise ValueError("These weights are too large to work out here. Use tape.attention().")
    newest = recording.cached(_newest)
    if op.index not in newest:
        found = attention_weights(recording, op, axes_of(recording, recording.declarations).roles)
        newest.clear()
        newest[op.index] = found.weights, meaning_of_attention(found.weights.shape, found.query, found.key)
    return newest[op.index]


def _newest(_: Recording) -> dict[int, tuple[Tensor, Meaning]]:
    return {}

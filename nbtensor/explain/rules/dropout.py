"""Dropout, whose slope is the mask that it drew."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nbtensor.explain.notation import count_in_words
from nbtensor.explain.registry import Worked, elementwise
from nbtensor.recording import Op

SCALED = r"\frac{\mathbf{1}[\text{kept}]}{1 - {p}}"
KEPT = "1 / (1 - {p}) where {x} was kept ({kept}) and 0 where it was dropped"
SWITCHED_OFF = Worked(1, latex="1", text="1, since {op} was switched off and left {x} as it was")
ALL_DROPPED = Worked(0, latex="0", text="0, since all of {x} was dropped")


def redraw(op: Op, like: Tensor, p: float) -> Tensor | None:
    """Draw the op's mask again, from a private generator in the recorded state.

    Other devices fuse the draw into a kernel of their own, which takes no generator.
    """
    if op.random_state is None or op.outputs[0].device.type != "cpu":
        return None
    generator = torch.Generator().set_state(op.random_state)
    return torch.empty_like(like).bernoulli_(1 - p, generator=generator).bool()


def _dropped(x: Tensor, y: Tensor, op: Op, p: float, training: bool, shared: Sequence[int]) -> Worked | None:
    """The elements along the `shared` axes are kept or dropped together."""
    if not training or p == 0:
        return SWITCHED_OFF
    if p == 1:
        return ALL_DROPPED
    # The result shows the mask, except where the input was 0 or would be NaN either way.
    known = (x != 0) & x.isfinite()
    kept = known & (y != 0)
    for axis in shared:
        kept, known = kept.any(axis, keepdim=True), known.any(axis, keepdim=True)
    if not known.all():
        drawn = redraw(op, x.new_empty(kept.shape) if shared else x, p)
        if drawn is None or (drawn != kept)[known].any():
            return None
        kept = drawn
    return Worked(kept.to(x.dtype) / (1 - p), {"kept": count_in_words(kept.expand(x.shape))})


@elementwise("dropout", latex=SCALED, text=KEPT)
def dropout(
    x: Tensor, y: Tensor, op: Op, p: float = 0.5, training: bool = True, *, train: bool = True
) -> Worked | None:
    return _dropped(x, y, op, p, training and train, shared=())


@elementwise("dropout1d dropout2d dropout3d", latex=SCALED, text=KEPT)
def channel_dropout(x: Tensor, y: Tensor, op: Op, p: float = 0.5, training: bool = True) -> Worked | None:
    # dropout2d alone never takes its input for an unbatched one.
    batched = op.name == "dropout2d" or x.ndim == {"dropout1d": 3, "dropout3d": 5}[op.name]
    return _dropped(x, y, op, p, training, shared=range(1 + batched, x.ndim))

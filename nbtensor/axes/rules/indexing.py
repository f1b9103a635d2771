"""Ops that pick positions along an axis."""

import operator
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from nbtensor.axes.call import Call, rule
from nbtensor.axes.facts import Axis, Follows, Selected, SideBySide, Taken
from nbtensor.recording import Value
from nbtensor.recording.op_facts import CASTS, named

_KEEP_ORDER = CASTS | named("unsqueeze view reshape")


@rule("getitem")
def getitem(call: Call) -> None:
    _index(call, call.op.args[1], call.y)


@rule("setitem")
def setitem(call: Call) -> None:
    """Where whole axes are assigned, they are the assigned tensor's too."""
    items, assigned = _items(call.op.args[1], len(call.x)), call.axes(call.op.args[2])
    pairs = {}
    if all(isinstance(item, slice | Integral) for item in items):
        kept = [at for at, item in enumerate(items) if isinstance(item, slice)]
        pairs = dict(zip(kept[::-1], assigned[::-1], strict=False))
    shared = [
        ([before, pairs[at]] if at in pairs and items[at] == slice(None) else [before], after)
        for at, (before, after) in enumerate(zip(call.x, call.y, strict=True))
    ]
    for inputs, after in shared:
        call.same(inputs, [after])
    call.found.append(SideBySide(shared))


@rule("select")
def select(call: Call) -> None:
    _index(call, (*[slice(None)] * call.dim(1), call.argument(2, "index")), call.y)


@rule("index_select")
def index_select(call: Call) -> None:
    if call.x:
        dim = call.dim(1)
        call.others([dim])
        _look_up(call, [([call.x[dim]], call.argument(2, "index"))], call.y[dim : dim + 1])


@rule("narrow")
def narrow(call: Call) -> None:
    dim, start = call.dim(1), call.argument(2, "start")
    positions = range(call.sizes[call.x[dim]])[start:] if isinstance(start, int) else None
    call.others([dim])
    call.take(call.x[dim], call.y[dim], positions and positions[: call.sizes[call.y[dim]]])


@rule("gather take_along_dim")
def gather(call: Call) -> None:
    is_gather = call.op.name == "gather"
    index = call.axes(call.argument(2, "index") if is_gather else call.argument(1, "indices"))
    if len(index) != len(call.x) or call.argument(1 if is_gather else 2, "dim") is None:
        return
    dim = call.dim(1 if is_gather else 2)
    for at, (source, target) in enumerate(zip(call.x, call.y, strict=True)):
        if at != dim and call.sizes[source] == call.sizes[target]:
            call.same([source, index[at]], [target])
        else:
            call.found.append(Taken(source, target, None))
            call.same([index[at]], [target])


def _is_mask(item: Any) -> bool:
    if isinstance(item, Value | torch.Tensor):
        return item.dtype in (torch.bool, torch.uint8)
    return isinstance(item, bool | list | np.ndarray) and np.asarray(item).dtype == bool


def _rank(item: Any) -> int:
    return len(item.shape) if isinstance(item, Value | torch.Tensor) else np.ndim(item)


def _width(item: Any) -> int:
    """How many axes an item of an index applies to."""
    return 0 if item is None or item is ... else _rank(item) if _is_mask(item) else 1


def _items(index: Any, rank: int) -> list[Any]:
    """The index, with a slice for each axis that it leaves out."""
    items = list(index) if isinstance(index, tuple) else [index]
    at = next((at for at, item in enumerate(items) if item is ...), len(items))
    return [*items[:at], *[slice(None)] * (rank - sum(map(_width, items))), *items[at + 1 :]]


def _index(call: Call, index: Any, result: Sequence[Axis]) -> None:
    if isinstance(index, list) and not all(isinstance(item, Integral) for item in index):
        return  # torch may read it as a tuple
    rest, selected = list(call.x), []
    # An entry for each item but the integers, which torch applies first.
    entries: list[tuple[list[Axis], Any]] = []
    for item in _items(index, len(rest)):
        axes, rest = rest[: _width(item)], rest[_width(item) :]
        if item is None or isinstance(item, slice) or _rank(item) or _is_mask(item):
            entries.append((axes, item))
        elif isinstance(item, Integral):
            selected.append(Selected(axes[0], operator.index(item) % call.sizes[axes[0]], result))
    places = [at for at, (_, item) in enumerate(entries) if not (item is None or isinstance(item, slice))]
    plain = [entry for at, entry in enumerate(entries) if at not in places]
    # The axes of index tensors take their place if they are side by side, and else come first.
    start = places[0] if places and places[-1] - places[0] < len(places) else 0
    end = start + len(result) - len(plain)
    for (axes, item), target in zip(plain, [*result[:start], *result[end:]], strict=True):
        if item is not None:
            is_known = not any(isinstance(bound, Value) for bound in (item.start, item.stop, item.step))
            call.take(axes[0], target, range(call.sizes[axes[0]])[item] if is_known else None)
    if places:
        _look_up(call, [entries[at] for at in places], result[start:end])
    call.found += selected


def _look_up(call: Call, lookups: list[tuple[list[Axis], Any]], result: Sequence[Axis]) -> None:
    """`result` has the axes that lists, masks and tensors of positions give, when applied to their axes."""
    sources, item = lookups[0]
    is_alone = len(lookups) == len(sources) == len(result) == 1
    if is_alone and _is_mask(item):
        call.same([sources[0], *call.axes(item)])
        return call.take(sources[0], result[0])
    if is_alone and isinstance(item, list | range | np.ndarray):
        return call.take(sources[0], result[0], [int(at) % call.sizes[sources[0]] for at in item].__getitem__)
    lined_up = []
    for sources, item in lookups:
        own = call.axes(item)
        if _is_mask(item):
            call.broadcast([sources, own])
        else:
            lined_up.append(own)
        if own and _counts_to(item, call.sizes[sources[0]]):
            lined_up.append([sources[0] if call.sizes[axis] > 1 or len(own) == 1 else axis for axis in own])
        else:
            call.found += (Taken(source, target, None) for source in sources for target in result)
    if is_alone:
        call.found.append(Follows(result[0], sources[0], weakly=True))
    return call.broadcast(lined_up, result)


def _counts_to(index: Value, size: int) -> bool:
    """Whether it is `arange(size)`, perhaps with axes of size 1, which picks every position in order."""
    if not index.shape.numel() == max(index.shape) == size:
        return False
    for _ in range(4):
        if (op := index.op) is None or op.name == "arange":
            return op is not None and op.args in ((size,), (0, size)) and "step" not in op.kwargs
        adds_axes = op.name == "getitem" and all(
            item in (None, slice(None)) for item in _items(op.args[1], 1)
        )
        if not (op.name in _KEEP_ORDER or adds_axes or (op.name == "add" and op.args[1:] == (0,))):
            break
        index = op.inputs[0]
    return False

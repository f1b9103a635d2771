"""Ops that move, merge, split, repeat or join axes."""

import math
import operator
from collections.abc import Sequence
from functools import partial

from nbtensor.axes.call import Call, rule
from nbtensor.axes.facts import (
    Axis,
    Concatenated,
    Follows,
    LeadingOne,
    Regrouped,
    Selected,
    SideBySide,
    aligned,
)
from nbtensor.recording import Value


def _reorder(call: Call, order: Sequence[int]) -> None:
    call.broadcast([[call.x[at] for at in order if call.x]], call.y)


def _without(axes: Sequence[Axis], *dims: int) -> list[Axis]:
    return [axis for at, axis in enumerate(axes) if at not in dims]


def _listed(call: Call, keyword: str) -> Sequence[int]:
    """Numbers that may be given as one list, or one by one."""
    given = call.op.args[1:] or (call.op.kwargs[keyword],)
    return given[0] if isinstance(given[0], Sequence) else given


@rule("t T H")
def reverse(call: Call) -> None:
    _reorder(call, range(len(call.x))[::-1])


@rule("transpose swapaxes swapdims mT mH adjoint")
def transpose(call: Call) -> None:
    given = (call.argument(1, "dim0", -2), call.argument(2, "dim1", -1))
    a, b = call.dims(given)
    _reorder(call, [{a: b, b: a}.get(at, at) for at in range(len(call.x))])


@rule("permute")
def permute(call: Call) -> None:
    _reorder(call, call.dims(_listed(call, "dims")))


@rule("movedim moveaxis")
def movedim(call: Call) -> None:
    sources = call.dims(call.argument(1, "source"))
    moved = dict(zip(call.dims(call.argument(2, "destination")), sources, strict=True))
    rest = (at for at in range(len(call.x)) if at not in sources)
    _reorder(call, [moved[at] if at in moved else next(rest) for at in range(len(call.x))])


@rule("unsqueeze")
def unsqueeze(call: Call) -> None:
    dim = call.dim(1, rank=len(call.y))
    call.broadcast([call.x], _without(call.y, dim))


@rule("squeeze")
def squeeze(call: Call) -> None:
    dims = call.dims(call.op.args[1:] if call.op.args[2:] else call.argument(1, "dim", range(len(call.x))))
    gone = [axis for at, axis in enumerate(call.x) if at in dims and call.sizes[axis] == 1]
    call.broadcast([[axis for axis in call.x if axis not in gone]], call.y)
    call.found += (Selected(axis, 0, call.y) for axis in gone)


@rule("view view_as reshape reshape_as flatten unflatten ravel atleast_1d atleast_2d atleast_3d")
def reshape(call: Call) -> None:
    """Elements keep their order, so the sizes say which axes were merged or split."""
    sizes, before, after = call.sizes, call.op.inputs[0], call.op.outputs[0]
    if len(call.op.inputs) > 1 and call.op.name.startswith("atleast"):
        return
    if not before.shape.numel() or before.dtype.itemsize != after.dtype.itemsize:
        return
    x, y = ([axis for axis in axes if sizes[axis] != 1] for axes in (call.x, call.y))
    for left, right in aligned([sizes[axis] for axis in x], [sizes[axis] for axis in y]):
        if len(x[left]) == len(y[right]) == 1:
            call.same(x[left], y[right])
        else:
            call.found.append(Regrouped(x[left], y[right]))
    old, new = _ones(call, call.x), _ones(call, call.y)
    dropped = []
    for place in sorted(old.keys() | new.keys()):
        was, now = old.get(place, []), new.get(place, [])
        # Where the counts differ it is unknown which is which, except that a batch of one stays in front.
        paired = len(was) if len(was) == len(now) else int(place == 1 and bool(was and now))
        call.broadcast([was[:paired]], now[:paired])
        dropped += was[paired:]
        if place == 1 and x and not paired:
            call.found.append(LeadingOne(now[0], y[0], True) if now else LeadingOne(was[0], x[0], False))
    call.found += (Selected(axis, 0, call.y) for axis in dropped)


def _ones(call: Call, axes: Sequence[Axis]) -> dict[int, list[Axis]]:
    """The axes of size 1, by the product of the sizes before them."""
    found: dict[int, list[Axis]] = {}
    for at, axis in enumerate(axes):
        if call.sizes[axis] == 1:
            found.setdefault(math.prod(call.sizes[other] for other in axes[:at]), []).append(axis)
    return found


@rule("expand expand_as broadcast_to")
def expand(call: Call) -> None:
    like = [call.axes(value) for value in call.op.inputs[1:] if call.op.name == "expand_as"]
    call.broadcast([call.x, *like], call.y)


@rule("repeat tile")
def repeat(call: Call) -> None:
    for source, target in zip(call.x[::-1], call.y[::-1], strict=False):
        if call.sizes[source] in (1, call.sizes[target]):
            call.same([source], [target])
        else:
            call.resize(source, target, partial(_wrapped, call.sizes[source], 0))


@rule("repeat_interleave")
def repeat_interleave(call: Call) -> None:
    if call.argument(2, "dim") is not None:
        dim, times = call.dim(2), call.argument(1, "repeats")
        call.others([dim])
        call.resize(call.x[dim], call.y[dim], (lambda at: at // times) if isinstance(times, int) else None)


@rule("flip fliplr flipud")
def flip(call: Call) -> None:
    dims = {"fliplr": [1], "flipud": [0]}.get(call.op.name)
    if dims is None:
        dims = [0] if "__reversed__" in call.op.function else call.dims(_listed(call, "dims"))
    call.others(dims)
    for dim in dims if call.x else ():
        call.resize(call.x[dim], call.y[dim], range(call.sizes[call.x[dim]])[::-1])


@rule("roll")
def roll(call: Call) -> None:
    shifts, given = call.argument(1, "shifts"), call.argument(2, "dims")
    if given in (None, (), []):  # elements move from the end of one row to the start of the next
        for source, target in zip(call.x, call.y, strict=True):
            call.resize(source, target)
        return
    moves = list(zip(call.dims(given), shifts if isinstance(shifts, Sequence) else [shifts], strict=True))
    call.others(dim for dim, _ in moves)
    for dim in dict(moves):
        size, shift = call.sizes[call.x[dim]], sum(operator.index(by) for at, by in moves if at == dim)
        call.resize(call.x[dim], call.y[dim], partial(_wrapped, size, shift))


@rule("pad constant_pad_nd")
def pad(call: Call) -> None:
    widths = call.argument(1, "pad")
    padded = {len(call.x) - 1 - at // 2: widths[at] for at in range(0, len(widths), 2)}
    call.others(padded)
    for dim, before in padded.items():
        size = call.sizes[call.x[dim]]
        is_unchanged = not before and size == call.sizes[call.y[dim]]
        origin = range(size) if is_unchanged else partial(_padded, size, operator.index(before))
        call.resize(call.x[dim], call.y[dim], origin)


def _wrapped(size: int, shift: int, at: int) -> int:
    return (at - shift) % size


def _padded(size: int, before: int, at: int) -> int | None:
    return at - before if 0 <= at - before < size else None


def _tensors(call: Call) -> list[Sequence[Axis]]:
    return [call.axes(value) for value in call.argument(0, "tensors") if isinstance(value, Value)]


def _side_by_side(call: Call, pieces: Sequence[Sequence[Axis]], result: Sequence[Axis]) -> None:
    call.broadcast(pieces, result)
    call.found.append(SideBySide(list(zip(zip(*pieces, strict=True), result, strict=True))))


@rule("cat concat concatenate hstack vstack")
def cat(call: Call) -> None:
    rank = len(call.y)
    dim = call.dim(1, default=int(call.op.name == "hstack" and rank > 1), rank=rank)
    # `cat` skips a tensor of shape (0,), such as an empty cache, whatever the others' rank.
    given = [axes for axes in _tensors(call) if [call.sizes[axis] for axis in axes] != [0]]
    if not given or any(len(axes) != rank for axes in given):
        return
    _side_by_side(call, [_without(axes, dim) for axes in given], _without(call.y, dim))
    pieces = [axes[dim] for axes in given if call.sizes[axes[dim]]]
    if len(pieces) == 1:
        call.same(pieces, [call.y[dim]])
    elif pieces:
        call.found.append(Concatenated(pieces, call.y[dim]))
        call.found += (Follows(piece, call.y[dim], weakly=True) for piece in pieces)


@rule("stack")
def stack(call: Call) -> None:
    dim = call.dim(1, default=0, rank=len(call.y))
    _side_by_side(call, _tensors(call), _without(call.y, dim))


@rule("split split_with_sizes chunk tensor_split")
def split(call: Call) -> None:
    dim, start = call.dim(2, default=0), 0
    call.others([dim])
    # The pieces of `tensor_split` may overlap.
    in_order = sum(call.sizes[result[dim]] for result in call.results) == call.sizes[call.x[dim]]
    for result in call.results:
        end = start + call.sizes[result[dim]]
        call.take(call.x[dim], result[dim], range(start, end) if in_order else None)
        start = end


@rule("unbind")
def unbind(call: Call) -> None:
    dim = call.dim(1, default=0)
    call.broadcast([_without(call.x, dim)], *call.results)
    call.found += (Selected(call.x[dim], at, result) for at, result in enumerate(call.results))


@rule("diagonal")
def diagonal(call: Call) -> None:
    dims = call.dim(2, "dim1", 0), call.dim(3, "dim2", 1)
    call.broadcast([_without(call.x, *dims)], call.y[:-1])
    call.found += (Follows(call.y[-1], call.x[dim]) for dim in dims)

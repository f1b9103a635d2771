"""Convolution, pooling, embeddings, norms and recurrent layers, which know what their axes are."""

from collections.abc import Sequence

from nbtensor.axes.call import Call, rule
from nbtensor.axes.facts import Axis, Claim
from nbtensor.recording import Value

_SPATIAL = {1: ("time",), 2: ("height", "width"), 3: ("depth", "height", "width")}
_POOLS = "max_pool avg_pool lp_pool adaptive_max_pool adaptive_avg_pool fractional_max_pool max_unpool"


def _in_each_rank(names: str, endings: Sequence[str] = ("",)) -> list[str]:
    return [f"{name}{rank}d{ending}" for name in names.split() for rank in _SPATIAL for ending in endings]


def _spatial_rank(call: Call) -> int:
    return int(call.op.name.removesuffix("_with_indices")[-2])


def _slide(call: Call, rank: int) -> None:
    """A window slides along the last axes. If one keeps its size, each window is centred on its position."""
    for result in call.results:
        for source, target in zip(call.x[-rank:], result[-rank:], strict=True):
            size = call.sizes[source]
            call.resize(source, target, range(size) if size == call.sizes[target] else None)


def _name_image(call: Call, axes: Sequence[Axis]) -> None:
    call.name(axes, "batch", "channel", *_SPATIAL[len(axes) - 2])


@rule(_in_each_rank("conv conv_transpose"), layer=True)
def convolution(call: Call) -> None:
    rank, made = _spatial_rank(call), int("transpose" in call.op.name)
    weight, bias = call.weight(call.argument(1, "weight"), made), call.weight(call.argument(2, "bias"), 0)
    taken, given = call.x[-rank - 1], call.y[-rank - 1]
    call.broadcast([call.x[: -rank - 1]], call.y[: -rank - 1])
    _slide(call, rank)
    # With groups, one axis of the weight has only a group's channels.
    call.same(axis for axis in (taken, weight[1 - made]) if call.sizes[axis] == call.sizes[taken])
    call.same((axis for axis in (weight[made], *bias) if call.sizes[axis] == call.sizes[given]), [given])
    call.name(call.x[: -rank - 1], "batch")
    call.name([taken, given, *weight[:2]], "channel")
    call.name([*call.x[-rank:], *call.y[-rank:], *weight[2:]], *_SPATIAL[rank])


@rule(_in_each_rank(_POOLS, ("", "_with_indices")))
def pooling(call: Call) -> None:
    rank = _spatial_rank(call)
    call.others(range(len(call.x))[-rank:])
    _slide(call, rank)
    if rank > 1 and len(call.x) == rank + 2:  # anything may be pooled in one dimension, features too
        _name_image(call, call.x)


@rule("interpolate upsample")
def interpolate(call: Call) -> None:
    call.others(range(2, len(call.x)))
    _slide(call, len(call.x) - 2)
    if len(call.x) > 3:
        _name_image(call, call.x)


@rule("pixel_shuffle pixel_unshuffle")
def pixel_shuffle(call: Call) -> None:
    call.broadcast([call.x[:-3]], call.y[:-3])
    call.name([*call.x[-3:], *call.y[-3:]], "channel", "height", "width")


@rule("grid_sample")
def grid_sample(call: Call) -> None:
    grid = call.axes(call.argument(1, "grid"))
    call.same([call.x[0], grid[0]], call.y[:1])
    call.broadcast([[call.x[1], *grid[1:-1]]], call.y[1:])
    _name_image(call, call.x)
    _name_image(call, call.y)


@rule("embedding", layer=True)
def embedding(call: Call) -> None:
    ids, table = call.op.inputs[:2]
    if ids.dtype.is_floating_point:  # `torch.embedding` takes the table first
        ids, table = table, ids
    weight = call.weight(table, 1)
    call.broadcast([[*call.axes(ids), weight[1]]], call.y)
    call.name(weight, "entry", "feature")
    call.guess("ids", call.axes(ids) if len(ids.shape) == 2 else ())


@rule("embedding_bag", layer=True)
def embedding_bag(call: Call) -> None:
    weight = call.weight(call.argument(1, "weight"), 1)
    call.broadcast([[*call.x[:-1], weight[1]]], call.y)
    call.name(weight, "entry", "feature")
    call.guess("ids", call.x if len(call.x) == 2 else ())
    call.guess("rows", call.y[:1])


@rule("batch_norm instance_norm group_norm", layer=True)
def channel_norm(call: Call) -> None:
    call.others([])
    if len(call.x) > 1:
        call.same([call.x[1], *(axis for value in call.op.inputs[1:] for axis in call.weight(value))])
        call.name(call.x[1:2], "feature" if len(call.x) == 2 else "channel")
        call.guess("rows", call.x[:1])
    if len(call.x) in (4, 5) and call.op.name != "group_norm":
        _name_image(call, call.x)


@rule("layer_norm rms_norm", layer=True)
def layer_norm(call: Call) -> None:
    call.broadcast([call.x, *map(call.weight, call.op.inputs[1:])], call.y)
    shape = call.argument(1, "normalized_shape")
    if isinstance(shape, int) or len(shape) == 1:
        call.name(call.x[-1:], "feature")


def _states(call: Call, given: Value | Sequence[Value]) -> list[Sequence[Axis]]:
    return [call.axes(state) for state in ([given] if isinstance(given, Value) else given)]


def _recurrent_weights(call: Call, weights: Sequence[Value | None]) -> None:
    call.same([call.x[-1], call.weight(weights[0])[1]])
    call.name([call.y[-1], *(axis for weight in weights for axis in call.weight(weight))], "feature")


@rule("lstm gru rnn_tanh rnn_relu", layer=True)
def recurrent(call: Call) -> None:
    is_packed = len(call.x) == 2
    given, weights = call.op.args[1 + is_packed : 3 + is_packed]
    states, finals = _states(call, given), call.results[1:]
    for state, final in zip(states, finals, strict=True):
        call.broadcast([state[::2]], final[::2])
        call.name(final, "layer", "batch", "feature")
    _recurrent_weights(call, weights)
    first, last = [state[1] for state in states], [final[1] for final in finals]
    if is_packed:
        call.same(call.x[:1], call.y[:1])
        call.same(first, last)
        return
    time = int(bool(call.argument(8, "batch_first")))
    call.same([call.x[time]], [call.y[time]])
    call.same([call.x[1 - time], *first], [call.y[1 - time], *last])
    call.found.append(Claim(call.x[time], "time", call.x[1 - time]))


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell", layer=True)
def recurrent_cell(call: Call) -> None:
    states = _states(call, call.op.args[1])
    call.same([call.x[0], *(state[0] for state in states)], (result[0] for result in call.results))
    call.same((state[1] for state in states), (result[1] for result in call.results))
    _recurrent_weights(call, call.op.args[2:])
    call.guess("rows", call.x[:1])


@rule("_pack_padded_sequence")
def pack(call: Call) -> None:
    time = int(bool(call.argument(2, "batch_first")))
    call.broadcast([call.x[2:]], call.y[1:])
    call.found += Claim(call.x[time], "time", call.x[1 - time]), Claim(call.x[1 - time], "batch")


@rule("_pad_packed_sequence")
def pad_packed(call: Call) -> None:
    time = int(bool(call.argument(2, "batch_first")))
    call.broadcast([call.x[1:]], call.y[2:])
    call.found += Claim(call.y[time], "time", call.y[1 - time]), Claim(call.y[1 - time], "batch")

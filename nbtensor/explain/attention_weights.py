"""The weights of one attention, however it was computed."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from nbtensor.common.nests import map_leaves
from nbtensor.common.torch_state import unobserved
from nbtensor.common.words import first_few
from nbtensor.explain.evaluation import plain_arithmetic
from nbtensor.explain.rules.attention import attention
from nbtensor.recording import Group, Op, Recording, Value
from nbtensor.recording.attention import written_attention
from nbtensor.recording.op_facts import argument, enclosing

#: For an axis of a value, the name and size of each axis that was merged into it: `Axes.roles`.
Roles = Callable[[Value, int], Sequence[tuple[str | None, int]]]

_FUSED, _MULTI_HEAD = "scaled_dot_product_attention", "multi_head_attention_forward"


@dataclass(frozen=True, eq=False)
class AttentionWeights:
    """`weights` is [batch, head, query, key], before any dropout. A missing batch or head has size 1."""

    op: Op
    weights: Tensor
    #: A value and an axis of it that runs over the queries, whose labels apply; and likewise for the keys.
    query: tuple[Value, int]
    key: tuple[Value, int]


def attention_ops(recording: Recording, group: Group | None = None) -> list[Op]:
    """Each attention in the recording or in one group: its fused call, or its softmax."""
    written = recording.cached(written_attention)
    return [
        op
        for op in recording.ops
        if op in written or (op.name in (_FUSED, _MULTI_HEAD) and op.kind == "torch" and op.outputs)
        if group is None or group in enclosing(op)
    ]


def count_weights(op: Op) -> int:
    """How many weights one of `attention_ops` has, without computing them."""
    result = op.outputs[0]
    if op.name == _MULTI_HEAD:
        return int(result.shape[:-1].numel() * op.args[1].shape[0] * argument(op, 4, "num_heads"))
    if op.name == _FUSED:
        return int(result.shape[:-1].numel() * argument(op, 1, "key").shape[-2])
    return result.shape.numel()


def attention_weights(recording: Recording, where: Op | Group, roles: Roles) -> AttentionWeights:
    """The weights at one of `attention_ops`, or of the only attention in a module's call."""
    op = _only_attention(recording, where)
    with unobserved(), plain_arithmetic(op):
        if op.name == _MULTI_HEAD:
            return AttentionWeights(op, _of_multi_head(op), (op.args[0], 0), (op.args[1], 0))
        result = op.outputs[0]
        if op.name == _FUSED:
            weights, leading = _of_fused(op), list(range(len(result.shape) - 2))
            query, key = argument(op, 0, "query"), argument(op, 1, "key")
            sides = (query, len(query.shape) - 2), (key, len(key.shape) - 2)
        else:
            found = recording.cached(written_attention)[op]
            weights = _numbers(result).movedim((found.query, found.key), (-2, -1)).clone()
            leading = [at for at in range(weights.ndim) if at not in (found.query, found.key)]
            sides = (result, found.query), (result, found.key)
        weights = weights.expand(*(result.shape[at] for at in leading), -1, -1)
        return AttentionWeights(op, _by_head(weights, [roles(result, at) for at in leading]), *sides)


def _only_attention(recording: Recording, where: Op | Group) -> Op:
    if isinstance(where, Group):
        found = attention_ops(recording, where)
    else:
        found = [op for op in attention_ops(recording) if op is where]
    if len(found) == 1:
        return found[0]
    if found:
        places = first_few([op.module if op.module != where.name else op.outputs[0].name for op in found])
        raise ValueError(f"{where.name} computes attention {len(found)} times. Choose one of them: {places}.")
    modules = list(dict.fromkeys(op.module or op.outputs[0].name for op in attention_ops(recording)))
    advice = (
        f"This tape has attention at {first_few(modules)}." if modules else "Nor does the rest of this tape."
    )
    raise ValueError(
        f"{where.name} computes no attention: no {_FUSED}, and no softmax between two products. {advice}"
    )


def _numbers(value: Value) -> Tensor:
    if value.data is None:
        raise ValueError(
            f"The attention weights need the numbers of {value.name}, which the tape did not keep. "
            "Record with a larger max_bytes."
        )
    return value.data


def _widened(value: Value) -> Tensor:
    """Fused kernels take the softmax in single precision at least."""
    data = _numbers(value)
    return data.to(torch.promote_types(data.dtype, torch.float32)) if data.is_floating_point() else data


def _of_fused(op: Op) -> Tensor:
    query, key = _widened(argument(op, 0, "query")), _widened(argument(op, 1, "key"))
    mask = map_leaves(argument(op, 3, "attn_mask"), Value, _widened)
    options = {name: op.kwargs[name] for name in ("scale", "enable_gqa") if name in op.kwargs}
    # The weights do not depend on the values, which the tape need not have kept.
    call = attention(op, query, key, key, mask, 0, argument(op, 5, "is_causal", False), **options)
    assert call is not None  # only dropout can be beyond it
    return call.weights


def _of_multi_head(op: Op) -> Tensor:
    args, kwargs = map_leaves((op.args, op.kwargs), Value, _widened)
    arguments = inspect.signature(F.multi_head_attention_forward).bind(*args, **kwargs).arguments
    arguments.update(training=False, need_weights=True, average_attn_weights=False)
    weights = F.multi_head_attention_forward(**arguments)[1]
    assert weights is not None
    return weights if weights.ndim == 4 else weights[None]


def _by_head(weights: Tensor, leading: list[Sequence[tuple[str | None, int]]]) -> Tensor:
    """Sort the leading axes, some of which may be merged, into one of heads and one of all the rest."""
    factors = [(name, size, at) for at, merged in enumerate(leading) for name, size in merged]
    heads = [nth for nth, (name, _, _) in enumerate(factors) if name == "head"]
    if not heads:
        heads = [nth for nth, (name, _, at) in enumerate(factors) if at > 0 and name != "batch"]
    rest = [nth for nth in range(len(factors)) if nth not in heads]
    batch, head = (math.prod(factors[nth][1] for nth in side) for side in (rest, heads))
    split = weights.reshape(*(size for _, size, _ in factors), *weights.shape[-2:])
    return split.permute(*rest, *heads, -2, -1).reshape(batch, head, *weights.shape[-2:])

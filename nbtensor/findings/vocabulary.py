"""What kinds of op there are, and how to walk from one to the next."""

from collections.abc import Iterable, Mapping
from typing import Any

from nbtensor.recording import Group, Op, Source, Value


def named(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Ops whose result has the numbers of their first argument, rearranged or picked out.
MOVES = named("""
    view reshape flatten unflatten squeeze unsqueeze contiguous clone to float double half bfloat16 type
    type_as view_as reshape_as expand expand_as cpu cuda getitem permute transpose t T mT movedim swapaxes
    ravel narrow select unbind split chunk backward_hook
""")
_LINEAR = MOVES | named("add sub subtract rsub neg sum mean nansum nanmean stack cat gather masked_select")
_SHAPED_BY_SECOND = named("type_as view_as reshape_as expand_as to")
_OVERWRITES = named("copy_ zero_ fill_ uniform_ normal_ kaiming_uniform_ constant_ bernoulli_ exponential_")
_OTHER_LOSSES = named("""
    cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div cosine_similarity
    pairwise_distance triplet_margin_with_distance_loss
""")


def base_name(op: Op) -> str:
    """One name for an op and its in-place form."""
    return op.name.removesuffix("_")


def is_loss(op: Op) -> bool:
    return op.kind == "torch" and (op.name.endswith("_loss") or op.name in _OTHER_LOSSES)


def operands(op: Op) -> list[Value]:
    """The inputs whose numbers, and not just their shape or dtype, the result depends on."""
    if op.name in _SHAPED_BY_SECOND:
        return op.inputs[:1]
    shaped = op.name in _OVERWRITES or op.name.endswith("_like") or op.name.startswith("new_")
    return op.inputs[1:] if shaped else op.inputs


def differentiable(op: Op) -> list[Value]:
    return [op.inputs[at] for at in op.differentiable]


def argument(op: Op, position: int, keyword: str, default: Any = None) -> Any:
    return op.args[position] if position < len(op.args) else op.kwargs.get(keyword, default)


def is_linear(op: Op) -> bool:
    """Whether the op only adds its differentiable inputs up, with constant weights."""
    if base_name(op) == "mul":
        return len(op.differentiable) == 1
    if base_name(op) == "div":
        return op.differentiable == {0} and argument(op, 0, "input") is op.inputs[0]
    return base_name(op) in _LINEAR


def is_variable(value: Value) -> bool:
    return value.requires_grad and value.kind in ("parameter", "leaf")


def is_scratch(value: Value) -> bool:
    """A leaf that each call of a model makes anew, as many an RNN does its first state, cannot learn."""
    return value.kind == "leaf" and value.op is not None and bool(value.op.module) and not operands(value.op)


def line_of(source: Source | None) -> tuple[str, int] | None:
    return (source.file, source.line) if source else None


def enclosing(op: Op) -> list[Group]:
    """The groups around an op, innermost first."""
    groups, group = [], op.group
    while group is not None:
        groups.append(group)
        group = group.parent
    return groups


def chain(start: Value, onward: Mapping[Value, Value]) -> list[Value]:
    values = [start]
    while values[-1] in onward:
        values.append(onward[values[-1]])
    return values


def with_ops(values: Iterable[Value]) -> list[Op | Value]:
    """Values in the order they were made, with the op that made each from the one before."""
    path: list[Op | Value] = []
    for value in values:
        path += [value.op, value] if path and value.op else [value]
    return path

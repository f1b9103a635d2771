"""What torch's ops do, by their names on a tape. A fact that only one analysis needs stays there."""

from typing import Any

import torch

from nbtensor.recording.graph import Group, Op, Value

#: The most rows or columns of a Jacobian that is worked out for one op. A larger one is unreadable.
MAX_JACOBIAN_SIDE = 64


def named(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Where the result shares the first argument's memory, it shows only that argument's elements.
VIEWS = named("""
    T mT H mH real imag data view view_as reshape reshape_as flatten unflatten squeeze unsqueeze t transpose
    permute movedim swapaxes expand expand_as broadcast_to getitem select narrow split split_with_sizes chunk
    unbind detach diagonal
""")
#: The result has the first argument's numbers and shape, perhaps in another dtype, device or layout.
CASTS = named("to type type_as float double half bfloat16 cpu cuda pin_memory contiguous clone")
#: The result has the first argument's numbers, perhaps rearranged or picked out, and passes gradients back.
MOVES = (VIEWS - named("H mH real imag data detach")) | CASTS | named("ravel backward_hook")
#: The result may be on another device than the first argument.
TRANSFERS = named("to cpu cuda xpu type type_as as_tensor asarray tensor")
#: The result does not require grad, whatever the op is given.
DETACHES = named("detach data Parameter set_data")
#: The result holds whatever its memory held before.
UNINITIALISED = named("empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
#: Each element of the result is a sum of input elements, with constant weights.
_LINEAR = MOVES | named("add sub subtract rsub neg sum mean nansum nanmean stack cat gather masked_select")
#: Only the shape or dtype of the second argument counts.
_SHAPED_BY_SECOND = named("type_as view_as reshape_as expand_as to")
#: The first argument is written to without being read.
OVERWRITES = named("""
    copy_ zero_ fill_ uniform_ normal_ kaiming_uniform_ constant_ bernoulli_ exponential_ random_ cauchy_
    geometric_ log_normal_
""")
#: Losses whose names do not end in `_loss`.
_OTHER_LOSSES = named("""
    cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div cosine_similarity
    pairwise_distance triplet_margin_with_distance_loss
""")


def base_name(op: Op) -> str:
    """One name for an op and its in-place form."""
    return op.name.removesuffix("_")


def argument(op: Op, position: int, keyword: str, default: Any = None) -> Any:
    return op.args[position] if position < len(op.args) else op.kwargs.get(keyword, default)


def operands(op: Op) -> list[Value]:
    """The inputs whose numbers, and not just their shape or dtype, the result depends on."""
    if op.name in _SHAPED_BY_SECOND:
        return op.inputs[:1]
    shaped = op.name in OVERWRITES or op.name.endswith("_like") or op.name.startswith("new_")
    return op.inputs[1:] if shaped else op.inputs


def differentiable(op: Op) -> list[Value]:
    """The inputs to which autograd can send a gradient."""
    return [op.inputs[at] for at in op.differentiable]


def is_loss(op: Op) -> bool:
    return op.kind == "torch" and (op.name.endswith("_loss") or op.name in _OTHER_LOSSES)


def is_linear(op: Op) -> bool:
    """Whether the op only adds its differentiable inputs up, with constant weights."""
    if base_name(op) == "mul":
        return len(op.differentiable) == 1
    if base_name(op) == "div":
        return op.differentiable == {0} and argument(op, 0, "input") is op.inputs[0]
    return base_name(op) in _LINEAR


def leaves_uninitialised(name: str, args: tuple[Any, ...]) -> bool:
    if name == "new":  # it takes either a shape or the numbers themselves
        return all(isinstance(arg, int | torch.Size) for arg in args[1:])
    return name in UNINITIALISED


def runs_users_code(op: Op) -> bool:
    """Whether running the op, or its backward, may call the user's own code."""
    return op.kind in ("custom", "opaque") or op.overridden or op.name in ("apply_", "map_")


def float_results(op: Op) -> list[Value]:
    """The real floating tensors that the op returned, and not others that it wrote to."""
    returned = (value for value in op.outputs if value is op.outputs[0] or value.previous is None)
    return [value for value in returned if value.dtype.is_floating_point]


def enclosing(op: Op) -> list[Group]:
    """The groups around an op, innermost first."""
    groups, group = [], op.group
    while group is not None:
        groups.append(group)
        group = group.parent
    return groups


def is_recomputed(op: Op | None) -> bool:
    """Whether the op is part of a reentrant checkpoint's second run, inside a backward pass."""
    return op is not None and any(group.kind == "recompute" for group in enclosing(op))

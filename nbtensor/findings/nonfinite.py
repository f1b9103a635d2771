"""Tells the op that makes a NaN or an infinity from those that write a mask, or only pass one on."""

import math
from collections.abc import Container, Iterable

import numpy as np
import torch

from nbtensor.common.nests import leaves
from nbtensor.common.stats import Kept, count_nonfinite
from nbtensor.findings import measures
from nbtensor.recording import Op, Recording, Step, Value
from nbtensor.recording.op_facts import (
    CASTS,
    MOVES,
    base_name,
    is_loss,
    leaves_uninitialised,
    named,
    operands,
)

#: The note on the tape of a live session that is paused, or was closed, after such a step.
STOPPED_AT_NON_FINITE = "The program was stopped after a step that made a NaN or an infinity."

_INFINITE, _NAN = 1, 2
#: They turn -∞ into a finite number, so a mask in their argument explains no infinity in their result.
_EXPONENTIALS = named("exp exp2 expm1")
#: Each element of the result depends on one element of each operand, and may be infinite where those are not.
_ELEMENTWISE = CASTS | named("""
    add sub subtract rsub mul multiply div divide true_divide reciprocal pow square rsqrt log log2 log10 log1p
    logit sinh cosh addcmul addcdiv
""")
#: They add a product to their first operand, which is often a mask.
_ADD_A_PRODUCT = named("addmm baddbmm")


def severity(tensors: Iterable[Kept]) -> int:
    """2 if any holds a NaN, else 1 if any holds an infinity, else 0."""
    return max(
        (_NAN if nan else _INFINITE if inf else 0 for nan, inf in map(count_nonfinite, tensors)), default=0
    )


def makes_non_finite(step: Step, seen: Container[Value] = ()) -> bool:
    """Whether the step gave a NaN, or an infinity that was no mask, and did not merely pass one on.

    `seen` has values that were made by earlier steps, though no op of this tape made them.
    """
    op = step.op
    if step.pass_index is None:
        return _forward_makes_non_finite(op, seen)
    above, below = (
        [value.gradients[step.pass_index] for value in side if step.pass_index in value.gradients]
        for side in (op.outputs, dict.fromkeys(op.inputs))
    )
    # This op's contributions are the newest. Reading all those of a much-used leaf would slow every step.
    newest = (part for gradient in below for part in gradient.contributions[-len(op.inputs) :])
    received = (gradient.kept for gradient in above if gradient.contributions and not gradient.edited)
    return severity(part.kept for part in newest if part.op is op) > severity(received)


def step_stopped_at(recording: Recording) -> Step | None:
    """The last step, if a live session has stopped there and that step made a NaN or an infinity."""
    # The `finally` blocks of a program that was closed may have added steps since.
    is_noted = STOPPED_AT_NON_FINITE in recording.notes
    return recording.steps[-1] if is_noted and makes_non_finite(recording.steps[-1]) else None


def is_deliberate(origin: Value) -> bool:
    """Whether the program meant the infinities of this value, which no earlier value passed on to it."""
    if measures.has_nan(origin.kept):
        return False
    if origin.op is None or origin.op.name in ("tensor", "as_tensor"):
        return measures.worst_nonfinite(origin.kept)[0] != "∞"
    if _is_given_infinity(origin.op):
        return True
    # The logarithm of a 0/1 mask is another way to write one.
    is_constant_log = base_name(origin.op) == "log" and not origin.requires_grad
    return is_constant_log and measures.is_mask(origin.op.inputs[0].kept)


def adds_infinities(result: Value) -> bool:
    """Whether a result is infinite somewhere that the infinities among its op's operands do not explain."""
    if result.op is None:
        return False
    name, given = base_name(result.op), operands(result.op)
    infinite = [value for value in given if measures.is_nonfinite(value.kept)]
    if not infinite or not count_nonfinite(result.kept)[1]:
        return False
    if name in _EXPONENTIALS:
        return measures.worst_nonfinite(infinite[0].kept)[0] != "∞"
    if name not in _ELEMENTWISE and not (name in _ADD_A_PRODUCT and infinite == given[:1]):
        return False
    if not all(_broadcasts(value.shape, result.shape) for value in infinite):  # as for the base of a view
        return False
    after = measures.real_elements(result.kept)
    before = [found for value in infinite if (found := measures.real_elements(value.kept)) is not None]
    if after is not None and len(before) == len(infinite):
        unexplained = after.isinf()
        for elements in before:
            unexplained &= elements.isfinite().to(unexplained.device)
        return bool(unexplained.any())
    # A sketch has no positions, but its count can be more than the operands account for.
    size = result.shape.numel()
    explained = sum(sum(count_nonfinite(value.kept)) * size // value.shape.numel() for value in infinite)
    return count_nonfinite(result.kept)[1] > explained


def _forward_makes_non_finite(op: Op, seen: Container[Value]) -> bool:
    made = severity(value.kept for value in op.outputs)
    if (
        not made
        or leaves_uninitialised(op.name, op.args)
        or any(value.uninitialised for value in operands(op))
    ):
        return False
    # Bad numbers from outside count as made by the op that uses them, since no earlier step has shown them.
    known = [value for value in op.inputs if value.op is not None or value in seen or is_deliberate(value)]
    passed = severity(value.kept for value in known)
    if made == _NAN or passed == _NAN:
        return made > passed
    if passed:  # an infinite loss is a fault even if a mask led to it, as when a target's class is masked
        return is_loss(op) or any(map(adds_infinities, op.outputs))
    infinite = [value for value in op.outputs if measures.is_nonfinite(value.kept)]
    if base_name(op) == "log":  # numbers that happen to be 0 or 1 are no mask
        return not (all(map(is_deliberate, infinite)) and _was_made_as_mask(op.inputs[0]))
    return not (_is_given_infinity(op) or all(map(is_deliberate, infinite)))


def _is_given_infinity(op: Op) -> bool:
    arguments = op.args, op.kwargs
    numbers = [*leaves(arguments, float), *map(float, leaves(arguments, np.floating))]
    return any(map(math.isinf, numbers))


def _was_made_as_mask(value: Value) -> bool:
    while value.dtype != torch.bool and value.op is not None and base_name(value.op) in MOVES:
        value = value.op.inputs[0]
    return value.dtype == torch.bool or (value.op is not None and base_name(value.op) in ("tril", "triu"))


def _broadcasts(shape: torch.Size, target: torch.Size) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in sizes)

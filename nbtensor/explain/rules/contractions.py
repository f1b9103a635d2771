"""Sums of products over named indices. To differentiate by one factor, swap its indices with the result's."""

import string
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbtensor.explain.explanation import Panel, joined
from nbtensor.explain.registry import Worked, chain_rule
from nbtensor.recording import Op

SWAPPED = (
    "The same contraction with {grad} in the place of {wrt}, whose indices become the result's: {swapped}"
)


@chain_rule("einsum", wrt="operands", text=SWAPPED)
def einsum(grad: Tensor, op: Op, nth: int, equation: str, *operands: Any) -> Worked:
    tensors = list(operands[0] if isinstance(operands[0], list | tuple) else operands)
    spare = [letter for letter in string.ascii_letters if letter not in equation]
    subscripts, result = _explicit(equation, tensors, spare)
    names: list[Any] = [value for at, value in enumerate(op.inputs[: len(tensors)]) if at != nth]
    own, shape = list(subscripts.pop(nth)), tensors.pop(nth).shape
    factors = [(result, grad), *((indices, x.conj()) for indices, x in zip(subscripts, tensors, strict=True))]
    for axis, letter in enumerate(own):
        if letter in own[:axis]:  # a repeated index read a diagonal, and an identity matrix writes one
            own[axis] = spare.pop(0)
            factors.append((letter + own[axis], torch.eye(shape[axis]).to(grad)))
            names.append("identity")
        elif own.count(letter) == 1 and not any(letter in indices for indices, _ in factors):
            factors.append((letter, grad.new_ones(shape[axis])))
            names.append("ones")
    swapped = ",".join(indices for indices, _ in factors) + "->" + "".join(own)
    value = torch.einsum(swapped, *(factor for _, factor in factors))
    others = {f"operand{at}": name for at, name in enumerate(names)}
    labels = ["from above", *(f"{{{key}}}" for key in others)]
    panels = [
        Panel(f"{label} ({indices or 'scalar'})", factor, "local" if at else "upstream")
        for at, (label, (indices, factor)) in enumerate(zip(labels, factors, strict=True))
    ]
    listed = "".join(rf", \conj{{{key}}}" for key in others)
    return Worked(
        value.expand(np.broadcast_shapes(value.shape, shape)),
        {"swapped": f"'{swapped}'", **others},
        r"\operatorname{einsum}\left({swapped}; {grad}" + listed + r"\right)",
        picture=joined(panels, "×"),
    )


def _explicit(equation: str, tensors: list[Tensor], spare: list[str]) -> tuple[list[str], str]:
    """Spell out an equation's ellipses and implied result, with letters taken from `spare`."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    subscripts = left.split(",")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    in_ellipsis = [
        x.ndim - len(indices.replace("...", "")) for indices, x in zip(subscripts, tensors, strict=True)
    ]
    batch = "".join(spare.pop(0) for _ in range(max(in_ellipsis)))
    spelled = [
        s.replace("...", batch[len(batch) - n :]) for s, n in zip(subscripts, in_ellipsis, strict=True)
    ]
    return spelled, result.replace("...", batch)


@chain_rule("tensordot", wrt="pair", text=SWAPPED)
def tensordot(
    grad: Tensor, op: Op, nth: int, *pair: Tensor, dims: int | Sequence[Sequence[int]] = 2
) -> Worked:
    first, second = pair
    summed = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    left, right = string.ascii_lowercase[: first.ndim], list(string.ascii_uppercase[: second.ndim])
    for left_axis, right_axis in zip(*summed, strict=True):
        right[right_axis] = left[left_axis]
    result = [c for c in left if c not in right] + [c for c in right if c not in left]
    return einsum(grad, op, nth, f"{left},{''.join(right)}->{''.join(result)}", *pair)


@chain_rule("inner", wrt="pair", text=SWAPPED)
def inner(grad: Tensor, op: Op, nth: int, *pair: Tensor) -> Worked:
    return tensordot(grad, op, nth, *pair, dims=([-1], [-1]) if all(x.ndim for x in pair) else 0)


@chain_rule("bilinear", wrt="operands", text=SWAPPED)
def bilinear(grad: Tensor, op: Op, nth: int, *operands: Tensor) -> Worked:
    if nth == 3:
        return Worked(grad, latex="{grad}", text="{grad} goes to {wrt} as it is")
    return einsum(grad, op, nth, "...i,...j,oij->...o", *operands[:3])

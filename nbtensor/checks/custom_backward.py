"""Checks a custom function's backward along a few random directions, however many elements it has."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from nbtensor.common.interrupts import context_manager
from nbtensor.common.nests import leaves, map_leaves
from nbtensor.common.torch_state import torch_function_on
from nbtensor.recording import Op, Value
from nbtensor.sandbox.float64 import (
    DoublePrecision,
    double_copy,
    float64_default_device,
    gradient_check_settings,
)

_DIRECTIONS = 3
#: As shares of each element's size. The longer ones serve a function that works in float32 within.
_STEPS = (1e-6, 1e-5, 1e-3, 1e-2)
#: A measured slope is trusted if two steps agree on it to this share.
_STEP_AGREEMENT = 0.005
#: How far the backward may be from a measured slope, as a share of it.
_TOLERANCE = 0.02


@dataclass(frozen=True, slots=True)
class Disagreement:
    """The slope of `op` along one direction of `op.inputs[position]`, by its backward and by differences."""

    op: Op
    position: int
    claimed: float
    measured: float
    ignores_upstream: bool


class _UnmeasurableError(Exception):
    """Finite differences give no slope that can be trusted, so the backward is neither right nor wrong."""


def disagreements(ops: list[Op]) -> tuple[list[Disagreement], list[Op]]:
    """What the check found, and the ops that it was able to judge."""
    # A function that talks to other processes would wait for them for ever.
    if not ops or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return [], []
    found, checked = [], []
    # The viewer's requests are answered with function modes off, and `DoublePrecision` is one.
    with (
        torch_function_on(),
        gradient_check_settings(),
        float64_default_device(),
        warnings.catch_warnings(action="ignore"),
        np.errstate(all="ignore"),
    ):
        mode = DoublePrecision()
        for op in ops:
            try:
                found += _Check(op, mode).run()
            except Exception:  # the user's code may refuse a second run, float64 or a perturbed input
                continue
            checked.append(op)
    return found, checked


class _Check:
    def __init__(self, op: Op, mode: DoublePrecision) -> None:
        self._op, self._mode = op, mode
        self._random = np.random.default_rng(0)
        given = leaves((op.args, op.kwargs), Value)
        self._starts = {value: double_copy(value.data) for value in given if value.data is not None}
        wanted = {op.inputs[at] for at in op.differentiable}
        self._varied = [value for value in self._starts if value in wanted and value.shape.numel()]

    def run(self) -> list[Disagreement]:
        with self._call({}) as (_, outputs):
            results = [output.detach().clone() for output in outputs]
        if self._is_identity(results):
            return []
        if not self._is_repeatable(results):
            raise _UnmeasurableError
        seeds = [self._noise(result) for result in results]
        grads, doubled = self._backward(seeds), self._backward([2 * seed for seed in seeds])
        found, is_whole = [], True
        for value, grad, twice in zip(self._varied, grads, doubled, strict=True):
            is_passed_through = any(_is_passed_through(grad, seed) for seed in seeds)
            try:
                slopes = self._compare(value, grad, seeds)
            except _UnmeasurableError:
                slopes, is_whole = None, is_whole and is_passed_through
            if slopes is not None:
                if slopes[1] == 0 or is_passed_through:
                    return []  # a straight-through estimator, whose gradients are meant to differ
                unscaled = bool(grad.any()) and torch.equal(grad, twice)
                found.append(Disagreement(self._op, self._op.inputs.index(value), *slopes, unscaled))
        if not (found or is_whole):
            raise _UnmeasurableError
        return found

    @context_manager
    def _call(self, moved: dict[Value, Tensor]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Yields the varied inputs, and the results that autograd follows."""
        op = self._op
        assert op.call is not None
        inputs = {value: start.clone() for value, start in (self._starts | moved).items()}
        varied = [inputs[value].requires_grad_() for value in self._varied]
        with self._mode.active(inputs.values()):
            # Clones, because a function may not write to a leaf.
            args, kwargs = map_leaves((op.args, op.kwargs), Value, lambda value: inputs[value].clone())
            outputs = leaves(op.call(*args, **kwargs), Tensor)
            yield varied, [output for output in outputs if output.requires_grad]

    def _backward(self, seeds: list[Tensor]) -> list[Tensor]:
        with self._call({}) as (varied, outputs):
            # Given edges in place of tensors, `grad` leaves our mode on, for the user's backward.
            roots, ends = ([get_gradient_edge(tensor) for tensor in side] for side in (outputs, varied))
            grads = torch.autograd.grad(roots, ends, [seed.clone() for seed in seeds], allow_unused=True)
        pairs = zip(grads, varied, strict=True)
        return [torch.zeros_like(leaf) if grad is None else grad.detach().to_dense() for grad, leaf in pairs]

    def _is_repeatable(self, results: list[Tensor]) -> bool:
        """Whether the results are finite, and the same each time."""
        with self._call({}) as (_, outputs):
            pairs = zip(outputs, results, strict=True)
            return bool(results) and all(
                a.isfinite().all() and torch.allclose(a, b, 1e-9, 0) for a, b in pairs
            )

    def _is_identity(self, results: list[Tensor]) -> bool:
        """Such a function is there only for what its backward does: reverse, scale or clip."""
        starts = [self._starts[value] for value in self._varied]
        return any(start.dtype == results[0].dtype and torch.equal(results[0], start) for start in starts)

    def _compare(self, value: Value, grad: Tensor, seeds: list[Tensor]) -> tuple[float, float] | None:
        """The claimed and the measured slope, if they differ."""
        start = self._starts[value]
        directions = [self._direction(start) for _ in range(_DIRECTIONS)]
        claimed = np.array([_dot(grad, direction) for direction in directions])
        if not np.isfinite(claimed).all():
            raise _UnmeasurableError
        earlier, verdict = None, None
        for step in _STEPS:
            measured = np.array([self._slope(value, step * d, seeds) / step for d in directions])
            size = np.linalg.norm(measured)
            if np.linalg.norm(claimed - measured) <= _TOLERANCE * size + 1e-9 * np.linalg.norm(claimed):
                return None
            is_trusted = earlier is not None and np.linalg.norm(measured - earlier) <= _STEP_AGREEMENT * size
            if is_trusted and verdict is None:
                worst = int(np.argmax(abs(claimed - measured)))
                verdict = float(claimed[worst]), float(measured[worst])
            earlier = measured
        if verdict is None:
            raise _UnmeasurableError
        return verdict

    def _slope(self, value: Value, shift: Tensor, seeds: list[Tensor]) -> float:
        sides = []
        for moved in self._starts[value] + shift, self._starts[value] - shift:
            with self._call({value: moved}) as (_, outputs):
                sides.append([output.detach().clone() for output in outputs])
        return sum(_dot(seed, up - down) for seed, up, down in zip(seeds, *sides, strict=True)) / 2

    def _direction(self, start: Tensor) -> Tensor:
        """It keeps a symmetric matrix so, and leaves zeros, where a kink or a domain's edge often is."""
        direction = self._noise(start)
        is_square = start.dim() > 1 and start.shape[-1] == start.shape[-2]
        if is_square and torch.allclose(start, start.mT, 1e-4, 1e-6):
            direction = direction + direction.mT
        size = start.abs()
        return direction * (size + 0.1 * size.mean()) * (size > 0) if size.any() else direction

    def _noise(self, like: Tensor) -> Tensor:
        """Random numbers that are never near 0. They leave the global generators alone."""
        shape = (*like.shape, 2) if like.is_complex() else like.shape
        numbers = torch.as_tensor(self._random.uniform(0.5, 1.5, shape) * self._random.choice((-1, 1), shape))
        return (torch.view_as_complex(numbers) if like.is_complex() else numbers).to(like.device, like.dtype)


def _dot(left: Tensor, right: Tensor) -> float:
    return float((left.conj() * right).sum().real)


def _is_passed_through(grad: Tensor, seed: Tensor) -> bool:
    """Whether each element that is not 0 equals the seed's, or each equals its negative."""
    if grad.numel() != seed.numel() or not grad.any():
        return False
    ratios = (grad.reshape(-1) / seed.reshape(-1))[grad.reshape(-1) != 0]
    return any(torch.allclose(ratios, torch.full_like(ratios, sign), 1e-6) for sign in (1, -1))

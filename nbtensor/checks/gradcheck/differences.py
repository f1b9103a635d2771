"""Measures a function's Jacobian twice: by autograd, and by finite differences."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from nbtensor.checks.gradcheck import slopes
from nbtensor.checks.gradcheck.flat_function import (
    MAX_NUMBERS,
    FlatFunction,
    Variable,
    python_numbers,
    real_numbers,
    real_numel,
)
from nbtensor.checks.gradcheck.verdicts import Array, Jacobians, Mask
from nbtensor.common.interrupts import context_manager
from nbtensor.common.words import dtype_text
from nbtensor.sandbox.arguments import flatten_arguments
from nbtensor.sandbox.float64 import DoublePrecision, float64_default_device, gradient_check_settings
from nbtensor.sandbox.on_copies import CopySubstitution

_MAX_ENTRIES = 1_000_000


def jacobians(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Jacobians:
    with gradient_check_settings():
        numbers = python_numbers(flatten_arguments(fn, inputs, {})[0])
        _fill_caches(fn, inputs, numbers)
    with gradient_check_settings(), float64_default_device():
        settings = _find_settings(fn, inputs, numbers)
        flat = FlatFunction(fn, inputs, settings, mode := DoublePrecision())
        with _explaining_dtypes(), flat.run() as outputs:
            values = real_numbers(outputs.values())
            _check_size(len(values), sum(real_numel(variable.leaf) for variable in flat.variables))
            autograd, connected = _by_autograd(flat.variables, outputs)
            seed = np.random.default_rng(0).uniform(-2, -0.5, len(values))
            seeded, _ = _backward(flat.variables, list(outputs.values()), seed)
        # The first run has given the function's warnings. A perturbed input may be outside its domain.
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            _check_repeatable(flat, values)
            left, right, error, jump = _by_differences(flat, values, autograd, mode.coarsest)
        starts = {variable.name: variable.start for variable in flat.variables}
        outputs = {name: output.detach() for name, output in outputs.items()}
    notes = _notes(flat, settings, mode)
    return Jacobians(
        starts, outputs, values, autograd, connected, seed, seeded, left, right, error, jump, notes
    )


@context_manager
def _explaining_dtypes() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "double" not in str(error).lower():
            raise
        cause = str(error).strip().splitlines()[-1]
        raise TypeError(
            "fn must be able to run in float64, and part of it cannot: a TorchScript module that it closes "
            f"over, say. Pass such a module as fn or as an input. Torch said: {cause}"
        ) from error


def _fill_caches(fn: Callable[..., Any], inputs: tuple[Any, ...], numbers: list[str]) -> None:
    """Run it once as it is. A global cache that it first filled during the check would stay in float64."""
    for settings in numbers, []:
        if _try_settings(fn, inputs, settings, CopySubstitution) is not None or not settings:
            return


def _find_settings(fn: Callable[..., Any], inputs: tuple[Any, ...], numbers: list[str]) -> list[str]:
    """A Python float is a variable, unless the function treats it as a setting, like dropout's `p`."""
    if not numbers:
        return []
    attempt = partial(_try_settings, fn, inputs, mode=DoublePrecision)
    for settings in [], *([name] for name in numbers), numbers:
        if (unreached := attempt(settings)) is not None:
            return (
                settings + unreached if unreached and attempt(settings + unreached) is not None else settings
            )
    return []


def _try_settings(
    fn: Callable[..., Any], inputs: tuple[Any, ...], settings: list[str], mode: type[CopySubstitution]
) -> list[str] | None:
    """None if the function fails with these settings. Else the floats with a NaN gradient or none.

    If floats are all that there is to check, none is listed.
    """
    try:
        flat = FlatFunction(fn, inputs, settings, mode())
        with warnings.catch_warnings(action="ignore"), flat.run() as outputs:
            tensors = list(outputs.values())
            grads = _gradients(flat.variables, tensors, np.ones(sum(map(real_numel, tensors))))
    except Exception:  # if every choice of settings fails, the check itself raises this again
        return None
    if all(variable.is_python_number for variable in flat.variables):
        return []
    pairs = zip(flat.variables, grads, strict=True)
    return [v.name for v, grad in pairs if v.is_python_number and (grad is None or grad.isnan())]


def _check_size(rows: int, columns: int) -> None:
    if rows > MAX_NUMBERS or rows * columns > _MAX_ENTRIES:
        raise ValueError(
            f"fn returns {rows:,} numbers from {columns:,}, and the limits are {MAX_NUMBERS:,} outputs and "
            f"{_MAX_ENTRIES:,} entries in the Jacobian. Use smaller inputs, or have fn return a loss."
        )


def _check_repeatable(flat: FlatFunction, values: Array) -> None:
    with flat.run() as outputs:
        again = real_numbers(outputs.values())
    # Parallel sums may round differently from run to run.
    slack = 1e-13 * abs(values[np.isfinite(values)]).max(initial=0)
    if again.shape != values.shape or not np.allclose(again, values, rtol=0, atol=slack, equal_nan=True):
        raise ValueError(
            "fn must give the same result for the same inputs, but two calls differed. It keeps state, or "
            "draws from a generator other than torch's or the global ones of NumPy and Python. "
            "Make that state or generator inside fn."
        )


def _by_autograd(variables: list[Variable], outputs: dict[str, Tensor]) -> tuple[Array, Mask]:
    rows = [
        _backward(variables, [output], np.eye(1, real_numel(output), at)[0])
        for output in outputs.values()
        for at in range(real_numel(output))
    ]
    return np.stack([row for row, _ in rows]), np.stack([reached for _, reached in rows])


def _backward(variables: list[Variable], outputs: list[Tensor], seed: Array) -> tuple[Array, Mask]:
    grads = _gradients(variables, outputs, seed)
    sizes = [real_numel(variable.leaf) for variable in variables]
    pairs = zip(grads, sizes, strict=True)
    row = [np.zeros(size) if grad is None else real_numbers([grad.to_dense()]) for grad, size in pairs]
    return np.concatenate(row), np.repeat([grad is not None for grad in grads], sizes)


def _gradients(variables: list[Variable], outputs: list[Tensor], seed: Array) -> list[Tensor | None]:
    roots, seeds = [], []
    for output, part in zip(
        outputs, np.split(seed, np.cumsum([*map(real_numel, outputs)])[:-1]), strict=True
    ):
        if output.requires_grad:
            numbers = torch.tensor(part.view(np.complex128) if output.is_complex() else part)
            roots.append(get_gradient_edge(output))
            seeds.append(numbers.reshape(output.shape).to(output.device, output.dtype))
    if not roots:
        return [None] * len(variables)
    # Given edges in place of tensors, `grad` leaves our mode on, for the user's own backward functions.
    leaves = [get_gradient_edge(variable.leaf) for variable in variables]
    return list(torch.autograd.grad(roots, leaves, seeds, retain_graph=True, allow_unused=True))


def _by_differences(flat: FlatFunction, values: Array, autograd: Array, coarsest: torch.dtype) -> Array:
    def perturbed(variable: Variable, at: int, to: float) -> Array:
        try:
            with flat.run(variable, at, to) as outputs:
                return real_numbers(outputs.values()).reshape(values.shape)
        except Exception:  # outside the function's domain, or its result has another size here
            return np.full_like(values, np.nan)

    epsilon = torch.finfo(coarsest).eps
    places = [(v, at, x) for v in flat.variables for at, x in enumerate(real_numbers([v.start]).tolist())]
    columns = [
        slopes.measure(partial(perturbed, variable, at), x, values, claimed, epsilon)
        for (variable, at, x), claimed in zip(places, autograd.T, strict=True)
    ]
    return np.stack(columns, axis=-1)


def _notes(flat: FlatFunction, settings: list[str], mode: DoublePrecision) -> list[str]:
    notes = [
        f"{name} was passed as a plain number and not checked: fn uses it as a setting." for name in settings
    ]
    if casts := sorted(map(dtype_text, mode.refused)):
        notes.append(f"fn asks for {' and '.join(casts)}, and was given double precision instead.")
    notes += [f"{kind} has no float64, so fn was checked on the CPU." for kind in flat.moved]
    if mode.coarsest != torch.float64:
        coarsest = dtype_text(mode.coarsest)
        notes.append(
            f"Part of fn works in {coarsest} where it cannot be widened, so the check is less exact."
        )
    return notes

"""A function's Jacobian twice over: from autograd, and from running it again on nudged inputs."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from nbtensor.checks.gradcheck import slopes
from nbtensor.checks.gradcheck.flat_function import (
    MAX_ENTRIES,
    MAX_NUMBERS,
    Array,
    FlatFunction,
    Variable,
    count,
    real_numbers,
)
from nbtensor.sandbox.float64 import off_the_record


@dataclass
class Jacobians:
    """Matrices with a row for each real number among the outputs, and a column for each among the inputs."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    values: Array
    autograd: Array
    #: Where autograd has a path from the output to the input.
    connected: NDArray[np.bool_]
    #: One more backward pass, from every output at once: its seed, and the gradient it gave.
    seed: Array
    seeded: Array
    left: Array
    right: Array
    error: Array
    jump: Array
    notes: list[str]


def jacobians(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> Jacobians:
    with off_the_record():
        subject, settings = _prepare(fn, inputs)
        with _explaining_dtypes(), subject.run() as outputs:
            values = real_numbers(outputs.values())
            _check_size(len(values), sum(count(variable.leaf) for variable in subject.variables))
            autograd, connected = _by_autograd(subject.variables, outputs)
            seed = np.random.default_rng(0).uniform(-2, -0.5, len(values))
            seeded, _ = _backward(subject.variables, list(outputs.values()), seed)
        # Whatever the function has to warn of, it has by now. Nudged inputs may leave its domain.
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            _check_repeatable(subject, values)
            left, right, error, jump = _by_differences(subject, values, autograd)
        starts = {variable.name: variable.start for variable in subject.variables}
        outputs = {name: output.detach() for name, output in outputs.items()}
    notes = _notes(subject, settings)
    return Jacobians(
        starts, outputs, values, autograd, connected, seed, seeded, left, right, error, jump, notes
    )


@contextmanager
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


def _prepare(fn: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[FlatFunction, list[str]]:
    """A Python float is a variable, unless the function treats it as a setting, like dropout's `p`."""
    subject = FlatFunction(fn, inputs, settings=())
    numbers = subject.python_numbers
    if not numbers:
        return subject, []
    has_tensors = len(numbers) < len(subject.variables)
    attempt = partial(_try_settings, fn, inputs)
    for settings in [], *([name] for name in numbers), numbers:
        if tried := attempt(settings):
            subject, unreached = tried
            if has_tensors and unreached and (tried := attempt(settings + unreached)):
                return tried[0], settings + unreached
            return subject, settings
    return subject, []


def _try_settings(
    fn: Callable[..., Any], inputs: tuple[Any, ...], settings: list[str]
) -> tuple[FlatFunction, list[str]] | None:
    """If the function runs with these as plain numbers: the other numbers that get no finite gradient."""
    try:
        subject = FlatFunction(fn, inputs, settings)
        with warnings.catch_warnings(action="ignore"), subject.run() as outputs:
            tensors = list(outputs.values())
            grads = _gradients(subject.variables, tensors, np.ones(sum(map(count, tensors))))
    except Exception:  # where no choice runs, the check itself raises this again
        return None
    pairs = zip(subject.variables, grads, strict=True)
    return subject, [v.name for v, grad in pairs if v.is_python_number and (grad is None or grad.isnan())]


def _check_size(rows: int, columns: int) -> None:
    if rows > MAX_NUMBERS or rows * columns > MAX_ENTRIES:
        raise ValueError(
            f"fn returns {rows:,} numbers from {columns:,}, and the limits are {MAX_NUMBERS:,} outputs and "
            f"{MAX_ENTRIES:,} entries in the Jacobian. Use smaller inputs, or have fn return a loss."
        )


def _check_repeatable(subject: FlatFunction, values: Array) -> None:
    with subject.run() as outputs:
        again = real_numbers(outputs.values())
    # Parallel sums may round differently from run to run.
    slack = 1e-13 * abs(values[np.isfinite(values)]).max(initial=0)
    if again.shape != values.shape or not np.allclose(again, values, rtol=0, atol=slack, equal_nan=True):
        raise ValueError(
            "fn must give the same result for the same inputs, but two calls differed. It keeps state, or "
            "draws from a generator other than torch's or the global ones of NumPy and Python. "
            "Make that state or generator inside fn."
        )


def _by_autograd(variables: list[Variable], outputs: dict[str, Tensor]) -> tuple[Array, NDArray[np.bool_]]:
    rows = [
        _backward(variables, [output], np.eye(1, count(output), at)[0])
        for output in outputs.values()
        for at in range(count(output))
    ]
    return np.stack([row for row, _ in rows]), np.stack([reached for _, reached in rows])


def _backward(
    variables: list[Variable], outputs: list[Tensor], seed: Array
) -> tuple[Array, NDArray[np.bool_]]:
    grads = _gradients(variables, outputs, seed)
    sizes = [count(variable.leaf) for variable in variables]
    pairs = zip(grads, sizes, strict=True)
    row = [np.zeros(size) if grad is None else real_numbers([grad.to_dense()]) for grad, size in pairs]
    return np.concatenate(row), np.repeat([grad is not None for grad in grads], sizes)


def _gradients(variables: list[Variable], outputs: list[Tensor], seed: Array) -> list[Tensor | None]:
    roots, seeds = [], []
    for output, part in zip(outputs, np.split(seed, np.cumsum([*map(count, outputs)])[:-1]), strict=True):
        if output.requires_grad:
            numbers = torch.tensor(part.view(np.complex128) if output.is_complex() else part)
            roots.append(get_gradient_edge(output))
            seeds.append(numbers.reshape(output.shape).to(output.device))
    if not roots:
        return [None] * len(variables)
    # Given edges in place of tensors, `grad` leaves our mode on, for the user's own backward functions.
    leaves = [get_gradient_edge(variable.leaf) for variable in variables]
    return list(torch.autograd.grad(roots, leaves, seeds, retain_graph=True, allow_unused=True))


def _by_differences(subject: FlatFunction, values: Array, autograd: Array) -> Array:
    def nudged(variable: Variable, at: int, to: float) -> Array:
        try:
            with subject.run(variable, at, to) as outputs:
                return real_numbers(outputs.values()).reshape(values.shape)
        except Exception:  # outside the function's domain, or its result has another size here
            return np.full_like(values, np.nan)

    epsilon = torch.finfo(subject.mode.coarsest).eps
    places = [(v, at, x) for v in subject.variables for at, x in enumerate(real_numbers([v.start]).tolist())]
    columns = [
        slopes.measure(partial(nudged, variable, at), x, values, claimed, epsilon)
        for (variable, at, x), claimed in zip(places, autograd.T, strict=True)
    ]
    return np.stack(columns, axis=-1)


def _notes(subject: FlatFunction, settings: list[str]) -> list[str]:
    notes = [
        f"{name} was passed as a plain number and not checked: fn uses it as a setting." for name in settings
    ]
    if casts := sorted(str(dtype).removeprefix("torch.") for dtype in subject.mode.refused):
        notes.append(f"fn asks for {' and '.join(casts)}, and was given double precision instead.")
    if subject.mode.coarsest != torch.float64:
        coarsest = str(subject.mode.coarsest).removeprefix("torch.")
        notes.append(
            f"Part of fn works in {coarsest} where it cannot be widened, so the check is less exact."
        )
    return notes

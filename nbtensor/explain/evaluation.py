"""Runs a rule on recorded values, and does what all rules share: conjugates, broadcasting and dtypes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nbtensor.common.nests import leaves, map_leaves
from nbtensor.explain.arguments import Slot, bind, call
from nbtensor.explain.edits import as_seen_by
from nbtensor.explain.registry import Rule, Worked, rules_for
from nbtensor.recording import Op, Value

#: The gradient of each of an op's outputs; None for one that the pass did not reach.
Upstream = Sequence[Tensor | None]


class Declined(Exception):
    """A rule cannot explain a step. The message is the reason, as a clause."""


class ShapeOnly(Tensor):
    """Replaces a value whose numbers were not kept. Many rules need only its shape; the rest are declined."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name not in ("shape", "ndim", "dtype", "numel", "is_complex", "is_floating_point"):
            raise Declined("its rule needs a value that was not kept")
        return super().__torch_function__(func, types, args, kwargs)


@dataclass(frozen=True, eq=False)
class Binding:
    """A rule that fits a call. All inputs share what it works out, since `cat` may have thousands."""

    rule: Rule
    op: Op
    arguments: dict[str, Any]

    @cached_property
    def values(self) -> dict[str, Any]:
        """The arguments, with a value for each tensor."""
        found: dict[str, Any] = map_leaves(self.arguments, Slot, lambda slot: slot.value)
        return found

    @cached_property
    def widen(self) -> Callable[[Tensor], Tensor]:
        return _widener(self.op, copy=not self.rule.built_in)

    def tensors(self) -> tuple[dict[str, Any], list[Tensor]]:
        """The numbers of the arguments and of the outputs. A user's rule gets new copies each time."""
        return self._shared_tensors if self.rule.built_in else self._make_tensors()

    @cached_property
    def _shared_tensors(self) -> tuple[dict[str, Any], list[Tensor]]:
        return self._make_tensors()

    def _make_tensors(self) -> tuple[dict[str, Any], list[Tensor]]:
        def data(value: Value) -> Tensor:
            if (seen := as_seen_by(self.op, value)) is None:
                return torch.empty(value.shape, dtype=value.dtype, device="meta").as_subclass(ShapeOnly)
            return self.widen(seen)

        return map_leaves(self.values, Value, data), [data(value) for value in self.op.outputs]


@dataclass(frozen=True, eq=False)
class Application:
    """A rule that fits a call, and the input to differentiate by: item `nth` of the rule's `wrt`."""

    binding: Binding
    input: Value
    nth: int

    @property
    def rule(self) -> Rule:
        return self.binding.rule

    @property
    def op(self) -> Op:
        return self.binding.op


@dataclass(frozen=True, eq=False)
class Outcome:
    """Each stage of a rule's arithmetic.

    `above` is the gradient from above, `slope` what a slope or gate rule multiplies it by, `product`
    the result before `summed_axes` are summed, and `kinks` a mask of where torch had to choose.
    """

    application: Application
    worked: Worked
    upstream: Upstream
    above: Tensor
    slope: Tensor | None
    product: Tensor
    summed_axes: tuple[int, ...]
    grad: Tensor
    kinks: Tensor | None


def applications(op: Op, position: int) -> Iterator[Application]:
    """The rules whose parameters fit the call, for the input at `position`."""
    return iter(all_applications(op).get(position, ()))


def all_applications(op: Op) -> dict[int, list[Application]]:
    """The same, for every position at once."""
    found: dict[int, list[Application]] = {}
    for rule in rules_for(op):
        if arguments := bind(rule, op):
            binding = Binding(rule, op, arguments)
            for nth, slot in enumerate(leaves(arguments[rule.wrt], Slot)):
                found.setdefault(slot.position, []).append(Application(binding, slot.value, nth))
    return found


def evaluate(application: Application, upstream: Upstream) -> Outcome:
    """Apply a rule to the gradients from above, or raise `Declined`."""
    try:
        return _evaluate(application, upstream)
    except Declined:
        raise
    except Exception as error:
        # Show the error as the reason, so that a faulty rule neither breaks the viewer nor goes unnoticed.
        raise Declined(f"its rule raised {type(error).__name__}: {error}".splitlines()[0]) from error


@contextmanager
def plain_arithmetic(op: Op) -> Iterator[None]:
    """Turn off grad mode and autocast, so that a rule's result does not depend on the caller's modes."""
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for device in {value.data_device.type for value in op.inputs}:
            if torch.amp.is_autocast_available(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _evaluate(application: Application, upstream: Upstream) -> Outcome:
    rule, wrt = application.rule, application.input
    if "grads" not in rule.signature.parameters and any(grad is not None for grad in upstream[1:]):
        raise Declined("its rule covers only its first result")
    arguments = _tensors(application, upstream)
    returned = call(rule.function, rule.signature, arguments)
    if returned is None:
        raise Declined("its rule does not cover these arguments")
    worked = returned if isinstance(returned, Worked) else Worked(returned)
    if not (worked.latex or rule.latex) or not (worked.text or rule.text):
        raise Declined("its rule has no latex or no text")
    above, slope, product = arguments["grad"], None, worked.value
    if rule.form != "product":
        above, slope = _factors(above, worked, wrt.shape)
        product = torch.where(slope, above, 0) if rule.form == "gate" else above * slope
        product = product.expand(np.broadcast_shapes(product.shape, wrt.shape))
    if not isinstance(product, Tensor):
        raise Declined(f"its rule returned a {type(product).__name__}, not a tensor")
    grad = product.sum_to_size(wrt.shape)
    grad = (grad if wrt.dtype.is_complex else grad.real).to(wrt.data_device, wrt.dtype)
    kinks = call(rule.kink[0], rule.kink_signature, arguments) if rule.kink else None
    summed = _broadcast_axes(product.shape, wrt.shape)
    return Outcome(application, worked, upstream, above, slope, product, summed, grad.resolve_conj(), kinks)


def _factors(above: Tensor, worked: Worked, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """The gradient from above and the local slope, ready to be multiplied."""
    if worked.reduced:
        above = above.reshape([1 if axis in worked.reduced else size for axis, size in enumerate(shape)])
    slope = worked.value if isinstance(worked.value, Tensor) else _constant(worked.value, above)
    if worked.averaged != 1:
        slope = slope / worked.averaged
    # Torch conjugates the slope of a complex result. That of a real one, ∂/∂Re + i ∂/∂Im, needs no change.
    return above, slope.conj().resolve_conj() if above.is_complex() else slope


def _broadcast_axes(full: torch.Size, own: torch.Size) -> tuple[int, ...]:
    padded = (1,) * (len(full) - len(own)) + tuple(own)
    return tuple(axis for axis, size in enumerate(full) if size != padded[axis])


def _tensors(application: Application, upstream: Upstream) -> dict[str, Any]:
    """Everything that the rule can ask for, by name."""
    op, parameters = application.op, application.rule.signature.parameters
    widen = application.binding.widen
    grads = [
        widen(torch.zeros(value.shape, dtype=value.dtype, device=value.data_device) if grad is None else grad)
        for value, grad in zip(op.outputs, upstream, strict=True)
    ]
    given, outputs = application.binding.tensors()
    arguments = dict(given)
    for name, item in arguments.items():
        # `2 ** x` has a number where `pow` has a tensor.
        if parameters[name].annotation in (Tensor, "Tensor") and isinstance(item, int | float | complex):
            arguments[name] = _constant(item, grads[0])
    supplied = {"y": outputs[0], "outputs": outputs, "grad": grads[0], "grads": grads}
    return arguments | supplied | {"nth": application.nth, "op": op}


def _constant(number: complex, like: Tensor) -> Tensor:
    dtype = like.dtype.to_complex() if isinstance(number, complex) else like.dtype.to_real()
    return torch.tensor(number, dtype=dtype, device=like.device)


def _widener(op: Op, copy: bool) -> Callable[[Tensor], Tensor]:
    """A function that casts tensors to one precision, float32 at least, as torch's kernels do inside.

    A user's rule gets a `copy`, since it might write to the recorded tensor.
    """
    double = any(value.dtype in (torch.float64, torch.complex128) for value in (*op.inputs, *op.outputs))
    real = torch.float64 if double else torch.float32

    def widen(tensor: Tensor) -> Tensor:
        dtype = real if tensor.is_floating_point() else real.to_complex() if tensor.is_complex() else None
        return tensor.to_dense().to(dtype=dtype, copy=copy)

    return widen

"""Runs one recorded op again, on the replay's tensors."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

from nbtensor.capture import Function, as_one_op, muted
from nbtensor.common.devices import computing_device
from nbtensor.common.elements import is_inexact
from nbtensor.common.nests import leaves, map_leaves
from nbtensor.common.torch_state import generators_in, set_random_state, torch_function_off
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import DETACHES, leaves_uninitialised, runs_users_code
from nbtensor.replay.errors import ReplayError, describe_action
from nbtensor.replay.tensors import ReplayTensors, set_requires_grad
from nbtensor.sandbox.isolation import autocast

_JACOBIANS = ("nbtensor.GradientTape.jacobian", "nbtensor.GradientTape.batch_jacobian")


class Replaced(torch.autograd.Function):
    """New numbers for a result, whose gradient passes straight through."""

    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Callable[[], Tensor]) -> Tensor:
        return new()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def run_op(tensors: ReplayTensors, op: Op) -> list[Tensor]:
    """Returns the new tensors, one for each output that is the first state of its tensor."""
    if not op.inputs and op.kind == "torch" and op.outputs and all(v.data is not None for v in op.outputs):
        # No change can affect a factory, and the default dtype and device may no longer be what they were.
        with torch_function_off():
            return [value.data.clone() for value in op.outputs if value.data is not None]
    given = tensors.inputs_of(op)
    if op.name == "set_data":
        return _set_data(tensors, op, given[0])
    call = partial(_jacobian, op) if op.function in _JACOBIANS else op.call
    if call is None:
        raise ReplayError(f"{describe_action(op)} cannot be run again: the tape did not see inside it.")
    args, kwargs = map_leaves((op.args, op.kwargs), Value, tensors.get)
    if op.name == "deepcopy":
        args = args[0], {}  # the tape does not keep its memo
    if op.kind == "torch" and call in _device_constructors() and kwargs.get("device") is None and op.outputs:
        kwargs["device"] = op.outputs[0].device  # it was the default device then
    with torch_function_off():
        _restore_requires_grad(tensors, op, given)
        if op.random_state is not None:
            args, kwargs = _restore_random_state(op, args, kwargs)
    if op.autocast is None and op.grad_enabled and not runs_users_code(op):
        return _new_tensors(op, given, call(*args, **kwargs))
    with ExitStack() as stack:
        if op.autocast is not None:
            device = computing_device(value.device for value in op.inputs)
            stack.enter_context(autocast(device.type, op.autocast))
        if runs_users_code(op):
            stack.enter_context(tensors.substitution)
        if not op.grad_enabled:
            stack.enter_context(torch.no_grad())
        run = partial(call, *args, **kwargs)
        opaque = Function(op.name, op.function, "opaque") if op.kind == "opaque" else None
        result = as_one_op(opaque, args, kwargs, run) if opaque else run()
    return _new_tensors(op, given, result)


def bind_outputs(tensors: ReplayTensors, op: Op, made: list[Tensor]) -> None:
    """Give the op's output values their tensors, and apply any change to them."""
    fresh = [value for value in op.outputs if value.previous is None]
    for value, tensor in zip(fresh, made, strict=True):
        tensors[value] = tensor
        if leaves_uninitialised(op.name, op.args):
            with torch_function_off():
                kept = value.data if value.shape == tensor.shape else None
                numbers = torch.zeros_like(tensor) if kept is None else kept
            tensors.overwrite(tensor, numbers)
    for value in op.outputs:
        if tensors.find(value) is None:  # a gradient that the op wrote to through an alias
            tensors.get(tensors.program.first[value])
        if value in tensors.changes:
            _replace(tensors, op, value)
    # The outputs that the tape met at once have consecutive indices. It met any other, an alias, later.
    for place, value in enumerate(op.outputs):
        if value.index == op.outputs[0].index + place or value in tensors.changes:
            tensors.mark_ready(value)
        else:
            tensors.postpone(value)


def _restore_requires_grad(tensors: ReplayTensors, op: Op, given: list[Tensor]) -> None:
    """The flag may have changed between ops. A leaf had it on if autograd followed this op back to it."""
    if op.error is not None or not op.grad_enabled or op.function in _JACOBIANS:
        return
    followed = {id(tensors.find(op.inputs[position])) for position in op.differentiable}
    could_follow = op.name not in DETACHES and any(is_inexact(value.dtype) for value in op.outputs)
    for tensor in given:
        if id(tensor) in followed or (could_follow and not op.name.endswith("_like")):
            set_requires_grad(tensor, id(tensor) in followed)


def _restore_random_state(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    assert op.random_state is not None
    clones = {id(generator): generator.clone_state() for generator in generators_in((args, kwargs))}
    set_random_state(op.random_state, list(clones.values()))
    return map_leaves((args, kwargs), torch.Generator, lambda generator: clones[id(generator)])


def _set_data(tensors: ReplayTensors, op: Op, new: Tensor) -> list[Tensor]:
    if op.outputs[0].previous is None:
        return [new.data]
    tensors.get(op.outputs[0].previous).data = new
    return []


def _jacobian(op: Op, target: Tensor, *sources: Tensor) -> list[Tensor]:
    """What `tape.jacobian` or `tape.batch_jacobian` computed. An outer tape has that as one op."""
    batched = op.name == "batch_jacobian"
    with muted(), torch.enable_grad():
        for source, value in zip(sources, op.inputs[1:], strict=False):
            set_requires_grad(source, value.requires_grad)
        elements = target.reshape(-1)
        create = any(value.requires_grad for value in op.outputs)
        found: list[Tensor] = []
        for source in sources:
            rows = [
                torch.autograd.grad(element, source, None, True, create, allow_unused=True)[0]
                for element in (elements if source.requires_grad and target.requires_grad else ())
            ]
            shape = (*target.shape, *source.shape[batched:])
            if rows and rows[0] is not None:
                rows = [row.to_dense() for row in rows]
                if batched:  # each element's gradient by its own row of the source
                    rows = [row[at * len(target) // len(rows)] for at, row in enumerate(rows)]
                found.append(torch.stack(rows).reshape(shape))
            elif len(op.outputs) == len(sources):
                found.append(source.new_zeros(shape))
        return found


def _new_tensors(op: Op, given: list[Tensor], result: Any) -> list[Tensor]:
    wanted = sum(value.previous is None for value in op.outputs)
    returned = list({id(tensor): tensor for tensor in leaves(result, Tensor)}.values())
    old = set(map(id, given))
    made = [tensor for tensor in returned if id(tensor) not in old]
    if len(made) == wanted or op.error is not None:
        return made
    if len(returned) == wanted:  # as `contiguous` does, when it finds nothing to do
        return [tensor.clone() if id(tensor) in old else tensor for tensor in returned]
    raise ReplayError(
        f"{describe_action(op)} now gives {len(made)} tensors where it gave {wanted}, "
        "so the code after it would not run the same ops. Run the code again on these numbers."
    )


def _replace(tensors: ReplayTensors, op: Op, value: Value) -> None:
    """Give a result new numbers. Where the op's backward may read the old ones, use a new tensor."""
    tensor = tensors[value]
    with torch_function_off():
        numbers = tensors.new_numbers(value)
        connected = bool(op.differentiable) and tensor.grad_fn is not None
        is_saved = any(saved.value in op.outputs for saved in op.saved)
        if value.previous is not None and not (connected and is_saved):
            tensors.overwrite(tensor, numbers)
            return
        if value.previous is not None and len(op.outputs) > 1:
            raise ReplayError(
                f"{value.name} cannot be replaced: {describe_action(op)} wrote it into shared memory, "
                "and needs it for its backward."
            )
        own = torch.empty_like(tensor).copy_(numbers) if tensor.layout is torch.strided else numbers.clone()
    tensors[value] = Replaced.apply(tensor, lambda: own) if connected else own

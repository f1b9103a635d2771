"""Runs one recorded op again, on the replay's tensors."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nbtensor.capture import Function, as_one_op, muted
from nbtensor.common.nests import leaves, map_leaves
from nbtensor.common.torch_state import torch_function_off
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import leaves_uninitialised, runs_users_code
from nbtensor.replay.errors import ReplayError, op_at
from nbtensor.replay.tensors import ReplayTensors, fitted, require_grad
from nbtensor.sandbox.isolation import StandIns, autocast

_JACOBIANS = ("nbtensor.GradientTape.jacobian", "nbtensor.GradientTape.batch_jacobian")
# Their results do not require grad whatever they are given.
_SEVERING = ("detach", "data", "Parameter", "set_data")


class Replaced(torch.autograd.Function):
    """New numbers for a result, whose gradient passes straight through."""

    @staticmethod
    def forward(ctx: Any, old: Tensor, new: Callable[[], Tensor]) -> Tensor:
        return new()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None


def run_op(bench: ReplayTensors, op: Op, stand_ins: StandIns) -> list[Tensor]:
    """Returns the new tensors, one for each output that is the first state of its tensor."""
    if not op.inputs and op.kind == "torch" and op.outputs and all(v.data is not None for v in op.outputs):
        # Nothing can change these, and the default dtype and device may no longer be what they were.
        with torch_function_off():
            return [value.data.clone() for value in op.outputs if value.data is not None]
    given = bench.inputs_of(op)
    if op.name == "set_data":
        return _set_data(bench, op, given[0])
    call = partial(_jacobian, op) if op.function in _JACOBIANS else op.call
    if call is None:
        raise ReplayError(f"{op_at(op)} cannot be run again: the tape did not see inside it.")
    args, kwargs = map_leaves((op.args, op.kwargs), Value, bench.get)
    if op.name == "deepcopy":
        args = args[0], {}
    with torch_function_off():
        _restore_flags(bench, op, given)
        if op.random_state is not None:
            args, kwargs = _restore_draws(op, args, kwargs)
    if op.autocast is None and op.grad_enabled and not runs_users_code(op):
        return _new_tensors(op, given, call(*args, **kwargs))
    with ExitStack() as stack:
        if op.autocast is not None:
            stack.enter_context(autocast(given[0].device.type if given else "cpu", op.autocast))
        if runs_users_code(op):
            stack.enter_context(stand_ins)
        if not op.grad_enabled:
            stack.enter_context(torch.no_grad())
        run = partial(call, *args, **kwargs)
        opaque = Function(op.name, op.function, "opaque") if op.kind == "opaque" else None
        result = as_one_op(opaque, args, kwargs, run) if opaque else run()
    return _new_tensors(op, given, result)


def take_outputs(bench: ReplayTensors, op: Op, made: list[Tensor]) -> None:
    fresh = [value for value in op.outputs if value.previous is None]
    for value, tensor in zip(fresh, made, strict=True):
        bench.bind(value, tensor)
        if leaves_uninitialised(op) and value.data is not None and value.shape == tensor.shape:
            bench.overwrite(tensor, value.data)
    for value in op.outputs:
        if bench.find(value) is None:  # a gradient that the op wrote to through an alias
            bench.get(bench.program.first[value])
        if value in bench.changes:
            _replace(bench, op, value)
    for place, value in enumerate(op.outputs):
        if value.index == op.outputs[0].index + place or value in bench.changes:
            bench.settle(value)
        else:
            bench.postpone(value)


def _restore_flags(bench: ReplayTensors, op: Op, given: list[Tensor]) -> None:
    """A leaf requires grad if autograd followed the recorded op back to it."""
    if op.error is not None or not op.grad_enabled or op.function in _JACOBIANS:
        return
    followed = {id(bench.find(op.inputs[position])) for position in op.differentiable}
    could_follow = op.name not in _SEVERING and any(
        value.dtype.is_floating_point or value.dtype.is_complex for value in op.outputs
    )
    for tensor in given:
        if id(tensor) in followed or (could_follow and not op.name.endswith("_like")):
            require_grad(tensor, id(tensor) in followed)


def _restore_draws(op: Op, args: Any, kwargs: dict[str, Any]) -> Any:
    assert op.random_state is not None
    args, kwargs = map_leaves((args, kwargs), torch.Generator, torch.Generator.clone_state)
    device = next((value.device for value in (*op.inputs, *op.outputs)), torch.device("cpu"))
    if isinstance(generator := kwargs.get("generator"), torch.Generator):
        generator.set_state(op.random_state)
    elif device.type == "cuda" and op.random_state.shape != torch.get_rng_state().shape:
        torch.cuda.set_rng_state(op.random_state, device)
    else:
        torch.set_rng_state(op.random_state)
    return args, kwargs


def _set_data(bench: ReplayTensors, op: Op, new: Tensor) -> list[Tensor]:
    if op.outputs[0].previous is None:
        return [new.data]
    bench.get(op.outputs[0].previous).data = new
    return []


def _jacobian(op: Op, target: Tensor, *sources: Tensor) -> list[Tensor]:
    batched = op.name == "batch_jacobian"
    with muted(), torch.enable_grad():
        for source, value in zip(sources, op.inputs[1:], strict=False):
            require_grad(source, value.requires_grad)
        elements = target.reshape(len(target), -1).sum(0) if batched else target.reshape(-1)
        create = any(value.requires_grad for value in op.outputs)
        found: list[Tensor] = []
        for source in sources:
            rows = [
                torch.autograd.grad(element, source, None, True, create, allow_unused=True)[0]
                for element in (elements if source.requires_grad and target.requires_grad else ())
            ]
            shape = (*target.shape, *source.shape[batched:])
            if rows and rows[0] is not None:
                found.append(torch.stack([row.to_dense() for row in rows], int(batched)).reshape(shape))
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
        f"{op_at(op)} now gives {len(made)} tensors where it gave {wanted}, "
        "so the code after it would not run the same ops. Run the code again on these numbers."
    )


def _replace(bench: ReplayTensors, op: Op, value: Value) -> None:
    """The op's own backward still sees the result that it made, so that must not be written to."""
    tensor = bench.tensors[bench.program.first[value]]
    with torch_function_off():
        numbers = fitted(value, bench.changes, tensor.shape)
        connected = bool(op.differentiable) and tensor.grad_fn is not None
        is_saved = any(saved.value in op.outputs for saved in op.saved)
        if value.previous is not None and not (connected and is_saved):
            bench.overwrite(tensor, numbers)
            return
        if value.previous is not None and len(op.outputs) > 1:
            raise ReplayError(
                f"{value.name} cannot be replaced: {op_at(op)} wrote it into shared memory, "
                "and needs it for its backward."
            )
        own = torch.empty_like(tensor).copy_(numbers) if tensor.layout is torch.strided else numbers.clone()
    bench.bind(value, Replaced.apply(tensor, lambda: own) if connected else own)

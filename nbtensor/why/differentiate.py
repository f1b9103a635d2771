"""Backward passes that the program never ran, on a replay of its forward pass."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from nbtensor.common.elements import is_inexact
from nbtensor.common.words import dtype_text
from nbtensor.recording import Op, Recording, Value, lookup
from nbtensor.recording.index import index_of
from nbtensor.recording.op_facts import DETACHES, argument, operands
from nbtensor.recording.release import release
from nbtensor.replay.errors import NO_HOOKS, ReplayError, describe_action
from nbtensor.replay.new_pass import with_new_pass
from nbtensor.replay.recorder import ReplayRecorder
from nbtensor.replay.rerun import Origin, ProgramStart, Rerun, inline_checkpoint, is_reentrant_checkpoint
from nbtensor.replay.result import NewPassBuilder
from nbtensor.why.checking import check_forward, check_hooks, check_numbers, values_between
from nbtensor.why.graph import Graph, GraphObserver
from nbtensor.why.question import Index, Source

_STATISTICS, _WEIGHT = ((1, "running_mean"), (2, "running_var")), (2, "weight")
#: The arguments of `torch.nn.functional` that must not require grad, by position and keyword.
_CONSTANT_ARGUMENTS: dict[str, Sequence[tuple[int, str]]] = {
    "batch_norm": _STATISTICS,
    "instance_norm": _STATISTICS,
    "cross_entropy": [_WEIGHT],
    "nll_loss": [_WEIGHT],
    "binary_cross_entropy": [_WEIGHT],
    "binary_cross_entropy_with_logits": [_WEIGHT, (6, "pos_weight")],
    "multi_margin_loss": [(4, "weight")],
}


def differentiate(origin: Origin, target: Value, index: Index | None) -> Recording:
    """The target's forward pass, and a backward pass from one element or the sum to all that leads to it."""
    if not is_inexact(target.dtype):
        raise TypeError(f"{target.name} has dtype {dtype_text(target.dtype)}, so it has no gradient.")
    seed = torch.zeros(target.shape, dtype=target.dtype, device=target.device)
    seed[... if index is None else index] = 1
    recording = with_new_pass(target, seed)
    _turn_grad_on(recording.values[target.index])
    program = _program(recording)
    del recording
    recorder = ReplayRecorder(program)
    try:
        Rerun(origin, program).run(recorder)
    except ReplayError as error:
        if "does not require grad" not in str(error):
            raise
        raise ValueError(f"No gradient leads from {target.name}: its op has no derivative.") from None
    builder = NewPassBuilder(program, recorder)
    check_numbers(target, builder.replayed_numbers(target))
    result = builder.build()
    temporary = weakref.ref(recorder.read())  # freed now, or it would keep its copies of the forward pass
    del recorder, builder
    release(temporary)
    return result


def replayed_gradients(
    origin: Origin, target: Value, seed: Tensor | None, sources: Sequence[Value | None]
) -> list[Tensor | None]:
    """What `autograd.grad` gave before the graph was freed. None for a source that is not connected."""
    if not is_inexact(target.dtype):
        return [None] * len(sources)
    ones = torch.ones(target.shape, dtype=target.dtype, device=target.device)
    program = _program(with_new_pass(target, ones if seed is None else seed))
    at = len(program.recording.passes) - 1
    for op in filter(is_reentrant_checkpoint, program.recording.ops):
        if op.differentiable:
            inline_checkpoint(op)
    wanted = [Source(value.name, {at: _states(value)}) if value else Source("", {}) for value in sources]
    found: dict[int, Tensor] = {}

    def visit(graph: Graph) -> None:
        check_forward(graph)
        between = [origin.recording.values[value.index] for value in values_between(graph)]
        check_hooks(between)
        if untried := next((value for value in between if value.hooked and not value.gradients), None):
            raise ReplayError(f"The hook on {untried.name} may change its gradient, {NO_HOOKS}")
        found.update(graph.gradients())

    Rerun(origin, program).run(GraphObserver(program, wanted, visit))
    return [found.get(place) for place in range(len(sources))]


def _program(recording: Recording) -> ProgramStart:
    return ProgramStart(recording, [len(recording.passes) - 1])


def _states(value: Value) -> list[int]:
    """Autograd has one gradient for all the states of a leaf."""
    states = lookup.states(value) if _is_variable(value) else [value]
    return [state.index for state in states if state.kind == value.kind]


def _is_variable(value: Value) -> bool:
    return value.kind in ("parameter", "leaf", "buffer")


def _turn_grad_on(target: Value) -> None:
    """Edit the recording, so that its replay builds a graph from every floating input to the target."""
    recording = target.recording
    needed = _ancestors([target])
    # An earlier pass must give what it gave, so its own graph may not grow through a `no_grad` block.
    earlier = _ancestors(root for run in recording.passes[:-1] for root in run.roots)
    last_write: dict[int, int] = defaultdict(
        int, {v.storage: v.index for v in recording.values if v.previous}
    )
    for value in recording.values:
        if value in needed and is_inexact(value.dtype) and _is_input(value):
            for state in lookup.states(value):
                state.requires_grad |= value.kind != "buffer" and (state is value or _is_input(state))
    connected = {value for value in recording.values if value.requires_grad}
    stepped = {step.op for step in recording.steps if step.phase == "backward"}
    for op in recording.ops:
        results = [value for value in op.outputs if is_inexact(value.dtype) and not _is_variable(value)]
        is_needed = not needed.isdisjoint(results)
        if is_needed and not op.grad_enabled and not earlier.isdisjoint(results):
            if not connected.isdisjoint(op.inputs):
                note = (
                    f"{describe_action(op)} stays under no_grad, since an earlier backward pass needs that."
                )
                recording.add_note(note)
            continue
        if not is_needed and not op.differentiable:
            op.grad_enabled &= connected.isdisjoint(op.inputs)
            continue
        op.grad_enabled = True
        followed = set() if op.name in DETACHES else connected.intersection(_operands(op))
        op.differentiable |= _positions(op, followed)
        if followed:
            connected.update(results)
        elif op.name not in DETACHES or target in results:
            # An input that was made in the block. A leaf may not be written to, so it must be finished.
            for value in results:
                value.requires_grad |= last_write[value.storage] <= value.index
            connected.update(value for value in results if value.requires_grad)
        if is_reentrant_checkpoint(op) and op not in stepped:
            inline_checkpoint(op)
            op.kind, op.function = "opaque", "torch.utils.checkpoint.checkpoint"
            op.differentiable |= _positions(op, followed)
        if op.call and any(
            last_write[value.storage] > op.outputs[0].index for value in op.inputs + op.outputs
        ):
            op.call = partial(_saving_copies, op.call)
    recording.mark_changed()


def _positions(op: Op, values: set[Value]) -> set[int]:
    return {at for at, value in enumerate(op.inputs) if value in values}


def _is_input(value: Value) -> bool:
    return _is_variable(value) or (value.op is None and value.origin is None)


def _ancestors(starts: Iterable[Value]) -> set[Value]:
    """These values, and all that they were computed from, as far back as the leaves."""
    found, pending = set[Value](), list(starts)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if not _is_variable(value):
                pending += [value.previous] if value.previous else []
                pending += _operands(value.op) if value.op and value.op.name not in DETACHES else []
            if isinstance(value.origin, tuple):  # a gradient depends on the forward pass that it came from
                pending += index_of(value.recording).reached(value.origin[0])
                pending += value.recording.passes[value.origin[0]].roots
    return found


def _operands(op: Op) -> list[Value]:
    places = _CONSTANT_ARGUMENTS.get(op.name, ()) if op.function.startswith("torch.nn.functional") else ()
    constants = [argument(op, *place) for place in places]
    return [value for value in operands(op) if not any(value is constant for constant in constants)]


def _saving_copies(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The program was free to overwrite what this op's backward needs, since it never ran that."""
    with saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda tensor: tensor):
        return call(*args, **kwargs)

"""What calls of one function have in common, when their arguments have the same shapes, types and flags."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nbtensor.capture.functions import Function
from nbtensor.capture.log import OUTPUTS, Call, Edge, Node, State, edge_to, node_at
from nbtensor.capture.nests import leaves
from nbtensor.capture.wiring import Wiring


@dataclass(frozen=True, slots=True)
class Part:
    """One of the autograd nodes that a call makes."""

    type: type
    #: It is reached by this slot of the part numbered `origin` or, with no slot, is that output's `grad_fn`.
    origin: int
    slot: int | None
    #: The node's own output numbers that are the call's outputs, and which those are.
    outputs: tuple[int, ...]
    results: tuple[int, ...]
    #: The node's slots that lead to the call's inputs or outputs, and their positions among all those.
    slots: tuple[int, ...]
    positions: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Pattern:
    function: Function
    grad_enabled: bool
    #: How many tensors it returns in a tuple; None for a bare tensor.
    length: int | None
    #: Of each output, as if the parts were the tape's first nodes.
    edges: tuple[Edge | None, ...]
    parts: tuple[Part, ...]
    #: How many nodes torch makes for it, whether or not they end up in the graph.
    made: int
    differentiable: tuple[int, ...]
    #: As `Call.saved`, with a position among the inputs and outputs, or None, in place of each storage.
    saved: tuple[tuple[str, int | None, torch.Size, torch.dtype], ...]


def pattern_of(call: Call, result: Any, made: int, wiring: Wiring) -> Pattern | None:
    """None unless the call, just entered, returned new tensors and reached nothing but its arguments."""
    length = len(result) if type(result) is tuple else None
    tensors = (result,) if length is None else result
    if not call.inputs or len(tensors) != len(call.outputs) or call.inputs != leaves(call.args, State):
        return None
    for tensor, state in zip(tensors, call.outputs, strict=True):
        if type(tensor) is not Tensor or state.previous or state.requires_grad != (state.edge is not None):
            return None
    found, saved = _parts(call, tensors, wiring), _saved(call)
    if found is None or saved is None:
        return None
    numbers, parts = found
    edges = tuple(
        state.edge and edge_to(numbers.index(node_at(state.edge)), state.edge % OUTPUTS)
        for state in call.outputs
    )
    return Pattern(call.function, call.grad_enabled, length, edges, parts, made, call.differentiable, saved)


def _parts(call: Call, tensors: Any, wiring: Wiring) -> tuple[list[int], tuple[Part, ...]] | None:
    """The numbers of the call's nodes, and a part for each."""
    ways: list[tuple[Any, int, int | None]] = [(tensor.grad_fn, i, None) for i, tensor in enumerate(tensors)]
    parts: dict[int, Part] = {}
    states = call.inputs + call.outputs
    for grad_fn, origin, slot in ways:
        node = grad_fn and wiring.find(grad_fn)
        if node and node.call is call and node.number not in parts:
            if not _is_plain(node, call):
                return None
            ways += [(below, len(parts), i) for i, (below, _) in enumerate(grad_fn.next_functions)]
            results = tuple(map(call.outputs.index, node.results.values()))
            slots = tuple(slot for slot, _, _ in node.uses)
            positions = tuple(at[0] if at else states.index(state) for _, state, at in node.uses)
            parts[node.number] = Part(
                type(grad_fn), origin, slot, tuple(node.results), results, slots, positions
            )
    reached = all(state.edge is None or node_at(state.edge) in parts for state in call.outputs)
    return (list(parts), tuple(parts.values())) if reached else None


def _is_plain(node: Node, call: Call) -> bool:
    separate = all(len(at) == 1 or (not at and state in call.outputs) for _, state, at in node.uses)
    return separate and not (node.links or node.exposed)


def _saved(call: Call) -> tuple[tuple[str, int | None, torch.Size, torch.dtype], ...] | None:
    states, saved = [*call.inputs, *call.outputs], []
    # With a mask or indices among the inputs, the size of a by-product may depend on their numbers.
    fixed = all(state.dtype.is_floating_point for state in call.inputs)
    for name, storage, shape, dtype in call.saved:
        sharing = [position for position, state in enumerate(states) if state.storage == storage]
        if len(sharing) > 1 or not (sharing or fixed):
            return None
        saved.append((name, sharing[0] if sharing else None, shape, dtype))
    return tuple(saved)

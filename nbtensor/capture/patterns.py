"""What calls of one function have in common, when their arguments have the same shapes, types and flags.

A pattern holds nothing of the call or the tape that it was learnt from.
"""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack

from nbtensor.capture.functions import Function
from nbtensor.capture.log import OUTPUTS, Call, Edge, Node, State, edge_to, node_at
from nbtensor.capture.nests import leaves, swap
from nbtensor.capture.packing import Form, form_of

#: These take integers, but what they save for backward has the same size whatever those are.
_FIXED = ("cross_entropy", "nll_loss")


#: A node's type and where it is found: at this slot of an earlier part or, with no slot, on this output.
Way = tuple[Any, int, int | None]


class Blank(Enum):
    """An argument that differs from call to call."""

    TENSOR = auto()
    FLOAT = auto()


@dataclass(frozen=True, slots=True)
class Part:
    """One of the autograd nodes that a call makes."""

    way: Way
    #: How many outputs it has.
    width: int
    #: The node's own output numbers that are the call's outputs, and which those are.
    outputs: tuple[int, ...]
    results: tuple[int, ...]
    #: The node's slots that lead to the call's inputs or outputs, and their positions among all those.
    slots: tuple[int, ...]
    places: tuple[tuple[int, ...], ...]
    exposed: bool = False


@dataclass(frozen=True, slots=True)
class Pattern:
    function: Function
    #: `Call.args` and `Call.kwargs`, with blanks.
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    grad_enabled: bool
    returns_tuple: bool
    #: Whether its results may be views of its first argument.
    views: bool
    #: The index, form and edge of each, as if the parts were the tape's first nodes.
    outputs: tuple[tuple[int, Form, Edge | None], ...]
    parts: tuple[Part, ...]
    ways: tuple[Way, ...]
    #: The parts that need a hook. The rest are deep inside the call.
    heard: tuple[int, ...]
    #: How many nodes torch makes for it, whether or not they end up in the graph.
    made: int
    differentiable: tuple[int, ...]
    #: As `Call.saved`, with a position among the inputs and outputs in place of each state.
    saved: tuple[tuple[str, int | None, torch.Size, torch.dtype], ...]
    #: The result's form, if the call can go by `express`.
    sole: Form | None
    #: Whether that, and its one node, follow from the key whatever the numbers, outside any dispatch mode.
    certain: bool
    #: For each part, where the gradients to keep are among all that it sends followed by all that it gets.
    kept: tuple[tuple[int, ...], ...]


def pattern_of(call: Call, result: Any, made: int, node_of: Callable[[Any], Node | None]) -> Pattern | None:
    """None unless the call, just entered, returned new tensors and reached nothing but its arguments."""
    tensors = result if type(result) is tuple else (result,)
    if len(tensors) != len(call.outputs) or call.inputs != leaves((call.args, call.kwargs), State):
        return None
    for tensor, state in zip(tensors, call.outputs, strict=True):
        if type(tensor) is not Tensor or state.previous or state.requires_grad != (state.edge is not None):
            return None
    found, saved = _parts(call, tensors, node_of), _saved(call)
    forms = [form for form in map(form_of, tensors) if form is not None]
    if not call.outputs or found is None or saved is None or len(forms) < len(tensors):
        return None
    numbers = list(found)
    edges = [
        state.edge and edge_to(numbers.index(node_at(state.edge)), state.edge % OUTPUTS)
        for state in call.outputs
    ]
    arguments = swap((call.args, call.kwargs), State, lambda _: Blank.TENSOR)
    views, parts = call.function.views and call.args[:1] == (call.inputs[0],), tuple(found.values())
    single = tensors is not result and made >= len(parts) > 0 and parts[0].width == 1
    single = single and (forms[0].small or (forms[0].packs and not views))
    return Pattern(
        call.function,
        swap(arguments, float, lambda _: Blank.FLOAT),
        call.grad_enabled,
        tensors is result,
        views,
        tuple(zip(count(), forms, edges, strict=False)),
        parts,
        tuple(part.way for part in parts),
        tuple(index for index, part in enumerate(parts) if part.outputs or part.slots),
        made,
        call.differentiable,
        saved,
        forms[0] if single else None,
        single and made == 1 and call.function.pointwise and not _len_torch_dispatch_stack(),
        tuple((*(output - part.width for output in part.outputs), *part.slots) for part in parts),
    )


def _parts(call: Call, tensors: Any, node_of: Callable[[Any], Node | None]) -> dict[int, Part] | None:
    """A part for each of the call's nodes, by its number."""
    ways: list[tuple[Any, int, int | None]] = [(tensor.grad_fn, i, None) for i, tensor in enumerate(tensors)]
    parts: dict[int, Part] = {}
    states = call.inputs + call.outputs
    for grad_fn, origin, slot in ways:
        node = grad_fn and node_of(grad_fn)
        if node and node.call is call and node.number not in parts:
            if node.links or node.exposed or not all(at or to in call.outputs for _, to, at in node.uses):
                return None
            ways += [(below, len(parts), i) for i, (below, _) in enumerate(grad_fn.next_functions)]
            results = tuple(map(call.outputs.index, node.results.values()))
            slots = tuple(slot for slot, _, _ in node.uses)
            places = tuple(at or (states.index(state),) for _, state, at in node.uses)
            way, width = (type(grad_fn), origin, slot), len(grad_fn._input_metadata)
            parts[node.number] = Part(way, width, tuple(node.results), results, slots, places)
    reached = all(state.edge is None or node_at(state.edge) in parts for state in call.outputs)
    return parts if reached else None


def _saved(call: Call) -> tuple[tuple[str, int | None, torch.Size, torch.dtype], ...] | None:
    if call.saved_in_doubt:
        return None
    states, saved = [*call.inputs, *call.outputs], []
    # With a mask or indices among the inputs, the size of a by-product may depend on their numbers.
    fixed = call.function.name in _FIXED or all(state.dtype.is_floating_point for state in call.inputs)
    for name, owner, shape, dtype in call.saved:
        if not (owner or fixed):
            return None
        saved.append((name, None if owner is None else states.index(owner), shape, dtype))
    return tuple(saved)

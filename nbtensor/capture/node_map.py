"""Which of autograd's nodes each call made, and to which states they send their gradients."""

import itertools
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nbtensor.capture import engine
from nbtensor.capture.copier import shape_of, storage_of
from nbtensor.capture.log import Edge, Node, OpCall, State
from nbtensor.common.nests import leaves

#: A state, its tensor's `grad_fn`, and which of that node's outputs it is.
Result = tuple[State, Any, int]
#: For each place where a call's graph ends, the nodes and slots that lead there, and the state there.
Ends = dict[Edge | State, list[tuple[Node, int, State]]]
#: A call's new nodes, each with autograd's own.
Opened = list[tuple[Node, Any]]

AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_SAVED = "_raw_saved_"
#: A prime, so that it is out of step with the turns of a loop.
FREED_IN_RUNS_OF = 97
_keys = itertools.count()


class NodeMap:
    """Holding a node would keep its saved tensors alive, so each carries our number for it instead."""

    def __init__(self, nodes: list[Node], listen: Callable[[Any, Node], None]) -> None:
        self.key = f"nbtensor {next(_keys)}"
        self._nodes = nodes
        self._listen = listen
        self.has_borders = False
        # Torch numbers a thread's nodes in the order it makes them.
        self._first: int | None = None
        self._resumed = 0

    def start(self) -> None:
        self._resumed = torch._C._autograd._get_sequence_nr()
        if self._first is None:
            self._first = self._resumed

    def find(self, grad_fn: Any) -> Node | None:
        number = grad_fn.metadata.get(self.key)
        return None if number is None else self._nodes[number]

    def is_unseen(self, grad_fn: Any) -> bool:
        """Whether this node was made during the block by something that the recorder did not see."""
        now = torch._C._autograd._get_sequence_nr()
        since = max(self._resumed, engine.local.inherited_nodes)
        return self.find(grad_fn) is None and since <= grad_fn._sequence_nr() < now

    def is_earlier(self, grad_fn: Any) -> bool:
        """Whether this node is from before the tape, which never met it."""
        return grad_fn is not None and not self.find(grad_fn) and grad_fn._sequence_nr() < (self._first or 0)

    def is_border(self, grad_fn: Any) -> bool:
        node = self.find(grad_fn)
        return node is not None and node.call is None

    def border(self, state: State, grad_fn: Any, output: int) -> None:
        """Give a state the node that its tensor already has. The tape's graph ends at a new one."""
        node = self.find(grad_fn) or self._mark(grad_fn, None)
        self.has_borders |= node.call is None
        node.results.setdefault(output, state)
        state.edge = (node.number, output)

    def claim(
        self,
        call: OpCall,
        results: list[Result],
        leaf: Callable[[Tensor], State],
        tensors: dict[State, Tensor],
    ) -> None:
        """Make `call` the owner of the nodes between its results and what is on the tape already.

        `leaf` gives a leaf's state, and `tensors` are behind the call's inputs and outputs, where known.
        """
        first = len(self._nodes)
        ends, opened = self._walk(call, results, leaf)
        _place(call, ends, range(first, len(self._nodes)))
        _note_saved(call, opened, tensors)
        self._hook(call, opened)

    def claim_view(self, writer: OpCall, result: Result, leaf: Callable[[Tensor], State]) -> None:
        """Give `writer` the node that torch made afterwards for a view of the memory that it wrote to."""
        ends, opened = self._walk(writer, [result], leaf)
        for slots in ends.values():
            _to_base(slots)
        self._hook(writer, opened)

    def prolong(self, call: OpCall, state: State, grad_fn: Any) -> None:
        """Have a state's gradient come through one more node, which passes it on unchanged."""
        node = self._mark(grad_fn, call)
        node.results[0], state.edge = state, (node.number, 0)

    def _hook(self, call: OpCall, opened: Opened) -> None:
        for node, grad_fn in opened:
            if node.results or node.uses or node.links:  # the rest are deep inside a composite op
                self._listen(grad_fn, node)
                call.overridden |= node.exposed and hasattr(grad_fn, "overriding_rule")

    def _walk(
        self, call: OpCall, results: list[Result], leaf: Callable[[Tensor], State]
    ) -> tuple[Ends, Opened]:
        opened: Opened = []
        for state, grad_fn, output in results:
            node = self.find(grad_fn)
            if node is None:
                node = self._mark(grad_fn, call)
                opened.append((node, grad_fn))
            node.results.setdefault(output, state)
            state.edge = (node.number, output)
        # Depth first, so that a tensor that is used twice is met in the order of the arguments.
        slots = [slot for node, grad_fn in reversed(opened) for slot in _slots(node, grad_fn)]
        ends: Ends = {}
        while slots:
            node, slot, grad_fn, output = slots.pop()
            if type(grad_fn) is AccumulateGrad:
                state = leaf(grad_fn.variable)
                ends.setdefault(state, []).append((node, slot, state))
                continue
            target = self.find(grad_fn)
            if target is None:
                target = self._mark(grad_fn, call)
                opened.append((target, grad_fn))
                slots += _slots(target, grad_fn)
            if output in target.results:
                ends.setdefault((target.number, output), []).append((node, slot, target.results[output]))
            elif target.call is not call:  # autocast's cached cast, which an earlier call made
                node.links += (target.number,)
                cast = [state for _, state, _ in target.uses]
                call.differentiable += tuple(i for i, state in enumerate(call.inputs) if state in cast)
        return ends, opened

    def _mark(self, grad_fn: Any, call: OpCall | None) -> Node:
        self._nodes.append(node := Node(len(self._nodes), call, {}, []))
        grad_fn.metadata[self.key] = node.number
        if not node.number % FREED_IN_RUNS_OF:
            end_run(grad_fn)
        return node


def end_run(grad_fn: Any) -> None:
    """Torch frees nodes that Python has seen by recursion, which overflows the stack on a long chain.

    Python frees nested containers without, so now and then the chain leads through one.
    """
    grad_fn.metadata["nbtensor"] = grad_fn.next_functions


def _slots(node: Node, grad_fn: Any) -> list[tuple[Node, int, Any, int]]:
    """A node's slots, last first, with where each leads."""
    slots = enumerate(grad_fn.next_functions)
    return [(node, slot, below, output) for slot, (below, output) in slots if below is not None][::-1]


def _place(call: OpCall, ends: Ends, own: range) -> None:
    """Match the gradients that leave a call with its arguments. `own` numbers the nodes that it made."""
    places: dict[Edge | State, list[int]] = {}
    for position, state in enumerate(call.inputs):
        places.setdefault(state.edge or state, []).append(position)
    for end, slots in ends.items():
        positions = places.get(end)
        if positions is None:
            if isinstance(end, tuple) and end[0] in own:
                _to_base(slots)
                continue
            positions = [len(call.inputs)]
            call.inputs.append(slots[0][2])
        call.differentiable += tuple(positions)
        paired = len(slots) == len(positions) > 1 and _keeps_order(call, positions, own)
        for index, (node, slot, _) in enumerate(slots):
            taken = (positions[index],) if paired else tuple(positions)
            node.uses.append((slot, call.inputs[taken[0]], taken))


def _to_base(slots: list[tuple[Node, int, State]]) -> None:
    """These gradients go from a view that the call wrote to, on to that view's base."""
    for node, slot, state in slots:
        node.uses.append((slot, state, ()))


def _keeps_order(call: OpCall, positions: list[int], own: range) -> bool:
    """Whether a tensor that is passed twice meets its nodes in the order of the arguments."""
    product = call.function.name in ("matmul", "linear") and positions == [0, 1]
    return (len(own) == 1 or product) and not (leaves(call.kwargs, State) or call.function.reflected)


def _note_saved(call: OpCall, opened: Opened, tensors: dict[State, Tensor]) -> None:
    sharers: dict[int, list[State]] = {}
    for state in *call.inputs, *call.outputs:
        if state.storage:
            sharers.setdefault(state.storage, []).append(state)
    for _, grad_fn in opened:
        for attribute, name in _saved_attributes(grad_fn.__class__):
            for item in _saved(grad_fn, attribute):
                if isinstance(saved := item.data, Tensor):
                    owner = _owner(saved, sharers.get(storage_of(saved), []), tensors)
                    call.saved += ((name, owner, shape_of(saved), saved.dtype),)


def _owner(saved: Tensor, sharers: list[State], tensors: dict[State, Tensor]) -> State | None:
    """Several may be views of one tensor, as a query, key and value are."""
    if len(set(sharers)) < 2:
        return next(iter(sharers), None)

    def likeness(state: State) -> tuple[bool, bool]:
        tensor = tensors.get(state)
        if tensor is None or tensor.is_nested or saved.is_nested:
            return False, False
        starts_alike = tensor.storage_offset() == saved.storage_offset()
        return starts_alike, starts_alike and (tensor.shape, tensor.stride()) == (saved.shape, saved.stride())

    return max(reversed(sharers), key=likeness)


@cache
def _saved_attributes(node_type: type) -> list[tuple[str, str]]:
    return [(name, name.removeprefix(_SAVED)) for name in dir(node_type) if name.startswith(_SAVED)]


def saved_tensors(grad_fn: Any) -> list[Any]:
    """Torch's own `SavedTensor`s, for those that the node holds."""
    found = (
        item for attribute, _ in _saved_attributes(grad_fn.__class__) for item in _saved(grad_fn, attribute)
    )
    return [item for item in found if isinstance(item.data, Tensor)]


def _saved(grad_fn: Any, attribute: str) -> tuple[Any, ...]:
    # The raw form is read because unpacking would run a checkpoint's code again.
    try:
        saved = getattr(grad_fn, attribute)
    except RuntimeError:  # a backward pass has freed it already
        return ()
    return tuple(filter(None, saved if type(saved) is tuple else (saved,)))

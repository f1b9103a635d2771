"""A short way to log a call that the program has made before, since bookkeeping costs more than a small op.

The first call of a kind takes the long way through the ledger, and its pattern serves the later ones.
"""

from itertools import repeat
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch._C import DisableTorchFunction, _is_any_autocast_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks

from nbtensor.capture.briefs import Brief, BriefNode
from nbtensor.capture.ledger import Ledger
from nbtensor.capture.log import OUTPUTS, Edge, State
from nbtensor.capture.nests import ATOMS
from nbtensor.capture.packing import Packed
from nbtensor.capture.patterns import Pattern

#: A function, the grad mode, and what matters about each argument.
Key = tuple[Any, ...]
Args = tuple[Any, ...]


class Shortcut:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.patterns: dict[Key | None, Pattern | None] = {None: None}

    def match(self, func: Any, args: Args) -> tuple[Key | None, Any]:
        """The call's key, if it may have a pattern, and its arguments with a state for each tensor."""
        if _is_any_autocast_enabled() or _top_saved_tensors_default_hooks(True) is not None:
            return None, None
        key = [func, is_grad_enabled()]
        with DisableTorchFunction():
            given = self._states(args, key, True)
        return None if given is None else tuple(key), given

    def _states(self, args: Any, key: list[Any], outermost: bool) -> list[Any] | None:
        given, unchanged = list(args), self._ledger.tracker.unchanged
        for position, arg in enumerate(args):
            kind = type(arg)
            if kind is Tensor or kind is nn.Parameter:
                if (tracked := unchanged(arg)) is None:
                    return None
                given[position] = state = tracked.state
                form = state.copy.form if type(state.copy) is Packed else _form(arg)
                wired = state.edge or not state.requires_grad or tracked in self._ledger.listener.borders
                if not (wired and form):
                    return None
                key += form, state.requires_grad
            elif kind in ATOMS:
                key += kind, None if kind is float else arg
            elif outermost and (kind is tuple or kind is list):
                key += kind, len(arg)
                if (inner := self._states(arg, key, False)) is None:
                    return None
                given[position] = kind(inner)
            else:
                return None
        return given

    def enter(self, pattern: Pattern, args: Args, given: list[Any], result: Any, seconds: float) -> bool:
        """False, with nothing logged, if the result is not what the pattern foretold."""
        ledger, length = self._ledger, pattern.length
        if length is not None and (type(result) is not tuple or len(result) != length):
            return False
        tensors = (result,) if length is None else result
        for tensor in tensors:
            if type(tensor) is not Tensor or ledger.tracker.find(tensor) is not None:
                return False
        grad_fns: list[Any] = []
        for part in pattern.parts:
            if part.slot is None:
                grad_fn = tensors[part.origin].grad_fn
            else:
                grad_fn = grad_fns[part.origin].next_functions[part.slot][0]
            if type(grad_fn) is not part.type:
                return False
            grad_fns.append(grad_fn)

        source, first = args[0] if pattern.function.views else None, len(ledger.nodes)
        if length is None:
            returned: Any = self._state(result, source, first, pattern.edges[0])
        else:
            returned = tuple(map(self._state, result, repeat(source), repeat(first), pattern.edges))
        brief = Brief(pattern, given, returned, ledger.stacks.here(ledger.block), ledger.scope, seconds)
        for part in pattern.parts:
            grad_fn = grad_fns[(number := len(ledger.nodes)) - first]
            ledger.wiring.adopt(grad_fn, BriefNode(brief, part))
            if part.outputs or part.slots:
                ledger.listener.hook(grad_fn, number)
        ledger.op_count += 1
        ledger.log.append(brief)
        return True

    def _state(self, tensor: Tensor, source: Any, first: int, edge: Edge | None) -> State:
        state = self._ledger.tracker.add(tensor, None, source)
        if edge is not None:
            state.edge = edge + first * OUTPUTS
            if self._ledger.on_result is not None:
                self._ledger.on_result(state, tensor)
        return state


def _form(tensor: Tensor) -> tuple[Any, ...] | None:
    """None for a tensor whose ops need more than the short way does, such as a device's own clock."""
    try:
        return (tensor.shape, tensor.stride(), tensor.dtype, tensor.layout) if tensor.is_cpu else None
    except RuntimeError:  # it is nested, or sparse and compressed
        return None

"""A short way to log a call like an earlier one, since bookkeeping costs more than a small op.

The first call of a kind takes the long way through the ledger. Its pattern serves later ones, on any tape.
"""

from typing import Any

from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.nn import Parameter

from nbtensor.capture.briefs import Brief
from nbtensor.capture.functions import Function
from nbtensor.capture.ledger import Ledger
from nbtensor.capture.log import OUTPUTS, Call, State
from nbtensor.capture.nests import ATOMS, leaves
from nbtensor.capture.operands import Operands
from nbtensor.capture.packing import form_of
from nbtensor.capture.patterns import Pattern, pattern_of
from nbtensor.capture.tensors import Tracked

#: A function, the grad mode, and what matters about each argument.
Key = tuple[Any, ...]
#: A call's key, and what that leaves out: the state of each tensor, and each float.
Match = tuple[Key, list[State], list[float]]

_MOST_PATTERNS = 4096
_LONGEST_LIST = 16
_PLAIN = Tensor, Parameter
_BOUNDS = {int, type(None)}

patterns: dict[Key, Pattern] = {}


class Shortcut:
    """Every method expects torch functions to be disabled."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._tracker = ledger, ledger.tracker
        #: The keys of calls that turned out to have no pattern.
        self._refused: set[Key] = set()
        #: Leaves that no call has differentiated yet.
        self._idle: dict[State, Tracked] = {}

    def match(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Match | None:
        """Of a call that is about to run; None if it can have no pattern."""
        if _is_any_autocast_enabled() or _top_saved_tensors_default_hooks(True) is not None:
            return None
        if kwargs or function.reflected:
            args = *(args[::-1] if function.reflected else args), *kwargs.values()
        key = [function, is_grad_enabled(), *kwargs]
        states: list[State] = []
        floats: list[float] = []
        return (
            (tuple(key), states, floats)
            if self._outline(args, args, key, states, floats) and states
            else None
        )

    def _outline(
        self, args: Any, some: Any, key: list[Any], states: list[State], floats: list[float]
    ) -> bool:
        """Go through `some` of the `args`: all of them, or a list among them."""
        for arg in some:
            kind = type(arg)
            if kind is Tensor or kind is Parameter:
                tracked = self._tracker.settled(arg) or self._settle(args, arg)
                if tracked is None:
                    return False
                states.append(state := tracked.state)
                key += tracked.form, tracked.requires_grad, states.index(state)
            elif kind is float:
                key.append(float)
                floats.append(arg)
            elif kind in ATOMS or arg is ...:
                key += kind, arg
            elif kind is slice and {type(arg.start), type(arg.stop), type(arg.step)} <= _BOUNDS:
                key += kind, arg.start, arg.stop, arg.step
            elif some is args and (kind is tuple or kind is list) and len(arg) <= _LONGEST_LIST:
                key += kind, len(arg)
                if not self._outline(args, arg, key, states, floats):
                    return False
            else:
                return False
        return True

    def _settle(self, args: tuple[Any, ...], wanted: Tensor) -> Tracked | None:
        """Bring the call's tensors up to date, and find one of them if it is fit for the short way.

        They are taken up together, since the name that one gets depends on the others.
        """
        ledger = self._ledger
        operands = Operands(ledger.block, ledger.places)
        for tensor in leaves(args, Tensor):
            state, tracked = ledger.state_of(tensor, operands), self._tracker.find(tensor)
            wired = state.edge or state.is_leaf or not state.requires_grad
            if tracked and type(tensor) in _PLAIN and wired and state.requires_grad is tensor.requires_grad:
                tracked.form, tracked.requires_grad = form_of(tensor), state.requires_grad
                if state.requires_grad and not state.edge:
                    self._idle[state] = tracked
        return self._tracker.settled(wanted)

    def enter(
        self, pattern: Pattern, match: Match, args: Any, result: Any, seconds: float, random: Tensor | None
    ) -> bool:
        """False, with nothing logged, if the result is not what the pattern foretold."""
        ledger, tracker, (_, states, floats) = self._ledger, self._tracker, match
        tensors = (result,)
        if pattern.returns_tuple:
            if type(result) is not tuple or len(result) != len(pattern.outputs):
                return False
            tensors = result
        for index, form, _ in pattern.outputs:
            tensor = tensors[index]
            if type(tensor) is not Tensor or form_of(tensor) is not form or tracker.find(tensor):
                return False
        grad_fns: list[Any] = []
        for kind, origin, slot in pattern.ways:
            grad_fn = tensors[origin].grad_fn if slot is None else grad_fns[origin].next_functions[slot][0]
            if type(grad_fn) is not kind:
                return False
            grad_fns.append(grad_fn)

        if self._idle:
            for position in pattern.differentiable:
                if (leaf := self._idle.pop(states[position], None)) is not None:
                    ledger.listener.borders[leaf] = None
        first, source = len(ledger.nodes.entries), (args[0], states[0].copy) if pattern.views else None
        for index, form, edge in pattern.outputs:
            states.append(tracker.add_result(tensors[index], form, source, edge and edge + first * OUTPUTS))
            if ledger.on_result is not None and edge:
                ledger.on_result(states[-1], tensors[index])
        stack = ledger.stacks.here(ledger.block)
        brief = Brief(pattern, states, tuple(floats), first, stack, ledger.scope, seconds, random)
        ledger.wiring.adopt(grad_fns, brief)
        ledger.listener.hook(grad_fns, pattern.heard, first)
        ledger.op_count += 1
        ledger.log.append(brief)
        return True

    def learn(self, key: Key, call: Call, result: Any, made: int) -> None:
        """From a call that has just taken the long way."""
        if key not in self._refused:
            if len(patterns) >= _MOST_PATTERNS:
                patterns.clear()
            if (pattern := pattern_of(call, result, made, self._ledger.wiring.find)) is not None:
                patterns[key] = pattern
            else:
                self._refused.add(key)
                patterns.pop(key, None)

"""A short way to log a call like an earlier one, since bookkeeping costs more than a small op.

The first call of a kind takes the long way through the ledger. Its pattern serves later ones, on any tape.
"""

from types import MethodType
from typing import Any
from weakref import ref

from torch import Tensor
from torch._C import DisableTorchFunction
from torch.nn import Parameter

from nbtensor.capture.brief_hook import brief_hook
from nbtensor.capture.briefs import Brief
from nbtensor.capture.copies import PLAIN, storage_address
from nbtensor.capture.ledger import Ledger
from nbtensor.capture.log import OUTPUTS, Call, State
from nbtensor.capture.nests import ATOMS, leaves
from nbtensor.capture.operands import Operands
from nbtensor.capture.packing import form_of
from nbtensor.capture.patterns import Pattern, pattern_of
from nbtensor.capture.tensors import Tracked

#: A function, the grad mode, and what matters about each argument.
Key = tuple[Any, ...]

_MOST_PATTERNS = 4096
_LONGEST_LIST = 16
# A list may hold itself.
_LONGEST_KEY = 128
_BOUNDS = {int, type(None)}

patterns: dict[Key, Pattern] = {}


class Shortcut:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._tracker = ledger, ledger.tracker
        #: The keys of calls that turned out to have no pattern.
        self._refused: set[Key] = set()
        #: Leaves that no call has differentiated yet.
        self.idle: dict[State, Tracked] = {}
        self.hook = brief_hook(ref(ledger.listener))

    def finish(self, key: Key, brief: Brief, args: Any, kwargs: Any, result: Any, made: int) -> Any:
        """Log a call that has a pattern, and has made its result and so many nodes."""
        ledger = self._ledger
        with DisableTorchFunction():
            if made != brief.pattern.made or not self._enter(brief, args, result):
                call, tensors = ledger.open(brief.pattern.function, args, kwargs)
                call.timing, call.random_state = brief.seconds, brief.random_state
                ledger.close(call, tensors, args, kwargs, result)
                self.learn(key, call, result, made)
        return result

    def wire(self, brief: Brief, tensors: Any) -> bool:
        """Number and hook the nodes behind a call's results, if they are what the pattern foretold."""
        ledger, pattern, first = self._ledger, brief.pattern, brief.first
        grad_fns: list[Any] = []
        for kind, origin, slot in pattern.ways:
            grad_fn = tensors[origin].grad_fn if slot is None else grad_fns[origin].next_functions[slot][0]
            if type(grad_fn) is not kind:
                return False
            grad_fns.append(grad_fn)

        ledger.wiring.adopt(grad_fns, brief)
        hooked, hook = ledger.listener.hooked, self.hook
        for index in pattern.heard:
            hooked.append(grad_fns[index].register_hook(MethodType(hook, first + index)))
        if self.idle:
            self.wake(brief)
        return True

    def wake(self, brief: Brief) -> None:
        """Listen to the leaves that this call is the first to differentiate."""
        for position in brief.pattern.differentiable:
            if (leaf := self.idle.pop(brief.states[position], None)) is not None:
                self._ledger.listener.borders[leaf] = None

    def learn(self, key: Key, call: Call, result: Any, made: int) -> None:
        """From a call that has just taken the long way. It expects torch functions to be disabled."""
        if key not in self._refused:
            if len(patterns) >= _MOST_PATTERNS:
                patterns.clear()
            if (pattern := pattern_of(call, result, made, self._ledger.wiring.find)) is not None:
                patterns[key] = pattern
            else:
                self._refused.add(key)
                patterns.pop(key, None)

    def outline(self, args: Any, some: Any, key: list[Any], states: list[State], floats: list[float]) -> bool:
        """Add `some` of the `args` to a key. False if they can have no pattern. No mode may be active."""
        tracker = self._tracker
        for arg in some:
            kind = type(arg)
            if kind is Tensor or kind is Parameter:
                tracked, flag = tracker.by_id.get(id(arg)), arg.requires_grad
                try:
                    sealed = (
                        tracked
                        and tracked.seal == (tracker.clock, arg._version, flag, storage_address(arg))
                        and tracked.tensor() is arg
                    )
                except RuntimeError:
                    return False
                if tracked is None or not sealed:
                    tracked = self._settle(args, arg)
                    if tracked is None:
                        return False
                states.append(state := tracked.state)
                key += tracked.form, flag, states.index(state)
            elif kind is float:
                key.append(float)
                floats.append(arg)
            elif kind in ATOMS or arg is ...:
                key += kind, arg
            elif kind is slice and {type(arg.start), type(arg.stop), type(arg.step)} <= _BOUNDS:
                key += kind, arg.start, arg.stop, arg.step
            elif (kind is tuple or kind is list) and len(arg) <= _LONGEST_LIST and len(key) < _LONGEST_KEY:
                key += kind, len(arg)
                if not self.outline(args, arg, key, states, floats):
                    return False
            else:
                return False
        return True

    def _settle(self, args: tuple[Any, ...], wanted: Tensor) -> Tracked | None:
        """Bring the call's tensors up to date from `wanted` on, and find that if it is fit for the short way.

        They are taken up together, since the name that one gets depends on the others.
        """
        ledger = self._ledger
        found: list[Tracked | None] = []
        operands = Operands(ledger.block, ledger.places)
        with DisableTorchFunction():
            for tensor in leaves(args, Tensor):
                if found or tensor is wanted:
                    found.append(tracked := ledger.admit(tensor, operands) or self._sealed(tensor, operands))
                    if tracked and tracked.state.requires_grad and not tracked.state.edge:
                        self.idle[tracked.state] = tracked
        return found[0]

    def _sealed(self, tensor: Tensor, operands: Operands) -> Tracked | None:
        state, tracked = self._ledger.state_of(tensor, operands), self._tracker.find(tensor)
        wired = state.edge or state.is_leaf or not state.requires_grad
        plain = type(tensor) in PLAIN and state.requires_grad is tensor.requires_grad
        return tracked if tracked and plain and wired and self._tracker.seal(tensor, tracked) else None

    def _enter(self, brief: Brief, args: Any, result: Any) -> bool:
        """False, with nothing logged, if the result is not what the pattern foretold."""
        ledger, tracker = self._ledger, self._tracker
        pattern, states, first, tensors = brief.pattern, brief.states, brief.first, (result,)
        if pattern.returns_tuple:
            if type(result) is not tuple or len(result) != len(pattern.outputs):
                return False
            tensors = result
        for index, form, _ in pattern.outputs:
            tensor = tensors[index]
            if type(tensor) is not Tensor or form_of(tensor) is not form or tracker.find(tensor):
                return False
        if not self.wire(brief, tensors):
            return False
        source = (args[0], states[0].copy) if pattern.views else None
        for index, form, edge in pattern.outputs:
            states.append(tracker.add_result(tensors[index], form, source, edge and edge + first * OUTPUTS))
            if ledger.on_result is not None and edge:
                ledger.on_result(states[-1], tensors[index])
        ledger.op_count += 1
        ledger.log.append(brief)
        return True

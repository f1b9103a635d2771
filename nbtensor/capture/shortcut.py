"""Logs a call as a `Brief`, where it has a pattern and all its inputs are as the tape knows them."""

from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch._C import DisableTorchFunction, _is_any_autocast_enabled
from torch._C._autograd import _top_saved_tensors_default_hooks

from nbtensor.capture.briefs import Brief, Pattern, pattern_of
from nbtensor.capture.ledger import Ledger
from nbtensor.capture.log import Call
from nbtensor.capture.nests import ATOMS

#: A function, the grad mode, and each argument's type or, for a tensor, whether it requires grad.
Key = tuple[Any, ...]
Args = tuple[Any, ...]


class Shortcut:
    """`first` is the number that autograd was to give its next node, just before a call."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.patterns: dict[Key | None, Pattern | None] = {None: None}

    def match(self, func: Any, args: Args) -> tuple[Key | None, list[Any]]:
        """The call's key, if it may have a pattern, and its arguments with a state for each tensor."""
        given = list(args)
        if _is_any_autocast_enabled() or _top_saved_tensors_default_hooks(True) is not None:
            return None, given
        unchanged, borders = self._ledger.tracker.unchanged, self._ledger.listener.borders
        key = [func, is_grad_enabled()]
        with DisableTorchFunction():
            for position, arg in enumerate(args):
                kind = type(arg)
                if (kind is Tensor or kind is nn.Parameter) and (tracked := unchanged(arg)) and arg.is_cpu:
                    given[position] = state = tracked.state
                    if state.requires_grad and state.edge is None and tracked not in borders:
                        return None, given
                    key.append(state.requires_grad)
                elif kind in ATOMS:
                    key.append(kind)
                else:
                    return None, given
        return tuple(key), given

    def learn(self, key: Key, call: Call, result: Any, first: int) -> None:
        """Take the pattern from a call that has just been entered the long way, if it made a tensor."""
        if type(result) is Tensor and call.inputs and call.outputs:
            grad_fn = result.grad_fn
            alone = grad_fn is not None and grad_fn._sequence_nr() == first
            self.patterns[key] = pattern_of(
                call, self._ledger.wiring.find(grad_fn) if alone else None, grad_fn
            )
        elif call.outputs:
            self.patterns[key] = None

    def enter(
        self, pattern: Pattern, args: Args, given: list[Any], result: Any, first: int, seconds: float
    ) -> bool:
        """False, with nothing logged, if the result is not what the pattern foretold."""
        ledger = self._ledger
        if type(result) is not Tensor or ledger.tracker.find(result) is not None:
            return False
        grad_fn = result.grad_fn
        if type(grad_fn) is not pattern.node_type:
            return False
        if result.requires_grad if grad_fn is None else grad_fn._sequence_nr() != first:
            return False
        state = ledger.tracker.add(result, None, args[0] if pattern.function.views else None)
        brief = Brief(pattern, given, state, ledger.stacks.here(ledger.block), ledger.scope, seconds)
        if grad_fn is not None:
            ledger.wiring.adopt(grad_fn, brief)
            state.edge = brief.number, 0
            ledger.listener.hook(grad_fn, brief.number)
            if ledger.on_result is not None:
                ledger.on_result(state, result)
        ledger.op_count += 1
        ledger.log.append(brief)
        return True

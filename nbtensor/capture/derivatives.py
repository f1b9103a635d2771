"""Ops for the graph that a backward pass builds with `create_graph`, which torch makes out of sight."""

from itertools import groupby

from torch import Tensor

from nbtensor.capture.call_log import CallLog
from nbtensor.capture.functions import Function
from nbtensor.capture.gradient_hooks import ActivePass, Grads
from nbtensor.capture.log import Derived, Node, OpCall, Scope, State

_SUM = Function("add_contributions", "", "derivative")


class Derivatives:
    """One op for each op's backward, and one wherever the engine added contributions up."""

    def __init__(self, ledger: CallLog, listening: ActivePass) -> None:
        self._ledger, self._run = ledger, listening.run
        self._scope = Scope("derivative", "backward pass", "autograd", ledger.scope, listening.run.stack)
        self._parts: dict[State, list[Tensor]] = {}

    def enter(self, trail: list[tuple[Node | State, Grads, Grads]]) -> None:
        for owner, run in groupby(trail, lambda step: step[0].call if isinstance(step[0], Node) else step[0]):
            steps = list(run)
            if isinstance(owner, OpCall):
                self._backward_of(owner, [(n, a, b) for n, a, b in steps if isinstance(n, Node)])
            elif owner is not None and (grad := steps[0][1][0]) is not None:
                self._total(owner, grad)

    def _backward_of(self, call: OpCall, steps: list[tuple[Node, Grads, Grads]]) -> None:
        given: list[Tensor] = []
        sent: list[tuple[State, Tensor]] = []
        for node, above, below in steps:
            for output, state in node.results.items():
                inner = any(state is other for other, _ in sent)  # from a written view to its base
                if (grad := above[output]) is not None and not inner:
                    self._total(state, grad)
                    given.append(grad)
            sent += [(state, grad) for slot, state, _ in node.uses if (grad := below[slot]) is not None]
        function = Function(f"{call.function.name}_backward", call.function.qualified, "derivative")
        self._op(function, given, [grad for _, grad in sent])
        for state, grad in sent:
            self._parts.setdefault(state, []).append(grad)
            self._ledger.log.append(Derived(self._run, self._ledger.state_of(grad), state, call))

    def _total(self, state: State, grad: Tensor) -> None:
        if state in self._parts:
            self._op(_SUM, self._parts.pop(state), [grad])
        elif self._ledger.tracker.find(grad) is None and not grad.requires_grad:
            self._ledger.tracker.add(grad, None)  # the seed
        self._ledger.log.append(Derived(self._run, self._ledger.state_of(grad), state))

    def _op(self, function: Function, tensors: list[Tensor], results: list[Tensor]) -> None:
        ledger = self._ledger
        made = list({id(result): result for result in results if not ledger.tracker.find(result)}.values())
        if made:
            inputs = [ledger.state_of(tensor) for tensor in tensors]
            outputs = [ledger.tracker.add(result, None) for result in made]
            call = OpCall(function, tuple(inputs), {}, inputs, self._run.stack, self._scope, True, outputs)
            ledger.enter(call, tensors, made)

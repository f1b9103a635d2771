"""Ops for the graph that a backward pass builds with `create_graph`. No function mode sees it being built."""

import sys
from itertools import groupby

from torch import Tensor

from nbtensor.capture.call_log import CallLog
from nbtensor.capture.functions import Function
from nbtensor.capture.gradient_hooks import Grads, is_recomputed
from nbtensor.capture.log import EnginePass, GradientOf, Node, OpCall, Scope, State

#: Each node or leaf that ran in a pass, with the gradients into and out of it.
History = list[tuple[Node | State, Grads, Grads]]

_SUM = Function("add_contributions", "", "derivative")


def log_derivatives(calls: CallLog, run: EnginePass, history: History) -> None:
    """Log one op for each op's backward, and one wherever the engine added contributions up."""
    derivatives = _Derivatives(calls, run)
    for owner, group in groupby(_in_tapes_order(history), lambda item: _owner(item[0])):
        items = list(group)
        if isinstance(owner, OpCall):
            derivatives.backward_of(
                owner, [(n, given, sent) for n, given, sent in items if isinstance(n, Node)]
            )
        elif owner is not None and (grad := items[0][1][0]) is not None:
            derivatives.total(owner, grad)


def _owner(ran: Node | State) -> OpCall | State | None:
    return ran.call if isinstance(ran, Node) else ran


def _in_tapes_order(history: History) -> History:
    """Newest op first, and each leaf after the last op that sends it a gradient.

    That is the engine's own order, until it meets nodes that an earlier pass made on a device's thread. Then
    its order depends on how many nodes each thread has ever made, and a replay would list other ops.
    """
    nodes = [ran for ran, _, _ in history if isinstance(ran, Node)]
    has_derivatives = any(node.call and node.call.function.kind == "derivative" for node in nodes)
    if not has_derivatives or any(map(is_recomputed, nodes)):
        return history
    places: dict[OpCall | State | None, tuple[int, int]] = {}
    for node in sorted(nodes, key=lambda node: node.number):
        age, _ = places.setdefault(node.call, (-node.number, 0))
        for _, state, _ in node.uses:
            places.setdefault(state, (age, len(places)))
    return sorted(history, key=lambda item: places.get(_owner(item[0]), (-sys.maxsize, 0)))


class _Derivatives:
    def __init__(self, calls: CallLog, run: EnginePass) -> None:
        self._calls, self._run = calls, run
        self._scope = Scope("derivative", "backward pass", "autograd", calls.scope, run.stack)
        #: The contributions to each state whose total has not come yet.
        self._parts: dict[State, list[Tensor]] = {}

    def backward_of(self, call: OpCall, nodes: list[tuple[Node, Grads, Grads]]) -> None:
        given: list[Tensor] = []
        sent: list[tuple[State, Tensor]] = []
        for node, above, below in nodes:
            for output, state in node.results.items():
                inner = any(state is other for other, _ in sent)  # from a written view to its base
                if (grad := above[output]) is not None and not inner:
                    self.total(state, grad)
                    given.append(grad)
            sent += [(state, grad) for slot, state, _ in node.uses if (grad := below[slot]) is not None]
        function = Function(f"{call.function.name}_backward", call.function.qualified, "derivative")
        self._op(function, given, [grad for _, grad in sent])
        for state, grad in sent:
            self._parts.setdefault(state, []).append(grad)
            self._calls.log.append(GradientOf(self._run, self._calls.state_of(grad), state, call))

    def total(self, state: State, grad: Tensor) -> None:
        if state in self._parts:
            self._op(_SUM, self._parts.pop(state), [grad])
        elif self._calls.tracker.find(grad) is None and not grad.requires_grad:
            self._calls.tracker.add(grad, None)  # the seed
        self._calls.log.append(GradientOf(self._run, self._calls.state_of(grad), state))

    def _op(self, function: Function, tensors: list[Tensor], results: list[Tensor]) -> None:
        """There is no op where the gradient was passed on unchanged."""
        calls = self._calls
        made = list({id(result): result for result in results if not calls.tracker.find(result)}.values())
        if made:
            inputs = [calls.state_of(tensor) for tensor in tensors]
            outputs = [calls.tracker.add(result, None) for result in made]
            call = OpCall(function, tuple(inputs), {}, inputs, self._run.stack, self._scope, True, outputs)
            calls.add_op(call, tensors, made)

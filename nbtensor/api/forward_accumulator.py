"""Forward mode: the tape that carries a tangent along with each value."""

from __future__ import annotations

from contextlib import ExitStack
from types import TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from nbtensor.api.arguments import Nest, or_zeros, wants_zeros
from nbtensor.api.block_tape import BlockTape
from nbtensor.autodiff.gradient import Grads, differentiating_recorders
from nbtensor.autodiff.jvp import push_forward
from nbtensor.capture import Function, State, Watched, as_one_op
from nbtensor.common.interrupts import always_exits
from nbtensor.common.torch_state import torch_function_off, unobserved
from nbtensor.recording import Step
from nbtensor.recording.timeline import NO_TANGENTS

_JVP = Function("jvp", "nbtensor.ForwardAccumulator.jvp", "opaque")


class ForwardAccumulator(BlockTape):
    """Records its block, and finds how fast each value moves when `primals` move at `tangents`."""

    def __init__(self, primals: Any, tangents: Any) -> None:
        super().__init__()
        nest = Nest("primals", primals)
        self._primals = nest.tensors
        if len({id(primal) for primal in self._primals}) < len(self._primals):
            raise ValueError(
                "primals holds the same tensor twice. List it once, with the sum of its tangents."
            )
        seeds = nest.seeds("tangents", tangents)
        self._tangents = [seed for seed in seeds if seed is not None]
        if len(self._tangents) < len(seeds):
            raise TypeError("tangents must give a tensor or a number for each of primals, not None.")
        self._recorder.watched.add(self._primals)
        #: What the tapes around this one watch. They may differentiate its tangents after all have ended.
        self._enclosing: list[Watched] = []
        #: The tensors are held so that their hooks can be found.
        self._edges: list[tuple[State, GradientEdge, Tensor]] = []
        edges = self._edges
        self._recorder.on_each_result(
            lambda state, tensor: edges.append((state, get_gradient_edge(tensor), tensor))
        )

    def jvp(self, primals: Any, unconnected_gradients: str = "none") -> Any:
        """The tangent of a tensor, or of each in a nest: None, or zeros, where no primal leads to it."""
        zeros, nest = wants_zeros(unconnected_gradients), Nest("primals", primals, differentiable=False)
        outer = [other for other in differentiating_recorders() if other is not self._recorder]
        if outer or self._enclosing:
            found = as_one_op(_JVP, tuple(nest.tensors), {}, lambda: self._compute(nest.tensors, True))
        else:
            found = self._recall(nest.tensors) or self._compute(nest.tensors, False)
        return nest.mirror(or_zeros(found, nest.tensors, zeros))

    @always_exits(is_open=lambda self: self._recorder.is_recording)
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        super().__exit__(kind, error, trace)
        if error is None:
            try:
                self._sweep()
            except Exception as failure:  # only `jvp` may raise it: the tensor asked for may be fine
                self._recording.add_note(f"{NO_TANGENTS} {failure}")

    def _prepare(self) -> None:
        self._enclosing = [recorder.watched for recorder in differentiating_recorders()]

    def _recall(self, tensors: list[Tensor]) -> Grads | None:
        """Tangents from the end of the block, which hold even if the graph has been freed since."""
        if self._recording.is_cut:  # the block may have gone on to write to these tensors
            return None
        values = [self._value_of(tensor) for tensor in tensors]
        tangents = [value.tangent for value in values if value is not None and value.tangent is not None]
        with unobserved():
            return [tangent.clone() for tangent in tangents] if len(tangents) == len(tensors) else None

    def _compute(self, tensors: list[Tensor], create_graph: bool) -> Grads:
        with ExitStack() as stack, torch_function_off():
            for watched in self._recorder.watched, *self._enclosing:
                stack.enter_context(watched)
            node_map = self._recorder.node_map
            primals = {id(primal) for primal in self._primals}
            live = [
                t
                for t in tensors
                if id(t) in primals or (t.requires_grad and not node_map.is_earlier(t.grad_fn))
            ]
            seeds = [torch.ones_like(tensor) for tensor in live]
            found = push_forward(self._recorder, self._primals, self._tangents, live, seeds, create_graph)
        tangents = {id(tensor): tangent for tensor, tangent in zip(live, found, strict=True)}
        return [tangents.get(id(tensor)) for tensor in tensors]

    def _sweep(self) -> None:
        """Put every value's tangent on the recording, with a step for each op that passes one on."""
        recording = self._read()
        values = [state.value for state, *_ in self._edges if state.value is not None]
        with torch_function_off():
            seeds = [torch.ones(value.shape, dtype=value.dtype, device=value.device) for value in values]
            edges = [edge for state, edge, _ in self._edges if state.value is not None]
            found = push_forward(self._recorder, self._primals, self._tangents, edges, seeds, False)
            starts = zip(map(self._value_of, self._primals), self._tangents, strict=True)
            for value, tangent in *zip(values, found, strict=True), *starts:
                if value is not None and tangent is not None:
                    value.tangent = tangent.detach().clone()
        recording.steps[:] = [step for step in recording.steps if step.phase != "tangent"]
        moved = (op for op in recording.ops if any(value.tangent is not None for value in op.outputs))
        recording.steps += [Step("tangent", op) for op in moved if op.differentiable]
        recording.mark_changed()

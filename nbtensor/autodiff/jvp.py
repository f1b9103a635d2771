"""Forward mode, from two backward passes.

A backward pass is linear in its seed, so differentiating it by that seed runs the same derivatives the
other way. Unlike torch's dual tensors, this needs no change to the program, nests, and works afterwards.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor

from nbtensor.autodiff.gradient import Grads, through
from nbtensor.capture import Output, Recorder, muted, nodes_below
from nbtensor.common.torch_state import torch_function_off

_ADVICE = {
    "scaled_dot_product_attention": " Run it under torch.nn.attention.sdpa_kernel(SDPBackend.MATH).",
    "checkpoint": " Give it use_reentrant=False.",
}


def push_forward(
    recorder: Recorder,
    primals: list[Tensor],
    tangents: list[Tensor],
    outputs: Sequence[Output],
    seeds: list[Tensor],
    create_graph: bool,
) -> Grads:
    """The tangent of each output; None for one that no primal leads to. `seeds` are ones like them."""
    below = nodes_below(outputs, recorder.node_map.is_outside)
    # What its function closes over is not in the graph, so the tangent would be silently short.
    if any(node.name() == "CheckpointFunctionBackward" for node in below):
        raise _refusal("checkpoint")
    hooked = [*primals, *recorder.live_tensors()]
    with _without_hooks(hooked, below), through(recorder, outputs), muted(), torch.enable_grad():
        connected = _connected(outputs, below, primals)
        if not any(connected):
            return [None] * len(outputs)
        live = [
            (output, seed.requires_grad_())
            for output, seed, ok in zip(outputs, seeds, connected, strict=True)
            if ok
        ]
        blame = _Blame(recorder)
        with blame.noting(below):
            grads = torch.autograd.grad(
                [output for output, _ in live],  # type: ignore[arg-type]
                primals,
                [seed for _, seed in live],
                create_graph=True,
                allow_unused=True,
            )
        pairs = [
            (g.to_dense(), t)
            for g, t in zip(grads, tangents, strict=True)
            if g is not None and g.requires_grad
        ]
        found = iter([torch.zeros_like(seed) for _, seed in live])
        if pairs:
            with blame.naming_failures():
                found = iter(
                    torch.autograd.grad(
                        [grad for grad, _ in pairs],
                        [seed for _, seed in live],
                        [tangent for _, tangent in pairs],
                        retain_graph=True,
                        create_graph=create_graph,
                        materialize_grads=True,
                    )
                )
        return [next(found) if ok else None for ok in connected]


@contextmanager
def _without_hooks(tensors: list[Tensor], nodes: list[Any]) -> Iterator[None]:
    """Keep the user's backward hooks out of a pass whose numbers are no gradients of theirs."""
    with torch_function_off():
        tables = [tensor._backward_hooks for tensor in tensors]
    for node in nodes:
        # A node's table of hooks can be reached only through the handle of a new hook.
        for handle in node.register_prehook(print), node.register_hook(print):
            tables.append(handle.hooks_dict_ref())
            handle.remove()
    removed = [(table, dict(table)) for table in {id(table): table for table in tables if table}.values()]
    for table, _ in removed:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in removed:
            table.update(hooks)


def _connected(outputs: Sequence[Output], nodes: list[Any], primals: list[Tensor]) -> list[bool]:
    """A tangent of zero is not a missing one, so this is read from the graph and not from the numbers."""
    consumers: dict[Any, list[Any]] = {}
    known = set(nodes)
    ends = {_edge(primal) for primal in primals}
    pending = []
    for node in nodes:
        for edge in node.next_functions:
            if edge[0] in known:
                consumers.setdefault(edge[0], []).append(node)
                if edge in ends:
                    pending.append(node)
    reached = set(pending)
    while pending:
        new = set(consumers.get(pending.pop(), ())) - reached
        reached |= new
        pending += new
    return [_edge(output) in ends or _edge(output)[0] in reached for output in outputs]


def _edge(output: Output) -> tuple[Any, int]:
    return (torch.autograd.graph.get_gradient_edge(output) if isinstance(output, Tensor) else output)[:2]


class _Blame:
    """Names the op whose backward cannot itself be differentiated."""

    def __init__(self, recorder: Recorder) -> None:
        self._node_map = recorder.node_map
        self._original: set[Any] = set()
        #: For each node that the first pass made, the op whose backward made it.
        self._makers: dict[Any, str] = {}

    @contextmanager
    def noting(self, nodes: list[Any]) -> Iterator[None]:
        self._original = set(nodes)
        started: list[str] = []
        with ExitStack() as stack:
            for grad_fn in nodes:
                node = self._node_map.find(grad_fn)
                name = node.call.function.name if node and node.call else grad_fn.name()
                in_python = isinstance(grad_fn, torch._C._FunctionBase)
                stack.callback(grad_fn.register_hook(partial(self._ran, name, in_python)).remove)
                stack.callback(grad_fn.register_prehook(lambda _, name=name: started.append(name)).remove)
            try:
                yield
            except RuntimeError as error:
                if started and "already been freed" in str(error):
                    raise RuntimeError(
                        f"Forward mode cannot pass through {started[-1]}, since a backward pass has freed "
                        "what it saved. Give that pass retain_graph=True, or run it after the block."
                    ) from error
                raise

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        started: list[str] = []
        with ExitStack() as stack:
            for node, name in self._makers.items():
                stack.callback(node.register_prehook(lambda _, name=name: started.append(name)).remove)
            try:
                yield
            except RuntimeError as error:
                if started and "not implemented" in str(error):
                    raise _refusal(started[-1]) from error
                raise

    def _ran(self, name: str, in_python: bool, sent: Grads, given: Grads) -> None:
        grads = [grad for grad in sent if grad is not None]
        for node in filterfalse(self._is_known, nodes_below(grads, self._is_known)):
            self._makers[node] = name
        # Torch would take such a backward for a constant, and the tangent would be silently short.
        varies = in_python and any(grad is not None and grad.requires_grad for grad in given)
        if varies and any(map(_is_severed, grads)):
            raise _refusal(name)

    def _is_known(self, node: Any) -> bool:
        return node in self._makers or node in self._original


def _is_severed(grad: Tensor) -> bool:
    if grad.grad_fn is not None:
        return grad.grad_fn.name().endswith("::Error")  # what `once_differentiable` leaves
    return not grad.requires_grad and bool(grad.any())


def _refusal(name: str) -> RuntimeError:
    return RuntimeError(
        f"Forward mode cannot pass through {name}, since torch cannot differentiate its backward."
        + _ADVICE.get(name, "")
    )

"""Forward mode, from two backward passes.

A backward pass is linear in its seed, so differentiating it by that seed runs the same derivatives the
other way. Unlike torch's dual tensors, this needs no change to the program, nests, and works afterwards.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import compress, filterfalse
from typing import Any

import torch
from torch import Tensor

from nbtensor.autodiff.fused import unfused_gradients
from nbtensor.autodiff.gradient import Grads, before_block, connected, within_tape
from nbtensor.capture import Output, Recorder, muted, nodes_below
from nbtensor.common.nests import leaves
from nbtensor.common.torch_state import keep_rng, torch_function_off

_ADVICE = {
    "scaled_dot_product_attention": " With dropout, run it under sdpa_kernel(SDPBackend.MATH).",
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
    below = nodes_below(outputs, before_block(recorder))
    # What its function closes over is not in the graph, so the tangent would silently lack a term.
    if any(node.name() == "CheckpointFunctionBackward" for node in below):
        raise _not_differentiable("checkpoint")
    hooked = [*primals, *recorder.live_tensors(), *leaves(list(outputs), Tensor)]
    with (
        _without_hooks(recorder, hooked, below),
        keep_rng(),
        within_tape(recorder, outputs, primals),
        muted(),
        torch.enable_grad(),
    ):
        moving = connected(outputs, below, primals)
        if not any(moving):
            return [None] * len(outputs)
        roots: list[Any] = list(compress(outputs, moving))
        seeds = [seed.requires_grad_() for seed in compress(seeds, moving)]
        op_names = {node: _op_name(recorder, node) for node in below}
        with _nodes_made(op_names) as made, _naming_op(op_names, "already been freed", _freed):
            grads = torch.autograd.grad(roots, primals, seeds, create_graph=True, allow_unused=True)
        varies = [grad is not None and grad.requires_grad for grad in grads]
        found: Sequence[Tensor] = [torch.zeros_like(seed) for seed in seeds]
        if any(varies):
            roots = [grad.to_dense() for grad in compress(grads, varies)]
            tangents = list(compress(tangents, varies))
            with _naming_op(made, "not implemented", _not_differentiable):
                found = torch.autograd.grad(
                    roots,
                    seeds,
                    tangents,
                    retain_graph=True,
                    create_graph=create_graph,
                    materialize_grads=True,
                )
        rest = iter(found)
        return [next(rest) if moves else None for moves in moving]


@contextmanager
def _without_hooks(recorder: Recorder, tensors: list[Tensor], nodes: list[Any]) -> Iterator[None]:
    """Remove the user's backward hooks meanwhile. They would take these passes' numbers for gradients."""
    with torch_function_off():
        tables = [tensor._backward_hooks for tensor in tensors]
    tables += recorder.late_hooks.tables.values()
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


def _op_name(recorder: Recorder, grad_fn: Any) -> str:
    node = recorder.node_map.find(grad_fn)
    return node.call.function.name if node and node.call else str(grad_fn.name())


@contextmanager
def _naming_op(op_names: dict[Any, str], words: str, error_for: Callable[[str], Exception]) -> Iterator[None]:
    """Replace an error of torch's that has these words with one that names the op whose node raised it."""
    started: list[str] = []
    with ExitStack() as hooks:
        for node, name in op_names.items():
            hooks.callback(node.register_prehook(lambda _, name=name: started.append(name)).remove)
        try:
            yield
        except RuntimeError as error:
            if started and words in str(error):
                raise error_for(started[-1]) from error
            raise


@contextmanager
def _nodes_made(op_names: dict[Any, str]) -> Iterator[dict[Any, str]]:
    """Collects the nodes that a pass with `create_graph` makes, each with the op whose backward made it.

    Meanwhile a fused node sends gradients that can be differentiated.
    """
    made: dict[Any, str] = {}

    def is_known(node: Any) -> bool:
        return node in made or node in op_names

    def after_node(node: Any, sent: Any, given: Any) -> Any:
        sent = unfused_gradients(node, sent, given)
        grads = [grad for grad in sent if grad is not None]
        made.update(dict.fromkeys(filterfalse(is_known, nodes_below(grads, is_known)), op_names[node]))
        # Torch would take a detached gradient for a constant, and the tangent would silently lack a term.
        varies = any(grad is not None and grad.requires_grad for grad in given)
        if isinstance(node, torch._C._FunctionBase) and varies and any(map(_is_detached, grads)):
            raise _not_differentiable(op_names[node])
        return sent

    with ExitStack() as hooks:
        for node in op_names:
            hooks.callback(node.register_hook(partial(after_node, node)).remove)
        yield made


def _is_detached(grad: Tensor) -> bool:
    if grad.grad_fn is not None:
        return grad.grad_fn.name().endswith("::Error")  # the node that `once_differentiable` adds
    return not grad.requires_grad and bool(grad.any())


def _freed(name: str) -> RuntimeError:
    return RuntimeError(
        f"Forward mode cannot pass through {name}, since a backward pass has freed "
        "what it saved. Give that pass retain_graph=True, or run it after the block."
    )


def _not_differentiable(name: str) -> RuntimeError:
    return RuntimeError(
        f"Forward mode cannot pass through {name}, since torch cannot differentiate its backward."
        + _ADVICE.get(name, "")
    )

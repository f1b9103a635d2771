"""Runs one recorded backward pass again, and forward mode's sweep."""

import torch
from torch import Tensor

from nbtensor.common.torch_state import torch_function_off
from nbtensor.recording import Pass, Value
from nbtensor.recording.op_facts import is_recomputed
from nbtensor.replay.errors import ReplayError, line_of, not_kept
from nbtensor.replay.tensors import ReplayTensors, require_grad
from nbtensor.sandbox.isolation import StandIns


def run_pass(bench: ReplayTensors, run: Pass, stand_ins: StandIns) -> None:
    program, request = bench.program, run.request
    own_ops, reached = program.made_by[run.index], program.reached[run.index]
    starts = request.seeds if request else _entries(run, reached)
    with torch_function_off():
        for value in (*reached, *(root for root, _ in starts)):
            if not is_recomputed(value.op) and (tensor := bench.find(value)) is not None:
                require_grad(tensor, run.error is None or value.requires_grad)
    roots = [bench.get(root) for root, _ in starts]
    seeds = [_seed(bench, run, tensor, *start) for tensor, start in zip(roots, starts, strict=True)]
    if not roots:
        return
    if program.runs_users_code and stand_ins.guard(roots) is not None:
        raise ReplayError(
            f"The backward pass on {line_of(run.source)} would reach a tensor of the program's own, "
            "which a custom op captures out of the tape's sight. Pass it to that op as an argument."
        )
    if bench.witness is not None:
        bench.witness.expect_derivatives(any(op.kind == "derivative" for op in own_ops))
    asked = {
        position: bench.get(value)
        for position, value in enumerate((request and request.asked) or ())
        if value is not None
    }
    create, retain = (request.create_graph, request.retain_graph) if request else (False, True)
    if request.accumulates if request else any(map(is_recomputed, own_ops)):
        inputs = [*asked.values()] or (_frontier(bench, run) if request and request.asked else None)
        torch.autograd.backward(roots, seeds, retain, create, inputs=inputs)
    elif inputs := [*asked.values(), *_frontier(bench, run)]:
        grads = torch.autograd.grad(roots, inputs, seeds, retain, create, allow_unused=True)
        bench.handed.update(
            ((run.index, position), grad) for position, grad in zip(asked, grads, strict=False)
        )


def sweep_tangents(bench: ReplayTensors) -> dict[Value, Tensor | None]:
    assert bench.witness is not None
    moving = [value for value in bench.program.recording.values if value.tangent is not None]
    starts = {value: value.tangent for value in moving if value.tangent is not None and not _follows(value)}
    primals = [bench.get(value) for value in starts]
    results = [value for value in moving if value not in starts and value in bench.edges]
    with torch_function_off():
        for tensor in primals:
            require_grad(tensor, True)
        forms = [bench.seen[value] for value in results]
        ones = [
            torch.ones(
                value.shape if state is None or state.kept is None else state.kept.shape,
                dtype=value.dtype,
                device=value.device,
            )
            for value, state in zip(results, forms, strict=True)
        ]
    edges = [bench.edges[value] for value in results]
    found = bench.witness.tangents(primals, list(starts.values()), edges, ones)
    return {**starts, **dict(zip(results, found, strict=True))}


def _follows(value: Value) -> bool:
    op = value.op
    return op is not None and bool(op.differentiable)


def _entries(run: Pass, reached: list[Value]) -> list[tuple[Value, Value | Tensor | None]]:
    """Where a pass from outside the block came onto the tape, and with which gradient."""
    roots = run.roots or [value for value in reached if not value.gradients[run.index].contributions]
    return [(root, root.gradients[run.index].total) for root in roots if run.index in root.gradients]


def _seed(
    bench: ReplayTensors, run: Pass, tensor: Tensor, root: Value, seed: Value | Tensor | None
) -> Tensor | None:
    if isinstance(seed, Value):
        return bench.get(seed)
    if seed is None:
        if root.shape.numel() != 1 and run.error is None:
            raise not_kept(root, "the gradient that a backward pass began with at ")
        return None
    with torch_function_off():
        if seed.shape != tensor.shape and bool((seed == 1).all()):  # the sum that `tape.gradient` takes
            return torch.ones_like(tensor)
        return seed.clone()


def _frontier(bench: ReplayTensors, run: Pass) -> list[Tensor]:
    """The tensors at which the recorded pass stopped."""
    stepped = bench.program.stepped[run.index]
    ends = (
        bench.find(value)
        for value in bench.program.reached[run.index]
        if value.op not in stepped
        and (value.next is None or value.next not in bench.seen or value.kind != "result")
    )
    with torch_function_off():
        return [tensor for tensor in ends if tensor is not None and tensor.requires_grad]

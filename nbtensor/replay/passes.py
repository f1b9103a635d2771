"""Runs one recorded backward pass again."""

import torch
from torch import Tensor

from nbtensor.common.torch_state import torch_function_off
from nbtensor.recording import Pass, Value
from nbtensor.recording.op_facts import is_recomputed
from nbtensor.replay.errors import ReplayError, describe_action, not_kept
from nbtensor.replay.observer import Root
from nbtensor.replay.tensors import ReplayTensors, set_requires_grad

Seed = Value | Tensor | None


def run_pass(tensors: ReplayTensors, run: Pass) -> None:
    program, request = tensors.program, run.request
    reached = program.index.reached(run.index)
    starts = request.seeds if request else _outside_seeds(run, reached)
    with torch_function_off():
        for value in (*reached, *(root for root, _ in starts)):
            if not is_recomputed(value.op) and (tensor := tensors.find(value)) is not None:
                set_requires_grad(tensor, run.error is None or value.requires_grad)
    roots = [tensors.get(root) for root, _ in starts]
    seeds = [_seed(tensors, run, root, seed) for root, seed in starts]
    if not roots:
        return
    if program.runs_users_code and not tensors.substitution.extend_to_backward(roots):
        raise ReplayError(
            f"{describe_action(run)} would reach a tensor of the program's own, "
            "which a custom op captures out of the tape's sight. Pass it to that op as an argument."
        )
    if not tensors.observer.before_pass(run, list(map(Root, (value for value, _ in starts), roots, seeds))):
        return
    given = (request and request.asked) or ()
    asked = {position: tensors.get(value) for position, value in enumerate(given) if value is not None}
    create, retain = (request.create_graph, request.retain_graph) if request else (False, True)
    # Run a pass from outside the block by `grad`, unless it has a reentrant checkpoint, which refuses that.
    if request.accumulates if request else any(map(is_recomputed, program.made_by[run.index])):
        inputs = [*asked.values()] or (_end_points(tensors, run) if given else None)
        torch.autograd.backward(roots, seeds, retain, create, inputs=inputs)
    elif inputs := [*asked.values(), *_end_points(tensors, run)]:
        grads = torch.autograd.grad(roots, inputs, seeds, retain, create, allow_unused=True)
        for position, grad in zip(asked, grads, strict=False):
            tensors.returned_grads[run.index, position] = grad


def _outside_seeds(run: Pass, reached: list[Value]) -> list[tuple[Value, Seed]]:
    """Where a pass from outside the block came onto the tape, and with which gradient."""
    roots = run.roots or [value for value in reached if not value.gradients[run.index].contributions]
    return [(root, root.gradients[run.index].total) for root in roots if run.index in root.gradients]


def _seed(tensors: ReplayTensors, run: Pass, root: Value, seed: Seed) -> Tensor | None:
    if isinstance(seed, Value):
        return tensors.get(seed)
    if seed is None:
        if root.shape.numel() != 1 and run.error is None:
            raise not_kept(root, "the gradient that a backward pass began with at ")
        return None
    with torch_function_off():
        # `tape.gradient` differentiates the sum of its target, whose shape the changes may have altered.
        is_sum = seed.shape != tensors[root].shape and bool((seed == 1).all())
        return torch.ones_like(tensors[root]) if is_sum else seed.clone()


def _end_points(tensors: ReplayTensors, run: Pass) -> list[Tensor]:
    """The tensors at which the recorded pass stopped. As `inputs`, they select the same nodes to run."""
    index = tensors.program.index
    stepped = index.steps("backward", run.index)
    ends = (
        tensors.find(value)
        for value in index.reached(run.index)
        # Once a result has been written to, its tensor has another node.
        if value.op not in stepped and not (value.kind == "result" and value.next in tensors.ready)
    )
    with torch_function_off():
        return [tensor for tensor in ends if tensor is not None and tensor.requires_grad]

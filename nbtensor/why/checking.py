"""Holds a replay's gradients to the recorded ones, so that shares add up to what the program got."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor

from nbtensor.common.elements import add, dense, is_inexact
from nbtensor.common.stats import Kept, norm
from nbtensor.recording import Gradient, Value
from nbtensor.recording.index import index_of
from nbtensor.replay.agreement import agree
from nbtensor.replay.errors import NO_HOOKS, ReplayError, describe_line
from nbtensor.why.graph import Graph
from nbtensor.why.question import Source


def check_gradients(graph: Graph, sources: Sequence[Source], found: dict[int, Tensor]) -> None:
    """Raises, naming the cause, if a source's gradient in the graph's pass is not the recorded one."""
    at, between = graph.run.index, values_between(graph)
    check_hooks(between, at)
    margin = max((torch.finfo(v.dtype).eps for v in between if is_inexact(v.dtype)), default=0) ** 0.5
    for place, source in enumerate(sources):
        if not (states := [graph.values[state] for state in source.states.get(at, ())]):
            continue
        recorded = reduce(add, [state.gradients[at].kept for state in states])
        error = _distance(recorded, found.get(place))
        if not error or error <= margin * (norm(recorded) or 0):
            continue
        # Contributions that cancel, as those to a bias before a batch norm do, leave only rounding.
        users = index_of(states[0].recording).users[states[0]]
        above = [v.gradients[at].kept for op in users for v in op.outputs if at in v.gradients]
        if error <= margin**1.5 * max((norm(kept) or 0 for kept in above), default=0):
            continue
        check_forward(graph)
        if hooked := next((value for value in reversed(between) if value.hooked), None):
            raise ReplayError(f"A hook, such as that on {hooked.name}, changed the gradient, {NO_HOOKS}")
        raise ReplayError(
            f"The recorded gradient of {source.name}, in the pass on {describe_line(graph.run.source)}, is "
            "not what the tape's ops give: a module's or a node's backward hook, a use outside the block or "
            "the state of a custom backward had a part in it. A replay cannot redo that."
        )


def values_between(graph: Graph) -> list[Value]:
    indices = sorted(value for slot, value in graph.value_at.items() if graph.carries_flow(slot))
    return [graph.values[index] for index in indices]


def check_hooks(values: Iterable[Value], pass_index: int | None = None) -> None:
    """Raises if a hook or an edit changed the gradient of one of these values: in this pass, or in any."""
    for value in values:
        for at, gradient in value.gradients.items():
            if pass_index not in (None, at):
                continue
            if gradient.edited:
                raise ReplayError(f"The gradient of {value.name} was edited, which a replay cannot redo.")
            if (hook := _hook_on(value, gradient)) and value not in value.recording.passes[at].roots:
                parts = [part.kept for part in gradient.contributions]
                scale = max((norm(part) or 0 for part in parts), default=0)
                if parts and not agree(gradient.kept, reduce(add, parts), scale if scale < math.inf else 0):
                    raise ReplayError(f"{hook} changed a gradient, {NO_HOOKS}")


def _hook_on(value: Value, gradient: Gradient) -> str | None:
    if value.hooked:
        return f"The hook on {value.name}"
    ops = (part.op for part in gradient.contributions if part.op.name == "backward_hook")
    return next((f"The backward hook of {op.module}" for op in ops), None)


def check_forward(graph: Graph) -> None:
    for root in graph.roots:
        check_numbers(root.value, root.tensor.detach())


def check_numbers(value: Value, found: Kept) -> None:
    """Raises if the replay did not give the value its recorded numbers."""
    size = norm(value.kept)
    if size is None or found is None or value.uninitialised:
        return
    if _distance(value.kept, found) > torch.finfo(value.dtype).eps ** 0.5 * size:
        raise ReplayError(
            f"{value.name} has other numbers when its ops run again. They depend on something that is not on "
            "the tape, such as a variable that has changed since, or another random generator."
        )


def _distance(recorded: Kept, found: Kept) -> float:
    """The norm of the difference or, with only a sketch, the difference of the norms. NaN counts as equal."""
    if recorded is None:
        return 0
    if isinstance(recorded, Tensor) and isinstance(found, Tensor):
        recorded, found = dense(recorded), dense(found)
        if torch.equal(recorded, found):
            return 0
        return norm((recorded - found).nan_to_num(0, 0, 0)) or 0
    difference = abs((norm(recorded) or 0) - (norm(found) or 0))
    return difference if math.isfinite(difference) else 0

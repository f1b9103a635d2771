"""What a scene says of each value: its data, and how its gradient grows step by step in each pass."""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from itertools import groupby

import torch

from nbtensor.axes import Meaning, meaning_of
from nbtensor.common.elements import add
from nbtensor.common.stats import Kept
from nbtensor.common.words import dtype_text, shorten, token_text
from nbtensor.recording import Recording, Value
from nbtensor.recording.turns import turn_name
from nbtensor.view import schema
from nbtensor.view.explanations import is_quick_to_name
from nbtensor.view.graph import Graph
from nbtensor.view.preview import PreviewTable

_MAX_TEXT = 60


def meanings(recording: Recording) -> Callable[[Value], Meaning]:
    """What a scene takes each value's axes to be."""
    return cache(meaning_of if is_quick_to_name(recording) else lambda value: Meaning.unknown(value.shape))


def describe_values(graph: Graph, passes: set[int], previews: PreviewTable) -> dict[str, schema.Value]:
    described: dict[str, schema.Value] = {}
    state_numbers: dict[Value | None, int] = {None: 0}
    for value in sorted(graph.shown, key=lambda value: value.index):
        earlier, count = value.previous, 1
        while earlier is not None and earlier not in state_numbers:
            earlier, count = earlier.previous, count + 1
        state_numbers[value] = state_numbers[earlier] + count
        tangent = value.tangent
        described[str(value.index)] = {
            "index": value.index,
            "name": shorten(turn_name(value)),
            "shape": list(value.shape),
            "dtype": dtype_text(value.dtype),
            "device": str(value.device),
            "requiresGrad": value.requires_grad,
            "kind": value.kind,
            "state": state_numbers[value],
            "at": graph.index.position(value.op) if value.op else 0,
            "data": previews.add_data(value),
            "tangent": None
            if tangent is None
            else {"at": graph.index.position(value.op, "tangent"), "glance": previews.add(tangent, value)},
            "gradients": [
                _gradient(value, pass_index, graph, previews)
                for pass_index in sorted(passes.intersection(value.gradients))
            ],
        }
        meaning = previews.meaning_of(value)
        if any(meaning.names):
            described[str(value.index)]["axes"] = [name and shorten(name) for name in meaning.names]
        if any(meaning.labels):
            described[str(value.index)]["labelled"] = True
        if value.dtype in (torch.int32, torch.int64) and (text := _text(meaning)):
            described[str(value.index)]["text"] = text
    return described


def _text(meaning: Meaning) -> str:
    """How the first example's tokens begin."""
    axis = meaning.text_axis()
    tokens = () if axis is None else meaning.labels_along(axis, (0,) * len(meaning.shape)) or ()
    return shorten(" ".join(token_text(token).strip() for token in tokens[:_MAX_TEXT]), _MAX_TEXT)


def _gradient(value: Value, pass_index: int, graph: Graph, previews: PreviewTable) -> schema.Gradient:
    arrivals = list(_arrivals(value, pass_index, graph, previews))
    run, gradient = value.recording.passes[pass_index], value.gradients[pass_index]
    seeded = value in run.roots
    if arrivals and not seeded:
        first = arrivals[0]["at"]
    else:
        first = graph.index.position(None if seeded else value.op, "backward", pass_index)
    last = max((arrival["at"] for arrival in arrivals), default=first)
    is_unfinished = gradient.partial or (run.error is not None and gradient.kept is None and bool(arrivals))
    return {
        "pass": pass_index,
        "seeded": seeded,
        "first": first,
        "last": len(value.recording.steps) + 1 if is_unfinished else last,
        "total": previews.add(gradient.kept, value),
        "arrivals": arrivals,
    }


def _arrivals(
    value: Value, pass_index: int, graph: Graph, previews: PreviewTable
) -> Iterator[schema.Arrival]:
    """Each contribution with the sum so far. Those from one sealed fold arrive as one, after the last."""
    contributions = value.gradients[pass_index].contributions
    total: Kept = None
    count = 0
    for _, run in groupby(
        contributions, lambda part: graph.places[part.op.index] if graph.is_sealed(part.op) else part
    ):
        parts = list(run)
        grad: Kept = reduce(add, (part.kept for part in parts))
        total = add(total, grad) if count else grad
        preview = (
            previews.add(parts[0].kept, value) if len(parts) == 1 else previews.add_temporary(grad, value)
        )
        yield {
            "at": graph.index.position(parts[-1].op, "backward", pass_index),
            "from": graph.places[parts[-1].op.index],
            "count": len(parts),
            "glance": preview,
            "sum": previews.add_temporary(total, value) if count else preview,
        }
        count += len(parts)

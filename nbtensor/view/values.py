"""What a scene says of each value: its data, and how its gradient grows step by step in each pass."""

from collections.abc import Iterator
from functools import reduce
from itertools import groupby

from nbtensor.common.elements import add
from nbtensor.common.stats import Kept
from nbtensor.common.words import dtype_text, shorten
from nbtensor.recording import Value
from nbtensor.view import schema
from nbtensor.view.graph import Graph
from nbtensor.view.preview import PreviewTable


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
            "name": shorten(value.name),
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
    return described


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

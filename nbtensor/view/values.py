"""What a scene says of each value: its data, and how its gradient grows step by step in each pass."""

from collections.abc import Iterator
from functools import reduce
from itertools import groupby

from nbtensor.common.elements import add
from nbtensor.common.words import shorten
from nbtensor.recording import Recording, Value
from nbtensor.view.elements import Json
from nbtensor.view.graph import Graph
from nbtensor.view.preview import PreviewTable
from nbtensor.view.timeline import Clock


def describe_values(
    recording: Recording, graph: Graph, passes: set[int], clock: Clock, previews: PreviewTable
) -> dict[str, Json]:
    states: dict[Value | None, int] = {None: 0}
    for value in recording.values:
        states[value] = states.get(value.previous, 0) + 1

    described = {}
    for value in sorted(graph.shown, key=lambda value: value.index):
        tangent = value.tangent
        described[str(value.index)] = {
            "index": value.index,
            "name": shorten(value.name),
            "shape": list(value.shape),
            "dtype": str(value.dtype).removeprefix("torch."),
            "device": str(value.device),
            "requiresGrad": value.requires_grad,
            "kind": value.kind,
            "state": states[value],
            "at": clock.forward(value.op) if value.op else 0,
            "data": previews.add(value.kept, value),
            "tangent": None
            if tangent is None
            else {"at": clock.tangent(value), "glance": previews.add(tangent, value)},
            "gradients": [
                _gradient(value, pass_index, graph, clock, previews)
                for pass_index in sorted(passes.intersection(value.gradients))
            ],
        }
    return described


def _gradient(value: Value, pass_index: int, graph: Graph, clock: Clock, previews: PreviewTable) -> Json:
    arrivals = list(_arrivals(value, pass_index, graph, clock, previews))
    run, gradient = value.recording.passes[pass_index], value.gradients[pass_index]
    seeded = value in run.roots
    cut_short = gradient.partial or (run.error is not None and gradient.kept is None and bool(arrivals))
    if seeded:
        first = clock.pass_start(pass_index)
    else:
        first = arrivals[0]["at"] if arrivals else clock.backward(value.op, pass_index)
    return {
        "pass": pass_index,
        "seeded": seeded,
        "first": first,
        "last": clock.end + 1 if cut_short else max((arrival["at"] for arrival in arrivals), default=first),
        "total": previews.add(gradient.kept, value),
        "arrivals": arrivals,
    }


def _arrivals(
    value: Value, pass_index: int, graph: Graph, clock: Clock, previews: PreviewTable
) -> Iterator[Json]:
    """Each contribution with the sum so far. Those from one sealed fold arrive as one, after the last."""
    contributions = value.gradients[pass_index].contributions
    total, count = None, 0
    for _, run in groupby(
        contributions, lambda part: graph.places[part.op.index] if graph.is_sealed(part.op) else part
    ):
        parts = list(run)
        grad = reduce(add, (part.grad for part in parts))
        total = add(total, grad) if count else grad
        preview = (
            previews.add(parts[0].kept, value) if len(parts) == 1 else previews.add_temporary(grad, value)
        )
        yield {
            "at": clock.backward(parts[-1].op, pass_index),
            "from": graph.places[parts[-1].op.index],
            "count": len(parts),
            "glance": preview,
            "sum": previews.add_temporary(total, value) if count else preview,
        }
        count += len(parts)

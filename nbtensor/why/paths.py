"""The heaviest paths from a source to the loss.

The flows tell how heavy a path is likely to be. Its exact share takes a backward pass along that path alone,
since a tensor's tangent mixes all the paths that lead to it.
"""

import math
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from itertools import count, islice, pairwise

from torch import Tensor

from nbtensor.recording import Value
from nbtensor.why.graph import Graph
from nbtensor.why.results import Edge, Flows, PassFlows
from nbtensor.why.terms import along

Path = tuple[int, ...]

#: If there are no more paths than this, all are measured.
_ALL_PATHS = 64
#: The weight of an edge that has no flow. Paths through it may still have shares, which cancel.
_LEAST = 1e-300


def candidates(flows: Flows, values: Sequence[Value], k: int) -> list[Path]:
    """More than `k` of the paths that look heaviest, or all if there are few."""
    most = max(_ALL_PATHS, 2 * k) + 1
    found = [path for one in flows.passes.values() for path in islice(_heaviest_first(one, values), most)]
    paths = list(dict.fromkeys(path for _, path in sorted(found, reverse=True)))
    return paths if len(paths) <= _ALL_PATHS else paths[: 2 * k]


def _heaviest_first(flows: PassFlows, values: Sequence[Value]) -> Iterator[tuple[float, Path]]:
    """Each path with the log of its estimated share. For scalars, that is exact."""
    sizes = {value: abs(sum(flows.edges[edge] for edge in edges)) for value, edges in flows.uses.items()}
    steps: dict[int, dict[int | None, float]] = {}
    best: dict[int | None, float] = {None: 0.0}
    for value, edges in reversed(flows.uses.items()):
        whole = sizes[value] if values[value].shape.numel() == 1 else 0
        whole = 1 if value in flows.sources else whole or sum(abs(flows.edges[edge]) for edge in edges)
        steps[value] = {}
        for edge in edges:
            targets = [target for target in flows.targets[edge] if target in best]
            spread = _log(sum(sizes[target] for target in targets))
            weight = _log(abs(flows.edges[edge])) - _log(whole or 1)
            steps[value] |= {target: weight + _log(sizes[target]) - spread for target in targets}
            if edge[1] is None:
                steps[value][None] = weight
        best[value] = max((weight + best[to] for to, weight in steps[value].items()), default=-math.inf)

    # An entry is a path's start, as a linked list. Of equally good ones the newest goes first, and so is
    # finished before another is begun.
    order = count(0, -1)
    heap: list[tuple[float, int, int | None, tuple[object, ...]]] = []
    for source in flows.sources:
        heappush(heap, (-best[source], next(order), source, ()))
    while heap:
        cost, _, last, before = heappop(heap)
        if last is None:
            yield -cost, _unlinked(before)
            continue
        for to, weight in steps[last].items():
            heappush(heap, (cost + (best[last] - (weight + best[to])), next(order), to, (last, before)))


def _log(size: float) -> float:
    return math.log(max(size, _LEAST) if math.isfinite(size) else 1 / _LEAST)


def _unlinked(link: tuple[object, ...]) -> Path:
    path = []
    while link:
        path.append(link[0])
        link = link[1]  # type: ignore[assignment]
    return tuple(reversed(path))  # type: ignore[arg-type]


def measure(graph: Graph, direction: list[Tensor], path: Path) -> float:
    """The path's share in the graph's pass."""
    if not all(value in graph.states for value in path):
        return 0.0
    following = dict(pairwise(path))

    def is_open(edge: Edge, targets: list[int]) -> bool:
        return following.get(edge[0]) in targets if targets else edge[0] == path[-1]

    return along(direction, graph.gradients(is_open))

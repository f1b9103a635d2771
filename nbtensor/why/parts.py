"""Which edges one example, term or path takes, and how much of each edge's flow is its own."""

import math
from collections.abc import Iterable, Mapping
from itertools import pairwise

import torch
from torch import Tensor

from nbtensor.common.elements import dense
from nbtensor.recording import Op, Recording
from nbtensor.why.examples import BatchAxis
from nbtensor.why.results import Edge, Flows, LossTerm, PassFlows, PathShare

#: None stands for a flow that was not measured.
EdgeFlows = dict[Edge, float | None]

#: An op singles out an example if it raises the example's part of the squared gradient by this much.
_LEAST_RISE = 0.25


def of_total(flows: Flows) -> EdgeFlows:
    return _summed(flows, (item for one in flows.passes.values() for item in one.edges.items()))


def of_example(flows: Flows, axes: Mapping[int, BatchAxis], identity: int, row: int) -> EdgeFlows:
    """The flow through the example's own rows. Where there is no batch axis, it is mixed with the others'."""
    found: list[tuple[Edge, float | None]] = []
    for one in flows.passes.values():
        rows = {e: float(f[row]) for e, f in one.by_example.items() if axes[e[0]].identity == identity}
        rows = {edge: flow for edge, flow in rows.items() if flow}
        whole = {edge for edge in one.edges if edge[0] in axes and axes[edge[0]].identity == identity}
        found += [(edge, None) for edge in _leading_to(one, rows) - whole]
        found += _with_onward(one, rows, whole).items()
    return _summed(flows, found)


def of_term(flows: Flows, term: LossTerm) -> EdgeFlows:
    """An edge that leads to this term alone has all its flow. On any other, the term's part is unknown."""
    found: list[tuple[Edge, float | None]] = []
    for at, edges in term.edges.items():
        if (one := flows.passes.get(at)) is None:
            continue
        ends = {edge: one.edges[edge] for edge in edges if edge in one.edges}
        own = set(ends)
        leading = _leading_to(one, ends)
        for uses in reversed(one.uses.values()):
            for edge in leading.intersection(uses):
                is_own = all(own.issuperset(one.uses[target]) for target in one.targets[edge])
                own.update([edge] if is_own else [])
                found.append((edge, one.edges[edge] if is_own else None))
        found += _with_onward(one, ends, set(ends)).items()
    return _summed(flows, found)


def of_path(flows: Flows, path: PathShare) -> EdgeFlows:
    return {
        edge: path.share
        for one in flows.passes.values()
        for value, target in pairwise(path.values)
        for edge in one.uses.get(value, ())
        if target in one.targets[edge]
    }


def singling_out(
    recording: Recording, flows: Flows, axes: Mapping[int, BatchAxis], identity: int, row: int, share: float
) -> Op | None:
    """The op whose backward does most to make an example's gradient larger than the others'.

    Only an op that nearly all the example's `share` passes through counts.
    """

    def part(value: int, grad: object) -> float | None:
        axis = axes.get(value)
        if axis is None or axis.identity != identity:
            return 0.0
        if not isinstance(grad, Tensor):
            return None
        squares = axis.sum_by_example(dense(grad).cpu().abs().double().square())
        squares = squares if squares.isfinite().all() else (~squares.isfinite()).to(torch.float64)
        return float(squares[row] / squares.sum()) if squares.any() else None

    best, found = _LEAST_RISE, None
    for at, one in flows.passes.items():
        for (value, op), rows in one.by_example.items():
            if op is None or axes[value].identity != identity:
                continue
            flow = float(rows[row])
            if abs(flow) < 0.9 * abs(share) or (math.isfinite(flow) and not math.isfinite(share)):
                continue
            gradients = {v: recording.values[v].gradients.get(at) for v in (value, *one.targets[value, op])}
            own = gradients.pop(value)
            sent = [part(value, c.kept) for c in (own.contributions if own else ()) if c.op.index == op]
            given = [part(target, gradient and gradient.kept) for target, gradient in gradients.items()]
            for after in sent:
                rises = [after - before for before in given if after is not None and before is not None]
                if rises and min(rises) > best:
                    best, found = min(rises), recording.ops[op]
    return found


def _leading_to(one: PassFlows, ends: Iterable[Edge]) -> set[Edge]:
    """The other edges from which one of these can be reached."""
    ends, found = set(ends), set[Edge]()
    before = {value for value, _ in ends}
    for value, edges in reversed(one.uses.items()):
        if leading := [edge for edge in edges if not before.isdisjoint(one.targets[edge])]:
            before.add(value)
            found.update(leading)
    return found - ends


def _with_onward(one: PassFlows, own: Mapping[Edge, float], settled: set[Edge]) -> EdgeFlows:
    """These flows, carried on to the loss along edges that are not `settled`. At a fork they are unknown."""
    found: EdgeFlows = dict(own)
    arrived: dict[int, float | None] = {}
    for value, edges in one.uses.items():
        for edge in edges:
            if value in arrived and edge not in settled:
                found[edge] = arrived[value] if len(edges) == 1 else None
            for target in one.targets[edge] if edge in found else ():
                flow = found[edge] if len(one.targets[edge]) == 1 else None
                arrived[target] = _add(arrived.get(target, 0.0), flow)
    return found


def _summed(flows: Flows, parts: Iterable[tuple[Edge, float | None]]) -> EdgeFlows:
    """Over all the passes."""
    found: EdgeFlows = {}
    for edge, flow in parts:
        found[edge] = None if edge[0] in flows.unknown else _add(found.get(edge, 0.0), flow)
    return found


def _add(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first + second

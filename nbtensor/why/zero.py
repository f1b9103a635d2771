"""Why a gradient is zero: where its flow cancels, or where it stops."""

from nbtensor.common.words import first_few, number_in_words
from nbtensor.replay.errors import describe_action
from nbtensor.why.flows import structure_of
from nbtensor.why.graph import Graph
from nbtensor.why.results import Edge
from nbtensor.why.tangents import Sweep, products


def causes_of_zero(graph: Graph, sweep: Sweep) -> list[str]:
    """Sentences, from a sweep in a direction that is not zero."""
    ops, values, found = graph.values[0].recording.ops, graph.values, structure_of(graph)
    moved = {value for value, tangent in sweep.tangents.items() if tangent.any()}
    carrying: dict[Edge, float] = {}
    for edge, contribution in sweep.contributions:
        if edge[0] in moved and (flows := products(sweep.tangents[edge[0]], contribution).nan_to_num()).any():
            carrying[edge] = carrying.get(edge, 0) + float(flows.sum())
    # An op that flow goes into, but that has none left to pass on.
    passing = {value for value, _ in carrying}
    cancelling: dict[int, list[Edge]] = {}
    for edge in carrying:
        if edge[1] is not None and passing.isdisjoint(found.targets[edge]):
            cancelling.setdefault(edge[1], []).append(edge)
    causes = []
    for at, edges in sorted(cancelling.items()):
        parts = first_few([f"{number_in_words(carrying[e])} through {values[e[0]].name}" for e in edges])
        what = parts if len(edges) > 1 else f"that through {values[edges[0][0]].name} adds up to 0"
        causes.append(f"Its flow cancels in {describe_action(ops[at])}: {what}.")
    if carrying:
        roots = first_few([values[value].name for value, op in carrying if op is None])
        return causes or [f"Its flow through {roots} cancels against itself, or against another pass's."]
    for (value, op), targets in sorted(found.targets.items(), key=lambda item: item[0][1] or 0):
        if value in moved and op is None:
            causes.append(f"It reaches {values[value].name} only where the pass's seed is 0.")
        elif value in moved and op is not None and moved.isdisjoint(targets):
            name = values[value].name
            causes.append(f"Its flow stops at {describe_action(ops[op])}, whose slope by {name} is 0 there.")
    return causes

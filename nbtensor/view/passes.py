"""Which backward passes a scene describes. A long loop has too many to send."""

from nbtensor.recording import Recording, Value
from nbtensor.view.graph import Graph
from nbtensor.view.preview import MAX_NUMBERS

#: A scene describes every pass of a tape that has no more than this.
_ALL_PASSES = 20
#: A number costs so much less than a thumbnail that this many times more passes fit.
_MORE_FOR_NUMBERS = 5
#: When the viewer asks for a pass, it gets so many from there on, to step through.
_ASKED = 10


def choose_passes(recording: Recording, graph: Graph, limit: int, asked: list[int]) -> set[int]:
    """The passes that the viewer `asked` for, and as many as fit of those that matter most to the graph."""
    count = len(recording.passes)
    chosen = set(range(count)) if count <= _ALL_PASSES else _through_nodes(recording, graph)
    chosen = set(sorted(chosen)[-limit:])
    # A weight after an update has its only gradient in the next turn, which may be folded.
    single = {next(iter(value.gradients)) for value in graph.shown if len(value.gradients) == 1}
    chosen.update(sorted(single - chosen)[: limit - len(chosen)])
    repeated = [value for value in graph.shown if len(value.gradients) > 1]
    if all(value.shape.numel() <= MAX_NUMBERS for value in repeated):
        others = {index for value in repeated for index in value.gradients} - chosen
        if len(others) <= _MORE_FOR_NUMBERS * limit:
            chosen |= others
    return chosen.union(*(range(first, min(first + min(_ASKED, limit), count)) for first in asked))


def _through_nodes(recording: Recording, graph: Graph) -> set[int]:
    """The passes through an op that has a node, and the last through each sealed fold."""
    kept: dict[object, int] = {}
    for step in recording.steps:
        if (index := step.pass_index) is not None:
            kept[graph.places[step.op.index] if graph.is_sealed(step.op) else index] = index
    return set(kept.values())


def omitted_passes(value: Value, chosen: set[int]) -> list[list[int]]:
    """The passes that reached a value and are not described, as runs from a first to a last."""
    runs: list[list[int]] = []
    for index in sorted(value.gradients.keys() - chosen):
        if runs and runs[-1][1] == index - 1:
            runs[-1][1] = index
        else:
            runs.append([index, index])
    return runs

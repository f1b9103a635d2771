"""One question about a gradient. Each answer replays the tape when it is first asked for."""

import math
from collections.abc import Callable
from functools import cached_property

from torch import Tensor

from nbtensor.common.elements import dense
from nbtensor.common.words import counted
from nbtensor.replay.errors import ReplayError
from nbtensor.replay.rerun import Origin, ProgramStart, Rerun, inline_checkpoint, is_reentrant_checkpoint
from nbtensor.why import paths
from nbtensor.why.checking import check_gradients
from nbtensor.why.examples import BatchAxes, examples_of
from nbtensor.why.flows import FlowBuilder, describe_stop, zeros_like_flows
from nbtensor.why.graph import Graph, GraphObserver
from nbtensor.why.question import Direction, Question, recorded_gradients
from nbtensor.why.results import Examples, Flows, LossTerm, PathShare, TermGradients
from nbtensor.why.tangents import sweep
from nbtensor.why.terms import TermPasses, find_terms
from nbtensor.why.zero import causes_of_zero

_MAX_CAUSES = 3


class Analysis:
    """It has a copy of the recording, so the tape may go on growing. Call it with torch functions off."""

    def __init__(self, origin: Origin, question: Question, batch_axes: BatchAxes) -> None:
        self.question, self._batch_axes = question, batch_axes
        self._rerun = Rerun(origin, program := ProgramStart(origin.recording, question.passes))
        self.recording = program.recording
        for op in filter(is_reentrant_checkpoint, self.recording.ops):
            if op.differentiable:
                inline_checkpoint(op)
        gradients = recorded_gradients(self.recording, question) or self._replayed_gradients()
        self._direction = Direction(gradients, question.index)
        self.flows = self._sweep()
        self._shares: dict[paths.Path, float] = {}

    def through(self, value: int) -> float:
        if reason := self.flows.unknown.get(value):
            raise ReplayError(f"The flow through {self.recording.values[value].name} is unknown. {reason}")
        return self.flows.values.get(value, 0.0)

    def elements(self, value: int) -> Tensor:
        self.through(value)
        found = self.flows.elements.get(value)
        if found is None and value in self.flows.values:
            found = self._sweep(value).elements.get(value)
        like = self.recording.values[value]
        return zeros_like_flows(like.shape, like.dtype, like.device) if found is None else found.clone()

    @cached_property
    def examples(self) -> Examples:
        return examples_of(self.recording, self.flows, self._batch_axes)

    @cached_property
    def terms(self) -> list[LossTerm]:
        return find_terms(self.recording, self.question)

    @cached_property
    def term_shares(self) -> list[float]:
        flows = self.flows
        edges = [[(at, edge) for at, found in term.edges.items() for edge in found] for term in self.terms]
        if not any(value in flows.unknown for found in edges for _, (value, _) in found):
            return [sum((flows.passes[at].edges.get(edge, 0) for at, edge in found), 0.0) for found in edges]
        shares = self.term_gradients.shares
        if abs(sum(shares) - flows.total) > 0.02 * sum(map(abs, shares)):
            op = self.recording.ops[min(op for one in flows.passes.values() for op in one.stops)]
            raise ReplayError(f"The terms' gradients do not add up, since they pass {describe_stop(op)}")
        return shares

    @cached_property
    def term_gradients(self) -> TermGradients:
        passes = TermPasses(self.terms, len(self.question.sources))
        self._replay(passes.visit)
        return passes.result(self._direction.parts())

    def paths(self, k: int) -> list[PathShare]:
        found = paths.candidates(self.flows, self.recording.values, k)
        if new := dict.fromkeys((path for path in found if path not in self._shares), 0.0):
            direction = self._direction.parts()

            def visit(graph: Graph) -> None:
                for path in new:
                    new[path] += paths.measure(graph, direction, path)

            self._replay(visit)
            self._shares |= new
        shares = [PathShare(path, self._shares[path]) for path in found]
        return sorted(shares, key=lambda path: -math.inf if math.isnan(path.share) else -abs(path.share))[:k]

    def notes(self) -> list[str]:
        flows, ops = self.flows, self.recording.ops
        notes = self.causes_of_zero[:_MAX_CAUSES]
        if (more := len(self.causes_of_zero) - len(notes)) > 0:
            notes.append(f"It stops or cancels in {counted(more, 'more place')}.")
        if not math.isfinite(flows.total):
            notes.append(
                "A finite share is one of the gradient's finite elements. tape.diagnose() says more."
            )
        stops = sorted({op for one in flows.passes.values() for op in one.stops})
        notes += dict.fromkeys(f"Flows are not measured after {describe_stop(ops[op])}" for op in stops)
        has_examples = any(v in self._batch_axes.by_value for one in flows.passes.values() for v in one.uses)
        if not has_examples and any(self.recording.values[value].shape for value in flows.values):
            notes.append(
                "No value on the way to the loss is known to have a batch axis, so there are no examples. "
                'Name one with tape.label(key, "batch", ...).'
            )
        return notes

    @cached_property
    def causes_of_zero(self) -> list[str]:
        """Empty unless the total is 0."""
        causes: list[str] = []
        if self.flows.total == 0:
            probes = self._direction.probes()
            self._replay(lambda graph: causes.extend(causes_of_zero(graph, sweep(graph, probes, True))))
        return list(dict.fromkeys(causes))

    def _replay(self, visit: Callable[[Graph], None]) -> None:
        self._rerun.run(GraphObserver(self._rerun.program, self.question.sources, visit))

    def _sweep(self, wanted: int | None = None) -> Flows:
        total, direction = self._direction.total, self._direction.parts()
        builder = FlowBuilder(total, self._batch_axes.by_value, wanted)

        def visit(graph: Graph) -> None:
            found = sweep(graph, direction, math.isfinite(total))
            check_gradients(graph, self.question.sources, found.gradients)
            builder.add(graph, found)

        self._replay(visit)
        return builder.finish()

    def _replayed_gradients(self) -> list[Tensor]:
        sums: dict[int, Tensor] = {}

        def visit(graph: Graph) -> None:
            found = graph.gradients()
            check_gradients(graph, self.question.sources, found)
            sums.update({at: dense(grad) + sums.get(at, 0) for at, grad in found.items()})

        self._replay(visit)
        if lost := [source.name for at, source in enumerate(self.question.sources) if at not in sums]:
            raise ReplayError(f"The tape did not keep the gradient of {lost[0]}. Raise max_bytes.")
        return [sums[at] for at in sorted(sums)]

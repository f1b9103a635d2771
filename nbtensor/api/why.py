"""`tape.why()`: a gradient, split by value, element, example, loss term and path."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from nbtensor.api.arguments import limit
from nbtensor.axes import axes_of
from nbtensor.common.collector import collector_paused
from nbtensor.common.torch_state import autocast_off, torch_function_off
from nbtensor.recording import Recording, Value, lookup
from nbtensor.replay.errors import ReplayError
from nbtensor.replay.rerun import Origin
from nbtensor.reports.why import Row, WhyReport, headline, rows_report
from nbtensor.why.analysis import Analysis
from nbtensor.why.examples import BatchAxes
from nbtensor.why.question import all_parameters, ask, parameters_of
from nbtensor.why.results import Flows

T = TypeVar("T")

#: A report measures the terms' own gradients, a backward pass each, only if there are no more than this.
_MAX_TERMS_SHOWN = 6
_MAX_LAYERS_SHOWN, _PATHS_SHOWN = 24, 3


class Rows(list[T]):
    """A list that displays as a table."""

    def __init__(self, items: Iterable[T], row_of: Callable[[T], Row]) -> None:
        super().__init__(items)
        self._row_of = row_of

    def to_pandas(self) -> Any:
        """A `DataFrame` with a row for each item."""
        try:
            import pandas  # type: ignore[import-not-found,import-untyped,unused-ignore]
        except ImportError:
            raise ImportError("to_pandas needs pandas. Install it with `pip install pandas`.") from None
        return pandas.DataFrame(list(map(self._row_of, self)))

    def __str__(self) -> str:
        return rows_report(list(map(self._row_of, self))).text()

    def _repr_html_(self) -> str:
        return rows_report(list(map(self._row_of, self))).html()


@dataclass(frozen=True)
class Term:
    """One term of the loss, with its constant weight."""

    name: str
    value: Value = field(repr=False)
    share: float
    _norm: Callable[[], float] = field(repr=False, compare=False)

    @property
    def norm(self) -> float:
        """The norm of the gradient that this term alone gives."""
        return self._norm()


@dataclass(frozen=True)
class Path:
    """The values from a source to the loss, and the part of the total that takes exactly this way."""

    values: list[Value]
    share: float


class Why:
    """A gradient's signed shares, which add up to `total`. It displays as a short report.

    All but `total`, `through` and `examples` may replay the tape when they are first read.
    """

    def __init__(self, analysis: Analysis, values: list[Value], look_up: Callable[[Any], Value]) -> None:
        self._analysis, self._values, self._look_up = analysis, values, look_up

    @property
    def total(self) -> float:
        """The number explained: one element of the gradient, or its norm."""
        return self._analysis.flows.total

    @property
    def flows(self) -> Flows:
        """The flow of every value and edge as plain data, by their indices on the tape."""
        return self._analysis.flows

    def through(self, key: Any) -> float:
        """The part of `total` that passes through a value."""
        return self._analysis.through(self._index(key))

    def elements(self, key: Any) -> Tensor:
        """The part of `total` that passes through each element of a value."""
        index = self._index(key)
        with asking():
            return self._analysis.elements(index)

    @property
    def examples(self) -> Tensor:
        """Each example's share, one batch after another. It is empty if no batch axis is known."""
        with asking():
            return self._analysis.examples.shares.clone()

    @property
    def ranking(self) -> Rows[Row]:
        """The examples, largest share first, whatever its sign. Each is a `row` of its `batch`."""
        with asking():
            examples = self._analysis.examples
            shares = examples.shares.tolist()
        places = [
            (self._values[batch.value].name, at) for batch in examples.batches for at in range(batch.size)
        ]
        rows: list[Row] = [
            {"example": at, "batch": name, "row": row, "share": share}
            for at, ((name, row), share) in enumerate(zip(places, shares, strict=True))
        ]
        rows.sort(key=lambda row: -math.inf if math.isnan(row["share"]) else -abs(row["share"]))
        return Rows(rows, dict)

    @property
    def terms(self) -> Rows[Term]:
        """The terms of the loss, in the order that they were added."""
        with asking():
            found = zip(self._analysis.terms, self._analysis.term_shares, strict=True)

        def norm_of(at: int) -> Callable[[], float]:
            return lambda: math.sqrt(self._products()[at][at])

        terms = (
            Term(t.name, self._values[t.value], share, norm_of(at)) for at, (t, share) in enumerate(found)
        )
        return Rows(terms, lambda term: {"term": term.name, "share": term.share, "norm": term.norm})

    @property
    def agreement(self) -> Tensor:
        """The cosine of each two terms' gradients. It is NaN for a term whose gradient is 0."""
        with asking():
            products = self._analysis.term_gradients.products.sum(0)
            norms = products.diagonal().sqrt()
            return (products / norms[:, None] / norms).clamp(-1, 1)

    def layers(self, depth: int | None = None) -> Rows[Row]:
        """For each layer, the norm of each term's gradient, and the cosine of each two.

        There is None where a term has no path from the layer. With `depth`, a layer is a module whose path
        has so many parts, and otherwise one that owns parameters.
        """
        depth = None if depth is None else limit("depth", depth, 1)
        names = _distinct([term.name for term in self._analysis.terms])
        rows = []
        for layer, places in self._layers(depth).items():
            dots = self._products(places)
            with asking():
                reached = self._analysis.term_gradients.connected[places].any(0).tolist()
            norms = [math.sqrt(dots[at][at]) if reached[at] else None for at in range(len(names))]
            row: Row = {"layer": layer} | {f"‖{name}‖": n for name, n in zip(names, norms, strict=True)}
            for (a, first), (b, second) in combinations(enumerate(norms), 2):
                row[f"cos({names[a]}, {names[b]})"] = (
                    dots[a][b] / first / second if first and second else None
                )
            rows.append(row)
        return Rows(rows, dict)

    def paths(self, k: int = 5) -> Rows[Path]:
        """The `k` heaviest paths from a source to the loss, whatever their signs."""
        k = limit("k", k, 0)
        with asking():
            found = self._analysis.paths(min(k, 2**31)) if k else []
        paths = (Path([self._values[at] for at in path.values], path.share) for path in found)
        return Rows(paths, lambda p: {"share": p.share, "path": " → ".join(v.name for v in p.values)})

    @property
    def notes(self) -> list[str]:
        """Sentences on why the total is 0, and on any part that could not be split."""
        with asking():
            return self._analysis.notes()

    def to_pandas(self) -> Any:
        """A `DataFrame` with the `flow` through each value between the sources and the loss."""
        flows, rows = self.flows, list[Row]()
        for value in map(self._values.__getitem__, sorted({*flows.values, *flows.unknown})):
            op, flow = value.op, flows.values.get(value.index)
            rows.append({"name": value.name, "op": op and op.name, "module": op and op.module, "flow": flow})
        return Rows(rows, dict).to_pandas()

    def __repr__(self) -> str:
        return f"<Why: {self._headline()}>"

    def __str__(self) -> str:
        return self._report().text()

    def _repr_html_(self) -> str:
        return self._report().html()

    def _index(self, key: Any) -> int:
        value = self._look_up(key)
        if self._values[value.index : value.index + 1] != [value]:
            raise KeyError(f"{value.name} came onto the tape after this question. Call tape.why again.")
        return value.index

    def _products(self, places: list[int] | slice = slice(None)) -> list[list[float]]:
        with asking():
            return self._analysis.term_gradients.products[places].sum(0).tolist()

    def _layers(self, depth: int | None) -> dict[str, list[int]]:
        layers: dict[str, list[int]] = {}
        for place, source in enumerate(self._analysis.question.sources):
            is_parameter = self._values[next(iter(source.states.values()))[0]].kind == "parameter"
            owner = source.name.split(".")[:-1][:depth] if is_parameter else []
            layers.setdefault(".".join(owner) or source.name, []).append(place)
        return layers

    def _headline(self) -> str:
        question = self._analysis.question
        return headline(question.label, question.index, self.total)

    def _report(self) -> WhyReport:
        """A part that cannot be worked out is left out, and a note says why."""
        report = WhyReport(self._headline(), self.total, self.notes)
        try:
            report.add_examples(self.ranking, self._analysis.examples.rest)
        except ReplayError as error:
            report.notes.append(str(error))
        try:
            terms = self.terms
            is_few = 1 < len(terms) <= _MAX_TERMS_SHOWN
            report.add_terms(
                [{"term": term.name, "share": term.share} for term in terms],
                [term.norm for term in terms] if is_few else [],
                self.agreement.tolist() if is_few else [],
            )
            if is_few and len(self._layers(None)) > 1:
                fitting = (d for d in (None, 5, 4, 3, 2) if len(self._layers(d)) <= _MAX_LAYERS_SHOWN)
                report.add_layers(self.layers(next(fitting, 1)))
            report.add_paths([([v.name for v in p.values], p.share) for p in self.paths(_PATHS_SHOWN)])
        except ReplayError as error:
            report.notes.append(str(error))
        return report


@contextmanager
def asking() -> Iterator[None]:
    """Whichever modes the caller has on, a question's own arithmetic is plain, and no tape records it."""
    with torch_function_off(), torch.inference_mode(False), autocast_off():
        yield


def why(origin: Origin, look_up: Callable[[Any], Value], key: Any, index: Any, pass_index: Any) -> Why:
    recording = origin.recording
    origin.check_replayable("tape.why")
    if key is None:
        label, values = all_parameters(recording)
    elif paths := _module_paths(recording, key):
        label, values = paths[0], parameters_of(recording, paths)
        if not values:
            raise ValueError(
                f"The module {label!r} has no parameters on the tape. "
                f"For the gradient of its output, pass tape[{label!r}]."
            )
    else:
        values = [look_up(key)]
        label = values[0].name
    with asking(), collector_paused():
        question = ask(recording, label, values, index, pass_index)
        states = (at for source in question.sources for found in source.states.values() for at in found)
        axes = axes_of(recording, recording.declarations)
        batch_axes = BatchAxes(recording, axes, map(recording.values.__getitem__, states))
        return Why(Analysis(origin, question, batch_axes), list(recording.values), look_up)


def _module_paths(recording: Recording, key: Any) -> list[str]:
    if isinstance(key, nn.Module):
        return lookup.paths_of(recording, key)
    name = lookup.full_name(recording, key) if isinstance(key, str) else None
    return [] if name is None or name in recording.names else [name]


def _distinct(names: list[str]) -> list[str]:
    """Terms that share a name, as those of a loop do, are numbered."""
    return [f"{n} {names[:at].count(n) + 1}" if names.count(n) > 1 else n for at, n in enumerate(names)]

"""Walks two aligned recordings, and lists what differs in the order that it happened."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from nbtensor.checks.compare.alignment import Gap, align
from nbtensor.checks.compare.closeness import Distance, Tolerance, distance, identical, noise, noises, rtols
from nbtensor.common.collector import collector_paused
from nbtensor.common.stats import Kept
from nbtensor.common.words import counted, first_few
from nbtensor.recording import Gradient, Op, Recording, Source, Value
from nbtensor.recording.graph import is_uninitialised
from nbtensor.recording.index import index_of
from nbtensor.recording.op_facts import CASTS
from nbtensor.recording.timeline import NO_TANGENTS

Kind = Literal["value", "gradient", "tangent", "shape", "structure"]
#: The `detail` of an unchecked pair: a tape has no numbers for it, or only a sketch, or stopped too soon.
NOT_KEPT, SKETCHED, PAST_MAX_OPS = "not kept", "only statistics, past max_bytes", "past max_ops"
FORWARD_MODE_FAILED = "forward mode failed"


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Difference:
    """One place at which two tapes disagree.

    `a` and `b` are its value on each tape, or None on a tape that has none. `op` is the op that made
    the value, or that sent the gradient, and `source` is its line. `largest` is the largest difference
    between elements and `relative` that between norms: both are None where there were no numbers to subtract.
    """

    kind: Kind
    name: str
    a: Value | None
    b: Value | None
    op: Op | None = None
    pass_index: int | None = None
    distance: Distance | None = None
    #: What differs, where it is not numbers.
    detail: str = ""

    @property
    def source(self) -> Source | None:
        return self.op.source if self.op else None

    @property
    def largest(self) -> float | None:
        return self.distance.largest if self.distance else None

    @property
    def relative(self) -> float | None:
        return self.distance.relative if self.distance else None

    def __repr__(self) -> str:
        line = f" (line {self.source.line})" if self.source else ""
        return f"<Difference in the {self.kind} of {self.name}{line}: {self.detail or f'{self.largest:.3g}'}>"


@dataclass
class Outcome:
    differences: list[Difference] = field(default_factory=list)
    #: The rest of a program whose tape is cut, then pairs that lack some numbers on one side or both.
    unchecked: list[Difference] = field(default_factory=list)
    #: The pair that is furthest apart among those within tolerance.
    furthest_apart: Difference | None = None
    values: int = 0
    gradients: int = 0
    tangents: int = 0
    #: How many are within tolerance without being equal.
    rounded: int = 0
    casts: int = 0
    #: The letters of the tapes that stopped at `max_ops`.
    cut: str = ""


@collector_paused()
def compare(a: Recording, b: Recording, rtol: float | None, atol: float | None) -> Outcome:
    return _Walk(a, b, rtol, atol).run()


class _Walk:
    """Each difference is yielded with its time: a step of the first tape, or a fraction between two steps."""

    def __init__(self, a: Recording, b: Recording, rtol: float | None, atol: float | None) -> None:
        self._a, self._b, self._rtol, self._atol = a, b, rtol, atol
        self._alignment = align(a, b)
        self._rtols = rtols(a) | rtols(b)
        self._outcome = Outcome(casts=self._alignment.casts, cut="a" * a.is_cut + "b" * b.is_cut)
        self._index = index_of(a)

    def run(self) -> Outcome:
        if self._outcome.cut:
            rest = Difference("structure", "the rest of the program", None, None, detail=PAST_MAX_OPS)
            self._outcome.unchecked.append(rest)
        found = [*self._values(), *self._structure(), *self._gradients(), *self._tangents()]
        self._outcome.differences = [difference for _, difference in sorted(found, key=lambda pair: pair[0])]
        return self._outcome

    def _forward(self, op: Op | None) -> int:
        return self._index.position(op) - 1 if op else len(self._a.steps)

    def _values(self) -> Iterator[tuple[float, Difference]]:
        floors = noises(self._a, self._rtol_of)
        for a, b in self._alignment.values.items():
            tolerance = Tolerance(self._rtol_of(a, b), self._atol, floors.get(a, 0))
            op = a.op or next(iter(self._index.users[a]), None)
            when = self._forward(op) - (0.5 if a.op is None else 0)
            if a.shape != b.shape:
                detail = f"shape {list(a.shape)} in a, {list(b.shape)} in b"
                yield when, Difference("shape", a.name, a, b, op, detail=detail)
            elif any(is_uninitialised(value) and value.op is None for value in (a, b)):
                continue  # a tensor from outside that was only overwritten
            elif a.uninitialised != b.uninitialised:
                detail = f"uninitialised elements: {a.uninitialised:,} in a, {b.uninitialised:,} in b"
                yield when, Difference("value", a.name, a, b, op, detail=detail)
            elif not is_uninitialised(a) and (
                apart := self._measure("value", a, b, a.kept, b.kept, tolerance)
            ):
                yield when, Difference("value", a.name, a, b, op, None, apart)

    def _structure(self) -> Iterator[tuple[float, Difference]]:
        ops = self._a.ops
        for index, gap in self._gaps():
            first = [next((v for op in side for v in op.outputs), None) for side in gap]
            op = [*gap[0], *gap[1]][0]
            name = op.outputs[0].name if op.outputs else op.name
            when = self._forward(ops[index] if index < len(ops) else None) - 0.75
            yield when, Difference("structure", name, first[0], first[1], op, detail=_gap_text(gap))
        for ours, theirs in self._alignment.ops.items():
            if ours.error != theirs.error:
                detail = f"{ours.name} raised {_errors_text(ours.error, theirs.error)}"
                when = self._forward(ours)
                yield when, Difference("structure", ours.name, None, None, ours, detail=detail)

    def _gaps(self) -> Iterator[tuple[int, Gap]]:
        """Ops after the last pair are no difference if the other tape stopped before it could have them."""
        cut = self._outcome.cut
        last = max((op.index for op in self._alignment.ops if op.name not in CASTS), default=-1)
        for index, (ours, theirs) in self._alignment.gaps:
            if index > last:
                ours, theirs = () if "b" in cut else ours, () if "a" in cut else theirs
            if ours or theirs:
                yield index, (ours, theirs)

    def _pairs_by_pass(self) -> dict[int, list[tuple[Value, Value]]]:
        """The pairs of one shape to which each pass gave a gradient, on either tape."""
        pairs = defaultdict(list)
        for a, b in self._alignment.values.items():
            if a.shape == b.shape:
                for index in a.gradients.keys() | b.gradients.keys():
                    pairs[index].append((a, b))
        return pairs

    def _gradients(self) -> Iterator[tuple[float, Difference]]:
        counts, pairs = (len(self._a.passes), len(self._b.passes)), self._pairs_by_pass()
        for ours, theirs in zip(self._a.passes, self._b.passes, strict=False):
            index = ours.index
            # A gradient has been through all the arithmetic that led to the loss, and back.
            rtol = self._rtol_of(*ours.roots, *theirs.roots)
            for a, b in pairs.get(index, ()):
                if found := self._gradient(a, b, index, rtol):
                    parts = a.gradients[index].contributions if index in a.gradients else []
                    senders = [part.op for part in parts] or self._index.users[a][:1]
                    steps = self._index.steps("backward", index)
                    last = max((steps.get(op, 0) for op in senders), default=0)
                    yield (last - 1 if last else self._start_of(a, index)), found
            if ours.error != theirs.error:
                detail = f"backward raised {_errors_text(ours.error, theirs.error)}"
                failed, when = ours.failed or theirs.failed, ours.position - 0.5
                yield when, Difference("structure", "backward", None, None, failed, index, None, detail)
        if counts[0] != counts[1] and ("a" if counts[0] < counts[1] else "b") not in self._outcome.cut:
            passes = counted(counts[0], "backward pass", "backward passes")
            detail = f"tape a has {passes}, and b has {counts[1]}"
            yield len(self._a.steps), Difference("structure", "backward", None, None, detail=detail)

    def _start_of(self, value: Value, index: int) -> float:
        """The time for a gradient that no step of the first tape sent: the start or the end of its pass."""
        run = self._a.passes[index]
        if value in run.roots:
            return run.position - 0.25
        following = self._a.passes[index + 1 : index + 2]
        end = following[0].position if following else len(self._a.steps)
        return end - 1 + 1 / (3 + value.index)  # later values come first, as they would have in the pass

    def _gradient(self, a: Value, b: Value, index: int, rtol: float) -> Difference | None:
        ours, theirs = a.gradients.get(index), b.gradients.get(index)
        if ours is None or theirs is None:
            if (only := ours or theirs) is None:
                return None
            op = only.contributions[0].op if only.contributions else None
            if ("b" if ours else "a") in self._outcome.cut:
                self._outcome.unchecked.append(
                    Difference("gradient", a.name, a, b, op, index, None, PAST_MAX_OPS)
                )
                return None
            detail = f"only {'a' if ours else 'b'} gives it a gradient"
            return Difference("gradient", a.name, a, b, op, index, None, detail)
        rtol = max(rtol, self._rtol_of(a, b))
        tolerance = Tolerance(rtol, self._atol)
        if ours.kept is not None and theirs.kept is not None and not identical(ours.kept, theirs.kept):
            tolerance = Tolerance(rtol, self._atol, noise(a, index, rtol))
        apart = self._measure("gradient", a, b, ours.kept, theirs.kept, tolerance, index)
        if apart is None:
            return None
        return Difference("gradient", a.name, a, b, self._sender(ours, theirs, tolerance), index, apart)

    def _tangents(self) -> Iterator[tuple[float, Difference]]:
        """They come last, since a value that differs makes the tangents after it differ."""
        if any(note.startswith(NO_TANGENTS) for note in (*self._a.notes, *self._b.notes)):
            failed = Difference("tangent", "every value", None, None, detail=FORWARD_MODE_FAILED)
            self._outcome.unchecked.append(failed)
            return
        for a, b in self._alignment.values.items():
            if a.shape != b.shape or (a.tangent is None and b.tangent is None):
                continue
            op = a.op or next(iter(self._index.users[a]), None)
            when = len(self._a.steps) + 1 + a.index
            if a.tangent is None or b.tangent is None:
                detail = f"only {'b' if a.tangent is None else 'a'} gives it a tangent"
                yield when, Difference("tangent", a.name, a, b, op, detail=detail)
                continue
            tolerance = Tolerance(self._rtol_of(a, b), self._atol)
            if apart := self._measure("tangent", a, b, a.tangent, b.tangent, tolerance):
                yield when, Difference("tangent", a.name, a, b, op, None, apart)

    def _sender(self, ours: Gradient, theirs: Gradient, tolerance: Tolerance) -> Op | None:
        """The first op whose contribution differs."""
        parts = {(part.op, part.positions): part.kept for part in theirs.contributions}
        for part in ours.contributions[:-1]:
            other = parts.get((self._alignment.ops.get(part.op, part.op), part.positions))
            if part.kept is None or other is None or distance(part.kept, other, tolerance).count:
                return part.op
        return ours.contributions[-1].op if ours.contributions else None

    def _rtol_of(self, *values: Value) -> float:
        return max(map(self._rtols.__getitem__, values), default=0) if self._rtol is None else self._rtol

    def _measure(
        self,
        kind: Kind,
        a: Value,
        b: Value,
        ours: Kept,
        theirs: Kept,
        tolerance: Tolerance,
        index: int | None = None,
    ) -> Distance | None:
        """How far apart they are, if that is beyond the tolerance."""
        outcome = self._outcome
        if ours is None or theirs is None:
            outcome.unchecked.append(Difference(kind, a.name, a, b, a.op, index, None, NOT_KEPT))
            return None
        outcome.values += kind == "value"
        outcome.gradients += kind == "gradient"
        outcome.tangents += kind == "tangent"
        if identical(ours, theirs):
            return None
        apart = distance(ours, theirs, tolerance)
        if apart.count:
            return apart
        if apart.statistic:  # tensors can differ and yet have the same statistics
            outcome.unchecked.append(Difference(kind, a.name, a, b, a.op, index, None, SKETCHED))
            return None
        outcome.rounded += apart.largest > 0
        furthest = outcome.furthest_apart
        # Skip pairs that are only rounding noise: their relative difference is huge, and means nothing.
        if apart.largest > tolerance.noise and apart.relative > ((furthest and furthest.relative) or 0):
            outcome.furthest_apart = Difference(kind, a.name, a, b, a.op, index, apart)
        return None


def _gap_text(gap: Gap) -> str:
    sides = ((letter, [op.name for op in ops]) for letter, ops in zip("ab", gap, strict=True))
    return "; ".join(f"only {letter} runs {first_few(names)}" for letter, names in sides if names)


def _errors_text(ours: str | None, theirs: str | None) -> str:
    errors = zip("ab", (ours, theirs), strict=True)
    return " and ".join(f"{error.splitlines()[0]} in {letter}" for letter, error in errors if error)

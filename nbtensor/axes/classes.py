"""Unification: sorts the axes of all values into classes, each of which is one and the same axis."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

from nbtensor.axes.facts import Axis, Claim, Facts, Guess, Regrouped, Same, Selected, aligned, common_factors
from nbtensor.recording import Op

K = TypeVar("K")

_SPATIAL = {"depth", "height", "width"}
#: An axis may rightly be both, as when attention runs along an image's width. The second name says more.
_YIELDS_TO = {
    "channel": {"class"},
    "class": {"batch", "head", "token", "time", *_SPATIAL},
    "time": {"token", *_SPATIAL},
    "token": _SPATIAL,
}


def prevailing(names: Collection[str]) -> set[str]:
    """The names that do not yield to another. If there are several, they conflict."""
    left = set(names) - {"feature", "entry"} or set(names) - {"feature"} or set(names)
    return {name for name in left if left.isdisjoint(_YIELDS_TO.get(name, ()))}


@dataclass(frozen=True, slots=True)
class Conflict:
    """Ops that treat one axis as different things, such as attention's tokens as a loss's batch."""

    #: The op at which they first met.
    op: Op
    #: For each name, the first op that treated the axis so.
    claims: dict[str, Op]


class Classes:
    """A class is known by one of its axes, which `find` gives. Each dictionary here is by class."""

    def __init__(self, facts: Facts) -> None:
        #: These have more entries than `facts.sizes`, for factors that are no axis of any value.
        self.sizes = list(facts.sizes)
        self._parents = list(range(len(self.sizes)))
        self.claims: dict[Axis, dict[str, Op]] = {}
        #: What it was merged from or split into, and whether that first happened by a merge.
        self._factors: dict[Axis, tuple[Sequence[Axis], int, bool]] = {}
        #: The first loss that took it for the batch.
        self._losses: dict[Axis, Op] = {}
        #: The batch axis of the first op that ran along it as a sequence.
        self._batches: dict[Axis, Axis] = {}
        self._disputes: dict[Axis, Op] = {}
        self._pending: list[tuple[Sequence[Axis], Sequence[Axis]]] = []
        self._regroupings = 0
        #: Classes that the program went through one position at a time.
        self._iterated: set[Axis] = set()
        for op, found in facts.by_op:
            for fact in found:
                if isinstance(fact, Same):
                    first, *others = *fact.inputs, *fact.outputs
                    for other in others:
                        self._unite(first, other, op)
                elif isinstance(fact, Regrouped):
                    self._regroup(fact.inputs, fact.outputs, op, is_reshape=True)
                elif op and isinstance(fact, Claim):
                    self._claim(fact, op)
                elif op and isinstance(fact, Guess) and fact.kind == "loss":
                    self._losses.setdefault(self.find(fact.axes[0]), op)
                    self._check(self.find(fact.axes[0]), op)
                while self._pending:
                    self._align(*self._pending.pop(), op)
        selected = (fact for _, found in facts.by_op for fact in found if isinstance(fact, Selected))
        counts = Counter(root for root, _ in {(self.find(fact.source), fact.position) for fact in selected})
        self._iterated = {root for root, count in counts.items() if count == self.sizes[root]}

    def find(self, axis: Axis) -> Axis:
        parents = self._parents
        while parents[axis] != axis:
            parents[axis] = parents[parents[axis]]
            axis = parents[axis]
        return axis

    def wholes(self) -> list[Axis]:
        """The classes that have factors, each after any that are among its factors."""
        return sorted(self._factors, key=self.sizes.__getitem__)

    def factors(self, whole: Axis) -> list[Axis]:
        return [self.find(axis) for axis in self._factors[whole][0]]

    def is_merged(self, root: Axis) -> bool:
        """Whether a reshape made it. One that was there before it was split is more than its factors."""
        return root in self._factors and self._factors[root][2]

    def atoms(self, axis: Axis) -> list[Axis]:
        """The classes that an axis was merged from, or else its own."""
        root = self.find(axis)
        return (
            [a for part in self.factors(root) for a in self.atoms(part)] if self.is_merged(root) else [root]
        )

    def conflicts(self) -> dict[Axis, Conflict]:
        found = {root: Conflict(op, self._rivals(root)) for root, op in self._disputes.items()}
        return {root: conflict for root, conflict in found.items() if len(conflict.claims) > 1}

    def swapped_with(self, root: Axis) -> list[Axis]:
        """If a sequence's axis is in truth the batch, then what its op took for the batch is not."""
        is_swapped = root in self._batches and "batch" in self._rivals(root)
        return self.atoms(self._batches[root])[:1] if is_swapped else []

    def _rivals(self, root: Axis) -> dict[str, Op]:
        if self.is_merged(root):  # to a layer, batch×token is a batch, and height×width a sequence
            return {}
        claims = self.claims.get(root, {})
        # A loss may well run over the tokens of a single sequence, or of each sequence in turn.
        if (
            root in self._losses
            and root in self._batches
            and self.find(self._batches[root]) not in self._iterated
        ):
            claims = {"batch": self._losses[root]} | claims
        return {name: claims[name] for name in sorted(prevailing(claims))}

    def _claim(self, claim: Claim, op: Op) -> None:
        root = self.find(claim.axis)
        self.claims.setdefault(root, {}).setdefault(claim.name, op)
        batch = claim.batch
        if (
            batch is not None
            and self.sizes[batch] > 1
            and (not claim.or_heads or self.is_merged(self.find(batch)))
        ):
            self._batches.setdefault(root, batch)
        self._check(root, op)

    def _check(self, root: Axis, op: Op | None) -> None:
        claims = self.claims.get(root, {})
        may_conflict = len(claims) + (root in self._losses) > 1 and root not in self._disputes
        if may_conflict and len(self._rivals(root)) > 1:
            self._disputes[root] = op or max(claims.values(), key=lambda claimant: claimant.index)

    def _unite(self, a: Axis, b: Axis, op: Op | None) -> None:
        root, other = sorted((self.find(a), self.find(b)))
        if root == other:
            return
        self._parents[other] = root
        if other in self._factors:
            self._add_factors(root, *self._factors.pop(other))
        if other in self._batches:
            self._batches.setdefault(root, self._batches.pop(other))
        for ops in (self._losses, self._disputes):
            if other in ops:
                _keep_first(ops, root, ops.pop(other))
        for name, claimant in self.claims.pop(other, {}).items():
            _keep_first(self.claims.setdefault(root, {}), name, claimant)
        self._check(root, op)

    def _add_factors(self, root: Axis, factors: Sequence[Axis], when: int, merged: bool) -> None:
        if known := self._factors.get(root):
            self._pending.append((known[0], factors))
        if not known or when < known[1]:
            self._factors[root] = factors, when, merged

    def _align(self, left: Sequence[Axis], right: Sequence[Axis], op: Op | None) -> None:
        """Two lists of factors of one axis. This is how a split gets back what was merged."""
        for a, b in aligned([self.sizes[axis] for axis in left], [self.sizes[axis] for axis in right]):
            self._regroup(left[a], right[b], op, is_reshape=False)

    def _regroup(self, old: Sequence[Axis], new: Sequence[Axis], op: Op | None, *, is_reshape: bool) -> None:
        common = common_factors([self.sizes[axis] for axis in old], [self.sizes[axis] for axis in new])
        factors: dict[Axis, list[Axis]] = {}
        for size, i, j in common or ():
            self._parents.append(len(self.sizes))
            self.sizes.append(size)
            for axis in {old[i], new[j]}:
                factors.setdefault(axis, []).append(self._parents[-1])
        self._regroupings += 1
        for axis, parts in factors.items():
            if len(parts) == 1:
                self._unite(axis, parts[0], op)
            else:
                self._add_factors(self.find(axis), parts, self._regroupings, is_reshape and axis in new)


def _keep_first(ops: dict[K, Op], key: K, op: Op) -> None:
    if key not in ops or op.index < ops[key].index:
        ops[key] = op

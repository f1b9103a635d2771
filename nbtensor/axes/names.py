"""Gives each class of axes a name: from what ops claim, then from usual layouts, then from the user."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import get_args

from nbtensor.axes.classes import Classes, prevailing
from nbtensor.axes.facts import Axis, Concatenated, Facts, Follows, Guess, GuessKind, LeadingOne, Use
from nbtensor.recording.declarations import Declaration

Names = dict[Axis, str]

#: Names that hold for a whole if they hold for a part. A slice may hold classes while the rest does not.
_OF_ANY_PART = {"batch", "token", "time", "depth", "height", "width", "head", "channel", "feature"}
_SEQUENCE = ("token", "time")
_FEATURES = ("feature", "channel", "class")
#: Each sweep goes through the classes in both directions, so a few reach the end of any ordinary chain.
_SWEEPS = 3


class Inference:
    """`names` is by class. A class that has no entry has no name."""

    def __init__(self, facts: Facts) -> None:
        self._facts, self.classes = facts, Classes(facts)
        classes, find = self.classes, self.classes.find
        conflicts = classes.conflicts()
        # Axes of size 1 meet by broadcasting without being the same, so their conflicts mean nothing.
        real = {root: conflict for root, conflict in conflicts.items() if classes.sizes[root] > 1}
        self.conflicts = sorted(real.values(), key=lambda conflict: conflict.op.index)
        self._disputed = {*conflicts, *(other for root in real for other in classes.swapped_with(root))}
        #: For each class, those whose name it takes: always, for want of another, or if all pieces agree.
        self._sources: dict[Axis, set[Axis]] = defaultdict(set)
        self._weak_sources: dict[Axis, set[Axis]] = defaultdict(set)
        self._pieces: dict[Axis, list[set[Axis]]] = defaultdict(list)
        self._uses: set[Use] = set()
        self._guesses: dict[GuessKind, dict[tuple[Axis, ...], None]] = defaultdict(dict)
        #: For a class that a reshape dropped an axis of size 1 in front of, that axis.
        self._dropped: dict[Axis, Axis] = {}
        self._added: list[LeadingOne] = []
        self._read_facts()
        self._wholes = classes.wholes()
        self._own: Names = {}
        for root, claims in classes.claims.items():
            names = prevailing(claims.keys() - ({"batch"} if classes.is_merged(root) else set()))
            if len(names) == 1 and root not in self._disputed:
                self._own[root] = names.pop()
        self.names = dict(self._own)
        self._neighbours: dict[Axis, set[Axis]] = defaultdict(set)
        for layout in {tuple(map(find, axes)) for axes in facts.axes if len(axes) > 1}:
            atoms = [atom for axis in layout for atom in classes.atoms(axis)]
            for atom in atoms:
                self._neighbours[atom].update(atoms)
        #: Classes that are an axis of some value whose batch axis is known.
        self._beside_batch: set[Axis] = set()
        self._guess_all()

    def with_declared(self, declarations: Iterable[Declaration]) -> Names:
        """The names once the user's have replaced those inferred. Where two meet, the later wins."""
        declared: Names = {}
        for declaration in declarations:
            given = defaultdict(set)
            for axis, name in zip(self._facts.axes[declaration.value], declaration.names, strict=True):
                if name is not None:
                    given[self.classes.find(axis)].add(name)
            # "query" and "key" for the two axes of self-attention's weights say nothing of other values.
            declared |= {root: names.pop() for root, names in given.items() if len(names) == 1}
        if not declared:
            return self.names
        # A name given to a parameter reaches all its uses. One given to a use reaches the parameter, and
        # from there only the other outputs of its layer.
        sources = defaultdict(set, {root: set(found) for root, found in self._sources.items()})
        for use in self._uses:
            sources[use.shared].discard(use.copy)
            sources[use.copy].add(use.shared)
        declared = self._spread_declared(declared, sources)
        for use in self._uses:
            sources[use.shared].add(use.copy)
            if not use.is_output:
                sources[use.copy].discard(use.shared)
        declared = self._spread_declared(declared, sources)
        names = self.names | declared
        for whole in self._wholes:
            is_joined = self.classes.is_merged(whole) or whole not in self._own
            if whole not in declared and is_joined and (joined := self._joined(whole, names)):
                names[whole] = joined
        return names

    def _spread_declared(self, declared: Names, sources: Mapping[Axis, set[Axis]]) -> Names:
        def name_of(root: Axis, names: Names) -> str | None:
            found = {names[other] for other in sources.get(root, ()) if other in names}
            return declared.get(root) or _only(found | self._of_pieces(root, names))

        return _sweep(dict(declared), {*sources, *self._pieces}, name_of)

    def _read_facts(self) -> None:
        find, sizes = self.classes.find, self.classes.sizes
        dropped, added = self._dropped, self._added
        for _, found in self._facts.by_op:
            for fact in found:
                if isinstance(fact, Follows):
                    # An axis of size 1 is often there only for broadcasting, so it names no longer one.
                    if sizes[fact.source] != 1 or sizes[fact.target] == 1:
                        sources = self._weak_sources if fact.weakly else self._sources
                        sources[find(fact.target)].add(find(fact.source))
                elif isinstance(fact, Use):
                    self._uses.add(Use(find(fact.shared), find(fact.copy), fact.is_output))
                    self._sources[find(fact.shared)].add(find(fact.copy))
                elif isinstance(fact, Concatenated):
                    self._pieces[find(fact.target)].append(set(map(find, fact.pieces)))
                elif isinstance(fact, Guess):
                    self._guesses[fact.kind][tuple(map(find, fact.axes))] = None
                elif isinstance(fact, LeadingOne) and fact.added:
                    added.append(fact)
                elif isinstance(fact, LeadingOne):
                    dropped.setdefault(find(fact.before), find(fact.axis))
        for fact in added:
            if find(fact.before) in dropped:
                self._weak_sources[find(fact.axis)].add(dropped[find(fact.before)])
        # An axis that is split and merged again is what it was.
        wholes = [(whole, tuple(self.classes.factors(whole))) for whole in self.classes.wholes()]
        split = {factors: whole for whole, factors in wholes if not self.classes.is_merged(whole)}
        for whole, factors in wholes:
            if self.classes.is_merged(whole) and factors in split:
                self._sources[whole].add(split[factors])
        for sources in (self._sources, self._weak_sources):
            for root, others in sources.items():
                others.discard(root)

    def _spread(self, *, weakly: bool) -> None:
        def name_of(root: Axis, names: Names) -> str | None:
            own = self._own.get(root)
            joined = self._joined(root, names) if root in wholes else None
            if joined and (own is None or self.classes.is_merged(root)):
                return joined
            found = {names[other] for other in self._sources.get(root, ()) if other in names}
            found |= self._of_pieces(root, names) | ({own} if own else set())
            if not found and weakly:
                found = {names.get(other, "") for other in self._weak_sources.get(root, ())} & _OF_ANY_PART
            return _only(prevailing(found)) or own

        wholes = set(self._wholes)
        roots = {*wholes, *self._sources, *self._pieces, *(self._weak_sources if weakly else ())}
        _sweep(self.names, roots - self._disputed, name_of)

    def _joined(self, whole: Axis, names: Names) -> str | None:
        parts = [names.get(factor, "") for factor in self.classes.factors(whole)]
        return None if not all(parts) else parts[0] if set(parts) == {"head"} else "×".join(parts)

    def _of_pieces(self, root: Axis, names: Names) -> set[str]:
        shared = (_only({names.get(piece, "") for piece in pieces}) for pieces in self._pieces.get(root, ()))
        return {name for name in shared if name}

    def _guess_all(self) -> None:
        """The surer kinds of guess go first, and each sees the names that those before it gave."""
        guessers = {"attention": self._attention, "loss": self._loss, "ids": self._ids, "rows": self._rows}
        self._split_from_features: set[Axis] = set()
        for whole in reversed(self._wholes):
            is_features = whole in self._split_from_features or self._own.get(whole) in _FEATURES
            if is_features and not self.classes.is_merged(whole):
                self._split_from_features.update(self.classes.factors(whole))
        #: What follows a batch of one is no batch, though a layer or a loss may see it without that axis.
        self._after_one = {
            *self._dropped,
            *(b for a, b in self._guesses["ids"] if self.classes.sizes[a] == 1),
        }
        for kind in get_args(GuessKind):
            if self._guesses[kind]:
                self._spread(weakly=False)
                for root, name in self.names.items():
                    if name == "batch":
                        self._beside_batch.update(self._neighbours.get(root, ()))
                for axes in self._guesses[kind]:
                    guessers[kind](axes)
        for one in self._added:
            if self.names.get(self.classes.find(one.before)) == "head":
                self._assume(self.classes.find(one.axis), "batch")
        self._spread(weakly=False)
        self._spread(weakly=True)

    def _assume(self, root: Axis, name: str, *, over: Sequence[str] = ()) -> None:
        if root not in self._disputed and self.names.get(root) in (None, *over):
            self.names[root] = self._own[root] = name
            if name == "batch":
                self._beside_batch.update(self._neighbours.get(root, ()))

    def _has_batch(self, axes: Iterable[Axis]) -> bool:
        return any(self.names.get(atom) == "batch" for axis in axes for atom in self.classes.atoms(axis))

    def _attention(self, leading: Sequence[Axis]) -> None:
        """Before the tokens come (batch, head), (batch×head) or just one of them."""
        atoms = [atom for axis in leading for atom in self.classes.atoms(axis)]
        heads = [atom for atom in atoms if atom in self._split_from_features]
        if len(leading) == 2 and not self._has_batch(leading[1:]) and leading[0] not in heads:
            heads += self.classes.atoms(leading[1])
        for atom in heads:
            self._assume(atom, "head", over=["feature"])
        rest = [atom for atom in atoms if self.names.get(atom) != "head"]
        if rest and not self._has_batch(leading):
            self._assume(rest[0], "batch", over=["class"])

    def _loss(self, examples: Sequence[Axis]) -> None:
        (root,) = examples
        if not (self.classes.is_merged(root) or root in self._beside_batch or root in self._after_one):
            self._assume(root, "batch", over=["feature", "class"])

    def _ids(self, axes: Sequence[Axis]) -> None:
        """An embedding's ids are (batch, token), unless they are known to be the other way round."""
        batch, token = axes
        if self._has_batch([token]) or self.names.get(batch) in _SEQUENCE:
            batch, token = token, batch
        if batch != token and self._disputed.isdisjoint(axes):
            if not self._has_batch(axes):
                self._assume(self.classes.atoms(batch)[0], "batch", over=["class"])
            if self._has_batch([batch]):
                self._assume(token, "token", over=["time"])

    def _rows(self, leading: Sequence[Axis]) -> None:
        """The first axis of a layer's input is the batch; or the second, if the first is a sequence's."""
        atoms = [atom for axis in leading for atom in self.classes.atoms(axis)]
        root = atoms[len(atoms) == 2 and self.names.get(atoms[0]) in _SEQUENCE]
        if root not in self._beside_batch and root not in self._after_one:
            self._assume(root, "batch")


def _only(names: set[str]) -> str | None:
    return next(iter(names)) if len(names) == 1 else None


def _sweep(names: Names, roots: set[Axis], name_of: Callable[[Axis, Names], str | None]) -> Names:
    """Work out each of these classes' names again from the others', until none changes."""
    order = sorted(roots)
    for _ in range(_SWEEPS):
        before = dict(names)
        for root in (*order, *reversed(order)):
            if name := name_of(root, names):
                names[root] = name
            else:
                names.pop(root, None)
        if names == before:
            break
    return names

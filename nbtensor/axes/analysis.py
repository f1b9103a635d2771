"""What is known about the axes of a recording's values."""

from collections.abc import Iterable
from functools import cached_property

from nbtensor.axes.classes import Conflict
from nbtensor.axes.gathering import gather
from nbtensor.axes.labels import Labelling, Labels
from nbtensor.axes.names import Inference
from nbtensor.recording import Recording, Value
from nbtensor.recording.declarations import Declaration

LabelLists = dict[str | int, list[str] | list[list[str]]]


class Axes:
    """Get one from `axes_of`."""

    def __init__(self, recording: Recording, declarations: tuple[Declaration, ...]) -> None:
        self.declarations, self._recording = declarations, recording
        self._facts, self._inference = recording.cached(gather), recording.cached(_infer)
        self._names = self._inference.with_declared(declarations)
        self._declared = {declaration.value: declaration.names for declaration in declarations}

    @property
    def conflicts(self) -> list[Conflict]:
        """Where ops disagree about an axis, in the order that they arose. Declared names change none."""
        return list(self._inference.conflicts)

    def names(self, value: Value) -> tuple[str | None, ...]:
        """A name, or None, for each axis."""
        find, axes = self._inference.classes.find, self._facts.axes[value.index]
        declared = self._declared.get(value.index) or [None] * len(axes)
        return tuple(name or self._names.get(find(axis)) for name, axis in zip(declared, axes, strict=True))

    def inferred_names(self, value: Value) -> tuple[str | None, ...]:
        """What `names` would be if the user had given none."""
        find = self._inference.classes.find
        return tuple(self._inference.names.get(find(axis)) for axis in self._facts.axes[value.index])

    def roles(self, value: Value, axis: int) -> list[tuple[str | None, int]]:
        """The inferred name and the size of each axis that was merged into this one, or else its own.

        These stay `batch`, `head` and so on, whatever the user calls them.
        """
        classes = self._inference.classes
        atoms = classes.atoms(self._facts.axes[value.index][axis])
        return [(self._inference.names.get(atom), classes.sizes[atom]) for atom in atoms]

    def labels(self, value: Value) -> tuple[Labels | None, ...]:
        """The labels, or None, for each axis."""
        return tuple(self._labelling.of(value, at) for at in range(len(value.shape)))

    def label_lists(self, value: Value) -> LabelLists:
        """The labels as lists, by the axis's name. Tokens have a list for each example.

        An axis goes by its number if it has no name, or shares it with one that is labelled otherwise.
        """
        both = list(zip(self.names(value), self.labels(value), strict=True))
        found: LabelLists = {}
        for at, (name, labels) in enumerate(both):
            if labels:
                is_clear = all(others == labels for other, others in both if other == name)
                rows = list(map(list, labels.rows))
                found[name if name and is_clear else at] = rows[0] if labels.by is None else rows
        return found

    @cached_property
    def _labelling(self) -> Labelling:
        names, find = self._inference.names, self._inference.classes.find
        return Labelling(
            self._recording, self._facts, self.declarations, lambda axis: names.get(find(axis)) == "batch"
        )


def axes_of(recording: Recording, declarations: Iterable[Declaration] = ()) -> Axes:
    """The analysis, which is kept until the recording or the declarations change."""
    recording.update()
    declarations, newest = tuple(declarations), recording.cached(_newest)
    if not newest or newest[0].declarations != declarations:
        newest[:] = [Axes(recording, declarations)]
    return newest[0]


def _infer(recording: Recording) -> Inference:
    return Inference(recording.cached(gather))


def _newest(_: Recording) -> list[Axes]:
    return []

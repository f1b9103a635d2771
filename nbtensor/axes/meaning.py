"""What a tensor's axes say about how to draw it: as an image, a grid of channels, text or a plain matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from nbtensor.axes.analysis import Axes, axes_of
from nbtensor.axes.labels import Labels
from nbtensor.common.layouts import Layout, matrix_layout
from nbtensor.recording import Recording, Value
from nbtensor.recording.lookup import shows_axis_names

#: A name of the user's that says what kind of axis it is. Any other leaves the inferred kind.
_KINDS = {name: name for name in ("batch", "token", "head", "channel", "height", "width", "class")}
_KINDS |= dict.fromkeys(("colour", "color", "rgb"), "channel")
#: With more classes than this, one example's likeliest are listed.
_MAX_CLASS_COLUMNS = 16


@dataclass(frozen=True)
class Meaning:
    """`names` are for the reader. `kinds` stay `batch`, `channel` and so on, whatever the user calls them."""

    shape: tuple[int, ...]
    names: tuple[str | None, ...]
    kinds: tuple[str | None, ...]
    labels: tuple[Labels | None, ...]
    is_image: bool = False

    @classmethod
    def unknown(cls, shape: Sequence[int]) -> "Meaning":
        nothing = (None,) * len(shape)
        return cls(tuple(shape), nothing, nothing, nothing)

    def axes(self, kind: str) -> list[int]:
        return [axis for axis, each in enumerate(self.kinds) if each == kind]

    def title(self, axis: int) -> str:
        return self.names[axis] or f"axis {axis}"

    @cached_property
    def plane(self) -> tuple[int, int] | None:
        """The axes of height and width, if there is more than one pixel."""
        found = (*self.axes("height"), *self.axes("width"))
        is_plane = len(found) == 2 and "height" in self.kinds and "width" in self.kinds
        return (found[0], found[1]) if is_plane and any(self.shape[axis] > 1 for axis in found) else None

    @property
    def is_attention(self) -> bool:
        return self.kinds[-2:] == ("token", "token")

    @cached_property
    def layout(self) -> Layout:
        """How it is drawn until the user chooses otherwise."""
        uses: dict[int, str] = {}
        long = [axis for axis, size in enumerate(self.shape) if size > 1]
        classes = [axis for axis in self.axes("class") if self.labels[axis]]
        if self.plane:
            uses = dict(zip(self.plane, ("rows", "columns"), strict=True))
            channels = self.axes("channel")
            # A filter has two axes of channels. If it reads three, they are most likely an image's.
            if channels and (self.is_image or (len(channels) == 2 and self.shape[channels[1]] == 3)):
                uses[channels.pop()] = "colour"
            if several := [axis for axis in channels if axis in long]:
                uses[several[0]] = "tiles"
        elif classes and self.shape[classes[0]] > _MAX_CLASS_COLUMNS and "feature" not in self.kinds:
            uses = {classes[0]: "columns"}
        elif long and not self.is_attention:
            uses = dict(zip(reversed(long), ("columns", "rows"), strict=False))
        else:
            return matrix_layout(len(self.shape))
        return tuple(uses.get(axis, 0) for axis in range(len(self.shape)))

    def labels_along(self, axis: int, layout: Layout) -> tuple[str, ...] | None:
        """None if there are none, or if they differ between the examples that the layout draws together."""
        labels = self.labels[axis]
        if labels is None:
            return None
        if labels.by is not None and isinstance(example := layout[labels.by], int):
            return labels.rows[example]
        return labels.rows[0] if len(set(labels.rows)) == 1 else None

    def text_axis(self) -> int | None:
        """The axis whose tokens can be read as a text, if there is just one."""
        found = [axis for axis, kind in enumerate(self.kinds) if kind and "token" in kind.split("×")]
        return found[0] if len(found) == 1 and self.labels[found[0]] else None

    def layout_of_text(self, layout: Layout) -> Layout:
        """The same, but of one example: the one that it slices, or else the first."""
        examples = {*self.axes("batch"), *(labels.by for labels in self.labels if labels)}
        return tuple(
            0 if axis in examples and isinstance(use, str) else use for axis, use in enumerate(layout)
        )


def meaning_of(value: Value) -> Meaning:
    recording = value.recording
    if not value.shape or not shows_axis_names(recording):
        return Meaning.unknown(value.shape)
    found = _of_axes(value, axes_of(recording, recording.declarations))
    return replace(found, is_image=True) if _is_image(value, found) else found


def meaning_of_attention(shape: Sequence[int], query: tuple[Value, int], key: tuple[Value, int]) -> Meaning:
    """Of weights that are [batch, head, query, key]. Each side takes its labels from an axis of a value."""

    def tokens(value: Value, axis: int) -> Labels | None:
        labels = meaning_of(value).labels[axis]
        if labels is None or labels.by is None:
            return labels
        # That value may have merged its examples with its heads, and then each example's row repeats.
        repeats, rest = divmod(len(labels.rows), shape[0])
        rows = labels.rows[:: repeats or 1]
        is_regular = not rest and all(row == rows[at // repeats] for at, row in enumerate(labels.rows))
        return Labels(rows, 0) if is_regular else None

    def listed(kind: str, size: int) -> Labels | None:
        found = meaning_of(query[0])
        return next((found.labels[axis] for axis in found.axes(kind) if found.shape[axis] == size), None)

    labels = listed("batch", shape[0]), listed("head", shape[1]), tokens(*query), tokens(*key)
    kinds = "batch", "head", "token", "token"
    return Meaning(tuple(shape), ("batch", "head", "query", "key"), kinds, labels)


def _of_axes(value: Value, axes: Axes) -> Meaning:
    names, inferred = axes.names(value), axes.inferred_names(value)
    kinds = tuple(_KINDS.get(name or "", kind) for name, kind in zip(names, inferred, strict=True))
    labels = axes.labels(value) if axes.declarations else (None,) * len(names)
    return Meaning(tuple(value.shape), names, kinds, labels)


def _is_image(value: Value, meaning: Meaning) -> bool:
    """It has one or three channels, and no convolution made it, unless in the size of an image it read."""
    channels = [value.shape[axis] for axis in meaning.axes("channel")]
    if not meaning.plane or channels not in ([], [1], [3]) or value.dtype.is_complex:
        return False
    convolved, sizes = value.recording.cached(_convolved)
    return value not in convolved or (*channels, *(value.shape[axis] for axis in meaning.plane)) in sizes


def _convolved(recording: Recording) -> tuple[set[Value], set[tuple[int, ...]]]:
    """The results that come after a convolution, and the channels, height and width that the first read."""
    after: set[Value] = set()
    sizes = set()
    for op in recording.ops:
        if not after.isdisjoint(op.inputs):
            after.update(value for value in op.outputs if value.kind == "result")
        elif op.name.startswith("conv") and op.inputs:
            after.update(op.outputs)
            sizes.add(tuple(op.inputs[0].shape[-3:]))
    return after, sizes

"""What the user has said about a value's axes."""

from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Declaration:
    """All that `tape.label` was told about one value. It is plain data, which a file can hold as it is."""

    #: The value's index.
    value: int
    #: For each axis; None leaves the name to be inferred.
    names: tuple[str | None, ...]
    #: By axis, a label for each position.
    labels: dict[int, tuple[str, ...]] = field(default_factory=dict)
    #: If the value holds token ids: the axis along which they run, and the text of each id among them.
    token_axis: int | None = None
    tokens: dict[int, str] = field(default_factory=dict)

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether it can be about a value of this shape. One from a damaged file may not be."""
        sizes = dict(enumerate(shape))
        return (
            len(self.names) == len(shape)
            and all(sizes.get(axis) == len(labels) for axis, labels in self.labels.items())
            and (self.token_axis is None or (self.token_axis in sizes and len(shape) <= 2))
        )

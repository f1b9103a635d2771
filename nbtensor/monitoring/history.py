"""What a monitor has measured, in memory that does not grow with the length of the run."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

Measure = Literal["gradient_norm", "update_ratio", "activation_std", "dead_or_saturated"]
MEASURES: tuple[Measure, ...] = get_args(Measure)
Numbers = NDArray[np.float64]

MAX_ROWS = 2048


@dataclass(slots=True)
class Row:
    """One step's numbers, by measure and layer. `skipped` is whether a `GradScaler` skipped it."""

    numbers: dict[Measure, dict[str, float]] = field(default_factory=lambda: {key: {} for key in MEASURES})
    skipped: bool = False


@dataclass(frozen=True, slots=True)
class Alarm:
    """A gradient that was not finite. `cause` is a sentence on where that began."""

    step: int
    layer: str
    kind: str
    cause: str


class History:
    """Each row holds the maximum over `span` steps, so that merging rows loses no spike.

    NaN in the table means "not measured". A measurement that was NaN or infinite is stored as infinity.
    """

    def __init__(self) -> None:
        self.count = 0
        self.span = 1
        self.alarm: Alarm | None = None
        #: Each layer's name in the model's order, with its module's class.
        self.types: dict[str, str] = {}
        self._columns: dict[tuple[Measure, str], int] = {}
        self._table: Numbers = np.empty((MAX_ROWS, 0))
        self._skipped = np.zeros(MAX_ROWS, dtype=np.int64)

    def append(self, row: Row) -> None:
        if self.count == MAX_ROWS * self.span:
            self._merge_rows()
        cells = {(key, layer): n for key, numbers in row.numbers.items() for layer, n in numbers.items()}
        columns = [self._columns.setdefault(key, len(self._columns)) for key in cells]
        if missing := len(self._columns) - self._table.shape[1]:
            self._table = np.pad(self._table, ((0, 0), (0, missing)), constant_values=np.nan)
        at = self.count // self.span
        self._table[at, columns] = np.fmax(self._table[at, columns], list(cells.values()))
        self._skipped[at] += row.skipped
        self.count += 1

    def steps(self) -> NDArray[np.int64]:
        """The first step of each row."""
        return np.arange(0, self.count, self.span)

    def skipped(self) -> NDArray[np.int64]:
        return self._skipped[: len(self.steps())].copy()

    def table(self, measure: Measure) -> tuple[list[str], Numbers]:
        """The layers that have this measure, and a copy of their numbers, one layer to a row."""
        layers = [layer for layer in self.types if (measure, layer) in self._columns]
        columns = [self._columns[measure, layer] for layer in layers]
        return layers, self._table[: len(self.steps()), columns].T

    def arrays(self) -> dict[str, Any]:
        by_layer = {measure: dict(zip(*self.table(measure), strict=True)) for measure in MEASURES}
        return {"step": self.steps(), "skipped": self.skipped()} | {str(k): v for k, v in by_layer.items()}

    def _merge_rows(self) -> None:
        half = MAX_ROWS // 2
        self._table[:half] = np.fmax(self._table[::2], self._table[1::2])
        self._skipped[:half] = self._skipped[::2] + self._skipped[1::2]
        self._table[half:], self._skipped[half:] = np.nan, 0
        self.span *= 2

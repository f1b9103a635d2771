"""What a monitor has measured, in memory that does not grow with the length of the run."""

import copy
import math
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Measure = Literal["gradient_norm", "update_ratio", "activation_std", "dead_or_saturated"]
MEASURES: tuple[Measure, ...] = get_args(Measure)
Numbers = NDArray[np.float64]

MAX_ROWS = 2048
MAX_ALARMS = 1000


@dataclass(slots=True)
class Row:
    """One step's numbers, by measure and layer. `skipped` is whether a `GradScaler` skipped it."""

    step: int
    loss: float = math.nan
    numbers: dict[Measure, dict[str, float]] = field(default_factory=lambda: {key: {} for key in MEASURES})
    skipped: bool = False
    #: By the layer that feeds a function like ReLU, the highest output of each unit.
    highest: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Alarm:
    """Something that went wrong at one step. Under torch.distributed, `rank` held the batch at fault."""

    step: int
    kind: Literal["spike", "nonfinite", "stalled"]
    layer: str
    message: str
    rank: int | None = None

    def __str__(self) -> str:
        return self.message


class _ByFeeder(dict[str, Numbers]):
    """An activation module that only one layer feeds can be asked for by its own name too."""

    def __init__(self, numbers: dict[str, Numbers], feeders: dict[str, str | None]) -> None:
        super().__init__(numbers)
        self._feeders = dict(feeders)

    def __missing__(self, module: str) -> Numbers:
        if (feeder := self._feeders.get(module)) is None or feeder not in self:
            raise KeyError(f"{module!r} is not listed. Units go by the layer that feeds them: {list(self)}")
        return self[feeder]


class History:
    """Each row holds the maximum over `span` steps, so that merging rows loses no spike.

    NaN in the table means "not measured". A measurement that was NaN or infinite is stored as infinity.
    """

    def __init__(self) -> None:
        self.count = 0
        self.span = 1
        #: The number of the newest step. A trainer that resumes does not begin at 0.
        self.last = -1
        self.alarms: list[Alarm] = []
        #: As in the newest `Row` that has each layer.
        self.highest: dict[str, Tensor] = {}
        #: Each layer's name in the model's order, with its module's class.
        self.types: dict[str, str] = {}
        #: As on `Layers`.
        self.feeders: dict[str, str | None] = {}
        self._columns: dict[tuple[Measure, str], int] = {}
        self._table: Numbers = np.empty((MAX_ROWS, 0))
        self._skipped = np.zeros(MAX_ROWS, dtype=np.int64)
        self._steps = np.zeros(MAX_ROWS, dtype=np.int64)
        self._loss: Numbers = np.full(MAX_ROWS, np.nan)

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
        self._loss[at] = np.fmax(self._loss[at], row.loss)
        if not self.count % self.span:
            self._steps[at] = row.step
        self.highest |= row.highest
        self.count, self.last = self.count + 1, row.step

    def add_alarm(self, alarm: Alarm) -> None:
        """Past `MAX_ALARMS`, the first half of them stay, and the newest."""
        self.alarms.append(alarm)
        if len(self.alarms) > MAX_ALARMS:
            del self.alarms[MAX_ALARMS // 2]

    def copy(self) -> "History":
        made = copy.copy(self)
        vars(made).update({name: copy.copy(part) for name, part in vars(self).items()})
        return made

    def steps(self) -> NDArray[np.int64]:
        """The first step of each row."""
        return self._steps[: math.ceil(self.count / self.span)].copy()

    def loss(self) -> Numbers:
        return self._loss[: len(self.steps())].copy()

    def skipped(self) -> NDArray[np.int64]:
        return self._skipped[: len(self.steps())].copy()

    def table(self, measure: Measure) -> tuple[list[str], Numbers]:
        """The layers that have this measure, and a copy of their numbers, one layer to a row."""
        layers = [layer for layer in self.types if (measure, layer) in self._columns]
        columns = [self._columns[measure, layer] for layer in layers]
        return layers, self._table[: len(self.steps()), columns].T

    def arrays(self) -> dict[str, Any]:
        by_layer = {measure: dict(zip(*self.table(measure), strict=True)) for measure in MEASURES}
        by_layer["dead_or_saturated"] = _ByFeeder(by_layer["dead_or_saturated"], self.feeders)
        by_step = {"step": self.steps(), "loss": self.loss(), "skipped": self.skipped()}
        return by_step | {str(measure): numbers for measure, numbers in by_layer.items()}

    def _merge_rows(self) -> None:
        half = MAX_ROWS // 2
        self._table[:half] = np.fmax(self._table[::2], self._table[1::2])
        self._skipped[:half] = self._skipped[::2] + self._skipped[1::2]
        self._loss[:half] = np.fmax(self._loss[::2], self._loss[1::2])
        self._steps[:half] = self._steps[::2]
        self._table[half:], self._loss[half:], self._skipped[half:] = np.nan, np.nan, 0
        self.span *= 2

"""Verdicts on autograd's Jacobian, from the slopes measured on each side of every input."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]

#: From best to worst.
Verdict = Literal["masked", "agrees", "kink", "jump", "unresolved", "undefined", "wrong", "missing"]
VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
PASSING = VERDICTS[: VERDICTS.index("unresolved")]

#: How far autograd may be from a measured slope, as a share of that slope, beyond the measurement's error.
TOLERANCE = 1e-4
#: The most error, as a share of the slope, at which a measurement still detects a gradient that is 1% off.
_RESOLUTION = 4e-3


@dataclass
class Jacobians:
    """Matrices with a row for each real number among the outputs, and a column for each among the inputs."""

    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    values: Array
    autograd: Array
    #: Where autograd has a path from the output to the input.
    connected: Mask
    #: One more backward pass, from every output at once: its seed, and the gradient it gave.
    seed: Array
    seeded: Array
    left: Array
    right: Array
    error: Array
    jump: Array
    notes: list[str]


@dataclass(frozen=True)
class Entry:
    """One element of the Jacobian: the slope of `output`, such as "output[1]", along `input`."""

    verdict: Verdict
    input: str
    output: str
    autograd: float
    #: The central difference, which is the mean of the slopes on the `left` and on the `right`.
    difference: float
    left: float
    right: float
    #: The most that the measured slopes are thought to be off by.
    error: float
    #: The output itself, and by how much it jumps here.
    value: float
    jump: float


@dataclass(frozen=True)
class Block:
    """The columns of the Jacobian that belong to one input."""

    name: str
    shape: tuple[int, ...]
    #: Each column's index, such as "[0, 2]".
    columns: list[str]
    autograd: Array
    differences: Array
    #: Positions in `VERDICTS`.
    verdicts: NDArray[np.intp]
    worst: Entry
    #: Whether backward scales with the gradient from above. A seed of 1 would not show that it does not.
    proportional: bool

    @property
    def ok(self) -> bool:
        return self.worst.verdict in PASSING and self.proportional

    @property
    def counts(self) -> Counter[Verdict]:
        return Counter({VERDICTS[at]: int(n) for at, n in enumerate(np.bincount(self.verdicts.ravel())) if n})


@dataclass(frozen=True)
class Comparison:
    rows: list[str]
    blocks: list[Block]
    #: The block with the worst entry.
    worst: Block
    notes: list[str]


@np.errstate(all="ignore")
def compare(measured: Jacobians) -> Comparison:
    rows = [name + index for name, output in measured.outputs.items() for index in _indices(output)]
    differences = measured.left / 2 + measured.right / 2
    verdicts, tiny = _judge(measured)
    badness = _badness(measured, differences, verdicts)
    proportional = _is_proportional(measured)
    blocks, ranks = [], []
    for name, indices, columns in _spans(measured.inputs):
        own = verdicts[:, columns]
        row, at = divmod(int(np.where(own == own.max(), badness[:, columns], -1).argmax()), len(indices))
        place = row, columns.start + at
        tables = measured.autograd, differences, measured.left, measured.right, measured.error
        numbers = [*(table[place] for table in tables), measured.values[row], measured.jump[place]]
        worst = Entry(VERDICTS[own.max()], name + indices[at], rows[row], *map(float, numbers))
        matrices = measured.autograd[:, columns], differences[:, columns], own
        shape = tuple(measured.inputs[name].shape)
        blocks.append(Block(name, shape, indices, *matrices, worst, bool(proportional[columns].all())))
        ranks.append((not blocks[-1].ok, own.max(), badness[place]))
    notes = [*measured.notes, *_notes(blocks, int(tiny.sum()))]
    return Comparison(rows, blocks, blocks[ranks.index(max(ranks))], notes)


def _judge(measured: Jacobians) -> tuple[NDArray[np.intp], Mask]:
    """Each entry's verdict, and the entries that pass only because they are tiny beside their neighbours."""
    claimed, error, values = measured.autograd, measured.error, measured.values[:, None]
    low, high = np.minimum(measured.left, measured.right), np.maximum(measured.left, measured.right)
    steepest = np.maximum(abs(low), abs(high))
    resolved = np.where(steepest > error, steepest, 0)
    nearby = _largest_nearby(resolved, measured.inputs)

    # Where terms cancel to a slope of zero, autograd is left with their rounding.
    residue = np.where(resolved > 0, 0, np.where(nearby > 0, 1e-9 * nearby, 1e-12))
    slack = error + TOLERANCE * steepest + residue
    between = (low - slack <= claimed) & (claimed <= high + slack)
    uncertain = (error > _RESOLUTION * np.maximum(abs(claimed), steepest)) & (abs(claimed) > 1e-9)
    tiny = abs(claimed) < 1e-3 * nearby

    # Take an infinite output for a masked one, as in attention, unless no finite output is left to check.
    masked = np.isinf(values) & np.isfinite(claimed) & np.isfinite(values).any()
    undefined = ~masked & ~(np.isfinite(values) & np.isfinite(steepest))
    undefined |= np.isinf(claimed) & (error > _RESOLUTION * steepest)
    # An infinite slope times another output's seed of 0 is NaN. Do not report that as a second fault.
    undefined |= ~np.isfinite(claimed) & undefined.any(axis=0)
    rules: dict[Verdict, Mask] = {
        "undefined": undefined,
        "masked": masked,
        "missing": ~between & ~measured.connected,
        "wrong": ~between,
        "jump": measured.jump > 0,
        "kink": high - low > 2 * slack,
        "unresolved": uncertain & ~tiny,
    }
    verdicts = np.select(list(rules.values()), [*map(VERDICTS.index, rules)], VERDICTS.index("agrees"))
    return verdicts, uncertain & (verdicts == VERDICTS.index("agrees"))


def _largest_nearby(sizes: Array, inputs: Mapping[str, Tensor]) -> Array:
    """The largest entry of the same output element, or of the same input."""
    of_input = [np.full(len(indices), sizes[:, columns].max()) for _, indices, columns in _spans(inputs)]
    return np.asarray(np.maximum(sizes.max(axis=1, keepdims=True), np.concatenate(of_input)))


def _badness(measured: Jacobians, differences: Array, verdicts: NDArray[np.intp]) -> Array:
    """Ranks the entries that share a verdict. A NaN that only follows from another entry comes last."""
    gap = abs(measured.autograd - differences) + abs(measured.right - measured.left) + measured.jump
    follows = np.isfinite(measured.values)[:, None] & np.isnan(measured.autograd) & (differences == 0)
    all_zero = (verdicts == VERDICTS.index("agrees")) & (measured.autograd == 0) & (differences == 0)
    return np.select([follows | all_zero, np.isnan(gap)], [-0.5, np.inf], gap)


def _is_proportional(measured: Jacobians) -> Mask:
    expected, size = measured.seed @ measured.autograd, abs(measured.seed) @ abs(measured.autograd)
    # Skip a column whose slopes are all within the measurement's error, since it holds only rounding.
    nonzero = (abs(measured.left) + abs(measured.right) > 2 * measured.error).any(axis=0)
    # Backward's rounding scales with the outputs, even where slopes are tiny, as in a saturated softmax.
    rounding = 1e-9 * size.max() + 1e-11 * abs(measured.values[np.isfinite(measured.values)]).sum()
    return np.asarray(~(nonzero & (abs(measured.seeded - expected) > 1e-3 * size + rounding)))


def _notes(blocks: list[Block], tiny: int) -> Iterator[str]:
    if unused := [b.name for b in blocks if b.ok and not b.autograd.any() and not b.differences.any()]:
        yield f"The output does not change with {', '.join(unused)} here."
    if any("masked" in block.counts for block in blocks):
        yield "Outputs that are infinite, as masked ones are, were left out."
    if tiny:
        yield f"{tiny:,} of the smallest entries agree only as far as rounding lets them be measured."


def _spans(inputs: Mapping[str, Tensor]) -> Iterator[tuple[str, list[str], slice]]:
    start = 0
    for name, tensor in inputs.items():
        indices = _indices(tensor)
        yield name, indices, slice(start, start + len(indices))
        start += len(indices)


def _indices(tensor: Tensor) -> list[str]:
    parts = (".real", ".imag") if tensor.is_complex() else ("",)
    return [
        (str(list(index)) if index else "") + part for index in np.ndindex(*tensor.shape) for part in parts
    ]

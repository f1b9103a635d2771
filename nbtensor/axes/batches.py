"""Which parts of a value's axes are a batch, and which values have the same batch."""

import math
from dataclasses import dataclass

from nbtensor.axes.analysis import Axes
from nbtensor.recording import Value


@dataclass(frozen=True, slots=True)
class BatchPart:
    """A batch axis, or the batch within a merged axis such as `batch×token`."""

    axis: int
    #: Equal wherever the same examples come in the same order.
    identity: int
    size: int
    #: The product of the sizes that were merged into the axis before it.
    outer: int


def batch_parts(axes: Axes, value: Value) -> list[BatchPart]:
    """Those that were inferred to be a batch, whatever the user calls them, and those declared to be one."""
    inference, parts = axes._inference, []
    sizes = inference.classes.sizes
    for at, axis in enumerate(axes._facts.axes[value.index]):
        atoms = inference.classes.atoms(axis)
        for place, atom in enumerate(atoms):
            if "batch" in (inference.names.get(atom), axes._names.get(atom)):
                parts.append(BatchPart(at, atom, sizes[atom], math.prod(sizes[a] for a in atoms[:place])))
    return parts

"""Hides the elements of a `torch.empty` that nothing has written to, which differ from run to run."""

import torch
from torch import Tensor

from nbtensor.common.stats import Kept
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import leaves_uninitialised

#: How the names begin of ops that write to some elements and not to others.
_SELECTIVE = ("setitem", "index_", "scatter_", "masked_", "put_", "fill_diagonal_")


class UninitialisedFilter:
    """It must be given the pairs of values in the order in which they were made."""

    def __init__(self) -> None:
        #: For each of the first tape's values that may have such elements, the pair that it began as.
        self._starts: dict[Value, tuple[Value, Value]] = {}

    def written_parts(self, a: Value, b: Value) -> tuple[Kept, Kept] | None:
        """Their numbers, with 0 where neither program has written. None if there is nothing to compare."""
        if a.op is None or b.op is None:
            return a.kept, b.kept
        if a.previous is None:
            is_new = leaves_uninitialised(a.op) and leaves_uninitialised(b.op)
            # Skip a view that both take in the same way: its elements were compared in its base.
            if is_new or (self._is_view_of_uninitialised(a, a.op) and _constants(a.op) == _constants(b.op)):
                self._starts[a] = a, b
                return None
        elif a.previous in self._starts and _is_partly_written(a, a.op):
            unwritten = _unwritten(a, b, *self._starts[a.previous])
            if unwritten is not None and a.data is not None and b.data is not None and unwritten.any():
                self._starts[a] = self._starts[a.previous]
                return _zeroed(a.data, unwritten), _zeroed(b.data, unwritten)
        return a.kept, b.kept

    def _is_view_of_uninitialised(self, value: Value, op: Op) -> bool:
        return any(base in self._starts and base.storage == value.storage != 0 for base in op.inputs)


def _constants(op: Op) -> list[str]:
    return [op.name, *(repr(arg) for arg in (*op.args, *op.kwargs.items()) if not isinstance(arg, Value))]


def _is_partly_written(value: Value, op: Op) -> bool:
    """An op's later outputs are the bases and other views of what it wrote to."""
    return op.name.startswith(_SELECTIVE) or value is not op.outputs[0]


def _unwritten(a: Value, b: Value, start_a: Value, start_b: Value) -> Tensor | None:
    masks = []
    for now, then in (a.data, start_a.data), (b.data, start_b.data):
        if now is None or then is None or now.shape != then.shape:
            return None
        if now.is_quantized or now.layout is not torch.strided:
            return None
        masks.append(((now == then) | (now.isnan() & then.isnan())).cpu())
    return masks[0] & masks[1]


def _zeroed(numbers: Tensor, where: Tensor) -> Tensor:
    return torch.where(where.to(numbers.device), numbers.new_zeros(()), numbers)

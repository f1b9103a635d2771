"""Small CPU copies are held as NumPy arrays until the tape is read.

Thousands of small, long-lived tensors would split the gaps that large temporaries leave in glibc's heap, so
that the gaps cannot be used again. A training loop under a tape would then grow by up to a megabyte at every
step, whatever `max_bytes` is. Arrays do not have that effect, and are quicker to make.
"""

from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor
from torch._C import _dispatch_keys, _to_dlpack

from nbtensor.common.elements import unexpanded

#: A tensor this small is kept even past `max_bytes`, since a graph without its scalars says nothing.
SMALL_BYTES = 4096
#: By size in bytes, an integer dtype as which the bits of any other can be viewed.
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_IN_NUMPY = {torch.float32, torch.float64, torch.complex128, *INTEGERS.values()}


def _plain_cpu_keys(inference: bool) -> int:
    with torch.inference_mode(inference):
        return _dispatch_keys(torch.from_numpy(np.zeros(1))).raw_repr()


#: The dispatch keys of a dense CPU tensor whose elements are just what its memory holds. A sparse, quantized,
#: conjugated or wrapped tensor has others.
_PLAIN_CPU = {_plain_cpu_keys(False), _plain_cpu_keys(True)}


class SmallCopy(Struct, eq=False, gc=False):
    #: It has each expanded axis only once.
    array: NDArray[Any]
    dtype: torch.dtype
    #: The tensor's shape, if it is expanded.
    expanded: torch.Size | None
    #: Set by `read`, so that a gradient which several values share becomes one tensor.
    tensor: Tensor | None = None

    def to_tensor(self) -> Tensor:
        """It shares the array's memory."""
        tensor = torch.from_numpy(self.array)
        tensor = tensor if self.dtype in _IN_NUMPY else tensor.view(self.dtype)
        return tensor if self.expanded is None else tensor.expand(self.expanded)

    def read(self) -> Tensor:
        """Call it outside inference mode, or the tensor cannot be used in a backward pass."""
        if self.tensor is None:
            self.tensor = self.to_tensor()
        return self.tensor


def small_copy(tensor: Tensor) -> SmallCopy | None:
    """A copy with the strides that `clone` would give it. None unless the tensor is small and on the CPU."""
    if not is_plain_cpu(tensor):
        return None
    # Indexing the tensor itself would add a node to the program's graph.
    core = unexpanded(tensor.data) if 0 in tensor.stride() else tensor
    if not 0 < core.nbytes <= SMALL_BYTES:
        return None
    return SmallCopy(as_array(core).copy("K"), core.dtype, None if core is tensor else tensor.size())


def is_plain_cpu(tensor: Tensor) -> bool:
    return _dispatch_keys(tensor).raw_repr() in _PLAIN_CPU


def as_array(tensor: Tensor) -> NDArray[Any]:
    """A plain CPU tensor's own memory. A dtype that NumPy lacks is given as integers of its size."""
    if tensor.dtype not in _IN_NUMPY:
        with torch._C._DisableTorchDispatch():
            tensor = tensor.data.view(INTEGERS[tensor.itemsize])
    return np.from_dlpack(_Exported(_to_dlpack(tensor)))


class _Exported(Struct, gc=False):
    """Shows a tensor's memory to NumPy. After `Tensor.numpy`, the program could never resize that tensor."""

    capsule: Any

    def __dlpack__(self, **_: object) -> Any:
        return self.capsule

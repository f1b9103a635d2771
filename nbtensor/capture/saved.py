"""What autograd's nodes saved for the backward pass, read without unpacking it."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import Tensor

from nbtensor.capture.log import OpCall
from nbtensor.common.torch_state import storage_of
from nbtensor.copies.copier import shape_of

# `grad_fn._saved_self` would unpack the tensor, which runs a checkpoint's function again. This form does not.
_RAW = "_raw_saved_"


def saved_tensors(grad_fns: Iterable[Any]) -> list[tuple[str, Any]]:
    """Each of torch's `SavedTensor` objects on these nodes, with torch's name for it."""
    found = []
    for grad_fn in grad_fns:
        for attribute, name in _saved_attributes(grad_fn.__class__):
            try:
                saved = getattr(grad_fn, attribute)
            except RuntimeError:  # a backward pass has freed it already
                continue
            if type(saved) is tuple:
                found += [(name, item) for item in saved if item is not None]
            elif saved is not None:
                found.append((name, saved))
    return found


def note_saved(call: OpCall, grad_fns: Iterable[Any], inputs: list[Tensor], outputs: list[Tensor]) -> None:
    """Set `call.saved` to what the call's nodes saved. The tensors are behind its states, where known."""
    storages = [state.storage for state in call.inputs + call.outputs]
    found = []
    for name, item in saved_tensors(grad_fns):
        if isinstance(saved := item.data, Tensor):
            storage = storage_of(saved)
            owner = storages.index(storage) if storage and storage in storages else None
            if owner is not None and storages.count(storage) > 1:  # views of one tensor, as q, k and v may be
                tensors = dict(enumerate(inputs)) | dict(enumerate(outputs, len(call.inputs)))
                views = (at for at, other in enumerate(storages) if other == storage)
                _, owner = max((_likeness(saved, tensors.get(at)), at) for at in views)
            found.append((name, owner, tuple(shape_of(saved)), saved.dtype))
    call.saved = tuple(found)


def _likeness(saved: Tensor, tensor: Tensor | None) -> tuple[bool, bool]:
    if tensor is None or tensor.is_nested or saved.is_nested:
        return False, False
    starts_alike = tensor.storage_offset() == saved.storage_offset()
    return starts_alike, starts_alike and (tensor.shape, tensor.stride()) == (saved.shape, saved.stride())


@cache
def _saved_attributes(node_type: type) -> list[tuple[str, str]]:
    return [(name, name.removeprefix(_RAW)) for name in dir(node_type) if name.startswith(_RAW)]

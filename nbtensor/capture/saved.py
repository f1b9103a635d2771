"""What autograd's nodes saved for the backward pass, read without unpacking it."""

from collections.abc import Iterable
from functools import cache
from typing import Any

from torch import Tensor

from nbtensor.capture.copier import shape_of
from nbtensor.capture.log import OpCall, State
from nbtensor.common.torch_state import storage_of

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
    """Set `call.saved` to what the call's nodes saved. The tensors are those behind its states."""
    found = []
    by_storage: dict[int, list[State]] = {}
    for state in call.inputs + call.outputs:
        by_storage.setdefault(state.storage, []).append(state)
    by_storage.pop(0, None)
    for name, item in saved_tensors(grad_fns):
        if isinstance(saved := item.data, Tensor):
            states = by_storage.get(storage_of(saved))
            owner = states[0] if states else None
            if states and len(states) > 1:  # views of one tensor, as a query, key and value may be
                tensors = dict(zip(call.inputs, inputs, strict=False))
                owner = _most_alike(saved, states, tensors | dict(zip(call.outputs, outputs, strict=False)))
            found.append((name, owner, shape_of(saved), saved.dtype))
    call.saved = tuple(found)


def _most_alike(saved: Tensor, states: list[State], tensors: dict[State, Tensor]) -> State:
    def likeness(state: State) -> tuple[bool, bool]:
        tensor = tensors.get(state)
        if tensor is None or tensor.is_nested or saved.is_nested:
            return False, False
        starts_alike = tensor.storage_offset() == saved.storage_offset()
        return starts_alike, starts_alike and (tensor.shape, tensor.stride()) == (saved.shape, saved.stride())

    return max(reversed(states), key=likeness)


@cache
def _saved_attributes(node_type: type) -> list[tuple[str, str]]:
    return [(name, name.removeprefix(_RAW)) for name in dir(node_type) if name.startswith(_RAW)]

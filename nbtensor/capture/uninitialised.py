"""Follows uninitialised memory through the program's calls, so that the tape keeps none of it.

To learn which elements of a result come from such memory, the call is run once more, on copies that have a
fixed number in its place. Arithmetic that autograd records is not followed: there the program's real numbers
are what explain its loss and its gradients.
"""

from contextlib import suppress
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from nbtensor.capture.functions import Function, written_tensors
from nbtensor.capture.log import OpCall, State
from nbtensor.common.nests import leaves, map_leaves
from nbtensor.common.stats import norm
from nbtensor.common.torch_state import storage_of, unobserved
from nbtensor.copies.unwritten import Unwritten, covers_storage, differing, filled
from nbtensor.recording.op_facts import MOVES, OVERWRITES, UNINITIALISED, leaves_uninitialised, named

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_RESIZES = named("resize_ resize_as_")
_COPIES = MOVES | named("cat concat concatenate stack")
#: The names of the calls to report even while no memory is uninitialised.
SOURCES = UNINITIALISED | _RESIZES | {"new"}
#: Any number will do that memory is unlikely to hold. As an integer or a boolean it is 1.
_FILLING = 1.0618


class UninitialisedMemory:
    def __init__(self, unwritten: Unwritten) -> None:
        self._unwritten = unwritten
        #: By storage, the states of tensors from outside whose numbers no op has read yet.
        self.unread: dict[int, list[State]] = {}
        #: For a call that reads uninitialised memory: what it gave on the copies, or [] if that is unknown.
        self._expected: list[Tensor] | None = None
        self._old_nbytes = 0

    def before_call(self, function: Function, args: Args, kwargs: Kwargs, tensors: list[Tensor]) -> None:
        self._expected = None
        if function.name in _RESIZES and storage_of(tensors[0]):
            self._old_nbytes = tensors[0].untyped_storage().nbytes()
        if function.kind != "torch" or function.name in ("apply_", "map_"):
            self.before_unseen_writes([tensor for tensor in tensors if not tensor.requires_grad])
            return
        with unobserved():
            read = _read_tensors(function, args, kwargs)
            if all(self._unwritten.mask_of(tensor) is None for tensor in read):
                return
            self._expected = []
            if function.call is not None and not function.random:
                given, options = map_leaves((args, kwargs), Tensor, self._with_filling)
                with suppress(Exception):  # the filling may be no valid index, say
                    result = function.call(*(given[::-1] if function.reflected else given), **options)
                    self._expected = leaves(result, Tensor) + written_tensors(function, given, options)

    def before_unseen_writes(self, tensors: list[Tensor]) -> None:
        """NumPy or a custom op is given these tensors, and there is no telling which part it will fill."""
        with unobserved():
            for tensor in tensors:
                self._unwritten.fill_with_zeros(tensor)

    def after_call(self, call: OpCall, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Call this before the results are copied."""
        function, expected, self._expected = call.function, self._expected, None
        results, targets = leaves(result, Tensor), written_tensors(function, args, kwargs)
        with unobserved():
            if function.name in _RESIZES:
                self._unwritten.mark_growth(targets[0], self._old_nbytes)
            elif leaves_uninitialised(function.name, args) and isinstance(result, Tensor):
                self._unwritten.drop_freed()
                self._unwritten.mark(result, True)
            elif function.name in ("as_strided_", "set_"):  # these move the tensor, and write no element
                return
            elif expected is None:
                for target in targets:
                    self._unwritten.mark(target, False)
            else:
                old = {state.storage for state in call.inputs}
                pairs = zip(results + targets, chain(expected, repeat(None)), strict=False)
                for at, (tensor, other) in enumerate(pairs):
                    is_followed = not tensor.requires_grad or function.name in _COPIES
                    if at >= len(results) or (is_followed and storage_of(tensor) not in old):
                        self._unwritten.mark(tensor, _differences(tensor, other))

    def drop_overwritten(self, call: OpCall, args: Args, kwargs: Kwargs) -> None:
        """Drop the old numbers of a tensor from outside, if this call overwrote them before any op read them.

        They had no part in the program, and may be uninitialised: no mode sees `torch.Tensor(2, 3)`.
        """
        function = call.function
        if function.views or function.name == "Parameter":
            for state in call.outputs:
                if state.storage in self.unread:
                    self.unread[state.storage].append(state)
                elif call.inputs:  # `reshape` has made a copy, say
                    self.unread.pop(call.inputs[0].storage, None)
            return
        overwritten = _overwritten(function, args, kwargs) if function.targets or kwargs else ()
        for target in overwritten:
            storage = storage_of(target)
            is_read = sum(state.storage == storage for state in call.inputs) > 1 + target._is_view()
            if storage in self.unread and not is_read and covers_storage(target):
                self._drop_copies(self.unread[storage])
        for state in call.inputs:
            self.unread.pop(state.storage, None)

    def _drop_copies(self, states: list[State]) -> None:
        """A tensor that became a parameter only in the block is surely new. Any other keeps its `data`."""
        is_new = not states[0].requires_grad and any(state.requires_grad for state in states)
        with unobserved(), torch.inference_mode(False):
            for state in states:
                if norm(kept := state.kept):  # all zeros hold no private data
                    state.drop_copy(kept if isinstance(kept, Tensor) and not is_new else None)

    def _with_filling(self, tensor: Tensor) -> Tensor:
        mask = self._unwritten.mask_of(tensor)
        return tensor.detach().clone() if mask is None else filled(tensor, mask, _FILLING)


def _overwritten(function: Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors to all of whose elements a call writes, without reading them."""
    is_whole = function.name == "setitem" and (args[1] is ... or _is_colon(args[1]))
    if is_whole or function.name in OVERWRITES or "out" in kwargs:
        return written_tensors(function, args, kwargs)
    return []


def _is_colon(key: object) -> bool:
    return isinstance(key, slice) and key.start is key.stop is key.step is None


def _read_tensors(function: Function, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The arguments whose numbers may reach new memory."""
    name = function.name
    if name in SOURCES or name in ("Parameter", "data", "detach", "requires_grad_", "set_data"):
        return []
    given = leaves((args, kwargs), Tensor)
    unread = given[:1] if name.endswith("_like") or name.startswith("new_") else []
    for tensor in unread + _overwritten(function, args, kwargs):
        del given[next(at for at, other in enumerate(given) if other is tensor)]
    return given


def _differences(tensor: Tensor, expected: Tensor | None) -> Tensor | bool:
    if expected is None or (expected.size(), expected.dtype) != (tensor.size(), tensor.dtype):
        return True
    is_plain = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_meta)
    return differing(tensor, expected) if is_plain else False

"""Replaces the result that an op has just made, with a straight-through gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from nbtensor.capture import OpCall, Recorder, State, saved_tensors
from nbtensor.common.nests import leaves
from nbtensor.recording import Value

#: Makes new numbers from the present ones, with their shape, dtype and device.
Change = Callable[[Tensor], Tensor]


class PendingResult:
    """A call that has returned, and whose result the program has not been given yet."""

    def __init__(self, recorder: Recorder, call: OpCall, result: Any, arguments: Any) -> None:
        self._recorder, self.call, self.result, self._arguments = recorder, call, result, arguments

    def edit(self, value: Value, change: Change) -> None:
        recorder, tensors = self._recorder, self._tensors()
        state, tensor = next(((s, t) for s, t in tensors.items() if s.value is value), (None, None))
        if state is None or tensor is None or tensor.layout is not torch.strided or state.storage == 0:
            raise RuntimeError(f"`{value.name}` cannot be edited: it is no plain, dense tensor.")
        if _is_in_checkpoint():
            raise RuntimeError(
                f"`{value.name}` is made inside a checkpoint, which computes it again for the backward "
                "pass and would lose the edit. Edit it without checkpointing."
            )
        with torch.no_grad():
            new = change(tensor.detach().clone())
        if state.previous is not None:
            self._overwrite(tensor, new)
        elif tensor._is_view() and tensor.grad_fn is not None:
            tensors = {state: self._copy_of_view(state, tensor, new)}
        else:
            # Give it new memory. The op may have saved its result, and its backward needs the old numbers.
            tensor.data = torch.empty_like(tensor, requires_grad=False).copy_(new)
            tensors = {state: tensor}
        for state, tensor in tensors.items():
            recorder.tracker.recopy(tensor, state)
            assert state.value is not None
            if not state.value.edited:
                state.value.edited, state.value.computed = state.value is value, state.value.data
            with torch.inference_mode(False):
                state.value.kept, state.value.storage = state.kept, state.storage
        recorder.recording.mark_changed()

    def _tensors(self) -> dict[State, Tensor]:
        involved = leaves((self.result, self._arguments), Tensor)
        involved += [tensor._base for tensor in involved if tensor._base is not None]
        found = {self._recorder.tracker.known_state(tensor): tensor for tensor in involved}
        return {state: found[state] for state in self.call.outputs if state in found}

    def _overwrite(self, tensor: Tensor, new: Tensor) -> None:
        """Edit the result of an in-place op in place, since the program has it already, or its views."""
        base = tensor if tensor._base is None else tensor._base
        node = base.grad_fn and self._recorder.node_map.find(base.grad_fn)
        if node and node.call is self.call:
            if base is not tensor and self.call.saved:
                raise RuntimeError(
                    f"{self.call.function.name} wrote to a view, and needs what it wrote for its backward "
                    "pass, so that cannot be edited. Edit the result of the next op."
                )
            # Have the node keep copies of what it saved. Its backward needs the numbers that the op made.
            for _, saved in saved_tensors([base.grad_fn]):
                if isinstance(saved.data, Tensor) and saved.unpack_hook is None:
                    saved.register_hooks(lambda kept: kept.detach().clone(), lambda copy: copy)
        tensor.data.copy_(new)
        self._recorder.tracker.note_write(tensor, self.call)

    def _copy_of_view(self, state: State, view: Tensor, new: Tensor) -> Tensor:
        """Give the program an edited copy in place of the view. Writing to the view would change its base."""
        with torch.enable_grad():
            copy = view.clone()
        copy.data.copy_(new)
        self._recorder.node_map.add_identity_node(self.call, state, copy.grad_fn)
        self._recorder.tracker.substitute(view, copy)
        self.result = pytree.tree_map(lambda item: copy if item is view else item, self.result)
        return copy


def _is_in_checkpoint() -> bool:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"

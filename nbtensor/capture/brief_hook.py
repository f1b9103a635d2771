"""The hook on the nodes of a brief, for plain gradients on the host in a plain backward pass.

It leaves all else to `Listener`, and must log just the same.
"""

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch import Tensor
from torch._C import _current_graph_task_id, _is_torch_function_mode_enabled

from nbtensor.capture.briefs import Brief
from nbtensor.capture.packing import MEMORY, Packed, forms
from nbtensor.capture.passes import Listener


def brief_hook(weak: Callable[[], Listener | None]) -> Callable[[int, Any, Any], None]:
    """To be bound to a node's number, as the listener's own hooks are."""

    def hook(number: int, grads: Any, given: Any) -> None:
        if (listener := weak()) is None:
            return None
        brief = listener.nodes.entries[number]
        if type(brief) is not Brief or _is_torch_function_mode_enabled():
            return listener.after(number, grads, given)
        listening = listener.tasks.get(_current_graph_task_id()) or listener.listening(number, given)
        if not (listening and listening.simple):
            return listener.after(number, grads, given)
        fired: tuple[Any, ...] = listening.run, number
        last: Any = ...
        copier, copies, both = listener.copier, listening.copies, grads + given
        try:
            for index in (kept := brief.pattern.kept[number - brief.first]):
                if (grad := both[index]) is not last:
                    if type(grad) is not Tensor:
                        break
                    known, version = copies.get(id(grad)), grad._version
                    if known is not None and known[0]() is grad and known[1] == version:
                        copy = known[2]
                    else:
                        form, start = forms[grad.shape, grad.stride(), grad.dtype], grad.data_ptr() - 1
                        if not (start > 0 and grad.is_cpu) or grad.is_neg():
                            break
                        if form.small or (
                            form.packs
                            and form.span <= copier.bytes_left - copier.reserve
                            and not grad._is_view()
                        ):
                            copier.bytes_left -= form.span
                            copy = Packed(MEMORY[start : start + form.span], form)
                        else:
                            above = None if last is ... else (both[kept[0]], fired[2])
                            copy = copier.keep_large(grad, form, above)
                        copies[id(grad)] = ref(grad), version, copy
                    last = grad
                fired += (copy,)
            else:
                return listener.log.append(fired)
        except RuntimeError:  # a gradient is sparse, or was made in inference mode
            pass
        return listener.after(number, grads, given)

    return hook

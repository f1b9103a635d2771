"""The short way, written out in full for a call that makes one small tensor and one node.

In a loop of such calls every bytecode counts. Anything out of the ordinary is left to `Shortcut`,
which must log just the same.
"""

from collections.abc import Callable
from time import perf_counter
from types import MethodType
from typing import Any
from weakref import ref

from torch import Tensor, is_grad_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _is_tracing,
)
from torch._C._autograd import _get_sequence_nr, _top_saved_tensors_default_hooks

from nbtensor.capture.briefs import Brief
from nbtensor.capture.copies import storage_address
from nbtensor.capture.functions import Function
from nbtensor.capture.ledger import Ledger
from nbtensor.capture.log import OUTPUTS, State
from nbtensor.capture.packing import MEMORY, Packed
from nbtensor.capture.shortcut import Key, Shortcut, patterns
from nbtensor.capture.tensors import Tracked
from nbtensor.capture.wiring import FREED_IN_RUNS_OF, end_run


def express(ledger: Ledger, shortcut: Shortcut) -> Callable[[Function, Any, Any], Any]:
    """A function that makes a call without keywords and logs it, or does neither and returns `...`."""
    tracker, copier, log, entries = ledger.tracker, ledger.copier, ledger.log, ledger.nodes.entries
    by_id, idle, mark, hooked = tracker.by_id, shortcut.idle, ledger.wiring.key, ledger.listener.hooked
    find: Callable[[int], Any] = by_id.get
    here, hook = ledger.stacks.here, shortcut.hook

    def run(function: Function, func: Any, args: Any) -> Any:
        __tracebackhide__ = True
        if (
            _is_torch_function_mode_enabled()
            or _is_any_autocast_enabled()
            or _top_saved_tensors_default_hooks(True) is not None
            or _are_functorch_transforms_active()
            or _is_tracing()
        ):
            return ...
        key: Key = function, is_grad_enabled()
        floats: tuple[float, ...] = ()
        states, clock = [], tracker.clock
        for arg in args:
            if (tracked := find(id(arg))) is not None and tracked.seal and tracked.tensor() is arg:
                try:
                    seal = clock, arg._version, (flag := arg.requires_grad), storage_address(arg)
                except RuntimeError:
                    return ...
                if tracked.seal != seal:
                    return ...
                states.append(state := tracked.state)
                key += tracked.form, flag, states.index(state)
            elif type(arg) is float:
                key += (float,)
                floats += (arg,)
            elif type(arg) is int:
                key += int, arg
            else:
                return ...
        if (pattern := patterns.get(key)) is None or (form := pattern.sole) is None:
            return ...

        before, started = _get_sequence_nr(), perf_counter()
        try:
            result = func(*args)
        except BaseException as error:
            ledger.note_refusal(function, args, {}, error)
            raise
        seconds, made, number = perf_counter() - started, _get_sequence_nr() - before, len(entries)
        brief = Brief(pattern, states, floats, number, here(ledger.block), ledger.scope, seconds, None)
        node: Any = result.grad_fn if type(result) is Tensor else None
        if not (
            made == 1
            and type(node) is pattern.ways[0][0]
            and result.is_cpu
            and (result.shape, result.stride(), result.dtype) == form.layout
            and (start := result.data_ptr() - 1) > 0
        ):
            return shortcut.finish(key, brief, args, {}, result, made)

        copier.bytes_left -= form.span
        copy = Packed(MEMORY[start : start + form.span], form)
        seal = clock, (version := result._version), True, (storage := storage_address(result))
        states.append(state := State(copy, None, True, storage, None, (number + 1) * OUTPUTS))
        by_id[id(result)] = Tracked(ref(result), state, version, clock, form, seal)
        node.metadata[mark] = number
        hooked.append(node.register_hook(MethodType(hook, number)))
        entries.append(brief)
        log.append(brief)
        ledger.op_count += 1
        if not number % FREED_IN_RUNS_OF:
            end_run(node)
            tracker.sweep()
        if idle:
            shortcut.wake(brief)
        if ledger.on_result is not None:
            ledger.on_result(state, result)
        return result

    return run

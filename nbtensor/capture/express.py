"""Makes a call that has a pattern, and logs it, with the commonest cases written out in full.

Beside a small op, every bytecode counts. Anything else is left to `Shortcut`, which must log just the same.
"""

from collections.abc import Callable
from time import perf_counter
from types import MethodType
from typing import Any
from weakref import ref

from torch import Tensor, get_rng_state, is_grad_enabled
from torch._C import (
    DisableTorchFunction,
    _is_any_autocast_enabled,
    _is_torch_function_mode_enabled,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _get_sequence_nr, _top_saved_tensors_default_hooks

from nbtensor.capture import modes
from nbtensor.capture.briefs import Brief
from nbtensor.capture.copies import storage_address
from nbtensor.capture.functions import Function
from nbtensor.capture.ledger import Ledger
from nbtensor.capture.log import OUTPUTS, State
from nbtensor.capture.nests import ATOMS
from nbtensor.capture.packing import MEMORY, Packed
from nbtensor.capture.shortcut import Shortcut, patterns
from nbtensor.capture.tensors import Tracked
from nbtensor.capture.wiring import FREED_IN_RUNS_OF, end_run


def express(ledger: Ledger, shortcut: Shortcut) -> Callable[[Function, Any, Any, Any, Any], Any]:
    """A function that makes a call and logs it, or has the recorder's long way do both."""
    tracker, copier, log, entries = ledger.tracker, ledger.copier, ledger.log, ledger.nodes.entries
    by_id, idle, mark, hooked = tracker.by_id, shortcut.idle, ledger.wiring.key, ledger.listener.hooked
    find: Callable[[int], Any] = by_id.get
    here, hook = ledger.stacks.here, shortcut.hook

    def run(function: Function, func: Any, args: Any, kwargs: Any, recorder: Any) -> Any:
        __tracebackhide__ = True
        if _is_any_autocast_enabled() or _top_saved_tensors_default_hooks(True) is not None:
            return recorder.long_way(function, func, args, kwargs)
        outline, given = [function, is_grad_enabled()], args[::-1] if function.reflected else args
        if kwargs:
            outline += kwargs
            given += tuple(kwargs.values())
        states: list[State] = []
        floats: list[float] = []
        fits = True
        if watched := _is_torch_function_mode_enabled():
            outline += map(type, modes.active(object))  # another mode may change what the call does
            with DisableTorchFunction():
                fits = shortcut.outline(given, given, outline, states, floats)
        else:
            for arg in given:
                if (tracked := find(id(arg))) is not None and tracked.seal and tracked.tensor() is arg:
                    try:
                        seal = tracker.clock, arg._version, (flag := arg.requires_grad), storage_address(arg)
                    except RuntimeError:
                        return recorder.long_way(function, func, args, kwargs)
                    if tracked.seal == seal:
                        states.append(state := tracked.state)
                        outline += tracked.form, flag, states.index(state)
                        continue
                if (kind := type(arg)) is float:
                    outline.append(float)
                    floats.append(arg)
                elif kind in ATOMS:
                    outline += kind, arg
                elif not (fits := shortcut.outline(given, (arg,), outline, states, floats)):
                    break
        if not (fits and states):
            return recorder.long_way(function, func, args, kwargs)
        random_state = None
        if function.random:
            random_state = get_rng_state()
            outline += floats  # a dropout of 1 saves a scalar in place of its mask
        if (pattern := patterns.get(key := tuple(outline))) is None:
            return recorder.long_way(function, func, args, kwargs, learn=key)

        certain = pattern.certain and not (watched or _len_torch_dispatch_stack())
        before, started = 0 if certain else _get_sequence_nr(), perf_counter()
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except BaseException as error:
            ledger.note_refusal(function, args, kwargs, error)
            raise
        seconds, made = perf_counter() - started, 1 if certain else _get_sequence_nr() - before
        number, stack = len(entries), here(ledger.block)
        brief = Brief(pattern, states, floats or (), number, stack, ledger.scope, seconds, random_state)
        node: Any
        if watched or not (
            (form := pattern.sole)
            and made == pattern.made
            and type(result) is Tensor
            and (
                result.nbytes == form.span
                if certain
                else result.is_cpu and (result.shape, result.stride(), result.dtype) == form.layout
            )
            and (start := result.data_ptr() - 1) > 0
            and (form.small or form.span <= copier.bytes_left - copier.reserve)
            and (
                type(node := result.grad_fn) is pattern.ways[0][0]
                if made == 1
                else shortcut.wire(brief, (result,))
            )
        ):
            return shortcut.finish(key, brief, args, kwargs, result, made)

        if made == 1:
            node.metadata[mark] = number
            hooked.append(node.register_hook(MethodType(hook, number)))
            entries.append(brief)
            if not number % FREED_IN_RUNS_OF:
                end_run(node)
                tracker.sweep()
            if idle:
                shortcut.wake(brief)
        copier.bytes_left -= form.span
        copy, clock = Packed(MEMORY[start : start + form.span], form), tracker.clock
        seal = clock, (version := result._version), True, (storage := storage_address(result))
        states.append(state := State(copy, None, True, storage, None, (number + 1) * OUTPUTS))
        by_id[id(result)] = Tracked(ref(result), state, version, clock, form, seal)
        log.append(brief)
        ledger.op_count += 1
        if ledger.on_result is not None:
            ledger.on_result(state, result)
        return result

    return run

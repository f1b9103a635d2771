"""`nt.trace`: a tape of shapes and dtypes, which `what_if` can run on real numbers."""

import inspect
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nbtensor.api.tape import Tape
from nbtensor.capture import Places, is_users
from nbtensor.common.convert import to_tensor
from nbtensor.common.torch_state import unobserved
from nbtensor.common.words import shape_text
from nbtensor.recording import Value
from nbtensor.recording.index import starting_state
from nbtensor.replay.errors import ReplayError, describe_line
from nbtensor.replay.inputs import convert_change
from nbtensor.sandbox.trace_substitution import NEEDS_NUMBER, NEEDS_SHAPE, FakeSubstitution, RealSubstitution
from nbtensor.sandbox.traced_call import TracedCall

_NOTE = "Traced: shapes and dtypes only. tape.what_if({...}) runs it on real numbers."
_MAX_NAMED = 4


def trace(fn: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Tape:
    """A tape of the shapes and dtypes in `fn(*inputs, **keywords)`, with no arithmetic and no memory.

    Tensors may be real or on the meta device, and none of them changes. Raises `RuntimeError`, naming
    the line, where `fn` cannot go on without numbers.
    """
    __tracebackhide__ = True
    if not callable(fn):
        raise TypeError(
            f"fn must be a function or a module, not {type(fn).__name__}. Write trace(f, x), not trace(f(x))."
        )
    if inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn):
        raise TypeError("fn must be a plain function: calling a generator or async one runs none of it.")
    call = TracedCall(fn, inputs, keywords, sys._getframe(1))
    mode = FakeSubstitution(call.device)
    recording = mode.recorder.recording
    try:
        call.record(mode)
    except (NEEDS_NUMBER, NEEDS_SHAPE) as error:
        raise _needs_numbers(error, call) from None
    except Exception as error:
        recording.update()
        for op in (op for op in recording.ops if op.error):
            given = ", ".join(f"{value.name} ({shape_text(value.shape)})" for value in op.inputs)
            source = op.source or call.place.source
            file = "" if source.file == call.place.source.file else f" of {source.file}"
            error.add_note(f"While tracing, {op.name} on {describe_line(source)}{file} was given {given}.")
        raise
    with unobserved():
        found = ((mode.value_of(tensor), tensor) for tensor, _ in mode.substitutes.values())
        originals = {starting_state(value): tensor for value, tensor in found if value}
        if {tensor.is_meta for tensor in originals.values()} == {True}:
            for value in recording.values:
                value.device = torch.device("meta") if value.device == call.device else value.device
    recording.add_note(_NOTE if recording.ops else "No op ran. Give the function tensors.")
    return Tape(recording, find_value=mode.value_of, rerun=partial(_rerun, call, originals))


def _rerun(
    call: TracedCall, originals: dict[Value, Tensor], traced: Tape, changes: Mapping[Any, Any]
) -> Tape:
    """A trace's `what_if`: call the function on copies, then replay that for any change to a result."""
    __tracebackhide__ = True
    numbers: dict[int, Tensor] = {}
    for_replay = {}
    for key, given in changes.items():
        # Try the inputs' names first, since the function may have gone on to give one to a result.
        if isinstance(key, str) and key in call.tensors:
            tensor, name = call.tensors.get(key), key
        else:
            value = key if isinstance(key, Value) else starting_state(traced[key])
            tensor, name = originals.get(value), value.name
        if tensor is None:
            for_replay[name if isinstance(key, Value) else key] = given
        elif id(tensor) in numbers and not _shares_memory(numbers[id(tensor)], given):
            raise ValueError(f"changes gives {name} two new values.")
        else:
            numbers[id(tensor)] = _new_numbers(f"The new value of {name}", given, tensor, call.device)
    with unobserved():
        missing = [v for v, tensor in originals.items() if tensor.is_meta and id(tensor) not in numbers]
    if missing:
        raise _lacks_numbers(missing)
    mode = RealSubstitution(call.device, numbers)
    call.record(mode)
    tape = Tape(mode.recorder.recording, find_value=mode.value_of)
    return tape.what_if(for_replay) if for_replay else tape


@unobserved()
def _new_numbers(label: str, given: Any, original: Tensor, for_meta: torch.device) -> Tensor:
    if (tensor := to_tensor(label, given)).is_meta:
        raise ValueError(f"{label} is on the meta device, so it has no numbers.")
    return convert_change(label, tensor, original, for_meta if original.is_meta else original.device)


@unobserved()
def _shares_memory(numbers: Tensor, given: object) -> bool:
    """True for tied weights, which a `state_dict` lists under each of their names."""
    return isinstance(given, Tensor) and given.is_set_to(numbers)


def _needs_numbers(error: Exception, call: TracedCall) -> RuntimeError:
    places, sources, entry = Places(), [], error.__traceback__
    while entry is not None:
        if is_users(entry.tb_frame):
            sources.append(places.find(entry.tb_frame.f_code, entry.tb_lasti).source)
        entry = entry.tb_next
    outer, inner = (sources[0], sources[-1]) if sources else (call.place.source, call.place.source)
    need = "to know the shape of its result" if isinstance(error, NEEDS_SHAPE) else "to go on"
    called = f", reached from {describe_line(outer)}," if outer.file != inner.file else ""
    return RuntimeError(
        f"In {inner.function} of {inner.file}, {describe_line(inner)}{called} needs a tensor's numbers "
        f"{need}, and a trace has only shapes. Use torch.where in place of a branch or a mask, leave logging "
        "out, or record a real run with nt.GradientTape."
    ).with_traceback(error.__traceback__)


def _lacks_numbers(missing: list[Value]) -> ReplayError:
    named = [f"{value.name} ({shape_text(value.shape)})" for value in missing[:_MAX_NAMED]]
    more = f" and {len(missing) - _MAX_NAMED:,} more" * (len(missing) > _MAX_NAMED)
    return ReplayError(
        f"A real run needs numbers for what was traced on the meta device: {', '.join(named)}{more}. "
        f"Give each of them, as in what_if({{{missing[0].name!r}: ...}})."
    )

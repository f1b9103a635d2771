"""`nt.trace`: a tape of shapes and dtypes, which `what_if` can run on real numbers."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from nbtensor.block_tape import BlockTape
from nbtensor.capture.copies import unobserved
from nbtensor.capture.numbers import as_tensor
from nbtensor.capture.operands import name_model
from nbtensor.capture.phantoms import NEEDS_NUMBER, NEEDS_SHAPE, Copies, Phantoms, users_frames
from nbtensor.capture.syntax import Places
from nbtensor.capture.understudies import Understudies
from nbtensor.recording import Value
from nbtensor.replay.program import starting_state
from nbtensor.replay.refusals import ReplayError, line_of
from nbtensor.replay.subject import argument_names
from nbtensor.tape import Tape
from nbtensor.view.labels import shape_text

_NOTE = "Traced: shapes and dtypes only. tape.what_if({...}) runs it on real numbers."
_MOST_NAMED = 4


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
    return TracedTape(_Invocation(fn, inputs, keywords))


class _Invocation:
    """A call that the user has asked for, with all that it takes to make it twice alike."""

    def __init__(self, fn: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.fn, self.inputs, self.keywords = fn, inputs, keywords
        self.names = argument_names(fn, inputs)
        caller, places = sys._getframe(2), Places()
        self.place = places.find(caller.f_code, caller.f_lasti)
        owner = fn if isinstance(fn, nn.Module) else getattr(fn, "__self__", None)
        self.model = name_model(owner, [caller], places) if isinstance(owner, nn.Module) else None
        given = pytree.tree_leaves((inputs, keywords, owner))
        members = (t for m in given if isinstance(m, nn.Module) for t in (*m.parameters(), *m.buffers()))
        with unobserved():
            devices = [tensor.device for tensor in (*given, *members) if isinstance(tensor, Tensor)]
        #: Where a meta tensor counts as being.
        self.home = next((d for d in devices if d.type not in ("meta", "cpu")), torch.device("cpu"))
        self._random_state, self._grad = torch.get_rng_state(), torch.is_grad_enabled()
        self._autocast = torch.is_autocast_enabled(self.home.type), torch.get_autocast_dtype(self.home.type)

    @contextmanager
    def settings(self) -> Iterator[None]:
        enabled, dtype = self._autocast
        with torch.set_grad_enabled(self._grad), torch.autocast(self.home.type, dtype, enabled):
            torch.set_rng_state(self._random_state)
            yield

    def arguments(self, cast: Understudies) -> tuple[list[Any], dict[str, Any]]:
        def exchanged(name: str, nest: Any) -> Any:
            def exchange(path: Any, item: Any) -> Any:
                if isinstance(item, nn.Module):
                    cast.introduce_model(item, name + pytree.keystr(path))
                return cast.introduce(item, name + pytree.keystr(path)) if isinstance(item, Tensor) else item

            return pytree.tree_map_with_path(
                exchange, nest, is_leaf=lambda item: isinstance(item, torch.Size)
            )

        if self.model is not None:
            cast.introduce_model(*self.model)
        inputs = list(map(exchanged, self.names, self.inputs))
        return inputs, {name: exchanged(name, nest) for name, nest in self.keywords.items()}


class _UnderstudiedTape(Tape):
    """A run on understudies. The user's tensors stand for theirs."""

    def __init__(self, call: _Invocation, block: BlockTape, cast: Understudies) -> None:
        __tracebackhide__ = True
        self._block, self._cast = block, cast
        with cast.performing(), call.settings():
            inputs, keywords = call.arguments(cast)
            with block, cast:
                call.fn(*inputs, **keywords)
            cast.name_members()
        super().__init__(block._read())
        # A model made of torch's own layers runs no line of the user's but this one.
        source = call.place.source
        for op in self._recording.ops:
            if op.source is None:
                op.source = source
                self._recording.files.setdefault(source.file, call.place.file.lines)

    def _value_of(self, tensor: Tensor) -> Value | None:
        return self._block._value_of(self._cast.cast.get(id(tensor), (tensor, tensor))[1])


class TracedTape(_UnderstudiedTape):
    def __init__(self, call: _Invocation) -> None:
        __tracebackhide__ = True
        self._call, block = call, BlockTape()
        try:
            super().__init__(call, block, Phantoms(block._recorder, call.home))
        except (NEEDS_NUMBER, NEEDS_SHAPE) as error:
            raise _needs_numbers(error, call) from None
        except Exception as error:
            for op in (op for op in block.ops if op.error):
                given = ", ".join(f"{value.name} ({shape_text(value.shape)})" for value in op.inputs)
                error.add_note(f"{op.name} on {line_of(op.source or call.place.source)} was given {given}.")
            raise
        with unobserved():
            found = ((self._value_of(tensor), tensor) for tensor, _ in self._cast.cast.values())
            self._originals = {starting_state(value): tensor for value, tensor in found if value}
            if {tensor.is_meta for tensor in self._originals.values()} == {True}:
                for value in self._recording.values:
                    value.device = torch.device("meta") if value.device == call.home else value.device
        self._recording.notes.append(_NOTE if self.ops else "No op ran. Give the function tensors.")

    def what_if(self, changes: Mapping[Any, Any]) -> Tape:
        """Run the function for real, on copies. `changes` must give numbers to each meta tensor."""
        __tracebackhide__ = True
        if not isinstance(changes, Mapping):
            return super().what_if(changes)
        numbers: dict[int, Tensor] = {}
        later = {}
        for key, given in changes.items():
            value = key if isinstance(key, Value) else starting_state(self[key])
            if value not in self._originals:
                later[key.name if isinstance(key, Value) else key] = given
            elif id(self._originals[value]) in numbers:
                raise ValueError(f"changes gives {value.name} two new values.")
            else:
                numbers[id(self._originals[value])] = self._numbers(value, given)
        with unobserved():
            missing = [
                v for v, tensor in self._originals.items() if tensor.is_meta and id(tensor) not in numbers
            ]
        if missing:
            raise _lacks_numbers(missing)
        block = BlockTape()
        tape = _UnderstudiedTape(self._call, block, Copies(block._recorder, self._call.home, numbers))
        return tape.what_if(later) if later else tape

    @unobserved()
    def _numbers(self, value: Value, given: Any) -> Tensor:
        label = f"The new value of {value.name}"
        if isinstance(given, Tensor) and given.is_meta:
            raise ValueError(f"{label} is on the meta device, so it has no numbers.")
        device = self._call.home if value.device.type == "meta" else value.device
        numbers, exact = (
            as_tensor(label, given, torch.empty((), dtype=dtype, device=device).expand(value.shape))
            for dtype in (
                value.dtype,
                value.dtype if value.dtype.is_floating_point or value.dtype.is_complex else torch.float64,
            )
        )
        if numbers.dtype != exact.dtype and (numbers != exact).any():
            raise TypeError(f"{label} does not fit its dtype, {value.dtype}.")
        return numbers


def _needs_numbers(error: Exception, call: _Invocation) -> RuntimeError:
    places = Places()
    sources = [places.find(frame.f_code, at).source for frame, at in users_frames(error)]
    outer, inner = (sources or [call.place.source])[0], (sources or [call.place.source])[-1]
    need = "to know the shape of its result" if isinstance(error, NEEDS_SHAPE) else "to go on"
    called = f", reached from {line_of(outer)}," if outer.file != inner.file else ""
    return RuntimeError(
        f"In {inner.function} of {inner.file}, {line_of(inner)}{called} needs a tensor's numbers {need}, "
        "and a trace has only shapes. Use torch.where in place of a branch or a mask, leave logging out, "
        "or record a real run with nt.GradientTape."
    ).with_traceback(error.__traceback__)


def _lacks_numbers(missing: list[Value]) -> ReplayError:
    named = [f"{value.name} ({shape_text(value.shape)})" for value in missing[:_MOST_NAMED]]
    more = f" and {len(missing) - _MOST_NAMED:,} more" * (len(missing) > _MOST_NAMED)
    return ReplayError(
        f"A real run needs numbers for what was traced on the meta device: {', '.join(named)}{more}. "
        f"Give each of them, as in what_if({{{missing[0].name!r}: ...}})."
    )

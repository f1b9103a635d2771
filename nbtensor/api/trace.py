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

from nbtensor.api.block_tape import BlockTape
from nbtensor.api.tape import Tape
from nbtensor.capture import Places, name_model
from nbtensor.checks.gradcheck.flat_function import argument_names
from nbtensor.common.convert import as_tensor, to_tensor
from nbtensor.common.torch_state import unobserved
from nbtensor.common.words import shape_text
from nbtensor.recording import Value
from nbtensor.recording.index import starting_state
from nbtensor.replay.errors import ReplayError, line_of
from nbtensor.sandbox.fake import NEEDS_NUMBER, NEEDS_SHAPE, FakeSubstitution, RealSubstitution, users_frames
from nbtensor.sandbox.substitution import TensorSubstitution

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
    return _Trace(_Invocation(fn, inputs, keywords)).run()


class _Invocation:
    """A call that the user has asked for, with all that it takes to make it twice alike."""

    def __init__(self, fn: Callable[..., Any], inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        caller, places = sys._getframe(2), Places()
        self.fn, self.place = fn, places.find(caller.f_code, caller.f_lasti)
        names = [*argument_names(fn, inputs)], {name: name for name in keywords}
        found, self._spec = pytree.tree_flatten_with_path(
            (list(inputs), keywords), lambda item: isinstance(item, torch.Size)
        )
        self._items = [(_name_at(names, path), item) for path, item in found]
        self._models = [(item, name) for name, item in self._items if isinstance(item, nn.Module)]
        owner = fn if isinstance(fn, nn.Module) else getattr(fn, "__self__", None)
        if isinstance(owner, nn.Module):
            self._models.insert(0, name_model(owner, caller, places))
        #: The tensors that it is given, whether or not it uses them, by each name that they answer to.
        self.tensors = {
            prefix + path: tensor
            for model, name in reversed(self._models)
            for path, tensor in (
                *model.named_parameters("", True, False),
                *model.named_buffers("", True, False),
            )
            for prefix in ("", f"{name}.")
        }
        with unobserved():
            self._tell_apart()
            self.tensors |= {name: item for name, item in self._items if isinstance(item, Tensor)}
            devices = [tensor.device for tensor in self.tensors.values()]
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

    def arguments(self, cast: TensorSubstitution) -> Any:
        for model, name in self._models:
            cast.introduce_model(model, name)
        items = [
            cast.introduce(item, name) if isinstance(item, Tensor) else item for name, item in self._items
        ]
        return pytree.tree_unflatten(items, self._spec)

    def _tell_apart(self) -> None:
        """A meta tensor is only a shape, so one that is passed twice stands for two inputs."""
        seen = set()
        for at, (name, item) in enumerate(self._items):
            if isinstance(item, Tensor) and item.is_meta and id(item) in seen:
                self._items[at] = name, item.detach().requires_grad_(item.requires_grad)
            seen.add(id(item))


def _name_at(names: Any, path: Any) -> str:
    side, argument, *inner = path
    return f"{argument.get(side.get(names))}{pytree.keystr(tuple(inner))}"


def _run(call: _Invocation, block: BlockTape, cast: TensorSubstitution, rerun: Any = None) -> Tape:
    """Record the call on substitutes. The user's tensors find those on the tape."""
    __tracebackhide__ = True
    with cast.performing(), call.settings():
        inputs, keywords = call.arguments(cast)
        with block, cast:
            call.fn(*inputs, **keywords)
        cast.name_members()
    recording = block._read()
    # A model made of torch's own layers runs no line of the user's but this one.
    source = call.place.source
    for op in recording.ops:
        if op.source is None:
            op.source = source
            recording.files.setdefault(source.file, call.place.file.lines)

    def find_value(tensor: Tensor) -> Value | None:
        return block._value_of(cast.cast.get(id(tensor), (tensor, tensor))[1])

    return Tape(recording, find_value=find_value, rerun=rerun)


class _Trace:
    def __init__(self, call: _Invocation) -> None:
        self._call = call

    def run(self) -> Tape:
        __tracebackhide__ = True
        call, block = self._call, BlockTape()
        cast = FakeSubstitution(block._recorder, call.home)
        try:
            tape = _run(call, block, cast, self._rerun)
        except (NEEDS_NUMBER, NEEDS_SHAPE) as error:
            raise _needs_numbers(error, call) from None
        except Exception as error:
            for op in (op for op in block.ops if op.error):
                given = ", ".join(f"{value.name} ({shape_text(value.shape)})" for value in op.inputs)
                source = op.source or call.place.source
                file = "" if source.file == call.place.source.file else f" of {source.file}"
                error.add_note(f"While tracing, {op.name} on {line_of(source)}{file} was given {given}.")
            raise
        with unobserved():
            found = ((tape._value_of(tensor), tensor) for tensor, _ in cast.cast.values())
            self._originals = {starting_state(value): tensor for value, tensor in found if value}
            if {tensor.is_meta for tensor in self._originals.values()} == {True}:
                for value in tape.values:
                    value.device = torch.device("meta") if value.device == call.home else value.device
        tape._read().add_note(_NOTE if tape.ops else "No op ran. Give the function tensors.")
        return tape

    def _rerun(self, traced: Tape, changes: Mapping[Any, Any]) -> Tape:
        """Run the function for real, on copies. `changes` must give numbers to each meta tensor."""
        __tracebackhide__ = True
        numbers: dict[int, Tensor] = {}
        later = {}
        for key, given in changes.items():
            tensor, name = self._original(traced, key)
            if tensor is None:
                later[key.name if isinstance(key, Value) else key] = given
            elif id(tensor) in numbers and not _shares_memory(numbers[id(tensor)], given):
                raise ValueError(f"changes gives {name} two new values.")
            else:
                numbers[id(tensor)] = self._numbers(f"The new value of {name}", given, tensor)
        with unobserved():
            missing = [
                v for v, tensor in self._originals.items() if tensor.is_meta and id(tensor) not in numbers
            ]
        if missing:
            raise _lacks_numbers(missing)
        block = BlockTape()
        tape = _run(self._call, block, RealSubstitution(block._recorder, self._call.home, numbers))
        return tape.what_if(later) if later else tape

    def _original(self, traced: Tape, key: Any) -> tuple[Tensor | None, str]:
        """An input's name comes first, since the function may have gone on to give it to a result."""
        if isinstance(key, str) and key in self._call.tensors:
            return self._call.tensors[key], key
        value = key if isinstance(key, Value) else starting_state(traced[key])
        return self._originals.get(value), value.name

    @unobserved()
    def _numbers(self, label: str, given: Any, original: Tensor) -> Tensor:
        exact = to_tensor(label, given)
        if exact.is_meta:
            raise ValueError(f"{label} is on the meta device, so it has no numbers.")
        device = self._call.home if original.is_meta else original.device
        like = torch.empty((), dtype=original.dtype, device=device).expand(original.shape)
        numbers = as_tensor(label, exact, like)
        if not (like.is_floating_point() or like.is_complex()) and (numbers != exact.to(device)).any():
            raise TypeError(f"{label} does not fit its dtype, {like.dtype}.")
        return numbers


@unobserved()
def _shares_memory(numbers: Tensor, given: object) -> bool:
    """As tied weights do, which a `state_dict` lists under each of their names."""
    return isinstance(given, Tensor) and given.is_set_to(numbers)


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
    named = [f"{value.name} ({shape_text(value.shape)})" for value in missing[:_MAX_NAMED]]
    more = f" and {len(missing) - _MAX_NAMED:,} more" * (len(missing) > _MAX_NAMED)
    return ReplayError(
        f"A real run needs numbers for what was traced on the meta device: {', '.join(named)}{more}. "
        f"Give each of them, as in what_if({{{missing[0].name!r}: ...}})."
    )

"""A manifest and its tensors as a recording."""

from collections.abc import Iterable, Sequence
from typing import Any, Generic, TypeVar, get_args, overload

import torch
from msgspec.structs import astuple
from torch import Tensor

from nbtensor.common.file_names import as_library
from nbtensor.common.stats import Kept, Sketch
from nbtensor.file import schema
from nbtensor.file.arguments import decode
from nbtensor.file.constants import constant_named
from nbtensor.recording.declarations import Declaration
from nbtensor.recording.graph import Contribution, Gradient, Group, Member, Op, Saved, Source, Value
from nbtensor.recording.optimizers import Held, OptimizerState
from nbtensor.recording.timeline import Branch, Event, GradReader, Pass, Recording, Request, Step

T = TypeVar("T")

_READERS: dict[str, GradReader] = {reader: reader for reader in get_args(GradReader)}


class Table(Generic[T]):
    """Follows references into one of the manifest's lists."""

    def __init__(self, noun: str, items: Sequence[T]) -> None:
        self.noun, self.items = noun, items

    @overload
    def __call__(self, index: int) -> T: ...
    @overload
    def __call__(self, index: int | None) -> T | None: ...
    def __call__(self, index: int | None) -> T | None:
        if index is None:
            return None
        if index >= len(self.items):
            raise ValueError(f"it refers to {self.noun} {index}, which is not there")
        return self.items[index]

    def each(self, indices: Iterable[int]) -> list[T]:
        return [self(index) for index in indices]


class Reader:
    """Makes each kind of record after those that it refers to. Values are connected to ops last."""

    def __init__(self, manifest: schema.Manifest, extras: schema.Extras, tensors: list[Tensor]) -> None:
        self._libraries = set(extras.libraries)
        files = {self._file(name): lines for name, lines in manifest.files.items()}
        recording = self.recording = Recording(files=files, notes=manifest.notes, loaded=True)
        self._tensor = Table("tensor", tensors)
        self._source = Table(
            "source", [Source(self._file(record.file), *astuple(record)[1:]) for record in manifest.sources]
        )
        self._sketch = Table("sketch", [self._new_sketch(record) for record in manifest.sketches])
        self._value, self._op = Table("value", recording.values), Table("op", recording.ops)
        self._group, self._event = Table("group", recording.groups), Table("event", recording.events)

        recording.values += [self._new_value(*pair) for pair in enumerate(manifest.values)]
        # One at a time, so that a group can be inside an earlier one, and never inside itself.
        for index, group in enumerate(manifest.groups):
            recording.groups.append(self._new_group(index, group))
        recording.ops += [self._new_op(*pair) for pair in enumerate(manifest.ops)]
        self._request = Table("request", [self._new_request(record) for record in manifest.requests])
        recording.passes = [self._new_pass(*pair) for pair in enumerate(manifest.passes)]
        self._extras, self._dropout_off = extras, set(extras.dropout_off)
        recording.events += [self._new_event(*pair) for pair in enumerate(manifest.events)]
        recording.steps = [Step(step.phase, self._op(step.op), step.pass_index) for step in manifest.steps]
        recording.modules = {
            path: Member(record.type, self._file(record.file), *astuple(record)[2:])
            for path, record in manifest.modules.items()
        }
        recording.names = {name: self._value(index) for name, index in manifest.names.items()}
        for value, record in zip(recording.values, manifest.values, strict=True):
            self._connect(value, record)
        for index, count in extras.uninitialised.items():
            self._value(index).uninitialised = count
        recording.declarations = tuple(Declaration(*astuple(record)) for record in extras.declarations)
        for declaration in recording.declarations:
            if not declaration.fits(self._value(declaration.value).shape):
                raise ValueError(f"the labels of value {declaration.value} do not fit its shape")

    def _file(self, name: str) -> str:
        return as_library(name) if name in self._libraries else name

    def _new_sketch(self, record: schema.Sketch) -> Sketch:
        numbers, thumbnail = self._tensor(record.numbers), self._tensor(record.thumbnail)
        return Sketch(torch.Size(record.shape), _dtype(record.dtype), numbers, thumbnail, record.block)

    def _kept(self, tensor: int | None, sketch: int | None) -> Kept:
        return self._sketch(sketch) or self._tensor(tensor)

    def _new_value(self, index: int, record: schema.Value) -> Value:
        return Value(
            recording=self.recording,
            index=index,
            name=record.name,
            kind=record.kind,
            shape=torch.Size(record.shape),
            dtype=_dtype(record.dtype),
            device=torch.device(record.device),
            kept=self._kept(record.data, record.sketch),
            requires_grad=record.requires_grad,
            storage=record.storage,
            memory=record.memory,
            hooked=record.hooked,
            tangent=self._tensor(record.tangent),
            edited=record.edited,
            computed=self._tensor(record.computed),
        )

    def _connect(self, value: Value, record: schema.Value) -> None:
        value.op, value.grad_of = self._op(record.op), self._value(record.grad_of)
        value.previous, value.next = self._value(record.previous), self._value(record.next)
        match record.origin:
            case (event,):
                value.origin = self._event(event)
            case (run, place):
                value.origin = run, place
        value.gradients = {index: self._new_gradient(found) for index, found in record.gradients.items()}

    def _new_gradient(self, record: schema.Gradient) -> Gradient:
        return Gradient(
            kept=self._kept(record.total, record.sketch),
            contributions=[
                Contribution(self._op(part.op), self._kept(part.grad, part.sketch), part.positions)
                for part in record.contributions
            ],
            edited=record.edited,
            partial=record.partial,
        )

    def _new_group(self, index: int, record: schema.Group) -> Group:
        parent, source = self._group(record.parent), self._source(record.source)
        outputs = self._value.each(record.outputs)
        return Group(index, record.kind, record.name, record.type, parent, source, outputs)

    def _new_op(self, index: int, record: schema.Op) -> Op:
        return Op(
            index=index,
            name=record.name,
            kind=record.kind,
            function=record.function,
            args=tuple(map(self._argument, record.args)),
            kwargs=self._kwargs(record.kwargs),
            inputs=self._value.each(record.inputs),
            outputs=self._value.each(record.outputs),
            source=self._source(record.source),
            callers=tuple(self._source.each(record.callers)),
            module=record.module,
            group=self._group(record.group),
            grad_enabled=record.grad_enabled,
            autocast=None if record.autocast is None else _dtype(record.autocast),
            differentiable=frozenset(record.differentiable),
            saved=tuple(
                Saved(kept.name, kept.shape, _dtype(kept.dtype), kept.nbytes, self._value(kept.value))
                for kept in record.saved
            ),
            random_state=self._tensor(record.random_state),
            error=record.error,
            overridden=record.overridden,
            seconds=record.seconds,
            jacobians={at: self._tensor(matrix) for at, matrix in record.jacobians.items()} or None,
        )

    def _new_request(self, record: schema.Request) -> Request:
        seeds = [(self._value(index), self._argument(seed)) for index, seed in record.seeds]
        asked = None if record.asked is None else [self._value(index) for index in record.asked]
        return Request(seeds, asked, record.accumulates, record.create_graph, record.retain_graph)

    def _new_pass(self, index: int, record: schema.Pass) -> Pass:
        return Pass(
            index=index,
            source=self._source(record.source),
            roots=self._value.each(record.roots),
            error=record.error,
            failed=self._op(record.failed),
            request=self._request(record.request),
            position=record.position,
            planned=record.planned,
            added_to=self._value.each(record.added_to),
        )

    def _new_event(self, index: int, record: schema.Event) -> Event:
        optimizer = self._extras.optimizer.get(index)
        return Event(
            kind=record.kind,
            position=record.position,
            source=self._source(record.source),
            value=self._value(record.value),
            detail=record.detail,
            branch=self._new_branch(record.branch) if record.branch else None,
            request=self._request(record.request),
            assigned=self._value(record.assigned),
            training=self._extras.training.get(index),
            dropout_off=index in self._dropout_off,
            reader=_READERS.get(self._extras.reader.get(index, ""), ""),
            optimizer=self._new_optimizer(optimizer) if optimizer else None,
        )

    def _new_optimizer(self, record: schema.OptimizerState) -> OptimizerState:
        self._value.each(held.value for held in record.held if held.value is not None)  # they must be there
        return OptimizerState(record.number, tuple(Held(*astuple(held)) for held in record.held))

    def _new_branch(self, record: schema.Branch) -> Branch:
        args = tuple(map(self._argument, record.args))
        return Branch(args, self._kwargs(record.kwargs), record.answer, None)

    def _argument(self, argument: schema.Argument) -> Any:
        return decode(argument, self._value.items, self._tensor.items)

    def _kwargs(self, kwargs: dict[str, schema.Argument]) -> dict[str, Any]:
        return {name: self._argument(argument) for name, argument in kwargs.items()}


def _dtype(name: str) -> torch.dtype:
    return constant_named(torch.dtype, name)

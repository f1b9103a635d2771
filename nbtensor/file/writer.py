"""A recording as a manifest, and the tensors that it refers to."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, replace
from typing import Any, Protocol

from torch import Tensor

from nbtensor.common.file_names import in_library
from nbtensor.common.stats import Kept, Sketch
from nbtensor.file import schema
from nbtensor.file.arguments import encode
from nbtensor.file.constants import constant_name
from nbtensor.file.tensors import TensorTable
from nbtensor.recording.graph import Gradient, Group, Op, Source, Value
from nbtensor.recording.optimizers import OptimizerState
from nbtensor.recording.shared_source import shared_source
from nbtensor.recording.timeline import Branch, Event, Pass, Recording, Request


class Indexed(Protocol):
    @property
    def index(self) -> int: ...


def _index(item: Indexed | None) -> int | None:
    return None if item is None else item.index


def _indices(items: Iterable[Indexed]) -> tuple[int, ...]:
    return tuple([item.index for item in items])


def _optimizer(state: OptimizerState) -> schema.OptimizerState:
    return schema.OptimizerState(state.number, tuple(schema.Held(*astuple(held)) for held in state.held))


class Writer:
    def __init__(self, recording: Recording, jacobians: Mapping[Op, Mapping[int, Tensor]]) -> None:
        self.tensors = TensorTable()
        self._recording, self._jacobians = recording, jacobians
        self._shared = shared_source(recording)
        self._sources: dict[Source, int] = {}
        self._sketches: dict[Sketch, int] = {}
        self._requests: dict[int, tuple[int, schema.Request]] = {}
        self._events = {id(event): index for index, event in enumerate(recording.events)}

    def manifest(self) -> schema.Manifest:
        recording, shared = self._recording, self._shared
        return schema.Manifest(
            format=schema.FORMAT,
            version=schema.VERSION,
            shards=0,
            ops=[self._op(op) for op in recording.ops],
            values=[self._value(value) for value in recording.values],
            steps=[schema.Step(step.phase, step.op.index, step.pass_index) for step in recording.steps],
            passes=[self._pass(run) for run in recording.passes],
            groups=[self._group(group) for group in recording.groups],
            events=[self._event(event) for event in recording.events],
            modules={
                path: schema.Member(*astuple(replace(member, file=shared.name(member.file))))
                for path, member in recording.modules.items()
            },
            files={shared.name(file): shared.lines(file) for file in recording.files},
            names={name: value.index for name, value in recording.names.items()},
            notes=list(map(shared.message, recording.notes)),
            # These come last, since writing the rest is what fills them.
            requests=[record for _, record in self._requests.values()],
            sources=[schema.Source(*astuple(shared.source(source))) for source in self._sources],
            sketches=[self._sketch_record(sketch) for sketch in self._sketches],
            tensors=self.tensors.records,
        )

    def extras(self) -> schema.Extras:
        recording = self._recording
        files = {*recording.files, *(member.file for member in recording.modules.values())}
        events = list(enumerate(recording.events))
        return schema.Extras(
            uninitialised={
                value.index: value.uninitialised for value in recording.values if value.uninitialised
            },
            libraries=sorted(map(self._shared.name, filter(in_library, files))),
            declarations=[schema.Declaration(*astuple(declared)) for declared in recording.declarations],
            training={at: event.training for at, event in events if event.training is not None},
            dropout_off=[at for at, event in events if event.dropout_off],
            reader={at: event.reader for at, event in events if event.reader},
            optimizer={at: _optimizer(event.optimizer) for at, event in events if event.optimizer},
        )

    def _op(self, op: Op) -> schema.Op:
        return schema.Op(
            name=op.name,
            function=op.function,
            kind=op.kind,
            args=self._args(op.args),
            kwargs=self._kwargs(op.kwargs),
            inputs=_indices(op.inputs),
            outputs=_indices(op.outputs),
            source=self._source(op.source),
            callers=tuple(self._sources.setdefault(caller, len(self._sources)) for caller in op.callers),
            module=op.module,
            group=_index(op.group),
            grad_enabled=op.grad_enabled,
            autocast=None if op.autocast is None else constant_name(op.autocast),
            differentiable=tuple(sorted(op.differentiable)),
            saved=tuple(
                schema.Saved(
                    kept.name, tuple(kept.shape), constant_name(kept.dtype), kept.nbytes, _index(kept.value)
                )
                for kept in op.saved
            ),
            random_state=self._tensor(op.random_state),
            error=op.error and self._shared.message(op.error),
            overridden=op.overridden,
            seconds=op.seconds,
            jacobians={at: self.tensors.add(matrix) for at, matrix in self._jacobians.get(op, {}).items()},
        )

    def _value(self, value: Value) -> schema.Value:
        origin = (self._events[id(value.origin)],) if isinstance(value.origin, Event) else value.origin
        return schema.Value(
            name=value.name,
            shape=tuple(value.shape),
            dtype=constant_name(value.dtype),
            requires_grad=value.requires_grad,
            kind=value.kind,
            device=str(value.device),
            data=self._tensor(value.kept),
            op=_index(value.op),
            previous=_index(value.previous),
            next=_index(value.next),
            storage=value.storage,
            memory=value.memory,
            origin=origin or (),
            grad_of=_index(value.grad_of),
            hooked=value.hooked,
            tangent=self._tensor(value.tangent),
            edited=value.edited,
            computed=self._tensor(value.computed),
            gradients={index: self._gradient(gradient) for index, gradient in value.gradients.items()},
            sketch=self._sketch(value.kept),
        )

    def _gradient(self, gradient: Gradient) -> schema.Gradient:
        return schema.Gradient(
            total=self._tensor(gradient.kept),
            contributions=tuple(
                schema.Contribution(
                    part.op.index, self._tensor(part.kept), part.positions, self._sketch(part.kept)
                )
                for part in gradient.contributions
            ),
            edited=gradient.edited,
            partial=gradient.partial,
            sketch=self._sketch(gradient.kept),
        )

    def _group(self, group: Group) -> schema.Group:
        source, outputs = self._source(group.source), _indices(group.outputs)
        return schema.Group(group.kind, group.name, group.type, _index(group.parent), source, outputs)

    def _pass(self, run: Pass) -> schema.Pass:
        return schema.Pass(
            position=run.position,
            source=self._source(run.source),
            roots=_indices(run.roots),
            error=run.error and self._shared.message(run.error),
            failed=_index(run.failed),
            request=self._request(run.request),
            planned=run.planned,
            added_to=_indices(run.added_to),
        )

    def _event(self, event: Event) -> schema.Event:
        return schema.Event(
            kind=event.kind,
            position=event.position,
            source=self._source(event.source),
            value=_index(event.value),
            detail=event.detail,
            branch=self._branch(event.branch) if event.branch else None,
            request=self._request(event.request),
            assigned=_index(event.assigned),
        )

    def _branch(self, branch: Branch) -> schema.Branch:
        return schema.Branch(self._args(branch.args), self._kwargs(branch.kwargs), branch.answer)

    def _request(self, request: Request | None) -> int | None:
        if request is None:
            return None
        if id(request) not in self._requests:
            seeds: Any = tuple((value.index, encode(seed, self.tensors)) for value, seed in request.seeds)
            asked = None if request.asked is None else tuple(map(_index, request.asked))
            flags = request.accumulates, request.create_graph, request.retain_graph
            self._requests[id(request)] = len(self._requests), schema.Request(seeds, asked, *map(bool, flags))
        return self._requests[id(request)][0]

    def _sketch_record(self, sketch: Sketch) -> schema.Sketch:
        numbers, thumbnail = self.tensors.add(sketch.numbers), self.tensors.add(sketch.thumbnail)
        dtype = constant_name(sketch.dtype)
        return schema.Sketch(tuple(sketch.shape), dtype, numbers, thumbnail, sketch.block)

    def _args(self, args: tuple[Any, ...]) -> list[schema.Argument]:
        return [encode(argument, self.tensors) for argument in args]

    def _kwargs(self, kwargs: dict[str, Any]) -> dict[str, schema.Argument]:
        return {name: encode(argument, self.tensors) for name, argument in kwargs.items()}

    def _tensor(self, kept: Kept) -> int | None:
        return self.tensors.add(kept) if isinstance(kept, Tensor) else None

    def _source(self, source: Source | None) -> int | None:
        return None if source is None else self._sources.setdefault(source, len(self._sources))

    def _sketch(self, kept: Kept) -> int | None:
        return self._sketches.setdefault(kept, len(self._sketches)) if isinstance(kept, Sketch) else None

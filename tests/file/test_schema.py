"""The file's schema keeps up with the recording."""

import dataclasses
import typing

import pytest

from nbtensor.common import stats
from nbtensor.file import schema
from nbtensor.recording import graph, off_tape, timeline

CLASSES = {
    kind
    for module in (graph, stats, timeline)
    for kind in vars(module).values()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind)
}
#: Only fields that a file leaves out hold these.
CLASSES -= {off_tape.Entrance, off_tape.Hook, timeline.Printed}
#: A record's place in its list, and the recording that it is part of.
IMPLIED = {"index", "recording"}


@pytest.mark.parametrize("kind", sorted(CLASSES, key=str), ids=lambda kind: kind.__name__)
def test_each_field_of_a_recording_is_saved_or_deliberately_left_out(kind, left_out):
    record = schema.Manifest if kind is timeline.Recording else getattr(schema, kind.__name__)
    unsaved = {field.name for field in dataclasses.fields(kind)} - IMPLIED - set(record.__struct_fields__)
    unsaved -= set(schema.Extras.__struct_fields__)
    if "sketch" in record.__struct_fields__:  # beside a field for the tensor, it holds what is `kept`
        unsaved.remove("kept")
    assert {f"{kind.__name__}.{name}" for name in unsaved} <= left_out


@pytest.mark.parametrize(
    ("record", "field", "kinds"),
    [
        (schema.Op, "kind", graph.OpKind),
        (schema.Value, "kind", graph.ValueKind),
        (schema.Group, "kind", graph.GroupKind),
        (schema.Event, "kind", timeline.EventKind),
        (schema.Step, "phase", timeline.Phase),
    ],
)
def test_a_file_may_hold_each_kind_that_a_recording_has(record, field, kinds):
    assert set(typing.get_args(kinds)) <= set(typing.get_args(typing.get_type_hints(record)[field]))

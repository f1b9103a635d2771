"""Whole models. Where all sizes differ, a size tells which axis it is; equal sizes must change no name."""

import pytest
import torch

import nbtensor as nt
from nbtensor.api.tape import recording_of
from nbtensor.axes import axes_of

from . import models

#: The sizes that an axis of each name has in the models of `DISTINCT` sizes.
TEXT = {
    "batch": {3},
    "token": {7, 8, 512},  # BERT keeps a buffer of 512 positions
    "batch×token": {21},
    "head": {10, 2, 5},  # Llama has 2 heads of keys, each for 5 of queries
    "feature": {8, 16, 32, 160, 320, 480, 640},
    "head×feature": {160},
    "class": {13},
    "entry": {2, 13, 97, 512, 1024},
}
SIZES = {
    "bert": TEXT,
    "llama": TEXT,
    "gpt2": TEXT,
    "vit": TEXT
    | {
        "token": {188},
        "height×width": {187},
        "channel": {4, 160},
        "height": {2, 11, 22},
        "width": {2, 17, 34},
    },
    "resnet": {
        "batch": {3},
        "class": {13},
        "channel": {4, 8, 16, 32},
        "height": {3, 7, 11, 22, 44, 88},
        "width": {3, 7, 17, 34, 68, 136},
    },
}
CASES = [(name, kind) for name in SIZES for kind in ["eager", "sdpa"][: 1 if name == "resnet" else 2]]


def named_values(name, attention, sizes):
    model, inputs = getattr(models, name)(sizes, attention)
    with nt.GradientTape() as tape:
        model(**inputs).loss.backward()
    axes = axes_of(recording_of(tape))
    assert axes.conflicts == []
    return [(value, axes.names(value)) for value in tape.values]


def share_named(values):
    names = [name for value, names in values if value.gradients for name in names]
    return 1 - names.count(None) / len(names)


@pytest.mark.parametrize(("name", "attention"), CASES)
def test_nearly_all_axes_are_named_and_none_wrongly(name, attention):
    distinct = named_values(name, attention, models.DISTINCT)
    found = {(axis, size) for value, names in distinct for axis, size in zip(names, value.shape, strict=True)}
    assert [(axis, size) for axis, size in found if axis and size > 1 and size not in SIZES[name][axis]] == []
    assert share_named(distinct) > 0.95

    equal = named_values(name, attention, models.EQUAL)
    assert [(value.name, names) for value, names in equal] == [
        (value.name, names) for value, names in distinct
    ]


@pytest.mark.parametrize(("name", "attention"), CASES)
def test_a_batch_of_one_has_the_same_names(name, attention):
    several, one = (
        [
            names
            for value, names in named_values(name, attention, models.EQUAL | {"batch": size})
            if value.gradients
        ]
        for size in (4, 1)
    )
    assert one == [tuple(axis and axis.removeprefix("batch×") for axis in names) for names in several]


def test_a_tape_without_numbers_has_the_same_names(tmp_path):
    model, inputs = models.gpt2(models.EQUAL, "eager")
    del inputs["attention_mask"]

    def names(tape):
        axes = axes_of(recording_of(tape))
        return {v.name: axes.names(v) for v in tape.values if v.op and "h.1" in v.op.module}

    with nt.GradientTape() as tape:
        model(**inputs)
    with nt.GradientTape(max_bytes=0) as sketched:
        model(**inputs)
    tape.save(tmp_path / "a.nbtape")
    changed = tape.what_if({inputs["input_ids"]: torch.ones(4, 4, dtype=torch.long)})
    assert ("batch", "head", "token", "token") in names(tape).values()
    for other in sketched, nt.load(tmp_path / "a.nbtape"), changed, nt.trace(model, **inputs):
        assert list(names(other).values()) == list(names(tape).values())

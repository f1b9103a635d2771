"""Memory that nothing has written holds what the process freed last, so no tape may keep it."""

import base64
import gzip
import io
import json
import re
import zipfile

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import nbtensor as nt
from nbtensor.recording.op_facts import UNINITIALISED

SECRET = 12345.678


class DirtyHeap(TorchFunctionMode):
    """Makes sure of what is otherwise only likely: that new memory holds old numbers."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in UNINITIALISED | {"new"}:
            result.data.fill_(SECRET)
        return result


def record(program, **limits):
    with DirtyHeap(), nt.GradientTape(**limits) as tape:
        result = program()
    return tape, result


def saved_bytes(tape):
    tape.save(file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return b"".join(map(archive.read, archive.namelist()))


def written(tensor, write):
    write(tensor)
    return tensor


def rows():
    w, out = torch.ones(2, requires_grad=True), torch.empty(3, 2)
    for at in range(2):
        out[at] = w * (at + 1)
    out[:2].sum().backward()
    return out


def through_numpy():
    tensor = torch.empty(4)
    tensor.numpy()[:2] = 5
    return tensor * 1


def grown():
    tensor = torch.ones(2).resize_(4)
    return tensor[1:].clone()


#: Each gives a tensor. Then come the numbers that the tape should have, and how many are uninitialised.
PROGRAMS = {
    "empty": (lambda: torch.empty(3), None, 3),
    "like": (lambda: torch.empty_like(torch.ones(3)), None, 3),
    "new": (lambda: torch.ones(1).new(3), None, 3),
    "large": (lambda: torch.empty(50, 50).T, None, 2500),
    "filled": (lambda: torch.empty(2).fill_(3), [3, 3], 0),
    "only its shape is used": (lambda: torch.ones_like(torch.empty(2)), [1, 1], 0),
    "out": (lambda: torch.add(torch.ones(2), 1, out=torch.empty(2)), [2, 2], 0),
    "a slice": (lambda: written(torch.empty(3), lambda t: t[1:].fill_(4)), [0, 4, 4], 1),
    "both halves": (lambda: written(torch.empty(2), lambda t: (t[0].zero_(), t[1].fill_(1))), [0, 1], 0),
    "through data": (lambda: written(torch.empty(2), lambda t: t.data.fill_(2)) * 1, [2, 2], 0),
    "indices": (lambda: torch.empty(3).index_fill_(0, torch.tensor([2]), 7), [0, 0, 7], 2),
    "a mask": (lambda: torch.empty(2).masked_fill(torch.tensor([True, False]), 7), [7, 0], 1),
    "a copy": (lambda: torch.ones(2).copy_(torch.empty(2)), None, 2),
    "joined": (lambda: torch.cat([torch.ones(1), torch.empty(2)]), [1, 0, 0], 2),
    "arithmetic": (lambda: 1 - torch.empty(2).add_(0), None, 2),
    "masked out": (lambda: torch.empty(2, 2).triu(1).tril(), [[0, 0], [0, 0]], 0),
    "another dtype": (lambda: torch.empty(2).view(torch.uint8).clone(), None, 8),
    "complex": (lambda: written(torch.empty(2, dtype=torch.cfloat), lambda t: t[0].fill_(1)), [1, 0], 1),
    "a parameter": (lambda: nn.Parameter(torch.empty(2)).clone(), None, 2),
    "rows of a result": (rows, [[1, 1], [2, 2], [0, 0]], 2),
    "numpy": (through_numpy, [5, 5, 0, 0], 0),
    "resized": (grown, [1, 0, 0], 2),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_only_what_was_written_is_kept(name):
    program, numbers, count = PROGRAMS[name]
    tape, result = record(program)
    assert np.float32(SECRET).tobytes() not in saved_bytes(tape)
    tape.save(file := io.BytesIO())
    for value in tape[result], nt.load(file).values[tape[result].index]:
        assert (None if value.data is None else value.data.tolist(), value.uninitialised) == (numbers, count)


@pytest.mark.parametrize("max_bytes", [0, 2**30])
def test_layers_built_under_a_tape_are_kept_once_they_are_initialised(max_bytes, same):
    def program():
        model = nn.Sequential(nn.Embedding(50, 40), nn.LayerNorm(40), nn.LazyLinear(40), nn.GRU(40, 4))
        model(torch.arange(5))[0].sum().backward()
        return model

    tape, model = record(program, max_bytes=max_bytes)
    assert np.float32(SECRET).tobytes() not in saved_bytes(tape)
    same(tape[model[2].bias].data, model[2].bias)
    assert not any(tape[parameter].uninitialised for parameter in model.parameters())


def test_the_programs_own_tensor_is_left_as_it_is():
    _, tensor = record(lambda: written(torch.empty(3), lambda t: t[:1].fill_(1)) * 1)
    assert tensor.tolist() == pytest.approx([1, SECRET, SECRET])


@pytest.mark.parametrize(
    "overwrite",
    [
        lambda old: nn.init.ones_(nn.Parameter(old)),
        lambda old: nn.Parameter(old).data.uniform_(1, 1),
        lambda old: old.view(2, 2).copy_(torch.ones(2, 2)),
        lambda old: torch.ones(4, out=old),
        lambda old: written(old, lambda t: t.__setitem__(slice(None), 1)),
    ],
)
def test_an_outside_tensor_that_is_overwritten_unread_is_not_kept(overwrite):
    old = torch.full((4,), SECRET)
    tape, result = record(lambda: overwrite(old))
    assert np.float32(SECRET).tobytes() not in saved_bytes(tape)
    assert tape[result].data.flatten().tolist() == [1, 1, 1, 1]
    tape.save(file := io.BytesIO())
    packed = json.loads(zipfile.ZipFile(file).read("viewer.json"))["gzip"]
    shown = str(tape) + gzip.decompress(base64.b64decode(packed)).decode()
    assert not re.search(r"\b1\.23e|\b12345\b|\b12300\b", shown)


def test_an_outside_tensor_that_was_read_keeps_its_old_numbers(same):
    old = torch.arange(3.0)
    tape, _ = record(lambda: (old.view(3) * 2, old.zero_()))
    same(tape.ops[0].inputs[0].data, [0.0, 1.0, 2.0])


def test_memory_that_is_written_between_blocks_is_kept(same):
    tape, tensor = record(lambda: torch.empty(2))
    tensor.data.fill_(3)
    with tape:
        y = tensor * 2
    same(tape[y].op.inputs[0].data, [3.0, 3.0])

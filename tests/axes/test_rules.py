"""The rules against torch's operator database, and labels against where the elements really went."""

import random
import warnings
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.common_methods_invocations import op_db

import nbtensor as nt
from nbtensor.api.tape import recording_of
from nbtensor.axes import axes_of, declare, gathering
from nbtensor.axes.rules import rule_for

SAMPLES = 12
#: Ops that only move elements. The database has a sample for each form of call.
MOVES = """
    __getitem__ T mT t transpose permute movedim squeeze unsqueeze view view_as reshape reshape_as flatten
    ravel unflatten expand broadcast_to repeat tile repeat_interleave flip fliplr flipud roll split
    split_with_sizes
    chunk tensor_split unbind select narrow index_select gather take_along_dim diagonal atleast_3d sort topk
"""


def calls(info, most):
    dtypes = info.supported_dtypes("cpu")
    dtype = next((each for each in (torch.float32, torch.complex64, torch.int64) if each in dtypes), None)
    samples = list(islice(info.sample_inputs("cpu", dtype), 200)) if dtype else []
    return samples[:: len(samples) // most + 1]


def has_rule(info):
    name = info.name.removeprefix("nn.functional.").replace(".", "_")
    return name.startswith("__") or rule_for(name)


@pytest.mark.parametrize("info", list(filter(has_rule, op_db)), ids=lambda info: info.full_name)
def test_a_rule_understands_every_form_of_call(info):
    """`Call.same` raises if a rule equates axes of different sizes."""
    with warnings.catch_warnings(action="ignore"):
        samples = calls(info, SAMPLES)
        with nt.GradientTape() as tape:
            for sample in samples:
                info(sample.input, *sample.args, **sample.kwargs)
    axes = axes_of(recording_of(tape))
    assert all(len(axes.names(value)) == len(value.shape) for value in tape.values)


def test_a_form_that_a_rule_does_not_know_says_nothing(read, monkeypatch):
    monkeypatch.undo()
    with nt.GradientTape() as tape:
        turned = F.conv1d(torch.randn(4, 4, 4), torch.randn(4, 4, 1)).transpose(0, 1)
    tape[turned].op.args = (tape[turned].op.args[0], "rows", "columns")
    assert gathering.UNKNOWN_FORM
    assert read(tape)[turned] == "? ? ?"


def numbered(shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape).clone()


def checked_labels(tape, x):
    """Label each position of `x`, whose elements are their own indices, and hold all labels against those."""
    names = [f"axis{at}" for at in range(x.ndim)]
    labels = {name: [f"{at}:{n}" for n in range(x.shape[at])] for at, name in enumerate(names)}
    axes, count = axes_of(recording_of(tape), declare(tape[x], [], names, labels)), 0
    for value in tape.values:
        if value.op and value.dtype == x.dtype and value.data.numel():
            came_from = torch.unravel_index(value.data.long().clamp(min=0), x.shape)
            for at, found in enumerate(axes.labels(value)):
                for position, label in enumerate(found.rows[0] if found else ()):
                    for source, n in (map(int, part.split(":")) for part in label.split(", ") if part):
                        is_right = (came_from[source] == n) | (value.data < 0)
                        assert is_right.select(at, position).all(), (tape.ops, value, at, label)
                        count += 1
    return count


@pytest.mark.parametrize(
    "info", [info for info in op_db if info.name in MOVES.split()], ids=lambda info: info.full_name
)
def test_labels_go_where_the_elements_go(info):
    count = 0
    for sample in calls(info, 60):
        if torch.is_tensor(sample.input) and sample.input.ndim and sample.input.numel():
            x = numbered(sample.input.shape)
            with warnings.catch_warnings(action="ignore"), nt.GradientTape() as tape:
                info(x, *sample.args, **sample.kwargs)
            count += checked_labels(tape, x) if x in tape else 0
    assert count


def moved(x, draw):
    dim = draw.randrange(x.ndim)
    size, before = x.shape[dim], (slice(None),) * dim
    factor = draw.choice([n for n in range(1, size + 1) if size % n == 0])
    picks = [draw.randrange(size) for _ in range(size)]
    return draw.choice(
        [
            lambda: x.permute(draw.sample(range(x.ndim), x.ndim)),
            lambda: x.flatten(dim, min(dim + 1, x.ndim - 1)),
            lambda: x.unflatten(dim, (factor, -1)),
            lambda: x.reshape(draw.sample(x.shape, x.ndim)),
            lambda: x[*before, picks[0] :: draw.choice([1, 2])],
            lambda: x[*before, picks[0], ..., None],
            lambda: x[*before, picks],
            lambda: x[*before, torch.tensor(picks)],
            lambda: x[None][0, *before, torch.arange(size)],
            lambda: x[None][torch.arange(1), *before, torch.arange(size)],
            lambda: x.flip(dim),
            lambda: x.roll(picks[0], dim),
            lambda: torch.cat(x.chunk(2, dim)[::-1], dim),
            lambda: torch.stack(x.unbind(dim), -1),
            lambda: torch.maximum(x, x.flip(dim)),
            lambda: F.pad(x, (1, -1), value=-1),
        ]
    )()


def test_labels_stay_right_through_random_chains_of_moves():
    count = 0
    for seed in range(300):
        draw = random.Random(seed)
        x = y = numbered(draw.choice([(4, 4, 4), (2, 4, 6), (4, 1, 4, 2)]))
        with nt.GradientTape() as tape:
            for _ in range(6):
                y = moved(y, draw)
        count += checked_labels(tape, x)
    assert count > 10_000

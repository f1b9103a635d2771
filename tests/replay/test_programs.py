"""A replay gives what running the program again gives."""

import gc
import weakref

import pytest
import torch

import nbtensor as nt

from .gradient_programs import PROGRAMS

OLD, NEW = [0.5, -1.0, 2.0, 0.0], [1.5, 0.25, -0.75, 3.0]


def prepared(name, numbers):
    torch.manual_seed(1)
    x = torch.tensor(numbers, requires_grad=True)
    return x, PROGRAMS[name](x)


def recorded(name, numbers):
    x, block = prepared(name, numbers)
    with nt.GradientTape() as tape:
        found = block()
    return x, tape, {key: item for key, item in found.items() if isinstance(item, torch.Tensor)}


def table(tape):
    """Every number on the tape, by where an op meets it."""
    for op in tape.ops:
        for place, value in enumerate([*op.inputs, op.outputs[0]]):
            label = f"{value} at {place} of {op}"
            if value.op is None or value.op.name not in ("empty", "empty_like", "Parameter"):
                yield label, value.data
            for index, gradient in value.gradients.items():
                yield f"the gradient of {label} in pass {index}", gradient.total
                yield from ((f"{part.op}'s part of {label}", part.grad) for part in gradient.contributions)


def fingerprint(tensors):
    return [
        (t.tolist(), t._version, t.grad.tolist() if t.is_leaf and t.grad is not None else None)
        for t in tensors
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_replay_is_the_program_run_again_and_touches_nothing(name, device, same, audit):
    x, tape, tensors = recorded(name, OLD)
    before, draws = fingerprint([x, *tensors.values()]), torch.get_rng_state()
    new = tape.what_if({x: NEW})
    assert fingerprint([x, *tensors.values()]) == before
    same(torch.get_rng_state(), draws)

    plain = prepared(name, NEW)[1]()
    for key, tensor in tensors.items():
        same(new[tensor].data, plain[key], key)
    for (label, found), (_, expected) in zip(table(new), table(recorded(name, NEW)[1]), strict=True):
        same(found, expected, label)
    assert [(s.phase, s.op.index, s.op.name, s.op.source, s.op.module, s.pass_index) for s in new.steps] == [
        (s.phase, s.op.index, s.op.name, s.op.source, s.op.module, s.pass_index) for s in tape.steps
    ]
    assert [value.name for value in new.values][: len(tape.values)] == [value.name for value in tape.values]
    assert not [note for note in new._recording.notes if "not replayed" in note or "sight" in note]
    audit(new, sums=False)


@pytest.mark.parametrize("name", ["custom_functions", "a_reentrant_checkpoint", "second_derivatives"])
@pytest.mark.filterwarnings("ignore")
def test_a_replay_keeps_no_tape_alive(name):
    x, tape, _ = recorded(name, OLD)
    references = weakref.ref(tape), weakref.ref(tape.what_if({x: NEW}))
    del tape
    gc.collect()
    assert [reference() for reference in references] == [None, None]

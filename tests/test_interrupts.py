"""Ctrl-C at any point leaves torch as it was, and the tape whole."""

import gc
import itertools
import random
import signal
import sys
from contextlib import suppress
from inspect import ismodule

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import nbtensor as nt
from nbtensor.common.torch_state import autocast_depth

# An interrupt that lands in a `__del__` is printed and lost, as in any Python program.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def interrupted(action, at):
    """Run `action` up to the `at`-th point where Python looks for a signal: a call, or a return from C.

    Gives the interrupt, whose traceback is still alive as it is in a notebook; or the number of points.
    """
    count = itertools.count()

    def look(frame, event, _):
        if event in ("call", "c_return") and frame.f_code is not interrupted.__code__ and next(count) == at:
            raise KeyboardInterrupt

    try:
        sys.setprofile(look)
        action()
    except BaseException as error:
        if next(count) <= at:
            raise
        return error
    finally:
        sys.setprofile(None)
    return next(count)


def interruptions(prepare, samples):
    """For seeded points of the action that `prepare` gives: what it gives with it, after that interrupt."""
    prepare()[0]()  # imports and caches
    total = interrupted(prepare()[0], sys.maxsize)
    for at in sorted(random.Random(0).sample(range(total), min(samples, total))):
        before = state_of_torch()
        action, subject = prepare()
        error = interrupted(action, at)
        assert state_of_torch() == before, at
        yield subject
        del error
        assert state_of_torch() == before, at


def state_of_torch():
    owners = (
        nn.Module,
        nn.Parameter,
        torch.autograd,
        torch.autograd.function._SingleLevelFunction,
        type(torch.autograd.Function),
        torch.utils,
    )
    return (
        [{name: item for name, item in vars(owner).items() if not ismodule(item)} for owner in owners],
        torch._C._len_torch_function_stack(),
        torch._C._is_torch_function_enabled(),
        torch._C._dispatch_tls_local_exclude_set(),
        dict(_global_optimizer_pre_hooks),
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        gc.isenabled(),
        autocast_depth(),
    )


def step(w, x):
    F.relu(nn.Tanh()(w * x)).square().sum().backward()


def recorded():
    w, x = torch.tensor([0.5, -1.0], requires_grad=True), torch.tensor([2.0, 3.0])
    with nt.GradientTape() as tape:
        step(w, x)
    return tape, w


def test_an_empty_block_can_be_interrupted_at_every_point():
    def prepare():
        tape, x = nt.GradientTape(), torch.ones(2)
        tape.watch(x)

        def action():
            with tape:
                pass

        return action, (tape, x)

    for tape, x in interruptions(prepare, 1000):
        assert not x.requires_grad
        with tape:
            y = x * 3
        assert tape.gradient(y, x).tolist() == [3, 3]


def test_recording_can_be_interrupted_and_the_tape_shows_a_part_of_the_program(same):
    def prepare():
        tape, w = nt.GradientTape(), torch.tensor([0.5, -1.0], requires_grad=True)

        def action():
            with tape:
                step(w, torch.tensor([2.0, 3.0]))

        return action, (tape, w)

    whole, w = prepare()
    whole()
    names, expected = [op.name for op in w[0].ops], w[1].grad
    for tape, w in interruptions(prepare, 400):
        assert [op.name for op in tape.ops] == names[: len(tape.ops)]
        assert str(tape) and not w._backward_hooks
        if w in tape and tape[w].grad is not None:
            same(tape[w].grad, expected)


def test_a_monitor_can_be_interrupted():
    def prepare():
        model = nn.Linear(2, 1)

        def action():
            with nt.monitor(model):
                model(torch.ones(2)).sum().backward()

        return action, model

    for model in interruptions(prepare, 300):
        assert not model.weight._backward_hooks


@pytest.mark.parametrize(
    "use",
    [
        lambda tape, _: str(tape),
        lambda tape, _: tape._repr_mimebundle_(),
        lambda tape, _: tape.diagnose(),
        lambda tape, _: tape.what_if({"x": 1.0}),
        lambda tape, folder: tape.save(folder / "tape.nbtape"),
    ],
    ids=["printing", "showing", "diagnosing", "replaying", "saving"],
)
def test_using_a_tape_can_be_interrupted(use, tmp_path, same):
    def prepare():
        tape, w = recorded()
        return lambda: use(tape, tmp_path), (tape, w)

    expected = str(recorded()[0])
    for tape, w in interruptions(prepare, 150):
        assert str(tape) == expected
        same(tape[w].grad, w.grad)
        assert [str(nt.load(file)) for file in tmp_path.iterdir()] in ([], [expected])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a timer that sends a signal")
def test_the_first_read_can_be_interrupted_again_and_again(same):
    y = w = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        for _ in range(3000):
            y = y * 1.001
        y.sum().backward()
    handler, delays = signal.signal(signal.SIGVTALRM, signal.default_int_handler), random.Random(0)
    for _ in range(20):
        with suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, delays.uniform(0.001, 0.01))
            assert tape.ops
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, handler)
    assert (len(tape.ops), len(tape.steps)) == (3001, 6002)
    same(tape[w].grad, w.grad)

"""Tapes that between them use every field of a recording, and a comparison that skips none."""

import contextlib
import dataclasses
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtensor as nt
from nbtensor.common.file_names import as_library, in_library
from nbtensor.recording import Member, Recording
from nbtensor.recording.shared_source import shared_source

#: The fields that a file leaves out, or that differ because it is a file.
LEFT_OUT = {"Op.call", "Branch.call", "Recording.catch_up", "Recording.loaded", "Op.jacobians"}
LEFT_OUT |= {"Recording.revision", "Recording._cache", "Recording.blocks"}
LEFT_OUT |= {
    "Recording.entrances",
    "Recording.printed",
    "Value.hooks",
    "Pass.hooks",
    "Recording.program",
    "Recording.include_source",
    "Recording.find_module",
    "Value.overwritten",
    "Pass.accumulates",
}


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def training():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(), nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x, labels = torch.randn(5, 3), torch.randint(2, (5,))
    with nt.GradientTape() as tape:
        for _ in range(2):
            loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
            loss.item()
    return tape


def arguments():
    x = torch.randn(3, 4, requires_grad=True)
    with nt.GradientTape() as tape:
        picked = x[None, ..., 1:4:2][0, np.array([0, 2])] * np.float32(2)
        masked = x.masked_fill(x > 1, float("-inf")).softmax(dim=-1).nan_to_num(nan=float("nan"))
        turned = (x * (1 + 2j)).conj().abs().reshape(torch.Size([4, 3]))
        listed = torch.tensor([[1.5, 2.0], [3, True]], dtype=torch.float64, device=torch.device("cpu"))
        drawn = torch.zeros_like(x, layout=torch.strided, memory_format=torch.contiguous_format)
        drawn += torch.rand(4, generator=torch.Generator().manual_seed(0))
        drawn[range(2)] = torch.cat([x[0, :2], x[1, :2]])
        dropped = nn.functional.dropout(x.T.relu())
        sum(part.sum() for part in (picked, masked, turned, listed, drawn, dropped)).backward()
    return tape


def derivatives():
    x = torch.tensor([0.5, -1.0], requires_grad=True)
    with nt.GradientTape() as tape:
        with nt.override_gradient({"round": lambda upstream, x: upstream}):
            y = Cube.apply(x) + x.round()
        y.register_hook(lambda grad: 2 * grad)
        z = checkpoint(torch.sin, y, use_reentrant=True)
        if z.sum() > -10:
            z.backward(torch.ones(2))
        (slope,) = torch.autograd.grad((x * x).sum(), x, create_graph=True)
        with torch.autocast("cpu"):
            (slope @ slope).backward()
        x.grad = x.grad * 2
        with tape.stop_recording():
            x.sum()
    return tape


def without_a_rule():
    x = torch.tensor([[2.0, 0.5], [0.5, 1.0]], requires_grad=True)
    with nt.GradientTape() as tape:
        torch.linalg.matrix_exp(x).sum().backward()
    return tape


def forward_mode():
    x = torch.tensor(1.5, requires_grad=True)
    with nt.ForwardAccumulator(x, torch.tensor(1.0)) as tape:
        y = x.sin() * x
    tape.jvp(y)
    return tape


def not_a_number():
    größe = torch.tensor([0.0, 4.0], requires_grad=True)
    with nt.GradientTape() as tape:
        (größe * größe).sqrt().sum().backward()
    return tape


def failures():
    x = torch.ones(2, requires_grad=True)
    with contextlib.suppress(RuntimeError), nt.GradientTape() as tape:
        y = x.exp()
        y += 1
        with contextlib.suppress(RuntimeError):
            y.sum().backward()
        x @ torch.ones(3)
    return tape


def over_budget():
    x = torch.randn(64, 64, requires_grad=True)
    with nt.GradientTape(max_bytes=0) as tape:
        (x * x).sum().backward()
    return tape


def paused():
    def program(x):
        y = x * 2
        (y * y + y).backward()

    with nt.live(program, torch.tensor(3.0, requires_grad=True)) as session:
        session.step()
        session.set_value("y", 5.0)
        for _ in range(3):
            session.step()
        session.set_grad("y * y", 7.0)
    return session.tape


def empty():
    with nt.GradientTape() as tape:
        pass
    return tape


PROGRAMS = [training, arguments, derivatives, without_a_rule, forward_mode]
PROGRAMS += [not_a_number, failures, over_budget, paused, empty]


@pytest.fixture(params=PROGRAMS, ids=lambda program: program.__name__)
def any_tape(request):
    return request.param()


@pytest.fixture
def tape():
    return training()


@pytest.fixture
def saved():
    """The bytes of a tape's file."""

    def save(tape):
        tape.save(file := io.BytesIO())
        return file.getvalue()

    return save


@pytest.fixture
def reloaded(saved):
    return lambda tape: nt.load(io.BytesIO(saved(tape)))


@pytest.fixture
def left_out():
    return LEFT_OUT


def _bits(tensor):
    if tensor.is_quantized:
        return tensor.qscheme(), tensor.int_repr().tolist(), tensor.dequantize().tolist()
    if tensor.is_sparse:
        return tensor.is_coalesced(), _bits(tensor._indices()), _bits(tensor._values())
    flat = tensor.to_dense().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return flat.reshape(-1).view(torch.uint8).tolist()


def _as_shared(part, where, recording):
    """What a file holds in place of a part that has code or a path."""
    shared = shared_source(recording)

    def name(file):
        return as_library(shared.name(file)) if in_library(file) else shared.name(file)

    if isinstance(part, nt.Source):
        return dataclasses.replace(shared.source(part), file=name(part.file))
    if isinstance(part, Member):
        return dataclasses.replace(part, file=name(part.file))
    if where == "Recording.files" and isinstance(part, dict):
        return {name(file): shared.lines(file) for file in part}
    return part


@pytest.fixture
def assert_identical():
    """Walks two recordings, or parts of them, through every field that their dataclasses have."""

    def check(original, loaded):
        pending, seen = [("", original, loaded)], {}
        while pending:
            where, a, b = pending.pop()
            if callable(a) or isinstance(a, torch.Generator):
                assert (type(b).__name__, callable(b)) == (type(a).__name__, False), where
                continue
            assert type(a) is type(b), where
            if isinstance(original, Recording):
                a = _as_shared(a, where, original)
            if isinstance(a, nt.Source | Member):
                assert a == b, where
                continue
            if dataclasses.is_dataclass(a):
                if id(a) not in seen:
                    names = {f"{type(a).__name__}.{f.name}": f.name for f in dataclasses.fields(type(a))}
                    kept = names.keys() - LEFT_OUT
                    pending += [(name, getattr(a, names[name]), getattr(b, names[name])) for name in kept]
                assert seen.setdefault(id(a), b) is b, f"{where} was one object"
            elif isinstance(a, torch.Tensor):
                assert (a.dtype, a.shape, a.layout, _bits(a)) == (b.dtype, b.shape, b.layout, _bits(b)), where
                assert seen.setdefault(id(a), b) is b, f"{where} was one tensor"
            elif isinstance(a, dict):
                assert list(a) == list(b), where
                pending += [(where, a[key], b[key]) for key in a]
            elif isinstance(a, list | tuple):
                pending += [(where, *pair) for pair in zip(a, b, strict=True)]
            else:
                assert a == b if isinstance(a, frozenset) else repr(a) == repr(b), where

    return check

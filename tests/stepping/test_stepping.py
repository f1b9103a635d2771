"""A session runs its program a step at a time, and to the same end as plain torch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtensor as nt


def scalar(value, device="cpu"):
    return torch.tensor(value, requires_grad=True, device=device)


def test_nothing_runs_ahead_of_the_step_just_done(device):
    said, x = [], scalar(3.0, device)

    def program():
        said.append("start")
        y = x * x
        said.append("y")
        loss = y.sin()
        said.append("loss")
        loss.backward()
        said.append("backward")
        return loss

    with nt.live(program) as session:
        assert (said, session.tape.steps, session.finished) == ([], [], False)
        seen = [(step.phase, step.op.name, said[-1], x.grad) for step in iter(session.step, None)]
        assert seen == [
            ("forward", "mul", "start", None),
            ("forward", "sin", "y", None),
            ("backward", "sin", "loss", None),
            ("backward", "mul", "loss", None),
        ]
        assert session.finished
        assert said[-1] == "backward"
        assert session.result == torch.tensor(9.0, device=device).sin()
        assert x.grad == 6 * torch.tensor(9.0, device=device).cos()
        assert session.step() is session.resume() is None


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return 3 * ctx.saved_tensors[0] ** 2 * grad


def training(device):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.ReLU(True), nn.Linear(8, 3))
    optimizer = torch.optim.Adam(model.to(device).parameters())
    for _ in range(2):
        optimizer.zero_grad()
        logits = model(torch.randn(5, 4, device=device))
        F.cross_entropy(logits, torch.tensor([0, 1, 2, 0, 1], device=device)).backward()
        optimizer.step()
    return [*model.parameters(), *model.buffers()]


def attention(device):
    layer = nn.TransformerEncoderLayer(4, 2, 8, device=device)
    x = torch.randn(3, 2, 4, device=device, requires_grad=True)
    out, weights = layer.self_attn(x, x, x)
    (layer(out).square().sum() + weights.std()).backward()
    return [x.grad, *(parameter.grad for parameter in layer.parameters())]


def views_and_custom(device):
    x = torch.randn(3, 3, device=device, requires_grad=True)
    y = Cube.apply(x) * 2
    y[0] *= x[1]
    a, b = torch.broadcast_tensors(y[:1], x)
    return torch.autograd.grad((a * b).sum() + y.T[0].sum(), x)


def penalty(device):
    x = torch.randn(3, device=device, requires_grad=True)
    (slope,) = torch.autograd.grad((x * x).tanh().sum(), x, create_graph=True)
    slope.square().sum().backward()
    return [x.grad]


def checkpoints(device):
    layer, x = nn.Linear(3, 3, device=device), torch.randn(2, 3, device=device, requires_grad=True)
    h = checkpoint(lambda h: F.dropout(layer(h)), x, use_reentrant=True)
    checkpoint(lambda h: layer(h).sin(), h, use_reentrant=False).sum().backward()
    return [x.grad, layer.weight.grad]


def mixed_precision(device):
    layer, x = nn.Linear(3, 3, device=device), torch.randn(2, 3, device=device)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        loss = layer(layer(x)).sum()
    loss.backward()
    return [layer.weight.grad]


def inner_tape(device):
    x = torch.randn(3, device=device)
    with nt.GradientTape() as tape:
        tape.watch(x)
        y = (x * x.exp()).sum()
    slope = tape.gradient(y, x)
    assert not slope.requires_grad
    return [slope]


PROGRAMS = [training, attention, views_and_custom, penalty, checkpoints, mixed_precision, inner_tape]


@pytest.mark.parametrize("program", PROGRAMS)
def test_stepping_gives_the_steps_and_names_of_a_recording_and_the_bits_of_a_plain_run(program, device, same):
    torch.manual_seed(0)
    expected, random_state = program(device), torch.get_rng_state()
    torch.manual_seed(0)
    with nt.live(program, device) as whole:
        whole.resume()
    torch.manual_seed(0)
    with nt.live(program, device) as session:
        steps = list(iter(session.step, None))

    assert torch.equal(torch.get_rng_state(), random_state)
    for found, plain in zip([*session.result, *whole.result], [*expected, *expected], strict=True):
        same(found, plain)
    assert steps == session.tape.steps
    assert [(s.phase, s.op.name) for s in steps] == [(s.phase, s.op.name) for s in whole.tape.steps]
    for stepped, run in zip(session.tape.values, whole.tape.values, strict=True):
        assert stepped.name == run.name
        same(stepped.grad, run.grad, stepped.name)


def test_a_graph_from_the_callers_thread_is_summed_in_the_same_order(same):
    def start():
        torch.manual_seed(1)
        w = torch.randn(500, requires_grad=True)
        return w, w.exp() * 3

    def finish(w, h):
        ((w * 1e3).sum() + w.sin().sum() + (w / 7).sum() + h.sum()).backward()

    plain, lively = start(), start()
    finish(*plain)
    with nt.live(finish, *lively) as session:
        session.resume()
    same(lively[0].grad, plain[0].grad)
    assert "unseen" not in [op.name for op in session.tape.ops]


def test_a_paused_pass_shows_the_sums_so_far():
    x = scalar(2.0)
    with nt.live(lambda: (x * 3 + x**2).backward()) as session:
        session.break_at(phase="backward")
        totals = [session.tape[x].grad for _ in iter(session.resume, None)]
    assert totals == [None, 4, 7]


def test_the_program_inherits_its_callers_settings():
    def settings():
        made = torch.ones(1)
        return torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), made.device.type, made.dtype

    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad(), torch.autocast("cpu"), torch.device("meta"):
            session = nt.live(settings)
    finally:
        torch.set_default_dtype(torch.float32)
    session.step()
    assert settings() == (True, False, "cpu", torch.float32)
    session.resume()
    assert session.result == (False, True, "meta", torch.float64)
    assert torch.get_default_dtype() == torch.float32


def test_the_program_has_the_gradient_overrides_that_its_caller_had():
    x = torch.tensor(0.3, requires_grad=True)
    with nt.override_gradient({"round": lambda upstream, x: upstream}):
        session = nt.live(lambda: (x.round() * 3).backward())
    assert session.step().op.name == "round"
    assert torch.autograd.grad(x.round(), x) == (0,)
    session.resume()
    assert x.grad == 3


def test_other_code_runs_unrecorded_and_unpatched_during_a_pause():
    layer, call = nn.Linear(2, 1), nn.Module._call_impl
    sessions = [nt.live(lambda: layer(torch.ones(2)).sum().backward()) for _ in range(2)]
    for session in sessions:
        session.break_at("sum", phase="backward")
        session.resume()
    assert nn.Module._call_impl is call
    layer(torch.ones(2) * 5).sum().backward()
    for session in sessions:
        assert session.resume() is None
        assert session.tape[layer.weight].grad.tolist() == [[1, 1]]
        assert [op.name for op in session.tape.ops] == ["ones", "linear", "sum"]
    assert layer.weight.grad.tolist() == [[7, 7]]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.body2 = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), nn.Linear(2, 1)

    def forward(self, x):
        return self.body2(self.body(x))


NET = Net()


def run_net(x):
    y = NET(x)
    loss = (y * 0).sqrt().sum()
    loss.backward()


LINE = run_net.__code__.co_firstlineno


@pytest.mark.parametrize(
    ("where", "stops"),
    [
        ({"op": "relu"}, "→relu ←relu"),
        ({"op": "linear", "phase": "backward"}, "←linear ←linear"),
        ({"line": LINE + 2, "phase": "forward"}, "→mul →sqrt →sum"),
        ({"line": LINE + 1, "phase": "forward"}, "→linear →relu →linear"),
        ({"line": Net.forward.__code__.co_firstlineno + 1, "op": "relu"}, "→relu ←relu"),
        ({"module": "NET.body"}, "→linear →relu ←relu ←linear"),
        ({"module": "body2"}, "→linear ←linear"),
        ({"module": NET.body[1]}, "→relu ←relu"),
        ({"when": lambda step: step.op.outputs[0].shape == ()}, "→sum ←sum"),
        ({"when": "nonfinite"}, "←sqrt ←mul"),
    ],
)
def test_a_breakpoint_pauses_after_each_step_that_matches(where, stops):
    with nt.live(run_net, torch.ones(2)) as session:
        session.break_at(**where)
        arrows = {"forward": "→", "backward": "←"}
        assert " ".join(arrows[step.phase] + step.op.name for step in iter(session.resume, None)) == stops


@pytest.mark.parametrize(
    ("function", "stops"),
    [
        (lambda x: (x - 1).log().exp().neg(), [("forward", "log")]),
        (lambda x: x.reciprocal().neg().sin(), [("forward", "reciprocal"), ("forward", "sin")]),
        (lambda x: x.clone().sqrt().neg().sum().backward(), [("backward", "sqrt")]),
    ],
)
def test_past_max_bytes_the_nonfinite_breakpoint_stops_at_the_op_that_made_it(function, stops):
    x = torch.linspace(0, 0.5, 5000, requires_grad=True)
    with nt.live(function, x, max_bytes=0) as session:
        session.break_at(when="nonfinite")
        steps = list(iter(session.resume, None))
    assert [(step.phase, step.op.name) for step in steps] == stops
    assert all(step.op.outputs[0].data is None for step in steps)
    assert not any(torch.is_tensor(g.kept) for step in steps for g in step.op.inputs[0].gradients.values())


def test_a_breakpoint_can_be_removed_and_one_that_raises_does_no_harm():
    with nt.live(lambda: torch.ones(1).exp().sin()) as session:
        broken = session.break_at(when=lambda step: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            session.resume()
        broken.remove()
        assert session.resume() is None
    assert session.result == torch.ones(1).exp().sin()


@pytest.mark.parametrize(
    ("where", "words"),
    [({}, "at least one"), ({"phase": "up"}, "phase"), ({"line": 0}, "line"), ({"op": torch.relu}, "op")],
)
def test_a_wrong_breakpoint_is_refused_by_name(where, words):
    with pytest.raises((TypeError, ValueError), match=words):
        nt.live(print).break_at(**where)


def test_a_breakpoint_on_a_shared_module_stops_under_each_of_its_callers():
    squash = torch.nn.Tanh()
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(2, 2), squash) for _ in range(3)))
    with nt.live(model, torch.ones(2)) as session:
        session.break_at(module=squash)
        stops = [step.op.module.partition(".")[2] for step in iter(session.resume, None)]
    assert stops == ["0.1", "1.1", "2.1"]

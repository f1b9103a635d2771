"""Past `max_ops` or `max_bytes`, a session keeps its newest turns and its breakpoints."""

import gc
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import nbtensor as nt
from nbtensor.common.collector import collector_paused
from nbtensor.copies.copy import LargeCopy

from .test_stepping import PROGRAMS, Cube
from .test_widget import Browser

DROPPED = "Earlier steps were dropped"


def train(turns, bad_turn=None, bad=torch.log, size=2):
    """Each turn starts with a `full` of its own number."""
    w = torch.ones(size, requires_grad=True)
    optimizer, total = torch.optim.SGD([w], lr=0.01, momentum=0.5), 0
    for turn in range(turns):
        number = torch.full((), float(turn))
        h = w * w * float(turn != bad_turn)
        loss = bad(h).mean() + number
        total = total + loss  # its nodes stay alive, and backward never runs them
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return w


def turns_on(tape):
    return [int(op.args[1]) for op in tape.ops if op.name == "full"]


@pytest.mark.parametrize("max_ops", [30, 64])
@pytest.mark.parametrize(("bad", "phase"), [(torch.log, "forward"), (torch.sqrt, "backward")])
def test_whichever_turn_goes_wrong_it_is_on_the_tape_with_the_one_before(bad, phase, max_ops):
    for turn in range(8, 17):
        with nt.live(train, 30, turn, bad, max_ops=max_ops) as session:
            session.break_at(when="nonfinite")
            step, tape = session.resume(), session.tape
            assert (step.phase, step.op.name, tape.steps[-1]) == (phase, bad.__name__, step)
            assert turns_on(tape)[-2:] == [turn - 1, turn] and len(tape.ops) <= max_ops
            assert [(found.kind, found.op) for found in tape.diagnose()] == [(f"nan-{phase}", step.op)]
            assert DROPPED in str(tape)


def test_a_loop_that_fits_loses_nothing():
    with nt.live(train, 10) as whole:
        whole.resume()
    with nt.live(train, 10, max_ops=len(whole.tape.ops)) as session:
        session.resume()
    assert str(session.tape) == str(whole.tape)


def test_past_max_bytes_the_newest_turns_have_their_numbers():
    for turn in range(10, 16):
        with nt.live(train, 30, turn, size=5000, max_bytes=1_000_000) as session:
            session.break_at(when="nonfinite")
            assert session.resume().op.name == "log"
            values = session.tape.values
            assert turns_on(session.tape)[-2:] == [turn - 1, turn] and DROPPED in str(session.tape)
            assert all(value.data is not None for value in values)
            assert all(found.total is not None for value in values for found in value.gradients.values())


def train_layers(depth, width, batch):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.Tanh())))
    x, optimizer = torch.randn(batch, width), torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for _ in range(8):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize("sizes", [(2, 32, 128), (8, 32, 128), (32, 32, 128), (4, 128, 2), (16, 128, 2)])
def test_all_of_a_sessions_copies_fit_in_max_bytes_with_no_help_from_the_collector(sizes, monkeypatch):
    storages, held, set_kept = {}, [], LargeCopy.set

    def measure(copy, kept):
        set_kept(copy, kept)
        if isinstance(kept, torch.Tensor):
            storages[StorageWeakRef(kept.untyped_storage())] = kept.untyped_storage().nbytes()
            held.append(sum(size for storage, size in storages.items() if not storage.expired()))

    monkeypatch.setattr(LargeCopy, "set", measure)
    with collector_paused(), nt.live(train_layers, *sizes, max_bytes=1_500_000) as session:
        session.resume()
    assert DROPPED in str(session.tape) and 750_000 < max(held) <= 1_500_000


@pytest.mark.parametrize("depth", [2, 4, 7])
def test_the_copies_that_its_recorders_share_have_the_numbers_of_a_tape_that_drops_nothing(depth):
    def numbers(max_bytes):
        with nt.live(train_layers, depth, 48, 64, max_bytes=max_bytes) as session:
            session.break_at("linear", phase="backward", module="model.0")
            for step in iter(session.resume, None):
                for op in session.tape.ops[step.op.index :]:
                    yield from (value.data for value in (*op.inputs, *op.outputs))
                    yield op.outputs[0].grad

    whole = list(numbers(2**30))
    assert whole and all(torch.equal(*pair) for pair in zip(numbers(1_000_000), whole, strict=True))


@pytest.mark.parametrize("max_ops", [1, 7, 100])
@pytest.mark.parametrize("program", PROGRAMS)
def test_dropping_changes_no_result(program, max_ops, same):
    def loop():
        return [tensor for _ in range(4) for tensor in program("cpu")]

    torch.manual_seed(0)
    expected = loop()
    torch.manual_seed(0)
    with nt.live(loop, max_ops=max_ops) as session:
        for step in iter(session.step, None):
            assert step in session.tape.steps[-30:]
    for found, plain in zip(session.result, expected, strict=True):
        same(found, plain)


def test_stepping_meets_every_step_once_and_the_note_counts_those_dropped():
    with nt.live(train, 12) as whole:
        expected = [(step.phase, step.op.name) for step in iter(whole.step, None)]
    with nt.live(train, 12, max_ops=30) as session:
        tape = session.tape
        assert [(step.phase, step.op.name) for step in iter(session.step, None)] == expected
    kept = [(step.phase, step.op.name) for step in tape.steps]
    assert kept == expected[-len(kept) :] and f"first {len(expected) - len(kept)} steps" in str(tape)
    assert tape[session.result].grad.tolist() == session.result.grad.tolist()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.Linear(2, 2), nn.Linear(2, 1)

    def forward(self, x, length=1):
        for _ in range(length):
            x = self.cell(x).tanh()
        return self.head(x)


def fit(model, turns):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(turns):
        optimizer.zero_grad()
        loss = F.mse_loss(checkpoint(model, torch.randn(4, 2), use_reentrant=False), torch.randn(4, 1))
        loss.backward()
        optimizer.step()


def test_every_kind_of_breakpoint_holds_in_every_turn_and_healthy_turns_have_no_findings():
    model, line = Net(), fit.__code__.co_firstlineno + 4
    for where in [
        {"op": "tanh"},
        {"module": "head"},
        {"module": model.cell},
        {"line": line, "op": "mse_loss"},
    ]:
        with nt.live(fit, model, 12, max_ops=150) as session:
            session.break_at(**where)
            stops = [(step.phase, session.tape.diagnose()) for step in iter(session.resume, None)]
        assert stops == [("forward", []), ("backward", [])] * 12 and DROPPED in str(session.tape)


def by_hand():
    w = torch.ones(3, requires_grad=True)
    for _ in range(20):
        (w * torch.randn(3)).square().sum().backward()
        with torch.no_grad():
            w -= 0.01 * w.grad
        w.grad.zero_()


def gan():
    generator, critic = Net(), nn.Linear(1, 1)
    optimizers = [torch.optim.Adam(model.parameters()) for model in (critic, generator)]
    for _ in range(4):
        fake = generator(torch.randn(5, 2))
        for optimizer, given in zip(optimizers, (fake.detach(), fake), strict=True):
            optimizer.zero_grad()
            F.softplus(critic(given)).mean().backward()
            optimizer.step()


@pytest.mark.parametrize("max_ops", [40, 100])
@pytest.mark.parametrize("program", [by_hand, gan])
def test_a_healthy_loop_has_each_backward_step_on_its_tape_and_no_stale_grad(program, max_ops):
    def stops(**limits):
        with nt.live(program, **limits) as session:
            session.break_at(phase="backward")
            steps = iter(session.resume, None)
            # Until the generator's own pass, a GAN's `detach` does cut it off from every loss so far.
            return [(s.op.name, s is session.tape.steps[-1], session.tape.diagnose("cut")) for s in steps]

    assert stops(max_ops=max_ops) == [(name, True, []) for name, _, _ in stops()]


@pytest.mark.parametrize("every", [1, 5])
def test_edits_work_in_any_turn_and_stay_marked(every):
    def program():
        for turn in range(30):
            turns.append(turn)
            w.grad = None
            y = w * 2
            (y * y).backward()
            grads.append(w.grad.item())

    w, turns, grads = torch.tensor(1.0, requires_grad=True), [], []
    with nt.live(program, max_ops=10) as session:
        session.break_at(line=program.__code__.co_firstlineno + 4, phase="forward")
        while session.resume():
            if turns[-1] % every == 0:
                session.set_value("y", 5.0)
                session.set_grad("y", 3.0)
            assert len(session.tape.ops) <= 16
            for y in [value for value in session.tape.values if value.name == "y" and value.op]:
                assert y.edited == (y.data == 5)
                assert all(found.edited == y.edited for found in y.gradients.values())
    assert grads == [8 if turn % every else 6 for turn in range(30)]


@pytest.mark.parametrize(("key", "grad"), [("w", 7), ("w * 2", 14)])
def test_an_edit_that_waits_for_its_gradient_is_not_lost(key, grad):
    def program():
        loss = w * 2 + 1
        with torch.no_grad():
            for _ in range(50):
                w + 1
        loss.backward()

    w = torch.tensor(1.0, requires_grad=True)
    with nt.live(program, max_ops=10) as session:
        session.step()
        session.set_grad(key, 7.0)
        session.resume()
    assert w.grad == grad


@pytest.mark.parametrize("grad", [False, True])
def test_a_loop_with_no_backward_stays_within_the_limit_and_stops_at_its_nan(grad):
    def program():
        for turn in range(200):
            out = (model(torch.ones(2)).abs() * (150 - turn)).sqrt()
        return out

    model = Net()
    with torch.set_grad_enabled(grad), nt.live(program, max_ops=100) as session:
        session.break_at(when="nonfinite")
        assert session.resume().op.name == "sqrt"
        assert 25 <= len(session.tape.ops) <= 100 and session.tape.ops[-2].args[1] == -1


def test_a_loop_inside_a_module_keeps_its_paths():
    def program(model):
        with torch.no_grad():
            return model(torch.ones(2), 100).neg()

    with nt.live(program, Net(), max_ops=20) as session:
        places = [(step.op.name, step.op.module) for step in iter(session.step, None)]
    inside = [("linear", "model.cell"), ("tanh", "model")] * 100
    assert places == [("ones", ""), *inside, ("linear", "model.head"), ("neg", "")]
    assert len(session.tape.ops) <= 20


@pytest.mark.parametrize("between", [torch.neg, Cube.apply])
def test_a_loop_of_custom_functions_stays_within_the_limit(between):
    def program(x):
        for _ in range(50):
            x = between(Cube.apply(x))

    with nt.live(program, torch.ones(1), max_ops=10) as session:
        sizes = [len(session.tape.ops) for _ in iter(session.step, None)]
    assert (len(sizes), max(sizes)) == (100, 10)


def test_a_tape_inside_a_session_records_what_it_would_outside():
    def program():
        with nt.GradientTape() as tape:
            layer(x, x, x)
        return [op.name for op in tape.ops]

    layer, x = nn.MultiheadAttention(2, 1), torch.ones(3, 2)
    with nt.live(program) as session:
        session.resume()
    assert session.result == program()


def test_a_turn_larger_than_max_ops_is_kept_whole():
    def program():
        for turn in range(3):
            h = (w * (turn != 2)).sqrt()
            for _ in range(100):
                h = h + 1
            h.backward()

    w = torch.tensor(1.0, requires_grad=True)
    with nt.live(program, max_ops=20) as session:
        session.break_at(when="nonfinite")
        step = session.resume()
        assert (step.phase, step.op.name, len(session.tape.ops)) == ("backward", "sqrt", 102)
        assert [found.op for found in session.tape.diagnose()] == [step.op]


def late_backward(w):
    early = (w * 0).sqrt().neg()
    train(30)
    early.backward()


@pytest.mark.parametrize("where", [{"when": "nonfinite"}, {"op": "sqrt", "phase": "backward"}])
def test_a_breakpoint_holds_when_backward_reaches_an_op_that_was_dropped(where):
    w = torch.tensor(1.0, requires_grad=True)
    with nt.live(late_backward, w, max_ops=30) as session:
        session.break_at(**where)
        step = session.resume()
        assert (step.phase, step.op.name, w.grad) == ("backward", "sqrt", None)
        assert step.op.source.expression == "(w * 0).sqrt()" and len(session.tape.ops) <= 30
        assert "`sqrt`" in session.show()._scene["session"]["reason"]
        assert (session.step().op.name, session.step(), w.grad.isnan()) == ("mul", None, True)


def test_an_infinity_from_dropped_steps_is_no_news():
    def program():
        far = torch.full((2,), float("inf"))
        for _ in range(50):
            far.neg()

    with nt.live(program, max_ops=10) as session:
        session.break_at(when="nonfinite")
        assert session.resume() is None


def test_dropped_turns_are_freed_without_the_collector():
    def note(step):
        seen.append(weakref.ref(step.op))
        alive.append(sum(op() is not None for op in seen))

    seen, alive = [], []
    gc.disable()
    try:
        with nt.live(train, 100, max_ops=50) as session:
            session.break_at(phase="forward", when=note)
            session.resume()
    finally:
        gc.enable()
    assert len(seen) > 900 and max(alive) <= 50


def test_the_viewer_counts_dropped_steps_and_shows_the_newest():
    with nt.live(train, 30, 20, max_ops=30) as session:
        browser = Browser(session)
        browser.ask("command", do="step", to=100)
        scene = browser.scene_when(lambda report: report["dropped"] + len(session.tape.steps) == 100)
        assert scene["session"]["dropped"] > 0 and DROPPED in scene["notes"][0]
        browser.ask("break", nonfinite=True)
        browser.ask("command", do="resume")
        scene = browser.scene_when(lambda report: any(stop["hit"] for stop in report["breakpoints"]))
        assert len(scene["opSites"]) == len(session.tape.ops)
        assert [found["op"] for found in scene["findings"]["found"]] == [session.tape.ops[-1].index]


def test_a_viewer_of_dropped_steps_answers_nothing_about_them_but_can_pause():
    def program():
        train(10)
        reached.set()
        while True:
            torch.ones(1)

    reached = threading.Event()
    with nt.live(program, max_ops=30) as session:
        browser = Browser(session)
        session.step()
        browser.ask("break", line=1, file="elsewhere")
        browser.ask("command", do="resume")
        reached.wait()
        assert "were dropped" in browser.ask("break", op=0)
        assert browser.ask("command", do="pause") is None
        browser.scene_when(lambda report: report["dropped"])
        assert browser.ask("break", op=0) is None


@pytest.mark.parametrize(
    ("limits", "words"),
    [({"max_ops": 0}, "max_ops must be at least 1"), ({"max_bytes": "4GB"}, "max_bytes must be a number")],
)
def test_a_wrong_limit_is_refused_by_name(limits, words):
    with pytest.raises((TypeError, ValueError), match=words):
        nt.live(train, 1, **limits)


@pytest.mark.parametrize("function", [lambda max_ops: max_ops, lambda **config: config["max_ops"]])
def test_a_function_that_takes_a_keyword_named_like_a_limit_gets_it(function):
    with nt.live(function, max_ops="its own") as session:
        session.resume()
    assert session.result == "its own"

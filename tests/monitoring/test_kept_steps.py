"""A kept step is the tape that the step would have had, and keeping it changes nothing."""

import copy
import gc
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import _get_current_function_mode_stack
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import nbtensor as nt
from nbtensor.api.tape import recording_of
from nbtensor.copies.copier import Copier

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(0.2), nn.Linear(8, 1))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def plain(model, x):
    target = x[:, :1].sin()
    loss = F.mse_loss(model(x), target)
    loss.backward()


def accumulated(model, x):
    for half in x.chunk(2):
        loss = model(half).square().mean() / 2
        loss.backward()
        loss.item()


def clipped(model, x):
    plain(model, x)
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)


def cast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = model(x).float().square().mean()
    loss.backward()


def penalised(model, x):
    x = x.clone().requires_grad_()
    score = model(x).sum()
    (slope,) = torch.autograd.grad(score, x, create_graph=True)
    (score + slope.square().sum()).backward()


def branching(model, x):
    x[0] += torch.randn(4)
    y = Double.apply(model(x))
    (y.sum() if y.mean() > 0 else -y.sum()).backward()


STEPS = {
    "plain": plain,
    "accumulated": accumulated,
    "clipped": clipped,
    "autocast": cast,
    "penalised": penalised,
    "branching": branching,
    "checkpoint": lambda model, x: checkpoint(F.dropout, model(x), use_reentrant=False).sum().backward(),
    "reentrant": lambda model, x: (
        checkpoint(model[0], x.requires_grad_(), use_reentrant=True).sum().backward()
    ),
    "vmap": lambda model, x: torch.func.vmap(torch.sin)(model(x)).sum().backward(),
}


def train(watch, step=plain, around=lambda number: nullcontext(), steps=4):
    torch.manual_seed(0)
    model, blocks = network(), {}
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with watch(model) as run:
        for number in range(steps):
            with around(number) as blocks[number]:
                optimizer.zero_grad()
                x = torch.randn(8, 4)
                step(model, x)
            optimizer.step()
    return run, blocks, (model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state())


def outline(tape):
    ops = [(op.name, op.module, op.source and op.source.text, op.differentiable) for op in tape.ops]
    steps = [(step.phase, step.op.index, step.pass_index) for step in tape.steps]
    return ops, steps, [(value.name, value.kind) for value in tape.values]


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_kept_step_is_what_a_tape_around_it_records_and_the_run_is_unchanged(step, device, same, audit):
    _, _, expected = train(nullcontext, step)
    _, tapes, _ = train(nullcontext, step, lambda number: nt.GradientTape())
    run, _, found = train(lambda model: nt.monitor(model, record=["alarms", 0, 2]), step)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert list(run.tapes) == [0, 2]
    for number, kept in run.tapes.items():
        audit(kept, sums=step is not cast)
        assert recording_of(kept).notes == []
        found, expected = outline(kept), outline(tapes[number])
        if step is penalised and device.type != "cpu":
            # The engine orders a second pass by each thread's count of nodes, and a replay has one thread.
            found[1].sort(key=str), expected[1].sort(key=str)
        assert found == expected
        for value, original in zip(kept.values, tapes[number].values, strict=True):
            same(value.data, original.data, value.name)
            same(value.grad, original.grad, f"the gradient of {value.name}")


@pytest.mark.parametrize("step", [plain, clipped, STEPS["reentrant"]])
def test_a_kept_step_can_be_replayed_and_saved_after_the_weights_have_moved(step, tmp_path, same):
    _, tapes, _ = train(nullcontext, step, lambda number: nt.GradientTape())
    run, _, _ = train(lambda model: nt.monitor(model, record=1), step)
    change = {"model.0.bias": 0.5}
    same(*(tape.what_if(change)["model.0.weight"].grad for tape in (run.tapes[1], tapes[1])))
    run.tapes[1].save(tmp_path / "step.nbtape")
    same(nt.load(tmp_path / "step.nbtape")["model.0.weight"].grad, tapes[1]["model.0.weight"].grad)


def by_data(model):
    for p in model.parameters():
        p.data -= 0.1 * p.grad
        p.grad.zero_()


def under_no_grad(model):
    with torch.no_grad():
        for p in model.parameters():
            p -= 0.1 * p.grad
    model.zero_grad()


def by_assignment(model):
    for p in model.parameters():
        p.data = p.data - 0.1 * p.grad
    model.zero_grad()


@pytest.mark.parametrize("record", [[2], ["alarms", 2]])
@pytest.mark.parametrize("update", [by_data, under_no_grad, by_assignment])
def test_a_step_that_is_updated_by_hand_is_kept_with_its_weights_from_before(update, record, same):
    model, seen = network(), []
    with nt.monitor(model, record=record) as run:
        for _ in range(4):
            plain(model, torch.randn(8, 4))
            seen.append((model[0].weight.detach().clone(), model[0].weight.grad.clone()))
            update(model)
    tape = run.tapes[2]
    same(tape[model[0].weight].data, seen[2][0])
    same(tape[model[0].weight].grad, seen[2][1])
    assert len(recording_of(tape).passes) == 1 and run.history["step"].tolist() == [0, 1, 2, 3]


def test_a_gans_turn_is_kept_whole(same):
    model = nn.ModuleDict({"G": nn.Linear(3, 4), "D": nn.Linear(4, 1)})
    for_g, for_d = (torch.optim.Adam(part.parameters()) for part in model.values())
    with nt.monitor(model, record=[0, 2]) as run:
        for _ in range(3):
            fake = model.G(torch.randn(8, 3))
            for_d.zero_grad()
            model.D(fake.detach()).square().mean().backward()
            for_d.step()
            for_g.zero_grad()
            (-model.D(fake)).exp().mean().backward()
            for_g.step()
    same(run.tapes[2][model.G.weight].grad, model.G.weight.grad)
    assert [(len(recording_of(t).passes), recording_of(t).notes) for t in run.tapes.values()] == [(2, [])] * 2


def test_a_scaled_step_in_a_closure_or_not_is_kept(same):
    model = network()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    with nt.monitor(model, record=[1, 2]) as run:
        for _ in range(2):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(8, 4)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        unscaled = model[4].weight.grad.clone()
        optimizer.step(lambda: (optimizer.zero_grad(), plain(model, torch.randn(8, 4))))
    same(run.tapes[1]["model.4.weight"].grad / scaler.get_scale(), unscaled)
    same(run.tapes[2]["model.4.weight"].grad, model[4].weight.grad)
    assert not any(recording_of(tape).notes for tape in run.tapes.values())


def test_a_line_searchs_trials_are_on_no_tape():
    model, x = network(), torch.randn(8, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    with nt.monitor(model, record=[1]) as run:
        losses = [optimizer.step(closure).item() for _ in range(2)]
    assert len(recording_of(run.tapes[1]).passes) == 1 and run.tapes[1]["loss"].data == losses[1]


@pytest.mark.parametrize("workers", [0, 1])
def test_loading_and_evaluation_stay_off_the_tape_and_a_batch_is_kept_as_it_came(workers, same):
    model, data, batches = network(), torch.randn(24, 4), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with nt.monitor(model, record=["alarms", 1]) as run:
        for (x,) in DataLoader(TensorDataset(data), 8, num_workers=workers):
            optimizer.zero_grad(set_to_none=False)
            x *= 2
            model(x).sum().backward()
            optimizer.step()
            batches.append(x)
            with torch.no_grad():
                model(data)
    same(torch.cat(batches), 2 * data)
    assert [op.name for op in run.tapes[1].ops] == [
        "mul_",
        "linear",
        "add_",
        "batch_norm",
        "relu",
        "dropout",
        "linear",
        "sum",
    ]
    same(run.tapes[1].values[0].data, data[8:16])


def test_a_healthy_step_copies_no_weight_no_result_and_no_data_set(monkeypatch):
    copied, keep = [], Copier.keep
    monkeypatch.setattr(Copier, "keep", lambda self, t, *rest: copied.append(t.shape) or keep(self, t, *rest))
    model, data = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 2)), torch.randn(8192, 64)
    optimizer = torch.optim.Adam(model.parameters())
    with nt.monitor(model, record="alarms"):
        for _ in range(3):
            optimizer.zero_grad(set_to_none=False)
            model(data[torch.randint(8192, (5,))]).sum().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    assert copied == [(5, 64), ()] * 3


def test_parameters_that_no_module_call_uses_are_kept(same):
    model = nn.ParameterDict({"w": torch.randn(3, dtype=torch.cfloat)})
    with nt.monitor(model, record=0) as run:
        model["w"].abs().sum().backward()
    same(run.tapes[0][model["w"]].grad, model["w"].grad)
    assert recording_of(run.tapes[0]).notes == []


def test_a_checkpoints_buffers_are_replayed_from_what_they_were_before_the_step(same):
    def gradient(watch):
        torch.manual_seed(0)
        model = nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))
        nn.init.normal_(model[0].parametrizations.weight.original)
        with watch(model) as run:
            checkpoint(
                model, torch.randn(8, 4, requires_grad=True), use_reentrant=True
            ).square().sum().backward()
        return run, model

    (_, alone), (run, model) = gradient(nullcontext), gradient(lambda model: nt.monitor(model, record=0))
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=0)
    same(run.tapes[0][model[0].bias].grad, alone[0].bias.grad)


def test_a_write_by_numpy_is_on_the_tape(same):
    model = network()
    with nt.monitor(model, record=0) as run:
        x = torch.randn(8, 4)
        x.numpy()[0] = np.arange(4)
        plain(model, x)
    same(run.tapes[0]["model.0.weight"].grad, model[0].weight.grad)


HOOKS = {
    "result": lambda model, hidden: hidden.register_hook(lambda grad: -grad),
    "in place": lambda model, hidden: hidden.register_hook(lambda grad: [grad.neg_()].clear()),
    "parameter": lambda model, hidden: model[0].weight.register_hook(lambda grad: grad.flip(0)),
    "module": lambda model, hidden: model[1].register_full_backward_hook(lambda _, sent, __: (-sent[0],)),
    "before module": lambda model, hidden: model[1].register_full_backward_pre_hook(lambda _, g: (-g[0],)),
}


@pytest.mark.parametrize("hook", HOOKS.values(), ids=HOOKS)
def test_a_kept_step_has_the_gradients_that_hooks_made_and_runs_none_again(hook, same):
    model, seen = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model[0].bias.register_hook(seen.append)
    with nt.monitor(model, record=0) as run:
        for is_hooked in True, False, True:
            hidden = model[0](torch.randn(8, 4))
            with hook(model, hidden) if is_hooked else nullcontext():
                model[2](model[1](hidden)).square().mean().backward()
        optimizer.step()
    tape = run.tapes[0]
    for parameter in model.parameters():
        same(sum(gradient.total for gradient in tape[parameter].gradients.values()), parameter.grad)
    assert recording_of(tape).notes == []
    assert len(seen) == 3 and list(model[0].bias._backward_hooks.values()) == [seen.append]
    with pytest.raises(nt.ReplayError, match="hook"):
        tape.why()


def test_a_nan_that_a_hook_made_is_on_the_alarms_tape():
    model = nn.Linear(4, 1)
    with pytest.warns(RuntimeWarning, match="became NaN"), nt.monitor(model, record="alarms") as run:
        score = model(torch.randn(8, 4))
        score.register_hook(lambda grad: grad * torch.nan)
        score.sum().backward()
    assert run.tapes[0][model.weight].grad.isnan().all()
    assert [finding.kind for finding in run.tapes[0].diagnose()] == ["nan-backward"]


@pytest.mark.parametrize("factor", [5, -1])
def test_a_tape_that_differs_from_its_step_says_so(factor):
    model = network()
    model[4].weight.register_hook(lambda grad: [grad.data.mul_(factor)].clear())
    with nt.monitor(model, record=0) as run:
        plain(model, torch.randn(8, 4))
    (note,) = recording_of(run.tapes[0]).notes
    assert "the gradient of `4` is not the one that the run had" in note
    assert note in run.tapes[0].diagnose().unchecked


def test_a_compiled_model_stays_compiled_and_its_kept_step_shows_its_ops(same):
    runs = []

    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    inner = network()
    model, optimizer = torch.compile(inner, backend=backend), torch.optim.SGD(inner.parameters(), 0.01)
    with nt.monitor(model, record=["alarms", 2]) as run:
        for _ in range(3):
            optimizer.zero_grad()
            plain(model, torch.randn(8, 4))
            optimizer.step()
    assert len(runs) == 3 and inner[1].num_batches_tracked == 3
    tape = run.tapes[2]
    assert [op.module for op in tape.ops if op.name == "linear"] == ["model.0", "model.4"]
    same(tape["model.0.weight"].grad, inner[0].weight.grad)


def test_a_compiled_function_runs_eagerly_only_in_the_chosen_step():
    runs = []
    torch.compiler.reset()
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loss_of = torch.compile(
        lambda x: model(x).sum(), backend=lambda graph, _: lambda *args: runs.append(step) or graph(*args)
    )
    with nt.monitor(model, record=[2]) as run:
        for step in range(5):  # noqa: B007
            optimizer.zero_grad()
            loss_of(torch.randn(8, 4)).backward()
            optimizer.step()
    assert runs == [0, 1, 3, 4] and list(run.tapes) == [2]


def spiking(steps, bad, **options):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    with nt.monitor(model, **options) as run:
        for step in range(steps):
            optimizer.zero_grad()
            price = torch.randn(32, 1).exp()
            price[11] *= bad.get(step, 1)
            F.mse_loss(model(torch.randn(32, 4)), price.log()).backward()
            optimizer.step()
    return run


def test_the_first_alarm_the_newest_and_the_chosen_steps_keep_their_tapes():
    run = spiking(60, dict.fromkeys(range(20, 60, 5), 1e30), record=["alarms", 3, 30], max_tapes=3)
    assert [alarm.step for alarm in run.alarms] == list(range(20, 60, 5))
    assert list(run.tapes) == [3, 20, 30, 50, 55]
    assert run.tapes[20].why().examples.argmax() == 11


def test_a_nan_leads_to_its_line():
    with pytest.warns(RuntimeWarning, match=r"run\.tapes\[4\]\.diagnose"):
        run = spiking(8, {4: -1}, record="alarms")
    assert list(run.tapes) == [4] and "price.log()" in run.tapes[4].diagnose()[0].source.text


def test_a_stopped_run_has_its_tape():
    model = network()
    with pytest.raises(FloatingPointError), nt.monitor(model, True, record="alarms") as run:
        (model(torch.randn(8, 4)) * 0).sqrt().sum().backward()
    assert "sqrt" in run.tapes[0].diagnose()[0].source.text
    assert _get_current_function_mode_stack() == []


def test_a_step_that_does_not_fit_is_reported_and_the_run_goes_on():
    with pytest.warns(RuntimeWarning, match="Step 1 could not be kept.*max_bytes"):
        run = spiking(3, {}, record=1, max_bytes=100)
    assert run.tapes == {} and len(run.history["step"]) == 3


def test_other_modes_tapes_and_monitors_are_undisturbed():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with nt.monitor(model) as other, nt.monitor(model, record=[1]) as run:
        for _ in range(3):
            with torch.device("cpu"), nt.GradientTape() as tape:
                optimizer.zero_grad()
                checkpoint(model, torch.randn(8, 4, requires_grad=True), use_reentrant=True).sum().backward()
                optimizer.step()
            assert len(recording_of(tape).passes) == 1
    assert _get_current_function_mode_stack() == [] and list(run.tapes) == [1]
    np.testing.assert_equal(other.history, run.history)


def test_the_log_of_a_step_is_freed_without_the_collector():
    model, batches = network(), []
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.01)
    gc.collect()
    gc.disable()
    try:
        with nt.monitor(model, record="alarms"):
            for _ in range(3):
                plain(model, x := torch.randn(8, 4))
                optimizer.step()
                batches.append(weakref.ref(x))
            logs = [item for item in gc.get_objects() if type(item).__name__ == "LightLog"]
    finally:
        gc.enable()
    assert len(logs) == 1 and [batch() is None for batch in batches] == [True, True, False]
    assert not torch.equal(twin[0].weight, model[0].weight)


@pytest.mark.parametrize(
    ("record", "error"),
    [
        ("alarm", ValueError),
        ([-1], ValueError),
        (True, TypeError),
        ([1.5], TypeError),
        (iter([1]), TypeError),
    ],
)
def test_a_wrong_record_is_refused(record, error):
    with pytest.raises(error, match='record must be "alarms", step numbers, or a list of both'):
        nt.monitor(network(), record=record)

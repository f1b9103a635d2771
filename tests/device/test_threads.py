"""Autograd runs an accelerator's nodes on a thread of its own, which numbers new nodes by itself."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import nbtensor as nt


def on_device_thread(accelerator, function):
    x, found = torch.ones(1, device=accelerator, requires_grad=True), []
    x.register_hook(lambda _: found.append(function()))
    x.sum().backward()
    return found[0]


@pytest.fixture(params=["behind", "level", "ahead"])
def run(request, accelerator):
    """Runs a program on a new thread, whose count of nodes is set against that of the device's thread."""
    count = torch._C._autograd._get_sequence_nr

    @torch.enable_grad()
    def count_up_to(target):
        x = torch.ones(1, requires_grad=True)
        while count() < target:
            x.neg()

    def with_counts_set(program):
        on_device_thread(accelerator, lambda: count_up_to(200))
        count_up_to(
            on_device_thread(accelerator, count) + {"behind": 100, "level": 0, "ahead": -100}[request.param]
        )
        program(torch.tensor([1.0, 2.0], device=accelerator, requires_grad=True))

    with ThreadPoolExecutor(1) as pool:
        yield lambda program: pool.submit(with_counts_set, program).result()


def by_grad(tape, y, x):
    return torch.autograd.grad(y, x, create_graph=True)[0]


def by_backward(tape, y, x):
    y.backward(create_graph=True)
    return x.grad


def batched(tape, y, x):
    seeds = torch.ones(1, device=y.device)
    return torch.autograd.grad(y, x, seeds, create_graph=True, is_grads_batched=True)[0][0]


def while_paused(tape, y, x):
    with tape.stop_recording():
        return by_grad(tape, y, x)


@pytest.mark.filterwarnings("ignore:Using backward", "ignore:.*max_ops")
@pytest.mark.parametrize("slope_of", [nt.GradientTape.gradient, by_grad, by_backward, while_paused])
@pytest.mark.parametrize("max_ops", [100, 2, 1])
def test_a_second_derivative_is_right(run, slope_of, max_ops, same):
    def program(x):
        with nt.GradientTape(persistent=True, max_ops=max_ops) as tape:
            y = (x**3).sum()
            slope = slope_of(tape, y, x)
            loss = y + (slope * slope).sum()
        same(tape.gradient(loss, x), [39.0, 300.0])
        same(tape.gradient(slope, x), [6.0, 12.0])

    run(program)


@pytest.mark.filterwarnings("ignore:Using backward", "ignore:.*max_ops")
@pytest.mark.parametrize("slope_of", [by_grad, by_backward])
def test_a_second_derivative_is_right_wholly_past_max_ops(run, slope_of, same):
    def program(x):
        with nt.GradientTape(max_ops=1) as tape:
            tape.watch(x)
            torch.ones(1)
            slope = slope_of(tape, (x**3).sum(), x)
        same(tape.gradient(slope, x), [6.0, 12.0])

    run(program)


def test_the_monitor_tells_the_last_layer_under_a_gradient_penalty(run):
    class Scale(torch.nn.Module):
        def __init__(self, device):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(2, device=device))

        def forward(self, x):
            return x * self.weight

    def program(x):
        model = torch.nn.Sequential(*(Scale(x.device) for _ in range(3)))
        with (
            pytest.raises(Exception, match="reached layer `2` first"),
            nt.monitor(model, stop_on_nonfinite=True),
        ):
            y = model(x).sum()
            ((y + by_grad(None, y, x).sum()) * torch.nan).backward()

    run(program)


def test_a_batched_slope_stays_connected(run, same):
    def program(x):
        with nt.GradientTape() as tape:
            slope = batched(tape, (x**3).sum(), x)
        same(tape.gradient(slope, x), [6.0, 12.0])

    run(program)


def test_a_third_derivative_is_replayed(run, same):
    def program(x):
        with nt.GradientTape() as tape:
            y = (x**3 * x).sum()
            loss = y + by_grad(tape, y, x).square().sum()
            by_grad(tape, loss, x).sum().backward()
        new = torch.tensor([0.5, 1.0], device=x.device)
        same(tape.what_if({x: new})["x"].grad, 12 * new**2 + 480 * new**4)

    run(program)


def test_a_slope_from_after_the_block_leads_back_into_it(run, same):
    def program(x):
        with nt.GradientTape(persistent=True) as tape:
            y = (x**3).sum()
        same(tape.gradient(by_grad(tape, y, x), x), [6.0, 12.0])

    run(program)


@pytest.mark.parametrize("is_used", [True, False])
def test_a_slope_from_before_the_block_is_a_constant(run, is_used, same):
    def program(x):
        slope = by_grad(None, (x**3).sum(), x)
        with nt.GradientTape(persistent=True) as tape:
            scaled = x
            for _ in range(20):
                scaled = scaled * 1
            y = (scaled * (slope if is_used else 1)).sum()
        same(tape.gradient(y, x), [3.0, 12.0] if is_used else [1.0, 1.0])
        assert is_used or tape.gradient(slope, x) is None
        assert {op.name for op in tape.ops} == {"mul", "sum"}

    run(program)


def test_an_inner_tapes_slope_has_a_tangent(run, same):
    def program(x):
        with nt.ForwardAccumulator(x, torch.ones_like(x)) as forward:
            slope = by_grad(None, (x**3).sum(), x)
        same(forward.jvp(slope), [6.0, 12.0])

    run(program)


def sources_of_passes(tape):
    return [run.source for run in tape.values[0].recording.passes]


def test_a_backward_after_the_block_has_its_line(device):
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = (x * x).sum()
    line = inspect.currentframe().f_lineno + 1
    y.backward()
    (source,) = sources_of_passes(tape)
    assert (source.file, source.line) == (__file__, line)


def test_each_of_two_waiting_threads_is_told_from_the_other(accelerator):
    x, is_inside, may_go_on = torch.ones(2, requires_grad=True), threading.Event(), threading.Event()

    @x.register_hook
    def wait(_):
        is_inside.set()
        may_go_on.wait(60)

    other = threading.Thread(target=lambda: x.sum().backward())
    other.start()
    is_inside.wait(60)
    with nt.GradientTape() as tape:
        y = torch.ones(2, device=accelerator, requires_grad=True).sum()
    line = inspect.currentframe().f_lineno + 1
    y.backward()
    may_go_on.set()
    other.join()
    assert [source.line for source in sources_of_passes(tape)] == [line]


def test_a_checkpoint_under_another_devices_ops_adds_to_the_same_pass(accelerator, same):
    x = torch.tensor([1.0, 2.0], device=accelerator, requires_grad=True)
    w = torch.tensor([3.0, 4.0], device=accelerator, requires_grad=True)
    with nt.GradientTape() as tape:
        checkpoint(lambda x: x * w, x * 1, use_reentrant=True).cpu().sum().backward()
    assert len(sources_of_passes(tape)) == 1
    same(tape[w].grad, [1.0, 2.0])

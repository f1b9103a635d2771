"""A trace has the ops, shapes and dtypes of a real run, and leaves no mark."""

import copy
import functools
import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import nbtensor as nt


def meta(*shape, **options):
    return torch.empty(shape, device="meta", **options)


def outline(tape):
    forms = [[(v.shape, v.dtype, v.device) for v in op.outputs] for op in tape.ops]
    return [(step.phase, step.op.name, forms[step.op.index]) for step in tape.steps]


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -grad)


def in_place(model, x):
    y = model(x)
    y[:, 0] = 1
    y += torch.arange(3)
    return y


def with_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x).float()


PROGRAMS = {
    "plain": lambda model, x: model(x),
    "made inside": lambda model, x: model(x) * torch.randn(3) + torch.tensor([1.0, 2, 3]),
    "from NumPy": lambda model, x: model(x) * torch.from_numpy(np.ones(3)),
    "in place": in_place,
    "autocast": with_autocast,
    "custom": lambda model, x: model(x) + Reversed.apply(model[3].bias),
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant": lambda model, x: checkpoint(model[3], model[:3](x), use_reentrant=True),
    "torch.func": lambda model, x: model(x) * torch.func.grad(lambda b: (b * model[3].bias).sum())(x[0, :3]),
    "vmap": lambda model, x: torch.vmap(torch.sin)(model(x)),
}


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, momentum=None), nn.Dropout(), nn.Linear(6, 3))


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_a_trace_matches_a_real_run_and_what_if_gives_its_numbers(program, same):
    def step(model, x):
        loss = program(model, x).square().mean()
        loss.backward()

    model, x = network(), torch.randn(5, 4)
    twin = copy.deepcopy(model)
    traced = nt.trace(step, model, meta(5, 4))
    replayed = traced.what_if({"x": x})
    with nt.GradientTape() as real:
        step(twin, x)

    assert outline(traced) == outline(real) == outline(replayed)
    assert [(value.data, value.grad) for value in traced.values] == [(None, None)] * len(real.values)
    same(replayed["loss"].data, real["loss"].data)
    for name, parameter in twin.named_parameters():
        same(replayed[f"model.{name}"].grad, parameter.grad, name)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model[1].num_batches_tracked == 0


def test_inputs_are_named_after_parameters():
    @dataclass
    class Batch:
        labels: torch.Tensor

    shift = torch.ones(3)

    def f(x, pair, batch, *rest, scale, **more):
        return x * pair[0] + pair[1]["b"] + batch.labels + rest[0] * scale + more["bias"] + shift

    a = [meta(3) for _ in range(7)]
    tape = nt.trace(f, a[0], (a[1], {"b": a[2]}), Batch(a[3]), a[4], scale=a[5], bias=a[6])
    names = [value.name for value in tape.values if value.op is None]
    assert names == ["x", "pair[0]", "pair[1]['b']", "batch.labels", "rest[0]", "scale", "bias", "shift"]
    assert (tape[a[5]].name, tape[shift].name) == ("scale", "shift")


def test_a_model_goes_by_its_variable_and_its_ops_by_the_line_of_the_call():
    net = nn.Sequential(nn.Linear(4, 2), nn.ReLU())
    tape = nt.trace(net, meta(7, 4))
    assert [op.module for op in tape.ops] == ["net.0", "net.1"]
    assert [(v.name, v.kind) for v in tape.ops[0].inputs] == [
        ("input", "input"),
        ("net.0.weight", "parameter"),
        ("net.0.bias", "parameter"),
    ]
    assert tape.ops[1].source.expression == "nt.trace(net, meta(7, 4))"


@pytest.mark.parametrize("weights", ["cpu", "meta"])
@pytest.mark.parametrize("inputs", ["cpu", "meta"])
def test_meta_tensors_count_as_being_where_the_real_ones_are(weights, inputs):
    tape = nt.trace(nn.Linear(4, 2, device=weights), torch.zeros(3, 4, device=inputs))
    assert {value.device.type for value in tape.values} == {"meta" if weights == inputs == "meta" else "cpu"}


def test_modes_around_the_call_hold_for_the_trace_and_its_real_run():
    with torch.no_grad(), torch.autocast("cpu"):
        tape = nt.trace(nn.Linear(4, 2), torch.zeros(3, 4))
    for result in tape.values[-1], tape.what_if({}).values[-1]:
        assert (result.dtype, result.requires_grad) == (torch.bfloat16, False)


def test_a_training_step_changes_nothing_of_the_users(same):
    class Remembers(nn.Sequential):
        def encode(self, x):
            self.last = self(x)
            self.seen.append(self.last)
            return self.last

    model, x, total = Remembers(*network()), torch.randn(5, 4), torch.zeros(3)
    model.seen, optimizer, generator = [], torch.optim.Adam(model.parameters()), torch.Generator()
    model(x).sum().backward()
    optimizer.step()

    def step(x):
        nonlocal total
        torch.manual_seed(random.getrandbits(8) + np.random.randint(8))
        optimizer.zero_grad()
        y = model.encode(x.mul_(2) + torch.rand(4, generator=generator))
        total += y.detach().sum(0)
        y.sum().backward()
        optimizer.step()

    def world():
        moments = [tensor for state in optimizer.state.values() for tensor in state.values()]
        grads = [parameter.grad for parameter in model.parameters()]
        seeds = torch.tensor([hash(random.getstate()), np.random.get_state()[2]])
        states = torch.get_rng_state(), generator.get_state(), seeds
        return [t.clone() for t in (x, total, *model.state_dict().values(), *grads, *moments, *states)]

    before = world()
    tape = nt.trace(step, x)
    tape.what_if({})
    for now, then in zip(world(), before, strict=True):
        same(now, then)
    assert model.seen == [] and not hasattr(model, "last")
    assert "Adam.step" in {op.group.name for op in tape.ops if op.group}


def test_a_tensor_that_a_trace_left_in_a_cache_is_refused_by_a_real_run(same):
    steps = functools.cache(torch.arange)

    def scaled(x):
        return x * steps(2)

    tape = nt.trace(scaled, torch.ones(2))
    assert nt.trace(scaled, torch.ones(2)).values[-1].shape == (2,)
    for run in lambda: scaled(torch.ones(2)), lambda: tape.what_if({}):
        with pytest.raises(RuntimeError, match=r"made during nt\.trace.*cache"):
            run()
    steps.cache_clear()
    same(tape.what_if({}).values[-1].data, [0.0, 1.0])


def test_a_model_that_the_function_converts_is_put_back():
    model = nn.Linear(2, 2)
    weight = model.weight
    tape = nt.trace(lambda x: model.eval().double()(x), meta(2, dtype=torch.float64))
    assert tape.values[-1].dtype == tape.what_if({"x": 1.0}).values[-1].dtype == torch.float64
    assert model.training and model.weight is weight and weight.dtype == torch.float32


def test_a_lazy_module_is_traced_and_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(5), nn.LazyBatchNorm1d())
    assert nt.trace(model, meta(2, 7))["model.0.weight"].shape == (5, 7)
    assert model[0].has_uninitialized_params()
    assert model(torch.ones(2, 3)).shape == (2, 5) and model[0].weight.shape == (5, 3)


def test_a_tape_around_a_trace_records_none_of_it():
    x = torch.ones(2)
    with nt.GradientTape() as outer:
        inner = nt.trace(torch.sin, x)
        x.cos()
    assert [op.name for op in (*inner.ops, *outer.ops)] == ["sin", "cos"]


def test_a_model_of_seven_billion_parameters_takes_no_memory():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.qkv, self.out = nn.RMSNorm(4096), nn.Linear(4096, 3 * 4096), nn.Linear(4096, 4096)
            self.up, self.down = nn.Linear(4096, 2 * 11008), nn.Linear(11008, 4096)

        def forward(self, h, mask):
            q, k, v = self.qkv(self.norm(h)).unflatten(-1, (3, 32, 128)).permute(2, 0, 3, 1, 4)
            h = h + self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))
            return h + self.down(F.glu(self.up(h)))

    with torch.device("meta"):
        model = nn.ModuleList([nn.Embedding(32000, 4096), *(Block() for _ in range(33))])

    def logits(model, tokens, mask):
        h = model[0](tokens)
        for block in model[1:]:
            h = block(h, mask[:, None, None])
        return h @ model[0].weight.T

    tape = nt.trace(logits, model, torch.zeros(2, 2048, dtype=int), mask=torch.ones(2, 2048, dtype=bool))
    assert sum(v.shape.numel() for v in tape.values if v.kind == "parameter") > 6.8e9
    assert tape.values[-1].shape == (2, 2048, 32000)


NEEDY = {
    "branch": lambda x: x if x.sum() > 0 else -x,
    "item": lambda x: x * x.max().item(),
    "mask": lambda x: x[x > 0],
    "NumPy": lambda x: x.numpy(),
    "list": lambda x: x.tolist(),
    "format": lambda x: f"{x.sum():.2f}",
    "equal": lambda x: torch.equal(x, x + 1),
}


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("fn", NEEDY.values(), ids=NEEDY)
def test_code_that_needs_numbers_gets_an_error_with_its_line(fn, size):
    with pytest.raises(RuntimeError, match=rf"line {fn.__code__.co_firstlineno} \(`.*lambda x.*needs"):
        nt.trace(fn, torch.ones(size))


def test_a_shape_error_names_the_tensors_and_logs_nothing(capfd):
    with pytest.raises(RuntimeError) as raised:
        nt.trace(lambda x, w: x @ w, meta(3, 4), meta(5, 6))
    assert "was given x (3 × 4), w (5 × 6)" in raised.value.__notes__[0]
    assert capfd.readouterr().err == ""


def neuron(x, w):
    h = x * w
    loss = h.tanh().sum()
    loss.backward()


def test_what_if_says_which_numbers_it_lacks():
    tape = nt.trace(neuron, meta(2), meta(2, requires_grad=True))
    with pytest.raises(nt.ReplayError, match=r"device: w \(2\)\. .*'w'"):
        tape.what_if({"x": [1.0, 2.0]})
    with pytest.raises(ValueError, match="w has shape"):
        tape.what_if({"x": 1.0, "w": [1.0, 2.0, 3.0]})
    with pytest.raises(KeyError, match="Nearest names"):
        tape.what_if({"ww": 1.0})
    with pytest.raises(TypeError, match="does not fit its dtype"):
        nt.trace(lambda n: n + 1, meta(dtype=torch.int64)).what_if({"n": 1.5})


def test_what_if_takes_results_too_and_can_be_repeated(same):
    w = meta(2, requires_grad=True)
    tape = nt.trace(neuron, meta(2), w).what_if({"x": [1.0, 2.0], w: 0.5, "h": 0.0})
    same(tape[w].grad, [1.0, 2.0])
    same(tape.what_if({"x": [3.0, 4.0]})["w"].grad, [3.0, 4.0])


def test_what_if_knows_an_input_that_is_reassigned_unused_or_given_twice(same):
    def f(x, y, unused):
        x = x - y
        return x * 2

    shape = meta(2)
    same(nt.trace(f, shape, shape, shape).what_if({"x": 5, "y": 1, "unused": 0}).values[-1].data, [8.0, 8.0])


def test_what_if_takes_a_state_dict(same):
    def build():
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).eval()
        model[2].weight = model[0].weight
        return model

    real, x = build(), torch.randn(2, 3)
    with torch.device("meta"):
        tape = nt.trace(build(), torch.empty(2, 3))
    same(tape.what_if({"input": x, **real.state_dict()}).values[-1].data, real(x))


def test_a_trace_prints_explains_and_diagnoses():
    tape = nt.trace(neuron, meta(2), meta(2, requires_grad=True))
    assert "shapes and dtypes only" in str(tape)
    (term,) = tape.explain(tape["h"].op).terms
    assert (term.input.name, term.grad) == ("w", None)
    assert tape.diagnose() == []


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match=r"trace\(f, x\)"):
        nt.trace(torch.ones(2))
    with pytest.raises(TypeError, match="inputs must fit"):
        nt.trace(neuron, 1, 2, 3)

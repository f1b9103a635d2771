"""A replay gives what running the program again gives."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtensor as nt

OLD, NEW = [0.5, -1.0, 2.0, 0.0], [1.5, 0.25, -0.75, 3.0]
PROGRAMS = {}


def program(function):
    """It gets `x`, does what comes before the block, and returns the block. That returns its `locals()`."""
    PROGRAMS[function.__name__] = function
    return function


@program
def views_and_slice_assignment(x):
    def block():
        grid = torch.zeros(2, 4)
        grid[1] = x * 2
        row = grid[0]
        row += x.sin()
        grid.t()[1:].mul_(x[0])
        loss = (grid * row).sum()
        loss.backward()
        return locals()

    return block


@program
def inputs_that_share_memory(x):
    base = torch.arange(8.0)
    head, strided, twin = base[:4], base[1::2], x.detach()

    def block():
        head.mul_(x)
        loss = (strided * twin).sum() + base.square().sum()
        loss.backward()
        return locals()

    return block


@program
def an_alias_that_the_recorded_numbers_left_as_it_was(x):
    def block():
        total = torch.zeros(4)
        last = total[3:]
        total += x.detach()
        loss = (x * last).sum()
        loss.backward()
        return locals()

    return block


@program
def inputs_with_odd_strides(x):
    column, wide = torch.randn(4, 3)[:, 1], torch.randn(1, 4).expand(3, 4)

    def block():
        packed = column.contiguous().mul_(2)
        loss = (wide.reshape(-1)[:4] * x * packed * column).sum()
        loss.backward()
        return locals()

    return block


@program
def several_outputs(x):
    def block():
        values, indices = x.sort()
        low, high = values.chunk(2)
        best = (1 - x).max(0)
        loss = (low * high).sum() + best.values * x[indices[0]]
        loss.backward()
        return {**locals(), "best": best.values}

    return block


@program
def shapes_that_depend_on_the_numbers(x):
    def block():
        where = (x > 0).nonzero()
        picked = x[x > 0].log()
        loss = picked.mean() + x[where].sum()
        loss.backward()
        return locals()

    return block


@program
def flags_that_change(x):
    w = torch.randn(4, requires_grad=True)

    def block():
        with torch.no_grad():
            scale = x.abs().max()
        w.requires_grad = False
        frozen = x * w
        w.requires_grad = True
        late = (x.detach() * 2).requires_grad_()
        loss = (frozen * w * late / scale).sum()
        loss.backward()
        return locals()

    return block


@program
def random_draws(x):
    generator = torch.Generator(x.device).manual_seed(5)

    def block():
        noise = torch.normal(x.detach(), 1.0, generator=generator) + torch.randn(4, generator=generator)
        coins = torch.bernoulli(x.detach().sigmoid()) * torch.empty_like(x).uniform_()
        q = (F.dropout(x.repeat(4), 0.5) + torch.rand(16)).view(1, 1, 4, 4)
        loss = (F.scaled_dot_product_attention(q, q, q, dropout_p=0.5) * noise * coins).sum()
        loss.backward()
        return locals()

    return block


@program
def batch_norm_buffers(x):
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.ReLU(inplace=True))

    def block():
        trained = model(x.view(2, 2))
        loss = (model.eval()(x.view(2, 2)) * trained).sum()
        loss.backward()
        return {**locals(), "mean": model[1].running_mean, "weight": model[0].weight}

    return block


@program
def a_model_made_in_the_block(x):
    def block():
        model = copy.deepcopy(nn.LSTM(2, 3))
        loss = model(x.view(2, 2))[0].sum()
        loss.backward()
        return locals()

    return block


@program
def autocast(x):
    layer = nn.Linear(4, 4)

    def block():
        with torch.autocast(x.device.type, torch.bfloat16):
            h = layer(layer(x).tanh())
        loss = h.float().square().sum()
        loss.backward()
        return {**locals(), "weight": layer.weight}

    return block


@program
def custom_functions(x):
    w, calls = torch.randn(4, requires_grad=True), torch.zeros(())

    class Noisy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a):
            calls.add_(1)
            ctx.save_for_backward(a)
            return a * torch.rand_like(a) + x.sum()

        @staticmethod
        def backward(ctx, grad):
            calls.add_(1)
            return grad * ctx.saved_tensors[0] * x

    @nt.custom_gradient
    def scaled(a):
        return a * w, lambda grad, variables: (grad * w * 3, [grad * a * variables[0]])

    def block():
        with nt.override_gradient({"round": lambda grad, a: grad * a * x, "sub": lambda grad, *_: grad * 5}):
            rounded = 1 - x.round()
        loss = (Noisy.apply(x * 2) * scaled(x) * rounded).sum()
        loss.backward()
        return {"loss": loss, "w": w}

    return block


@torch.library.custom_op("what_if_tests::cube", mutates_args=())
def cube(a: torch.Tensor) -> torch.Tensor:
    return a**3


cube.register_autograd(
    lambda ctx, grad: grad * 3 * ctx.saved_tensors[0] ** 2,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@program
def library_ops_and_transforms(x):
    def block():
        cubed = cube(x)
        loss = torch.vmap(lambda a: (a * x).sum().sin())(cubed).sum()
        loss.backward()
        return locals()

    return block


@program
def torchscript(x):
    model = torch.jit.trace(
        nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(2, 2), check_trace=False
    )
    function = torch.jit.trace(torch.sin, torch.randn(2))

    def block():
        loss = (model(function(x).view(2, 2)) * x[:2]).sum()
        loss.backward()
        return {"loss": loss, "weight": next(model.parameters())}

    return block


def checkpointed(x, reentrant):
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.3), nn.Tanh())

    def block():
        h = checkpoint(model, x, use_reentrant=reentrant)
        loss = checkpoint(lambda a: model(a) * a, h, use_reentrant=reentrant).sum()
        loss.backward()
        return {"h": h, "loss": loss, "weight": model[0].weight}

    return block


PROGRAMS["a_checkpoint"] = lambda x: checkpointed(x, False)
PROGRAMS["a_reentrant_checkpoint"] = lambda x: checkpointed(x, True)


@program
def passes_with_seeds(x):
    def block():
        h = x.exp()
        y = h * x
        y.backward(torch.arange(4.0), retain_graph=True)
        (slope,) = torch.autograd.grad(y, h, x.detach() * 2, retain_graph=True)
        torch.autograd.backward([y, h], [slope, slope + 1], inputs=[x])
        total = x.grad * 1
        return locals()

    return block


@program
def gradients_as_seeds(x):
    def block():
        h = x.exp()
        cut = h.detach().requires_grad_()
        (cut**3).sum().backward()
        h.backward(cut.grad, retain_graph=True)
        torch.autograd.grad(h, x, torch.autograd.grad(cut.sin().sum(), cut))
        return {"h": h}

    return block


@program
def retained_gradients(x):
    def block():
        h = x.sin()
        h.retain_grad()
        (h * h).sum().backward()
        saliency = h.grad * h
        return locals()

    return block


@program
def manual_descent(x):
    w = torch.ones(4, requires_grad=True)

    def block():
        for turn in range(4):
            loss = ((w * x - 1) ** 2).sum()
            loss.backward()
            if turn % 2:
                w.data -= 0.1 * w.grad.data
                w.grad = None
            else:
                with torch.no_grad():
                    w.sub_(0.1 * w.grad)
                    w.grad.mul_(0.5)
        w.data = w.data * 2
        return {"loss": loss, "after": w * 1}

    return block


def optimized(x, make, set_to_none):
    model = nn.Linear(4, 2)
    optimizer = make(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()

    def block():
        for _ in range(3):
            optimizer.zero_grad(set_to_none)
            loss = model(x).square().sum()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return {"loss": loss, "after": model.weight * 1}

    return block


PROGRAMS["sgd"] = lambda x: optimized(x, lambda p: torch.optim.SGD(p, 0.1, 0.9, foreach=True), False)
PROGRAMS["adam"] = lambda x: optimized(x, lambda p: torch.optim.Adam(p, 0.1), True)
PROGRAMS["fused_adam"] = lambda x: optimized(x, lambda p: torch.optim.Adam(p, 0.1, fused=True), True)


@program
def assigned_gradients(x):
    w = torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD([w], 0.1)

    def block():
        for _ in range(2):
            (w.grad,) = torch.autograd.grad((w * x).sin().sum(), w)
            optimizer.step()
        return {"after": w * 1}

    return block


@program
def second_derivatives(x):
    def block():
        y = (x**3 * x.sin()).sum()
        (slope,) = torch.autograd.grad(y, x, create_graph=True)
        penalty = slope.square().sum()
        penalty.backward(create_graph=True)
        (curvature,) = torch.autograd.grad((x.grad * x).sum(), x)
        return {"slope": slope, "penalty": penalty, "curvature": curvature * 1}

    return block


@program
def an_inner_tape(x):
    def block():
        with nt.GradientTape(persistent=True) as inner:
            y = x * x * x
            slope = inner.gradient(y, x)
            rows = inner.jacobian(slope.sin(), x)
        loss = (slope * slope).sum() + rows.square().sum()
        loss.backward()
        return {"loss": loss}

    return block


@program
def a_result_from_before_the_block(x):
    earlier = torch.randn(4, requires_grad=True) * 2

    def block():
        earlier.mul_(x.detach())
        loss = (earlier * x).sum()
        loss.backward()
        return {"loss": loss}

    return block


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

"""Programs whose forward ops are hard to replay."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtensor as nt
from nbtensor.common.torch_versions import HAS_TORCHSCRIPT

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


def torchscript(x):
    model = torch.jit.trace(
        nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), torch.randn(2, 2), check_trace=False
    )
    function = torch.jit.trace(torch.sin, torch.randn(2), check_trace=False)

    def block():
        loss = (model(function(x).view(2, 2)) * x[:2]).sum()
        loss.backward()
        return {"loss": loss, "weight": next(model.parameters())}

    return block


if HAS_TORCHSCRIPT:
    program(torchscript)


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

"""Programs that go on to use their gradients."""

import torch
from torch import nn

import nbtensor as nt

from .programs import PROGRAMS, program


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

"""Random commands, from Python and from the viewer, to several sessions at once."""

import contextlib
import gc
import random
import threading
import weakref
from collections import Counter

import pytest
import torch
from torch import nn
from torch.optim import optimizer

import nbtensor as nt


class Trial:
    """One session over a model of its own, so that it can be held to a plain run."""

    def __init__(self, rng, tally):
        self.rng, self.tally, self.made, self.edited = rng, tally, [], False
        self.model, self.twin = (nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)) for _ in range(2))
        self.twin.load_state_dict(self.model.state_dict())
        self.session = nt.live(train, self.model, self.made, rng.random() < 0.3)
        self.widget = self.session.show() if rng.random() < 0.2 else None

    def step(self):
        self.session.step()

    def resume(self):
        self.session.resume()

    def close(self):
        self.session.close()

    def break_at(self):
        self.session.break_at(self.rng.choice(["linear", "tanh"]))

    def edit(self):
        values = self.session.tape.values
        edit = self.rng.choice([self.session.set_value, self.session.set_grad])
        with contextlib.suppress(RuntimeError, TypeError):
            edit(self.rng.choice(values[-1:] * len(values) + values or [None]), self.rng.random())
            self.tally[edit.__name__] += 1
            self.edited = True

    def click(self):
        if self.widget:
            do = self.rng.choice(["step", "step", "resume", "pause", "close"])
            request = {"do": do, "to": len(self.session.tape.steps) + 2}
            assert "error" not in self.widget._reply({"kind": "command", "request": request})

    def check(self):
        if self.session.result is not None and not self.edited:
            assert torch.equal(self.session.result, train(self.twin, [], False))
            self.tally["identical"] += 1


def train(model, made, fails):
    descent = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        out = model(torch.ones(2, 3)).view(-1).mul_(2)
        made.append(weakref.ref(out))
        out.sum().backward()
        descent.step()
    if fails:
        raise ArithmeticError
    return model[0].weight.detach()


@pytest.mark.parametrize("seed", range(4))
def test_random_commands_leave_no_thread_hook_or_tensor(seed):
    rng, tally, before = random.Random(seed), Counter(), set(threading.enumerate())
    commands = {
        Trial.step: 12,
        Trial.edit: 4,
        Trial.click: 4,
        Trial.break_at: 1,
        Trial.resume: 2,
        Trial.close: 1,
    }
    trials, remains = [None] * 3, []
    for _ in range(500):
        slot = rng.randrange(3)
        if trials[slot] is None or trials[slot].session.finished or rng.random() < 0.02:
            if trials[slot]:
                trials[slot].check()
            trials[slot] = Trial(rng, tally)
            remains.append((trials[slot].model, trials[slot].made))
        with contextlib.suppress(ArithmeticError):
            rng.choices(list(commands), list(commands.values()))[0](trials[slot])
    trials.clear()
    # A viewer's thread holds its session while it draws, and starts another to say that it was dropped.
    for _ in range(5):
        gc.collect()
        for thread in set(threading.enumerate()) - before:
            thread.join(1)

    assert all(tally[kind] for kind in ("set_value", "set_grad", "identical"))
    assert set(threading.enumerate()) <= before
    assert not any(reference() is not None for _, made in remains for reference in made)
    assert not any(parameter._backward_hooks for model, _ in remains for parameter in model.parameters())
    assert not optimizer._global_optimizer_pre_hooks and not optimizer._global_optimizer_post_hooks
    assert torch._C._len_torch_function_stack() == 0

"""The sandbox tells what a run made from what was there before, and puts back what the run changed."""

import gc
import threading

import numpy as np
import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.sandbox.new_objects import NewObjects


@pytest.mark.parametrize("between", [lambda: None, gc.collect, lambda: [[] for _ in range(5000)]])
def test_a_tensor_is_new_however_many_collections_follow(between):
    objects, callbacks, old, short_lived = NewObjects(), list(gc.callbacks), torch.ones(1), torch.ones(1)
    with objects.watching():
        assert objects.existed(short_lived)
        del short_lived
        new = [torch.from_numpy(np.ones(1)) for _ in range(300)]
        _kept = between()
        assert objects.existed(old) and not any(map(objects.existed, new))
    assert gc.isenabled() and gc.callbacks == callbacks


def test_a_write_through_numpy_reaches_a_tensor_that_the_function_made(same):
    def scaled(x):
        array = np.ones(2)
        shared = torch.from_numpy(array)
        gc.collect()
        shared.mul_(3)
        return x * float(array[0])

    same(nt.check_gradients(scaled, torch.ones(1)).jacobians["x"][0], [[3.0]])


def test_tensors_that_the_collector_has_frozen_stay_unchanged(fresh_python):
    assert fresh_python("""
        import gc, torch, nbtensor as nt
        total = torch.zeros(())
        gc.freeze()
        nt.trace(lambda x: total.add_(x), torch.ones(())).what_if({})
        nt.check_gradients(lambda x: x * total.add_(1), torch.ones(()))
        print(total.item())
    """).split() == ["0.0"]


def test_a_trace_puts_back_a_scheduler_and_a_module_that_it_never_calls():
    model, other = nn.Linear(2, 1), nn.Sequential(nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    made = []

    def step(x):
        other.eval()
        scheduler.note = "set"
        model(x).sum().backward()
        optimizer.step()
        scheduler.step()
        made.append(nn.ReLU().eval())

    nt.trace(step, torch.ones(2))
    assert other[0].training and not hasattr(scheduler, "note") and not made[0].training
    assert (optimizer.param_groups[0]["lr"], scheduler.last_epoch) == (1.0, 0)
    assert "__getattribute__" not in vars(nn.Module)


def test_a_trace_leaves_alone_what_another_thread_changes():
    other = nn.Dropout()

    def waits(x):
        thread = threading.Thread(target=lambda: other.eval())
        thread.start()
        thread.join()
        return x + 1

    nt.trace(waits, torch.ones(2))
    assert not other.training

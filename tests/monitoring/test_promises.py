"""A monitor changes nothing, and leaves nothing behind."""

import copy
import gc
import pickle
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.checkpoint import checkpoint

import nbtensor as nt

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def network():
    attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), attention, nn.Dropout(), nn.Linear(8, 2))


def autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model(x).float()


def penalty(model, x):
    y = model(x)
    return y + torch.autograd.grad(model[0](x).tanh().sum(), x, create_graph=True)[0].square().sum()


def with_transforms(model, x):
    torch.func.vmap(torch.func.grad(lambda row: model[0](row).sum()))(x[0])
    torch.autograd.functional.jacobian(model[0], x[0], vectorize=True)
    return model(x)


CALLS = {
    "plain": lambda model, x: model(x),
    "autocast": autocast,
    "checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False),
    "reentrant checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=True),
    "gradient penalty": penalty,
    "transforms": with_transforms,
}


def train(model, call=CALLS["plain"], steps=2):
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        call(model, torch.randn(3, 5, 4, requires_grad=True)).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        output = model.eval()(torch.randn(3, 5, 4))
    return output, model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_training_is_the_same_bit_for_bit(call, device):
    results = []
    for watch in nullcontext, nt.monitor:
        torch.manual_seed(0)
        model = network()
        with watch(model) as run:
            results.append(train(model, call))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    for measure in "gradient_norm", "update_ratio", "activation_std":
        assert (run.history[measure]["2.linear1"] > 0).tolist() == [True, True]


def test_a_compiled_model_builds_the_same_graphs_and_has_its_gradients_measured():
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
    torch.compiler.reset()
    torch.compile(model, backend=backend, fullgraph=True)(torch.randn(3, 4))
    torch.compiler.reset()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with nt.monitor(compiled) as run:
        compiled(torch.randn(3, 4)).sum().backward()
        compiled(torch.randn(3, 4))
    assert len(graphs) == 2
    compiled(torch.randn(3, 4))  # torch 2.16 compiles once more, since the monitor's patch has gone
    assert len(graphs) <= 3 and set(graphs) == {graphs[0]}
    expected = torch.cat([p.grad.flatten() for p in model[2].parameters()]).norm().item()
    assert run.history["gradient_norm"]["2"] == pytest.approx([expected])


def test_the_model_pickles_and_copies_inside_the_block_and_the_copy_is_not_watched():
    model = network()
    with nt.monitor(model) as run:
        train(model)
        inside = pickle.dumps(model)
        train(copy.deepcopy(model))
    assert b"nbtensor" not in inside
    torch.testing.assert_close(pickle.loads(inside).state_dict(), model.state_dict())
    assert len(run.history["step"]) == 2


def torchs_state():
    owners = nn.Module, torch.autograd, torch.amp.GradScaler
    return [dict(vars(owner)) for owner in owners], {
        **_global_optimizer_pre_hooks,
        **_global_optimizer_post_hooks,
    }


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_torch_is_restored_after_an_error_in_the_middle_of_a_pass(error):
    def fail(_):
        raise error

    model = network()
    train(model)
    before = torchs_state()
    with pytest.raises(error), nt.monitor(model) as run:
        train(model)
        model[0].weight.register_hook(fail)
        train(model)
    assert torchs_state() == before
    assert len(run.history["step"]) == 2


def test_monitors_and_tapes_overlap_in_any_order_and_do_not_see_each_other():
    model, twin = network(), network()
    with nt.GradientTape() as alone:
        train(twin, steps=1)
    before = torchs_state()
    blocks = nt.monitor(model), nt.GradientTape(), nt.monitor(model)
    first, tape, second = (block.__enter__() for block in blocks)
    train(model, steps=1)
    for block in blocks:
        block.__exit__(None, None, None)
    assert torchs_state() == before
    assert [op.name for op in tape.ops] == [op.name for op in alone.ops]
    assert first.history["dead_or_saturated"].keys() == {"0", "2.linear1"}
    np.testing.assert_equal(first.history, second.history)


def test_no_activation_is_kept_alive():
    model, outputs = network(), []
    model[2].register_forward_hook(lambda *call: outputs.append(weakref.ref(call[2])))
    gc.disable()
    try:
        with nt.monitor(model):
            model(torch.randn(3, 5, 4))
            model(torch.randn(3, 5, 4)).sum().backward()
            assert [output() for output in outputs] == [None, None]
    finally:
        gc.enable()


def test_the_host_waits_for_the_device_no_more_often_with_more_layers(monkeypatch):
    waits = []
    for name in "item", "tolist", "cpu", "numpy", "__float__", "__bool__":
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda x, read=original: waits[-1].append(1) or read(x))
    for depth in 2, 20:
        model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(2, 2), nn.ReLU())))
        waits.append([])
        with nt.monitor(model):
            model(torch.ones(3, 2)).sum().backward()
            torch.optim.SGD(model.parameters()).step()
    assert 0 < len(waits[0]) == len(waits[1])


def test_it_needs_neither_ipython_nor_matplotlib(fresh_python):
    printed = fresh_python(
        """
        import sys
        sys.modules.update(IPython=None, ipywidgets=None, matplotlib=None)
        import torch, nbtensor as nt
        model = torch.nn.Linear(2, 1)
        with nt.monitor(model) as run:
            model(torch.ones(2)).backward()
        print(run)
        """
    )
    assert printed == "<Run of 1 step>\n"

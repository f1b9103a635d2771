"""The five promises: plain torch, nothing changed, the truth, the user's words, and no network."""

import random
import sys
from contextlib import ExitStack, nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack

import nbtensor as nt


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(inplace=True))
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.head = nn.Linear(4, 3)

    def forward(self, signal):
        tokens = self.stem(signal).mT
        return self.head(self.encoder(tokens).mean(1))


def train():
    torch.manual_seed(0)
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        signal, labels = torch.randn(5, 2, 6), torch.randint(3, (5,))
        loss = F.cross_entropy(model(signal), labels)
        loss.backward()
        optimizer.step()
    return model, loss


def test_a_block_works_on_torchs_own_classes():
    with nt.GradientTape() as tape:
        model, loss = train()
        assert type(loss) is type(model.head.weight.grad) is torch.Tensor
        assert {type(parameter) for parameter in model.parameters()} == {nn.Parameter}
        assert type(loss.grad_fn).__name__ == "NllLossBackward0"
    assert {type(value.data) for value in tape.values if not value.uninitialised} == {torch.Tensor}


def test_training_is_the_same_bit_for_bit(device, same):
    def outcome():
        model, loss = train()
        return [loss, *model.state_dict().values(), *(p.grad for p in model.parameters()), torch.rand(3)]

    with nt.GradientTape():
        taped = outcome()
    for actual, expected in zip(taped, outcome(), strict=True):
        same(actual, expected)


def test_recording_and_reading_draw_no_random_numbers():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    x, before = torch.ones(9, requires_grad=True), states()
    with nt.GradientTape() as tape:
        (x * x).sum().backward()
    assert str(tape)
    assert states() == before


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda x: x.sum(),
        lambda x: (x.mT * 2).sum(),
        lambda x: (x[..., ::2] ** 2).sum(),
        lambda x: F.conv2d(x, x).sum(),
    ],
)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_gradients_keep_their_strides(loss_of, layout, device):
    def strides():
        x = torch.ones(2, 3, 1, 4).to(memory_format=layout).requires_grad_()
        loss_of(x).backward()
        return x.grad.stride(), torch.autograd.grad(loss_of(x), x)[0].stride()

    with nt.GradientTape():
        taped = strides()
    assert taped == strides()


def everything_in_torch():
    """Each attribute of torch's modules and of the classes in them."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    found = {(id(module), name): item for module in modules for name, item in list(vars(module).items())}
    classes = {id(item): item for item in found.values() if issubclass(type(item), type)}
    found |= {(key, name): item for key, cls in classes.items() for name, item in vars(cls).items()}
    return {key: item for key, item in found.items() if callable(item) or type(item) in DESCRIPTORS}


DESCRIPTORS = (classmethod, staticmethod, property)


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
def test_torch_is_unpatched_after_the_block(ending):
    train()
    before = everything_in_torch()
    with pytest.raises(ending) if ending else nullcontext(), nt.GradientTape(), nt.GradientTape():
        train()
        if ending:
            raise ending
    after = everything_in_torch()
    owners = {owner for owner, _ in before}
    changed = [key for key in before | after if key[0] in owners and before.get(key) is not after.get(key)]
    assert [name for _, name in changed] == []
    assert _get_current_function_mode_stack() == []


def test_no_code_of_ours_runs_after_the_block():
    model, x, files = nn.Linear(2, 2), torch.ones(2), set()
    with nt.GradientTape() as tape:
        model(x).sum().backward()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_globals.get("__name__", "")))
    try:
        model(x).sum().backward()
    finally:
        sys.setprofile(None)
    assert tape.ops
    assert "torch.nn.modules.linear" in files
    assert [name for name in files if name.startswith("nbtensor")] == []


def test_nothing_waits_for_the_device_at_each_op():
    def reads(turns):
        x, layer = torch.ones(2), nn.Linear(2, 2)
        with torch.profiler.profile() as profile, nt.GradientTape():
            for _ in range(turns):
                x = layer(x).relu_() + x
            x.sum().backward()
        waiting = (
            "aten::item",
            "aten::_local_scalar_dense",
            "aten::equal",
            "aten::nonzero",
            "aten::_to_copy",
        )
        return sum(event.name in waiting for event in profile.events())

    assert reads(20) == reads(2)


@pytest.mark.parametrize("max_bytes", [2**30, 0])
@pytest.mark.parametrize("tapes", [1, 2])
def test_a_training_loop_never_waits_for_the_device(accelerator, never_waits, tapes, max_bytes):
    with accelerator:
        model, signal, labels = Classifier(), torch.randn(200, 2, 6), torch.randint(3, (200,))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    with never_waits(), ExitStack() as blocks:
        tape, *_ = (blocks.enter_context(nt.GradientTape(max_bytes=max_bytes)) for _ in range(tapes))
        for step in range(3):
            optimizer.zero_grad(set_to_none=step != 1)
            for _ in range(2):
                F.cross_entropy(model(signal), labels).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
    assert "6 backward passes" in repr(tape)
    assert all(value.data.device == value.device for value in tape.values if value.data is not None)


def test_a_wait_for_the_device_is_noticed(accelerator, never_waits):
    with pytest.raises(RuntimeError, match="synchroniz"), never_waits():
        torch.ones(1, device=accelerator).item()


def test_a_gradient_is_the_engines_even_where_calculus_disagrees(device, same):
    class Wrong(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 7)

    x = torch.tensor(1.0, requires_grad=True)
    with nt.GradientTape() as tape:
        Wrong.apply(x).backward()
    same(tape[x].grad, 7.0)


def test_a_value_is_what_the_tensor_held_at_that_step(device, same, audit):
    held = []
    with (
        nt.GradientTape() as tape,
        torch.nn.modules.module.register_module_forward_hook(
            lambda module, args, output: (
                held.append((output, output.tolist())) if isinstance(module, nn.BatchNorm1d) else None
            )
        ),
    ):
        model, _ = train()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_(), parameter.grad.zero_()
    normalised = [op.outputs[0] for op in tape.ops if op.name == "batch_norm"]
    for value, (tensor, numbers) in zip(normalised, held, strict=True):
        assert value.data.tolist() == numbers != tensor.tolist()
    same(tape[model.head.weight].grad, train()[0].head.weight.grad)
    audit(tape)


def test_a_tape_speaks_in_the_users_words():
    with nt.GradientTape() as tape:
        train()
    assert tape["loss"].op.name == "cross_entropy"
    assert [value.name for value in tape["loss"].op.inputs][1:] == ["labels"]
    assert tape["tokens"].op.module == "model"
    assert tape["model.stem.0.weight"].contributions[0].op.module == "model.stem.0"
    assert not any("Backward" in item.name for item in tape.ops + tape.values)


def test_recording_needs_no_network_no_other_program_and_no_jupyter(fresh_python):
    printed = fresh_python("""
        import sys
        sys.modules.update(dict.fromkeys(["IPython", "ipywidgets", "anywidget", "matplotlib", "traitlets"]))
        import torch

        reached = []
        outward = ("socket.", "urllib.", "subprocess.", "os.system", "os.exec", "os.posix_spawn")
        sys.addaudithook(lambda event, _: event.startswith(outward) and reached.append(event))
        import nbtensor as nt

        x = torch.tensor(3.0, requires_grad=True)
        with nt.GradientTape() as tape:
            square = x * x
            square.backward()
        print("square" in str(tape), tape[x].grad.item(), reached)
    """)
    assert printed == "True 6.0 []\n"

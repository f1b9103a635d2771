"""On a torch newer than those tested, a patch that has no effect stops only what depends on it."""

import gc
import random
import re
import tomllib
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import nbtensor as nt
from nbtensor.autodiff import recomputation
from nbtensor.capture import patches as capture_patches
from nbtensor.common import torch_versions
from nbtensor.common.proofs import Proof
from nbtensor.monitoring import patches as monitoring_patches

PATCHES = (capture_patches._patches, monitoring_patches._patches, recomputation._patches)
PROOFS = [item for item in gc.get_objects() if type(item) is Proof]


@pytest.fixture(autouse=True)
def _untested(monkeypatch):
    monkeypatch.setattr(torch_versions, "IS_TESTED", False)
    for proof in PROOFS:
        monkeypatch.setattr(proof, "result", None)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, upstream):
        return -upstream


class Double(Reverse):
    @staticmethod
    def forward(ctx, x):
        return x * 2


reverse, double = Reverse.apply, Double.apply


def leaf():
    return torch.ones(2, requires_grad=True)


def recording(program):
    def use():
        with nt.GradientTape() as tape:
            program(leaf())
        assert tape.ops

    return use


def overriding(reentrant):
    def use():
        x = leaf()
        with nt.override_gradient({"round": lambda upstream: upstream}):
            y = checkpoint(lambda v: v.round().sin(), x, use_reentrant=reentrant)
        y.sum().backward()
        assert torch.equal(x.grad, torch.ones(2).cos())

    return use


def tracing(run):
    def use():
        model = nn.BatchNorm1d(2)
        x = torch.tensor([[1.0, 2.0], [3.0, 5.0]], requires_grad=True)
        try:
            nt.trace(lambda model, x: run(model, x).square().sum().backward(), model, x).what_if({"x": x})
        finally:
            assert model.num_batches_tracked == 0 and model.weight.grad is None

    return use


def own_gradient():
    runs, x = torch.zeros(()), leaf()
    with nt.GradientTape() as tape:
        y = checkpoint(lambda v: (runs.add_(1) + v).sin(), x, use_reentrant=False).sum()
    try:
        tape.gradient(y, x)
    finally:
        assert runs == 1


def monitoring(scaled):
    def use():
        model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu")
        optimizer = torch.optim.SGD(model.parameters())
        with nt.monitor(model):
            loss = model(torch.ones(2)).sum()
            (scaler.scale(loss) if scaled else loss).backward()
            scaler.step(optimizer) if scaled else optimizer.step()

    return use


USES = {
    "ops": recording(lambda x: x.sin().sum().backward()),
    "module": recording(nn.Tanh()),
    "function": recording(double),
    "function that calls nothing": recording(lambda x: reverse(x).sum()),
    "vmap": recording(torch.func.vmap(torch.sin)),
    "grad": recording(torch.func.grad(torch.sum)),
    "grad_and_value": recording(torch.func.grad_and_value(torch.sum)),
    "vjp": recording(lambda x: torch.func.vjp(torch.sin, x)),
    "jvp": recording(lambda x: torch.func.jvp(torch.sin, (x,), (x,))),
    "checkpoint": recording(lambda x: checkpoint(torch.sin, x, use_reentrant=False).sum().backward()),
    "override in checkpoint": overriding(reentrant=False),
    "override in reentrant": overriding(reentrant=True),
    "trace": tracing(lambda model, x: model(x)),
    "trace of checkpoint": tracing(lambda model, x: checkpoint(model, x, use_reentrant=False)),
    "own gradient": own_gradient,
    "monitor": monitoring(scaled=False),
    "monitor with scaler": monitoring(scaled=True),
}
TRACES, MONITORS = {"trace", "trace of checkpoint"}, {"monitor", "monitor with scaler"}
FUNCTIONS = {"function", "function that calls nothing"}

#: For the name of each patched attribute, the uses that are refused without it.
REFUSED = {
    "_call_impl": {"module"} | TRACES,
    "function" if torch_versions.FUNCTION_APPLY_IS_C else "apply": FUNCTIONS,
    "__new__": TRACES,
    "__call__": TRACES,
    "swap_tensors": set(),
    "forward": {"override in reentrant"},
    torch_versions.CHECKPOINT_GENERATOR: {"override in checkpoint", "trace of checkpoint"},
    "vmap_impl": {"vmap"},
    "grad_impl": set(),  # it calls `grad_and_value_impl`, so it is still one op
    "grad_and_value_impl": {"grad_and_value"},
    "_vjp_with_argnums": {"vjp"},
    "_jvp_with_argnums": {"jvp"},
    "_recomputation_hook": {"own gradient"},
    "_compiled_call_impl": MONITORS,
    "_engine_run_backward": MONITORS,
    "scale": {"monitor with scaler"},
    "update": {"monitor with scaler"},
}
WARNED = {"__new__", "__call__", "swap_tensors"}
# `__get__` only serves "function", and "backward" only an old torch. The compiler's have their own test.
EACH_PATCH = [
    pytest.param(patches, patch, id=patch[1])
    for patches in PATCHES
    for patch in patches._patches
    if patch[1] not in ("__get__", "backward", "__init__")
    and (torch_versions.HAS_TORCHSCRIPT or patch[0] is not torch._C.ScriptMethod)
]


def refused_uses():
    refused = set()
    for name, use in USES.items():
        try:
            use()
        except RuntimeError as error:
            assert f"on torch {torch.__version__}" in str(error) and "pip install" in str(error), name
            refused.add(name)
    return refused


@pytest.mark.parametrize(
    "version, tested",
    [
        ("2.10.0", True),
        ("2.16.3+cu132", True),
        ("2.16.0.dev20261101", False),
        ("2.100.0", False),
        ("3.0.0", False),
    ],
)
def test_only_releases_up_to_the_newest_count_as_tested(version, tested):
    assert torch_versions.is_tested(version) == tested


def test_the_declared_versions_are_those_that_make_tests():
    root = Path(__file__).parents[1]
    tested = dict(re.findall(r"^(\w+)_TORCH := (\d+\.\d+)", (root / "Makefile").read_text("utf-8"), re.M))
    project = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))["project"]
    assert f"torch>={tested['OLDEST']}" in project["dependencies"]
    assert tested["NEWEST"] == "{}.{}".format(*torch_versions.NEWEST_TESTED)


def test_nothing_is_refused_while_every_patch_takes_effect():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The tape may be incomplete")
        assert refused_uses() == set()
        recording(torch.compile(lambda x: x.sin(), backend="eager"))()


@pytest.mark.parametrize("patches, patch", EACH_PATCH)
def test_without_a_patch_only_what_needs_it_is_refused(patches, patch, monkeypatch, recwarn):
    monkeypatch.setattr(patches, "_patches", [other for other in patches._patches if other is not patch])
    assert refused_uses() == REFUSED[patch[1]]
    assert any("may be incomplete" in str(warning.message) for warning in recwarn) == (patch[1] in WARNED)


def test_compiled_code_is_refused_if_the_compiler_stays_on(monkeypatch):
    monkeypatch.setattr(capture_patches, "_force_eager", lambda: None)
    compiled = torch.compile(lambda x: x.sin(), backend="eager")
    try:
        with pytest.raises(RuntimeError, match="cannot record a function under `torch"):
            recording(compiled)()
    finally:
        torch.compiler.reset()
    USES["ops"]()


def test_proofs_leave_no_trace_and_ignore_the_callers_state():
    model = nn.Linear(2, 1)
    with nt.monitor(model) as run, nt.GradientTape() as tape, torch.inference_mode(), torch.device("meta"):
        states = torch.get_rng_state(), random.getstate()
        failed = [proof.task for proof in PROOFS if not proof.holds()]
    assert failed == []
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    assert not tape.ops and repr(run) == "<Run of 0 steps>"


def test_a_plain_program_does_not_wait_for_the_compiler_to_be_imported(fresh_python):
    printed = fresh_python("""
        import sys, torch
        torch.__version__ = "3.0.0"
        import nbtensor as nt
        from nbtensor.common import torch_versions

        x = torch.ones(2, requires_grad=True)
        with nt.GradientTape() as tape:
            y = torch.nn.Tanh()(x).sum()
        tape.gradient(y, x)
        print(torch_versions.IS_TESTED, "torch._dynamo" in sys.modules)
    """)
    assert printed.split() == ["False", "False"]

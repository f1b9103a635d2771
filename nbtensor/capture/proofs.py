"""A proof for each patch in `patches.py`, and how to tell without the patch that a program needs it."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.utils.checkpoint import checkpoint

from nbtensor.capture.engine import this_thread
from nbtensor.capture.functions import Function, describe
from nbtensor.capture.patches import CheckpointSafeMode, Observer
from nbtensor.common import torch_versions
from nbtensor.common.nests import leaves
from nbtensor.common.proofs import Proof, is_in_checkpoint, refusal, running_code
from nbtensor.common.torch_state import torch_function_off
from nbtensor.names.frames import user_depth


class _Probe(CheckpointSafeMode, Observer):
    """Lists the calls that reach it."""

    def __init__(self) -> None:
        self.seen: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.append(describe(func).name)
        return func(*args, **(kwargs or {}))

    def on_module(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        self.seen.append("a module")
        return run()

    def on_opaque(self, function: Function, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        self.seen.append(f"one op {function.name}")
        return run()

    def on_swap(self, tensor: Tensor) -> None:
        self.seen.append("a swap")


def _sees(call: str, program: Callable[[Tensor], object]) -> bool:
    x = torch.ones(1)
    with _Probe() as probe:
        program(x)
    return call in probe.seen


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x


def _sees_scripts() -> bool:
    function = torch.jit.CompilationUnit("def same(x):\n    return x\n").same
    return _sees("one op same", function) and (
        not torch_versions.HAS_TORCHSCRIPT or _sees("one op forward", torch.jit.script(nn.Identity()))
    )


def _sees_transforms() -> bool:
    func, total = torch.func, torch.sum
    return (
        _sees("one op vmap", func.vmap(total))
        and _sees("one op grad", func.grad(total))
        and _sees("one op grad_and_value", func.grad_and_value(total))
        and _sees("one op vjp", lambda x: func.vjp(total, x))
        and _sees("one op jvp", lambda x: func.jvp(total, (x,), (x,)))
    )


def _sees_second_run(reentrant: bool) -> bool:
    this_thread.muted = True
    x = torch.ones((), requires_grad=True)
    with _Probe() as probe:
        y = checkpoint(torch.sin, x, use_reentrant=reentrant, preserve_rng_state=False)
    y.backward()
    return probe.seen.count("sin") == 2


_MODULES = Proof("record a call of an `nn.Module`", partial(_sees, "a module", lambda x: nn.Identity()(x)))
# This `apply` is an alias from before the patch, as a user's may be.
_FUNCTIONS = Proof("record an `autograd.Function`", partial(_sees, "one op _Identity", _Identity.apply))
_TRANSFORMS = Proof("record a `torch.func` transform", _sees_transforms)
_CHECKPOINTS = {
    reentrant: Proof(
        f"trace, replay or override gradients in a checkpoint with use_reentrant={reentrant}",
        partial(_sees_second_run, reentrant),
    )
    for reentrant in (False, True)
}

# A mode hears nothing of these calls, so it cannot tell whether the program makes them.
_PARAMETERS = Proof("see a call of `nn.Parameter`", partial(_sees, "one op Parameter", nn.Parameter))
_SCRIPTS = Proof("see a call of TorchScript", _sees_scripts)
_SWAPS = Proof(
    "see a call of `torch.utils.swap_tensors`",
    partial(_sees, "a swap", lambda x: torch.utils.swap_tensors(x, x.clone())),
)


def check_recorded_call(args: Any, kwargs: dict[str, Any]) -> None:
    """Raise if this torch call is a part of something that the recorder has not been told of."""
    if torch_versions.IS_TESTED:
        return
    if get_eval_frame_callback():  # the compiler is on, which shows directly that the patches have failed
        raise RuntimeError(refusal("record a function under `torch.compile`"))
    _MODULES.require_if(_is_in_module_call)
    _FUNCTIONS.require_if(lambda: _is_in_custom_forward() or _has_custom_result((args, kwargs)))
    _TRANSFORMS.require_if(torch._C._are_functorch_transforms_active)


def check_second_run() -> None:
    """Raise if a checkpoint would run this torch call again without its `CheckpointSafeMode`."""
    if not torch_versions.IS_TESTED:
        for reentrant, proof in _CHECKPOINTS.items():
            proof.require_if(partial(is_in_checkpoint, reentrant=reentrant))


def check_substitution() -> None:
    """Raise if code could reach the user's own tensors, unseen by a mode that gives torch substitutes."""
    _PARAMETERS.require()
    _SCRIPTS.require()


def warn_of_unseen_calls() -> None:
    for proof in _PARAMETERS, _SCRIPTS, _SWAPS:
        if not proof.holds():
            warnings.warn(f"The tape may be incomplete. {refusal(proof.task)}", stacklevel=user_depth())


def _is_in_module_call() -> bool:
    return any("call" in code.co_name for code in running_code(nn.modules.module.__file__))


def _is_in_custom_forward() -> bool:
    """Torch turns forward mode off there, and otherwise only for inference."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _has_custom_result(nest: Any) -> bool:
    """This finds a `forward` that calls nothing, such as that of a gradient reversal."""
    with torch_function_off():
        return any(isinstance(tensor.grad_fn, torch._C._FunctionBase) for tensor in leaves(nest, Tensor))

"""The function mode that gives torch's own ops another backward."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.overrides import get_ignored_functions, get_testing_overrides

from nbtensor.autodiff.returned_gradients import match_gradients
from nbtensor.capture import (
    CheckpointSafeMode,
    Function,
    Observer,
    as_one_op,
    check_second_run,
    describe,
    push_mode,
    replace_mode,
)
from nbtensor.common.elements import is_inexact
from nbtensor.common.nests import leaves, map_leaves
from nbtensor.common.torch_state import is_transforming, torch_function_off

Rule = Callable[..., Any]


@cache
def op_names() -> frozenset[str]:
    functions = (*get_testing_overrides(), *get_ignored_functions(), *vars(torch._C._nn).values())
    described = [describe.__wrapped__(func) for func in functions if inspect.isroutine(func)]
    return frozenset(function.name for function in described if function.role == "op")


class Overrides(CheckpointSafeMode, Observer):
    def __init__(self, rules: Mapping[str, Rule]) -> None:
        self._rules = dict(rules)
        #: Tells a tape that it may hand this mode the parts of multi-head attention, in place of the whole.
        self.passive = "multi_head_attention_forward" not in rules

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        function, kwargs = describe(func), kwargs or {}
        rule = self._rule_for(function.name)
        if rule is not None:
            check_second_run()
        if rule is not None and function.role == "op" and torch.is_grad_enabled():
            with torch_function_off():
                needed = _requires_grad((args, kwargs))
            if needed and is_transforming():
                raise _out_of_reach(function.name, "a torch.func transform, such as vmap")
            if needed:
                return _overridden(function, rule, args, kwargs)
        if function.record_inside and set(types) <= {Tensor, nn.Parameter}:
            try:
                push_mode(self)
                return torch.overrides.redispatch_function(func, types, args, kwargs)
            finally:
                replace_mode(self, None)
        return func(*args, **kwargs)

    def on_module(self, module: nn.Module, run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        return run()

    def on_swap(self, tensor: Tensor) -> None:
        """There is nothing to do, since this mode holds no tensor."""

    def on_opaque(self, function: Function, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        result, script = run(), cast(Any, function.call)
        with torch_function_off():
            graph = str(script.inlined_graph) if function.is_torchscript and _requires_grad(result) else ""
        for name in re.findall(r"aten::(\w+)", graph):
            if self._rule_for(name):
                raise _out_of_reach(name, "TorchScript")
        return result

    def _rule_for(self, name: str) -> Rule | None:
        return self._rules.get(name) or self._rules.get(name.removesuffix("_"))


def _requires_grad(nest: Any) -> bool:
    for tensor in leaves(nest, Tensor):
        while not tensor.requires_grad and _functorch.is_functorch_wrapped_tensor(tensor):
            tensor = _functorch.get_unwrapped(tensor)  # under `vmap`, only this one says so
        if tensor.requires_grad:
            return True
    return False


def _out_of_reach(name: str, place: str) -> RuntimeError:
    return RuntimeError(
        f"override_gradient cannot replace the backward of {name} inside {place}. "
        "Call the plain function or module, or move this call out of the block."
    )


def _overridden(function: Function, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    recorded = replace(function, call=partial(_replay, function, rule))
    return as_one_op(recorded, args, kwargs, partial(_run, function, rule, args, kwargs))


def _replay(function: Function, rule: Rule, /, *args: Any, **kwargs: Any) -> Any:
    """A tape gives the operands of `1 - x` in the order written, and torch swaps them."""
    return _overridden(function, rule, args[::-1] if function.reflected else args, kwargs)


def _run(function: Function, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    args = args[::-1] if function.reflected else args
    in_place = (function.name.endswith("_") or kwargs.get("inplace") is True) and bool(args)
    # An enclosing override must not see this call again.
    with torch_function_off():
        # The rule is given the input as it was, so the op writes to a copy.
        given = (args[0].clone(), *args[1:]) if in_place else args
        call = _OverriddenCall(function, rule, (given, kwargs), in_place)
        outputs = iter(_Overridden.apply(call, *leaves((given, kwargs), Tensor)))
        result = map_leaves(call.result, _Slot, lambda _: next(outputs))
        return args[0].copy_(result) if in_place else result


class _Slot:
    """Marks a tensor's place in a nest. Holding the tensor would keep it alive after its backward."""


class _OverriddenCall:
    def __init__(self, function: Function, rule: Rule, arguments: Any, in_place: bool) -> None:
        self._function, self._rule, self._in_place = function, rule, in_place
        self._arguments = map_leaves(arguments, Tensor, lambda _: _Slot())
        #: Runs the op again with its rule. A tape inside the override's block is handed the op without it.
        self.replay = partial(_replay, function, rule)
        self._differentiable: list[bool] = []
        self.result: Any = None

    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        assert self._function.call is not None
        args, kwargs = self._filled((tensors[0].clone(), *tensors[1:]) if self._in_place else tensors)
        result = self._function.call(*args, **kwargs)
        self.result, outputs = map_leaves(result, Tensor, lambda _: _Slot()), leaves(result, Tensor)
        self._differentiable = [is_inexact(output.dtype) for output in outputs]
        return tuple(outputs)

    def backward(self, tensors: tuple[Tensor, ...], grads: tuple[Tensor, ...]) -> list[Tensor | None]:
        upstream = tuple(compress(grads, self._differentiable))
        args, kwargs = self._filled(tensors)
        returned = _call_with_what_it_takes(
            self._rule, (upstream[0] if len(upstream) == 1 else upstream, *args), kwargs
        )
        if not isinstance(returned, tuple | list) and sum(tensor.requires_grad for tensor in tensors) == 1:
            returned = [returned if tensor.requires_grad else None for tensor in tensors]
        return match_gradients(f"The rule for {self._function.name}", returned, (*args, *kwargs.values()))

    def _filled(self, tensors: tuple[Tensor, ...]) -> Any:
        rest = iter(tensors)
        return map_leaves(self._arguments, _Slot, lambda _: next(rest))


def _call_with_what_it_takes(rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Torch's functions pass defaults on by keyword, as `relu` does `inplace`. A rule need not take them."""
    try:
        parameters = list(inspect.signature(rule).parameters.values())
    except ValueError:  # a built-in function
        return rule(*args)
    kinds = {parameter.kind for parameter in parameters}
    positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names = {parameter.name for parameter in parameters[len(args) :]}
    named = {
        key: item for key, item in kwargs.items() if key in names or inspect.Parameter.VAR_KEYWORD in kinds
    }
    missing = [p.name for p in positional[len(args) :] if p.name not in named and p.default is p.empty]
    named |= zip(missing, (item for key, item in kwargs.items() if key not in names), strict=False)
    return rule(*(args if inspect.Parameter.VAR_POSITIONAL in kinds else args[: len(positional)]), **named)


class _Overridden(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _OverriddenCall, *tensors: Tensor) -> Any:
        ctx.overriding_rule = call  # the recorder looks for this name, to mark the op as overridden
        ctx.save_for_backward(*tensors)
        return call.forward(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, *ctx.overriding_rule.backward(ctx.saved_tensors, grads)

"""The one table of chain rules, and the decorators that add to it."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, TypeVar

from torch import Tensor

from nbtensor.explain.explanation import Picture
from nbtensor.recording import Op
from nbtensor.recording.op_facts import base_name

Function = TypeVar("Function", bound=Callable[..., Any])

#: A function that returns a mask of the elements where the op has no slope, and what torch chooses there.
Kink = tuple[Callable[..., Any], str]

#: Parameters that a rule may ask for besides the op's own arguments.
SUPPLIED = {"y", "outputs", "grad", "grads", "nth", "op"}


@dataclass(frozen=True)
class Worked:
    """What a rule returns if the way its result is shown depends on the call."""

    value: Tensor | float
    #: Further placeholders, by name.
    facts: dict[str, Any] = field(default_factory=dict)
    #: These three replace the decorator's.
    latex: str = ""
    text: str = ""
    where: tuple[str, ...] = ()
    #: The panels and signs to draw before "=" and the result.
    picture: Picture = ()
    #: For a slope: the input's axes that the op reduced, along which the gradient from above is repeated.
    reduced: tuple[int, ...] = ()
    #: For a slope: the count of a mean, by which it is still to be divided.
    averaged: float = 1
    #: The size of any large terms that cancel in `value`. The check against torch allows for their rounding.
    cancelling: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Rule:
    """The derivative of some ops by their argument `wrt`: its formula, words and arithmetic.

    The function of a "slope" rule returns the local slope, that of a "gate" a mask of where the
    gradient passes, and that of a "product" the whole vector-Jacobian product.
    """

    names: tuple[str, ...]
    form: Literal["slope", "gate", "product"]
    function: Callable[..., Any]
    wrt: str
    latex: str
    text: str
    where: tuple[str, ...] = ()
    kink: Kink | None = None
    #: Whether a result depends on an element even where its slope is 0, as with `relu` but not `where`.
    structural: bool = True

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def call_signature(self) -> inspect.Signature:
        """The parameters that stand for the op's own arguments."""
        return inspect.Signature([p for p in self.signature.parameters.values() if p.name not in SUPPLIED])

    @cached_property
    def kink_signature(self) -> inspect.Signature:
        return inspect.signature(self.kink[0]) if self.kink else inspect.Signature()

    @property
    def built_in(self) -> bool:
        return self.function.__module__.startswith("nbtensor.")


RULES: defaultdict[str, list[Rule]] = defaultdict(list)


def elementwise(
    names: str, *, latex: str, text: str, wrt: str = "", kink: Kink | None = None
) -> Callable[[Function], Function]:
    """Register a function that returns an op's local slope, by which the gradient from above is multiplied.

        @elementwise("tanh", latex=r"1 - {y}^2", text="the slope of tanh at {x}")
        def tanh(x, y):
            return 1 - y**2

    `names` are op names, separated by spaces. The function's parameters take the op's arguments in
    order, except that `y` is its result. `wrt` names the parameter to differentiate by, if not the
    first. In `latex` and `text`, a parameter in braces becomes the user's name for it. Broadcasting,
    complex conjugates and in-place forms are handled for you. Return None to decline a call.
    """
    return _registrar(names, "slope", wrt, latex=latex, text=text, kink=kink)


def gate(
    names: str, *, latex: str, text: str, wrt: str = "", kink: Kink | None = None, structural: bool = True
) -> Callable[[Function], Function]:
    """Register a function that returns where the gradient passes. Elsewhere, even a NaN is stopped."""
    return _registrar(names, "gate", wrt, latex=latex, text=text, kink=kink, structural=structural)


def chain_rule(
    names: str,
    *,
    latex: str = "",
    text: str = "",
    wrt: str = "",
    where: tuple[str, ...] = (),
    kink: Kink | None = None,
    structural: bool = True,
) -> Callable[[Function], Function]:
    r"""Register a function that returns what an op passes back, given `grad`, the gradient from above.

        @chain_rule("trace", latex=r"{grad} \cdot I", text="{grad} goes to the diagonal of {x}")
        def trace(grad, x):
            return grad * torch.eye(*x.shape)

    `latex` is the whole right side, `where` defines its other symbols, and `text` is a sentence
    without its full stop. The rest is as for `elementwise`.
    """
    return _registrar(
        names, "product", wrt, latex=latex, text=text, where=where, kink=kink, structural=structural
    )


def family(
    names: str,
    describe: Callable[..., Any],
    derivatives: dict[str, Callable[..., Worked]],
    structural: bool = True,
) -> None:
    """Register the rules of an op with many arguments, whose derivatives all need the same preparation.

    `describe` takes the op's arguments and returns that, or None to decline. Each derivative, listed
    under its argument's name, takes `grad` or `grads` and then the description.
    """
    described = inspect.signature(describe)

    def register(wrt: str, derivative: Callable[..., Worked]) -> None:
        def rule(above: Any, *args: Any, **kwargs: Any) -> Worked | None:
            description = describe(*args, **kwargs)
            return None if description is None else derivative(above, description)

        first = next(iter(inspect.signature(derivative).parameters.values()))
        rule.__dict__["__signature__"] = inspect.Signature([first, *described.parameters.values()])
        chain_rule(names, wrt=wrt, structural=structural)(rule)

    for wrt, derivative in derivatives.items():
        register(wrt, derivative)


def _registrar(
    names: str, form: Literal["slope", "gate", "product"], wrt: str, **details: Any
) -> Callable[[Function], Function]:
    if not isinstance(names, str) or not names.split():
        raise TypeError(f"names must be op names separated by spaces, such as 'tanh', not {names!r}")

    def register(function: Function) -> Function:
        own = [name for name in inspect.signature(function).parameters if name not in SUPPLIED]
        if not own or (wrt and wrt not in own):
            raise ValueError(
                f"The rule for {names} needs a parameter for the argument to differentiate by"
                f"{f', wrt={wrt!r}' if wrt else ''}. It has {own}; {sorted(SUPPLIED)} are reserved."
            )
        rule = Rule(tuple(names.split()), form, function, wrt or own[0], **details)
        for name in rule.names:
            # Running a notebook cell again replaces the rule that it registered before.
            RULES[name] = [rule, *(old for old in RULES[name] if not _replaces(rule, old))]
        return function

    return register


def _replaces(new: Rule, old: Rule) -> bool:
    return not old.built_in and (old.function.__qualname__, old.wrt) == (new.function.__qualname__, new.wrt)


def rules_for(op: Op) -> list[Rule]:
    """The rules that may describe `op`, newest first. A custom op called "tanh" need not be tanh."""
    if op.overridden:
        return []
    if op.kind == "torch":
        return RULES.get(op.name) or RULES.get(base_name(op), [])
    return [rule for rule in RULES.get(op.name, []) if not rule.built_in and op.kind != "derivative"]

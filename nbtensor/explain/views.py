"""Writes to a view, which autograd treats as writes to the whole tensor that it is a view of."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from nbtensor.explain.arguments import given
from nbtensor.explain.evaluation import Declined, evaluate, uses
from nbtensor.explain.explanation import Panel, Term
from nbtensor.explain.names import Names
from nbtensor.recording import Op, Value

#: Elements are traced by number, and float32 counts no higher.
MAX_ELEMENTS = 2**24


def rewritten_base(op: Op) -> Value | None:
    """The new state of the base of the view that `op` wrote to, if it wrote to one."""
    unnamed = op.inputs[given(op) :]
    return next((new for new in op.outputs[1:] if new.previous in unnamed and op.outputs[0].previous), None)


@dataclass(frozen=True)
class ViewWrite:
    """`above` is the gradient of the whole base, and `places` where in it each element of the view lies."""

    base: Value
    view: Value
    above: Tensor
    places: Tensor

    @classmethod
    def of(cls, op: Op, base: Value, above: Tensor) -> ViewWrite:
        return cls(base, op.inputs[0], above, _places(op.inputs[0], base))

    @property
    def upstream(self) -> Tensor:
        return self.above.flatten()[self.places].reshape(self.view.shape)

    def whole(self, part: Tensor) -> Tensor:
        """The gradient of the old base, given that of the old view."""
        return self.above.flatten().index_copy(0, self.places, part.flatten()).reshape(self.base.shape)

    def widened(self, term: Term, positions: tuple[int, ...], grad: Tensor, names: Names) -> Term:
        """Turn the view's term into the base's."""
        old = self.base.previous
        assert old is not None
        elsewhere = (
            rf"{names.gradient(old)} \text{{ is this within }} {names.symbol(self.view)}"
            rf"\text{{, and }} \upstream{{{names.gradient(self.base)}}} \text{{ elsewhere}}"
        )
        text = (
            f"{term.text.removesuffix('.')}; {names.word(self.view)} is a view of {names.word(old)}, "
            "whose other elements get their gradients from above unchanged."
        )
        return replace(
            term,
            input=old,
            positions=positions,
            grad=grad,
            text=text,
            formula=replace(term.formula, where=(*term.formula.where, elsewhere)),
            picture=(*term.picture, "→", Panel(f"within {names.word(old)}", grad, "result")),
        )


def _places(view: Value, base: Value) -> Tensor:
    """Number the view's elements, and send the numbers back like a gradient until they reach the base."""
    if view.dtype != base.dtype or view.shape.numel() > MAX_ELEMENTS:
        raise Declined("it wrote to a view that cannot be traced to its base")
    numbers = torch.arange(1.0, view.shape.numel() + 1, device=view.data_device, dtype=torch.float32)
    numbers, value, origin = numbers.reshape(view.shape), _first_state(view), _first_state(base)
    while value is not origin:
        use = next(uses(value.op, 0), None) if value.op else None
        if use is None:
            raise Declined("it wrote to a view that was made where the tape could not follow")
        outcome = evaluate(use, [numbers if output is value else None for output in use.op.outputs])
        numbers, value = outcome.product.real, _first_state(use.input)
    numbers = numbers.flatten()
    covered = numbers.nonzero().flatten()
    if len(numbers) != base.shape.numel() or len(covered) != view.shape.numel():
        raise Declined("it wrote to a view that cannot be traced to its base")
    return covered[numbers[covered].argsort()]


def _first_state(value: Value) -> Value:
    while value.previous is not None:
        value = value.previous
    return value

"""Writes to a view, which autograd treats as writes to the whole tensor that it is a view of."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from nbtensor.explain.arguments import count_given
from nbtensor.explain.evaluation import Declined, applications, evaluate
from nbtensor.explain.explanation import Panel, Term
from nbtensor.explain.names import Names
from nbtensor.recording import Op, Value
from nbtensor.recording.index import index_of

#: `_places` numbers the elements in float32, which holds whole numbers exactly only up to this.
MAX_ELEMENTS = 2**24


def rewritten_base(op: Op) -> Value | None:
    """The new state of the base of the view that `op` wrote to, if it wrote to one."""
    implicit = op.inputs[count_given(op) :]
    return next((new for new in op.outputs[1:] if new.previous in implicit and op.outputs[0].previous), None)


@dataclass(frozen=True)
class ViewWrite:
    """`above` is the gradient of the whole base, and `places` where in it each element of the view lies."""

    base: Value
    view: Value
    above: Tensor
    places: Tensor

    @classmethod
    def of(cls, op: Op, base: Value, above: Tensor) -> Self:
        return cls(base, op.inputs[0], above, _places(op.inputs[0], base))

    @property
    def upstream(self) -> Tensor:
        return self.above.flatten()[self.places].reshape(self.view.shape)

    def base_gradient(self, part: Tensor) -> Tensor:
        """The gradient of the old base, given that of the old view."""
        return self.above.flatten().index_copy(0, self.places, part.flatten()).reshape(self.base.shape)

    def base_term(self, term: Term, positions: tuple[int, ...], grad: Tensor, names: Names) -> Term:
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
    first_states = index_of(view.recording).first_states
    numbers, value = numbers.reshape(view.shape), first_states[view]
    while value is not first_states[base]:
        application = next(applications(value.op, 0), None) if value.op else None
        if application is None:
            raise Declined("it wrote to a view that was made where the tape could not follow")
        upstream = [numbers if output is value else None for output in application.op.outputs]
        numbers, value = evaluate(application, upstream).product.real, first_states[application.input]
    numbers = numbers.flatten()
    covered = numbers.nonzero().flatten()
    if len(numbers) != base.shape.numel() or len(covered) != view.shape.numel():
        raise Declined("it wrote to a view that cannot be traced to its base")
    return covered[numbers[covered].argsort()]

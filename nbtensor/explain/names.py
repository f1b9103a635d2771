"""What the values of one backward step are called in its formulas and sentences."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from nbtensor.explain import notation
from nbtensor.recording import Op, Value
from nbtensor.recording.lookup import shows_axis_names
from nbtensor.recording.turns import turn_name

MAX_PATH = 20


@dataclass(frozen=True)
class Names:
    """The names of `op`'s values in pass `pass_index`. An op may have thousands of them."""

    op: Op
    pass_index: int

    def word(self, value: Value) -> str:
        return notation.shorten(self._name(value)) + ("′" if self._is_primed(value) else "")

    def symbol(self, value: Value, index: Sequence[int | str] = ()) -> str:
        """With an `index`, one of its elements."""
        written = notation.symbol(self._name(value))
        written = f"{{{written}}}'" if self._is_primed(value) else written
        return f"{written}[{', '.join(map(str, index))}]" if index else written

    def axes(self, value: Value, axes: Sequence[int]) -> str:
        """Some of a value's axes, by name where they have one."""
        is_named = axes and shows_axis_names(value.recording) and max(axes) < len(value.shape)
        return notation.axes_in_words(axes, value.axes if is_named else ())

    def gradient(self, value: Value, index: Sequence[int | str] = ()) -> str:
        return self.gradient_by(self.symbol(value, index))

    def gradient_by(self, symbol: str) -> str:
        return notation.partial(self._target, symbol)

    def equation(self, value: Value, right: str, index: Sequence[int] = ()) -> str:
        """Equate a gradient to one contribution, or add the contribution if there are others."""
        gradient = value.gradients.get(self.pass_index)
        alone = gradient is None or (len(gradient.contributions) == 1 and not gradient.partial)
        return " ".join((self.gradient(value, index), "=" if alone else r"\mathrel{+}=", right))

    @cached_property
    def symbols(self) -> set[str]:
        return {notation.symbol(turn_name(value)).strip() for value in (*self.op.inputs, *self.op.outputs)}

    @cached_property
    def has_complex(self) -> bool:
        return any(value.dtype.is_complex for value in (*self.op.inputs, *self.op.outputs))

    def _name(self, value: Value) -> str:
        """Inside its own module, a parameter deep in a model needs no path."""
        is_deep = value.kind in ("parameter", "buffer") and len(value.name) > MAX_PATH
        return value.name.removeprefix(f"{self.op.module}.") if is_deep else turn_name(value)

    def _is_primed(self, value: Value) -> bool:
        """After `h.relu_()`, the result is written h′, since the input has the same name and turn."""
        return value in self._primed

    @cached_property
    def _primed(self) -> set[Value]:
        taken = set(map(turn_name, self.op.inputs))
        return {value for value in self.op.outputs if turn_name(value) in taken}

    @cached_property
    def _target(self) -> str:
        """What the pass differentiated: its root if that is a scalar with a seed of 1, else some L."""
        roots = self.op.outputs[0].recording.passes[self.pass_index].roots
        seed = roots[0].gradients.get(self.pass_index) if len(roots) == 1 else None
        if not seed or notation.scalar(seed.total) != 1:
            return r"\mathcal{L}"
        # With `h *= w` and then `h.backward()`, earlier values are called h too, and ∂h/∂h would read as 1.
        own = (*self.op.inputs, *self.op.outputs)
        shares_name = roots[0] not in own and turn_name(roots[0]) in map(turn_name, own)
        written = self.symbol(roots[0])
        return rf"{{{written}}}_{{\mathrm{{last}}}}" if shares_name else written

"""What `tape.attention` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from nbtensor.axes import axes_of, meaning_of_attention
from nbtensor.common.torch_state import unobserved
from nbtensor.explain.attention_weights import attention_ops, attention_weights
from nbtensor.recording import Group, Op, Recording, Value, lookup
from nbtensor.view.options import whole_number

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Attention:
    """The weights of one attention, before any dropout."""

    def __init__(self, recording: Recording, where: Op | Group) -> None:
        found = attention_weights(recording, where, axes_of(recording, recording.declarations).roles)
        #: The fused call, or the softmax.
        self.op: Op = found.op
        #: [batch, head, query, key]. A missing batch or head has size 1.
        self.weights: Tensor = found.weights
        self._meaning = meaning_of_attention(found.weights.shape, found.query, found.key)

    @property
    def queries(self) -> list[list[str]] | None:
        """For each example, the label of each query. None until `tape.label` has given some."""
        return self._labels(2)

    @property
    def keys(self) -> list[list[str]] | None:
        """As `queries`."""
        return self._labels(3)

    def plot(self, ax: Axes | None = None, *, example: int = 0, head: int | None = None) -> Axes:
        """Draw one example's weights with matplotlib: those of every head, or of one."""
        from nbtensor.reports.attention_plot import plot_attention

        examples, heads = self.weights.shape[:2]
        example = whole_number("example", example, -examples, examples - 1) % examples
        chosen = range(heads) if head is None else [whole_number("head", head, -heads, heads - 1) % heads]
        with unobserved():
            return plot_attention(self.weights, self._meaning, self._name, example, chosen, ax)

    def __repr__(self) -> str:
        sizes = " × ".join(
            f"{name} {size}" for name, size in zip(self._meaning.names, self._meaning.shape, strict=True)
        )
        return f"<Attention of {self._name}: {sizes}>"

    @property
    def _name(self) -> str:
        return self.op.module or self.op.outputs[0].name

    def _labels(self, axis: int) -> list[list[str]] | None:
        labels = self._meaning.labels[axis]
        return None if labels is None else [list(labels.at([n])) for n in range(self._meaning.shape[0])]


def attention_at(recording: Recording, key: Any, look_up: Callable[[Any], Value]) -> Attention:
    """In a module's newest call; at the op that made a value; or else in the module that returned it."""
    if isinstance(key, nn.Module):
        paths = lookup.paths_of(recording, key)
    else:
        value = look_up(key)
        name = lookup.full_name(recording, key) if isinstance(key, str) else None
        if name is None or name in recording.names:
            return Attention(recording, _source_of(recording, value))
        paths = [name]
    look_up(key)  # it raises for a module that was never called
    calls = [group for path in paths for group in lookup.module_calls(recording).get(path, ())]
    return Attention(recording, max(calls, key=lambda group: group.index))


def _source_of(recording: Recording, value: Value) -> Op | Group:
    if value.op is None:
        raise ValueError(f"No op made {value.name}. Give an attention's module, its result or its weights.")
    if value.op in attention_ops(recording):
        return value.op
    returning = [group for group in recording.groups if value in group.outputs]
    return next((group for group in reversed(returning) if attention_ops(recording, group)), value.op)

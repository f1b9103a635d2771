"""One op as a rule sees it, and the table of rules."""

import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from nbtensor.axes.facts import Axis, Claim, Fact, Facts, Follows, Guess, GuessKind, Origin, Same, Taken, Use
from nbtensor.recording import Op, Value
from nbtensor.recording.op_facts import argument, named

#: Other keywords that torch accepts for an argument.
_SYNONYMS = {"dim": "axis", "dim0": "axis0", "dim1": "axis1"}


class Call:
    """Collects the facts that a rule states. `x` has the first input's axes, and `y` the first result's."""

    def __init__(self, op: Op, facts: Facts, *, copies_shared: bool) -> None:
        self.op, self.facts, self.sizes = op, facts, facts.sizes
        self.found: list[Fact] = []
        self._copies_shared = copies_shared
        self._copies: dict[Value, Sequence[Axis]] = {}
        # After what it returned, an op's outputs list what else it wrote to, such as a view's base.
        self.results = [facts.axes[v.index] for v in op.outputs if v is op.outputs[0] or not v.previous]
        self.y = self.results[0]

    @property
    def x(self) -> Sequence[Axis]:
        first = self.argument(0, "input")
        return self.axes(first if isinstance(first, Value) else self.op.inputs[0])

    def axes(self, value: Any) -> Sequence[Axis]:
        """An argument's axes; none if it is not a tensor."""
        if not isinstance(value, Value):
            return ()
        if self._copies_shared and value.index in self.facts.shared:
            return self.weight(value)
        return self.facts.axes[value.index]

    def weight(self, value: Any, output: int | None = None) -> Sequence[Axis]:
        """This op's own copy of an argument's axes. `output` is the one that the result gets."""
        if not isinstance(value, Value):
            return ()
        if value not in self._copies:
            copy = self._copies[value] = self.facts.new_axes(value.shape)
            shared = self.facts.axes[value.index]
            self.found += (Use(shared[at], axis, at == output) for at, axis in enumerate(copy))
        return self._copies[value]

    def is_weight(self, value: Any) -> bool:
        return isinstance(value, Value) and value.index in self.facts.weights

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return argument(self.op, position, keyword, self.op.kwargs.get(_SYNONYMS.get(keyword, ""), default))

    def dim(self, position: int, keyword: str = "dim", default: Any = None, rank: int | None = None) -> int:
        """An argument that gives an axis of `x`, or of something of that `rank`, counted from the left."""
        return operator.index(self.argument(position, keyword, default)) % max(rank or len(self.x), 1)

    def dims(self, given: Any) -> list[int]:
        given = given if isinstance(given, Sequence) else [given]
        return [operator.index(dim) % max(len(self.x), 1) for dim in given]

    def same(self, inputs: Iterable[Axis], outputs: Iterable[Axis] = (), *, in_loss: bool = False) -> None:
        """These are one axis. An input of size 1 that is broadcast along it only takes its name."""
        inputs, outputs, sizes = list(inputs), list(outputs), self.sizes
        if full := [axis for axis in outputs + inputs if sizes[axis] != 1]:
            self.found += (Follows(axis, full[0]) for axis in inputs if sizes[axis] == 1)
            inputs = [axis for axis in inputs if sizes[axis] != 1]
        if len({sizes[axis] for axis in outputs + inputs}) > 1:
            raise ValueError(f"The rule for {self.op.name} equates axes of different sizes.")
        if len(inputs) + len(outputs) > 1:
            self.found.append(Same(inputs, outputs, in_loss))

    def broadcast(self, inputs: Iterable[Sequence[Axis]], *outputs: Sequence[Axis]) -> None:
        """Line the axes up from the right."""
        inputs = list(inputs)
        for at in range(1, max(map(len, [*inputs, *outputs]), default=0) + 1):
            self.same(*([axes[-at] for axes in side if len(axes) >= at] for side in (inputs, outputs)))

    def subscripts(
        self, inputs: Iterable[tuple[Sequence[Axis], Iterable[Hashable]]], result: Iterable[Hashable]
    ) -> None:
        """As in einsum, axes with the same subscript are one axis."""
        found = defaultdict(list)
        for axes, keys in inputs:
            for axis, key in zip(axes, keys, strict=True):
                found[key].append(axis)
        kept = dict(zip(result, self.y, strict=True))
        for key, axes in found.items():
            self.same(axes, [kept[key]] if key in kept else [])

    def others(self, dims: Iterable[int], *inputs: Sequence[Axis]) -> None:
        """But for `dims`, the results have the axes of the inputs: by default, of `x`."""
        inputs = inputs or (self.x,)
        for at in sorted(set(range(len(inputs[0]))) - set(dims)):
            self.same((axes[at] for axes in inputs), (axes[at] for axes in self.results))

    def take(self, source: Axis, target: Axis, origin: range | Origin | None = None) -> None:
        """`target` has some positions of `source`; by default, unknown ones."""
        if isinstance(origin, range) and len(origin) != self.sizes[target]:
            raise ValueError(f"The rule for {self.op.name} takes a wrong number of positions.")
        if origin == range(self.sizes[source]):
            self.same([source], [target])
        else:
            self.found.append(
                Taken(source, target, origin.__getitem__ if isinstance(origin, range) else origin)
            )
            self.found += Follows(target, source), Follows(source, target, weakly=True)

    def resize(self, source: Axis, target: Axis, origin: range | Origin | None = None) -> None:
        """`target` is all of `source`, but padded, sampled or in another order."""
        self.take(source, target, origin)
        self.found.append(Follows(source, target))

    def name(self, axes: Iterable[Axis], *names: str) -> None:
        """One name for each axis, or one for all."""
        self.found += (Claim(axis, names[at % len(names)]) for at, axis in enumerate(axes))

    def guess(self, kind: GuessKind, axes: Sequence[Axis]) -> None:
        if axes:
            self.found.append(Guess(kind, axes))


Rule = Callable[[Call], None]

#: By the op's name, without the underscore of an in-place form.
RULES: dict[str, Rule] = {}
#: Ops whose result is an activation, even if they were given only parameters and constants.
LAYERS: set[str] = set()


def rule(names: str | Iterable[str], *, layer: bool = False) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for name in named(names) if isinstance(names, str) else names:
            RULES[name] = function
            if layer:
                LAYERS.add(name)
        return function

    return register

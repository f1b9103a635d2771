"""An explanation of one backward step, as uncoloured data."""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from nbtensor.common.torch_state import unobserved
from nbtensor.common.words import counted, shape_text
from nbtensor.explain.formula import Formula, equations
from nbtensor.explain.jacobian import Element, Jacobian
from nbtensor.explain.notation import number_in_words, shorten, uncoloured
from nbtensor.recording import Op, Saved, Value
from nbtensor.recording.op_facts import MAX_JACOBIAN_SIDE, base_name
from nbtensor.recording.turns import turn_name

Role = Literal["upstream", "local", "result"]
MAX_LISTED = 6
NO_JACOBIAN = (
    f"A Jacobian needs at most {MAX_JACOBIAN_SIDE} elements on each side, real and finite numbers that the "
    "tape kept, and an op that has a rule or that torch can run again."
)
#: Ops that make a tensor of a Python number, and save that.
_WRAPPING = {"mul", "multiply", "div", "divide", "true_divide", "pow"}


@dataclass(frozen=True, slots=True, eq=False)
class Panel:
    """One labelled tensor of a picture. `tensor` is None if it was not kept."""

    label: str
    tensor: Tensor | None
    role: Role


#: A row to draw from left to right: panels, with signs such as "⊙", "@" and "=" between them.
Picture = tuple[Panel | str, ...]


def joined(panels: list[Panel], sign: str) -> Picture:
    return tuple(item for panel in panels for item in (sign, panel))[1:]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Term:
    """What an op passed back to one of its arguments, and why.

    With `closed_form`, a rule computed `grad` by the formula shown. Without, `grad` is the recorded
    contribution, and `reason` says why no rule was used.
    `positions` index `op.inputs`, and `summed_axes` are those summed to undo broadcasting.
    """

    input: Value
    positions: tuple[int, ...]
    grad: Tensor | None
    closed_form: bool
    text: str
    formula: Formula
    picture: Picture
    summed_axes: tuple[int, ...] = ()
    reason: str = ""
    #: Works the Jacobian out on first use, since that applies the rule once for each row.
    find_jacobian: Callable[[], Jacobian | None] | None = None

    @property
    def jacobian(self) -> Tensor | None:
        """A row for each element of the op's results, and a column for each of the input, if it is small."""
        found = self.find_jacobian and self.find_jacobian()
        return found.matrix if found else None

    def element(self, *index: int) -> Element:
        """One element of `grad`, as a sum of products. There is one wherever there is a `jacobian`."""
        name, shape = self.input.name, self.input.shape
        given = [operator.index(at) for at in index]
        if len(given) != len(shape) or any(not -n <= at < n for at, n in zip(given, shape, strict=True)):
            raise IndexError(f"{name} has no element {given}: its shape is {list(shape)}.")
        if not (found := self.find_jacobian and self.find_jacobian()):
            raise ValueError(f"The gradient of {name} cannot be written out by element. {NO_JACOBIAN}")
        with unobserved():
            return found.element(tuple(at % n for at, n in zip(given, shape, strict=True)))

    @property
    def latex(self) -> str:
        """The rule in the user's names, as LaTeX that needs no macros."""
        return uncoloured(r", \quad ".join((self.formula.rule, *self.formula.where)))

    @property
    def numbers(self) -> str:
        """The rule's right side with numbers or shapes put in, and its result."""
        return uncoloured(self.formula.numbers)

    def __repr__(self) -> str:
        return f"<Term {turn_name(self.input)}: {self.text}>"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Sum:
    """How the contributions to a value that was used several times add up, over a whole pass."""

    value: Value
    text: str
    formula: Formula
    picture: Picture

    def __repr__(self) -> str:
        return f"<Sum {turn_name(self.value)}: {self.text}>"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Explanation:
    """The chain rule at one op in one backward pass. `note` tells of edits, or why there is no term."""

    op: Op
    pass_index: int | None
    terms: list[Term]
    sums: list[Sum]
    note: str = ""

    @property
    def closed_form(self) -> bool:
        """Whether there are terms, and every one comes from a rule."""
        return bool(self.terms) and all(term.closed_form for term in self.terms)

    @property
    def saved(self) -> tuple[Saved, ...]:
        """The tensors that the op kept for its backward pass. `y * y` keeps one, though it uses it twice."""
        largest_last = sorted(self.op.saved, key=lambda saved: saved.nbytes)
        kept = {saved.value: saved for saved in largest_last}
        return tuple(saved for saved in self.op.saved if saved.value is None or kept[saved.value] is saved)

    @property
    def saved_bytes(self) -> int:
        return sum(saved.nbytes for saved in self.saved)

    @property
    def saved_text(self) -> str:
        """A sentence on what was saved."""
        if not self.saved:
            return f"{self.op.name} saved no tensors for its backward pass."
        # Give the value's shape, not the saved view's: `linear` saves its weight transposed.
        names = [
            f"{shorten(turn_name(saved.value))} ({shape_text(saved.value.shape)})"
            for saved in self.saved
            if saved.value
        ]
        constants = {saved: self._constant(saved) for saved in self.saved if not saved.value}
        names += [f"the constant {number_in_words(n)}" for n in constants.values() if n is not None]
        by_products = [shape_text(s.shape) for s in self.saved if not s.value and constants[s] is None]
        if by_products:
            count = "a by-product" if len(by_products) == 1 else f"{len(by_products):,} by-products"
            names.append(count + (f" ({', '.join(by_products)})" if len(by_products) <= 2 else ""))
        if len(names) > MAX_LISTED:
            names[MAX_LISTED - 1 :] = ["and more"]
        size = counted(self.saved_bytes, "byte")
        return f"{self.op.name} saved {size} for its backward pass: {', '.join(names)}."

    @property
    def latex(self) -> str:
        """Every equation, for pasting into math mode. It needs only amsmath."""
        return equations([part.formula for part in self._parts()])

    def __str__(self) -> str:
        lines = [f"{turn_name(term.input)}: {term.text}" for term in self.terms]
        lines += [total.text for total in self.sums]
        return "\n  ".join(filter(None, [self._title(), *lines, self.note, self.saved_text]))

    __repr__ = __str__

    def _repr_markdown_(self) -> str:
        blocks = [f"**{_markdown(self._title())}**"]
        for part in self._parts():
            blocks += [f"$$\n{equations([part.formula])}\n$$", _markdown(part.text)]
        return "\n\n".join(filter(None, [*blocks, _markdown(self.note), _markdown(self.saved_text)]))

    def _constant(self, saved: Saved) -> float | None:
        """The Python number that a saved tensor holds, as in `3 * x`."""
        wraps = self.op.kind == "torch" and base_name(self.op) in _WRAPPING
        if not wraps or saved.shape or saved.name not in ("self", "other"):
            return None
        arguments = (*self.op.args, *self.op.kwargs.values())
        return next((number for number in arguments if isinstance(number, int | float)), None)

    def _parts(self) -> list[Term | Sum]:
        return [*self.terms, *self.sums]

    def _title(self) -> str:
        call = f"{self.op.name}({', '.join(map(turn_name, self.op.inputs))})"
        return f"Backward through {call}"


def _markdown(text: str) -> str:
    # Jupyter looks for maths before it reads Markdown, and only a doubled backslash hides a dollar from both.
    return re.sub(r"[\\`*_\[\]<>&~|]", lambda match: f"&#{ord(match[0])};", text).replace("$", r"\\$")

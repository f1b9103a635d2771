"""An explanation of one backward step, as uncoloured data."""

import re
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from nbtensor.common.words import counted, shape_text
from nbtensor.explain.notation import number_in_words, shorten, uncoloured
from nbtensor.recording import Op, Saved, Value
from nbtensor.recording.op_facts import base_name

Role = Literal["upstream", "local", "result"]
MAX_LISTED = 6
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


@dataclass(frozen=True, slots=True)
class Formula:
    r"""LaTeX in which `\upstream{…}` and `\local{…}` mark the parts for a viewer to colour.

    `rule` is the equation in the user's names. `numbers` continues it after an equals sign, with
    a number for each scalar and a shape for each tensor. `where` defines any other symbols.
    """

    rule: str
    numbers: str
    where: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Term:
    """What an op passed back to one of its arguments, and why.

    With `closed_form`, a rule computed `grad` by the formula shown. Without, `grad` is the recorded
    contribution, `reason` says why no rule was used, and `jacobian` is there if it is small.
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
    jacobian: Tensor | None = None
    reason: str = ""

    @property
    def latex(self) -> str:
        """The rule in the user's names, as LaTeX that needs no macros."""
        return uncoloured(r", \quad ".join((self.formula.rule, *self.formula.where)))

    @property
    def numbers(self) -> str:
        """The rule's right side with numbers or shapes put in, and its result."""
        return uncoloured(self.formula.numbers)

    def __repr__(self) -> str:
        return f"<Term {self.input.name}: {self.text}>"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Sum:
    """How the contributions to a value that was used several times add up, over a whole pass."""

    value: Value
    text: str
    formula: Formula
    picture: Picture

    def __repr__(self) -> str:
        return f"<Sum {self.value.name}: {self.text}>"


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
            f"{shorten(saved.value.name)} ({shape_text(saved.value.shape)})"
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
        lines = [f"{term.input.name}: {term.text}" for term in self.terms]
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
        call = f"{self.op.name}({', '.join(value.name for value in self.op.inputs)})"
        return f"Backward through {call}"


def _lines(formula: Formula) -> list[str]:
    where = [rf"& \quad \text{{where }} {definition}" for definition in formula.where]
    return [uncoloured(line) for line in (f"& {formula.rule} = {formula.numbers}", *where)]


def equations(formulas: list[Formula]) -> str:
    """The formulas one under another, in LaTeX that needs only amsmath."""
    lines = [line for formula in formulas for line in _lines(formula)]
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}" if lines else ""


def _markdown(text: str) -> str:
    # Jupyter looks for maths before it reads Markdown, and only a doubled backslash hides a dollar from both.
    return re.sub(r"[\\`*_\[\]<>&~|]", lambda match: f"&#{ord(match[0])};", text).replace("$", r"\\$")

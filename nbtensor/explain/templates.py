r"""Fills a rule's placeholders, three ways: with names, with numbers or shapes, and in words.

Besides `{parameter}`, a formula may use `\conj{…}` and `^\adjoint`, which are a conjugate and a
conjugate transpose only for complex tensors, and `@` for a matrix product. A factor such as
`{alpha} \cdot ` is left out when the argument is 1 or None.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Size, Tensor

from nbtensor.common.words import capitalised, has_operator, shape_text
from nbtensor.explain import notation
from nbtensor.explain.edits import as_seen_by
from nbtensor.explain.evaluation import Outcome
from nbtensor.explain.names import Names
from nbtensor.recording import Value

_PLACEHOLDER = re.compile(r"(?<!\\text)(?<!\\mathrm)(?<!\\operatorname)\{(\w+)\}")
_FACTOR = re.compile(r"\{(\w+)\} \\[co]dot ")
MAX_LISTED = 3


@dataclass(frozen=True, slots=True)
class OutputGradient:
    """The gradient of one of the op's outputs."""

    value: Value
    tensor: Tensor | None


class Templates:
    """The placeholders of one application of a rule."""

    def __init__(self, outcome: Outcome, names: Names) -> None:
        op = outcome.application.op
        above = [OutputGradient(*pair) for pair in zip(op.outputs, outcome.upstream, strict=True)]
        self.names = names
        self.complex = names.has_complex
        self.scalar = all(value.shape.numel() == 1 for value in (outcome.application.input, *op.outputs))
        self.entries: dict[str, Any] = {
            **outcome.application.binding.values,
            "y": op.outputs[0],
            "grad": above[0],
            "grads": above,
            "op": op.name,
            "wrt": outcome.application.input,
            "shape": outcome.application.input.shape,
            **outcome.worked.facts,
        }
        for key, fact in outcome.worked.facts.items():
            if isinstance(fact, notation.AxesOf):
                of = self.entries.get(fact.placeholder)
                self.entries[key] = (
                    names.axes(of, fact.axes) if isinstance(of, Value) else notation.axes_in_words(fact.axes)
                )

    def symbols(self, template: str, colour: bool = True) -> str:
        return self._latex(template, self._symbol, colour)

    def numbers(self, template: str, grad_as_column: bool = False) -> str:
        def write(key: str, item: Any) -> str:
            if grad_as_column and key == "grad" and item.tensor is not None:
                item = OutputGradient(item.value, item.tensor.to_dense()[:, None])
            return self._number(key, item)

        return self._latex(template, write, colour=True)

    def words(self, template: str, numbers: bool = True) -> str:
        def fill(match: re.Match[str]) -> str:
            return self.word(self.entries[match[1]], numbers) if match[1] in self.entries else match[0]

        return _PLACEHOLDER.sub(fill, template)

    def opening(self, template: str) -> str:
        """Words that begin a sentence. A user's name keeps its case even there."""
        words = self.words(template)
        named = template.startswith("{") and not template.startswith("{grad}")
        return words if named else capitalised(words)

    def _latex(self, template: str, write: Callable[[str, Any], str], colour: bool) -> str:
        def fill(match: re.Match[str]) -> str:
            if (key := match[1]) not in self.entries:
                return match[0]
            # The braces stay, so that a placeholder can be the argument of `\frac` or `\sqrt`.
            return f"{{{_coloured(key, self.entries[key], write, colour)}}}"

        template = _FACTOR.sub(lambda match: "" if self._is_one(match[1]) else match[0], template)
        for short, written in {
            r"\conj": r"\overline" if self.complex else "",
            r"\adjoint": r"{\mathsf H}" if self.complex else r"\top ",
            r"\odot": r"\cdot" if self.scalar else r"\odot",
            "@": r"\mathbin{@}",
        }.items():
            template = template.replace(short, written)
        return _PLACEHOLDER.sub(fill, template)

    def _is_one(self, key: str) -> bool:
        item = self.entries.get(key, key)
        return item is None or (isinstance(item, int | float) and item == 1)

    def _symbol(self, key: str, item: Any) -> str:
        match item:
            case OutputGradient():
                return self.names.gradient(item.value)
            case Value():
                return self.names.symbol(item)
            case Tensor():
                written = rf"\{key}" if key in notation.GREEK.values() else key
                # A rule's own symbol, such as Z, gets a tilde if one of the user's values has that name.
                return rf"\tilde{{{written}}}" if written in self.names.symbols else written
            case Size():
                return notation.shape(item)
            case int() | float() | complex():
                return _operand(notation.number(item, digits=6))
        return notation.text(str(item))

    def _number(self, key: str, item: Any) -> str:
        match item:
            case OutputGradient(tensor=None):
                return "0"
            case OutputGradient():
                return _operand(notation.number_or_shape(item.tensor, item.value.shape))
            case Value():
                return _operand(notation.number_or_shape(as_seen_by(self.names.op, item), item.shape))
            case Tensor():
                return _operand(notation.number_or_shape(item, item.shape))
        return self._symbol(key, item)

    def word(self, item: Any, numbers: bool = True) -> str:
        match item:
            case OutputGradient():
                number = notation.scalar_in_words(item.tensor, " ({})") if numbers else ""
                return f"the gradient from above{number}"
            case Value():
                seen = as_seen_by(self.names.op, item)
                return self.names.word(item) + notation.scalar_in_words(seen, " = {}" if numbers else "")
            case Tensor():
                return notation.scalar_in_words(item) or shape_text(item.shape)
            case int() | float() | complex():
                return notation.number_in_words(item, digits=6)
            case Size():
                return shape_text(item)
            case list() | tuple():
                return ", ".join(self.word(part, numbers) for part in item)
        return str(item)


def _coloured(key: str, item: Any, write: Callable[[str, Any], str], colour: bool) -> str:
    if isinstance(item, list | tuple) and not isinstance(item, Size):
        listed = item if len(item) <= MAX_LISTED else (item[0], item[-1])
        separator = ", " if listed is item else r", \ldots, "
        return separator.join(_coloured(key, part, write, colour) for part in listed)
    macro = r"\upstream" if isinstance(item, OutputGradient) else r"\local"
    marked = colour and isinstance(item, OutputGradient | Value | Tensor)
    return f"{macro}{{{write(key, item)}}}" if marked else write(key, item)


def _operand(number: str) -> str:
    """Bracket a number that would be misread after a minus sign or under an exponent."""
    is_power = "times 10^" in number and r"\begin" not in number
    return f"({number})" if is_power or has_operator(number, "+-") else number

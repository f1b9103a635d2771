"""How names, numbers and shapes are written, in LaTeX and in words."""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

from torch import Tensor

from nbtensor.common import words
from nbtensor.common.words import has_operator
from nbtensor.recording.turns import SUBSCRIPTS

MAX_NAME = 36
#: A matrix with no more rows or columns than this is written out, as is a vector of that length.
MAX_SIDE = 6
_digits = ContextVar("digits", default=3)

_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon "
    "phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
GREEK = dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK_NAMES.split(), strict=True))

#: Characters that text mode lacks, or that KaTeX, MathJax and TeX do not all escape alike there.
_IN_MATH = {
    **{letter: rf"\{name} " for letter, name in GREEK.items()},
    **{character: rf"\{character}" for character in "_$%#&{}"},
    **{character: f"{{{character}}}" for character in "<>|"},
    "\\": r"{\backslash}",
    "^": r"{\wedge}",
    "~": r"{\sim}",
    "…": r"{\ldots}",
    "→": r"\to ",
    "×": r"{\times}",
    "∂": r"{\partial}",
    "∇": r"{\nabla}",
    "′": r"{}^{\prime}",
    **{subscript: f"{{}}_{{{digit}}}" for digit, subscript in enumerate(SUBSCRIPTS)},
}
#: Letters beyond ASCII that KaTeX can set as text: accented Latin, Cyrillic, kana, Han and Hangul.
_LETTERS = re.compile("[À-ÖØ-öø-ɏЀ-ӿぁ-ヿ一-龯가-힣]")


@lru_cache(maxsize=256)
def symbol(name: str) -> str:
    """Write a user's name or expression so that it stays text, whatever it contains."""
    name = shorten(name)
    if (stem := name.rstrip(SUBSCRIPTS)) and stem != name:
        return f"{{{symbol(stem)}}}_{{{unicodedata.normalize('NFKC', name[len(stem) :])}}}"
    if len(name) == 1 and name.isascii() and name.isalpha():
        return name
    if re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII):
        return r"\mathrm{" + name.replace("_", r"\_") + "}"
    return f"({text(name)})" if has_operator(name, "+-*/@%&|^<>=~ ") else text(name)


def text(string: str) -> str:
    """Write any string in math mode, as it reads."""
    runs = groupby(unicodedata.normalize("NFC", string), key=_IN_MATH.__contains__)
    return "".join(
        "".join(_IN_MATH[c] for c in run) if in_math else rf"\text{{{''.join(map(_in_text, run))}}}"
        for in_math, run in runs
    ).replace("--", "-{}-")


def _in_text(character: str) -> str:
    known = " " <= character <= "~" or _LETTERS.match(character)
    return character if known else f"U+{ord(character):04X}"


def shorten(name: str) -> str:
    """A name on one line, without its middle if it is long."""
    name = " ".join(name.split())
    return name if len(name) <= MAX_NAME else re.sub(" ?… ?", "…", words.shorten(name, MAX_NAME, tail=14))


def partial(of: str, by: str) -> str:
    return rf"\frac{{\partial {of}}}{{\partial {by}}}"


def uncoloured(latex: str) -> str:
    r"""Drop the macros `\upstream` and `\local`, and the braces that then group nothing."""
    tokens = re.findall(r"\\[A-Za-z]+|\\.|.", re.sub(r"\\(upstream|local)\{", "{", latex), re.DOTALL)
    kept, opened = list(tokens), []
    for at, token in enumerate(tokens):
        if token == "{":
            opened.append(at)
        elif token == "}" and opened:
            start = opened.pop()
            is_argument = start > 0 and tokens[start - 1] not in " {(["
            is_base = at + 1 < len(tokens) and tokens[at + 1] in "^_'"
            if not is_argument and (not is_base or at == start + 2):
                kept[start] = kept[at] = ""
    return "".join(kept)


@contextmanager
def significant_digits(digits: int) -> Iterator[None]:
    """Write recorded numbers with so many digits, wherever in a rule they come up."""
    token = _digits.set(digits)
    try:
        yield
    finally:
        _digits.reset(token)


def number_in_words(number: complex, digits: int | None = None) -> str:
    return words.number_in_words(number, digits or _digits.get())


def number(value: complex, digits: int | None = None) -> str:
    written = re.sub(r"e(-?\d+)", r" \\times 10^{\1}", number_in_words(value, digits))
    return written.removeprefix(r"1 \times ").replace("∞", r"\infty ").replace("NaN", r"\mathrm{NaN}")


def factor(latex: str) -> str:
    """Bracket a formula if it could not otherwise stand in a product."""
    return rf"\left({latex}\right)" if has_operator(latex, "+-") else latex


def shape(sizes: Sequence[int]) -> str:
    return "[" + r" \times ".join(map(str, sizes)) + "]"


def scalar(tensor: Tensor | None) -> complex | None:
    """The number in a tensor of one element; None for any other."""
    return tensor.to_dense().item() if tensor is not None and tensor.numel() == 1 else None


def scalar_in_words(tensor: Tensor | None, form: str = "{}") -> str:
    """`form` with a scalar's number put in, or "" for any other tensor."""
    value = scalar(tensor)
    return "" if value is None else form.format(number_in_words(value))


def number_or_shape(tensor: Tensor | None, sizes: Sequence[int]) -> str:
    """A scalar's number, a small matrix or row written out, or else the shape."""
    if (value := scalar(tensor)) is not None:
        return number(value)
    if tensor is not None and (rows := _rows(tensor)):
        cells = r" \\ ".join(" & ".join(map(number, row)) for row in rows)
        # In braces, its minus signs do not make it look like a difference.
        return rf"{{\begin{{bmatrix}} {cells} \end{{bmatrix}}}}"
    return shape(sizes) if sizes else "?"


def _rows(tensor: Tensor) -> list[list[complex]]:
    """Empty unless the tensor is a small vector or matrix, but for leading axes of size 1."""
    *leading, rows, columns = (1, *tensor.shape)
    if math.prod(leading) != 1 or not (0 < rows <= MAX_SIDE and 0 < columns <= MAX_SIDE):
        return []
    return tensor.to_dense().reshape(rows, columns).tolist()


def axes_in_words(axes: Sequence[int], names: Sequence[str | None] = ()) -> str:
    """Such as "batch and token", given the names of all the tensor's axes; or else "axes 0, 1"."""
    if not any(names and names[axis] for axis in axes):
        return ("axis " if len(axes) == 1 else "axes ") + ", ".join(map(str, axes)) if axes else "no axis"

    def word(axis: int) -> str:
        name = names[axis]
        return f"axis {axis}" if not name else name if names.count(name) == 1 else f"{name} (axis {axis})"

    *others, last = map(word, axes)
    return f"{', '.join(others)} and {last}" if others else last


@dataclass(frozen=True)
class AxesOf:
    """A fact of a rule: some axes, to be written by name, of the tensor that a placeholder stands for."""

    placeholder: str
    axes: Sequence[int]


def count_in_words(mask: Tensor) -> str:
    return f"{int(mask.sum()):,} of {mask.numel():,} elements"

"""Names, counts, shapes and numbers as plain text."""

import math
import re
from collections.abc import Sequence

import torch


def shorten(text: str, most: int = 160, *, tail: int = 0) -> str:
    """At most so many characters, with "…" for those left out. The last `tail` of them are kept."""
    if len(text) <= most:
        return text
    return text[: most - 1 - tail] + "…" + text[len(text) - tail :]


def capitalised(text: str) -> str:
    """Unlike `str.capitalize`, this leaves the other letters as they are."""
    return text[:1].upper() + text[1:]


def first_few(names: Sequence[str], most: int = 3) -> str:
    """Such as "a, b, c and 5 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def has_operator(expression: str, operators: str) -> bool:
    """Whether one of `operators` stands outside all brackets."""
    depth = 0
    for character in expression:
        depth += (character in "([{") - (character in ")]}")
        if depth == 0 and character in operators:
            return True
    return False


def counted(count: int, one: str, several: str = "") -> str:
    """Such as "1 op" or "2,000 ops". Give `several` where the plural is not made with an s."""
    return f"{count:,} {one if count == 1 else several or one + 's'}"


def shape_text(shape: Sequence[int], times: str = " × ") -> str:
    return times.join(map(str, shape)) or "scalar"


def dtype_text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def number_text(number: complex, digits: int = 4) -> str:
    """A number for a table, as Python writes it: "1.234e-05", "inf". An integer keeps all its digits."""
    if isinstance(number, int):
        return str(number)
    # Adding zero turns -0.0 into 0.0.
    return "NaN" if isinstance(number, float) and math.isnan(number) else f"{number + 0.0:.{digits}g}"


def number_in_words(number: complex, digits: int = 3) -> str:
    """A number for a sentence or a formula: "1.23e-5", "∞", "1234", "1 + 2i"."""
    if isinstance(number, complex):
        real, imaginary = (number_in_words(part, digits) for part in (number.real, abs(number.imag)))
        return f"{real} {'-' if number.imag < 0 else '+'} {imaginary}i"
    if math.isinf(number):
        return "∞" if number > 0 else "-∞"
    is_whole = isinstance(number, int) or 10**digits - 0.5 <= abs(number) < 1e6
    return f"{number:.0f}" if is_whole else re.sub(r"e\+?(-?)0*", r"e\1", number_text(number, digits))


def token_text(token: str) -> str:
    """Tokenizers mark a leading space with Ġ or ▁, and a line's end with Ċ."""
    return token.translate(str.maketrans("Ġ▁Ċ\n", "  ↵↵"))

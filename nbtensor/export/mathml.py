"""A formula's LaTeX as MathML that ziamath sets correctly, and the places where it may break into lines."""

import html
import re
import unicodedata
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

from nbtensor.common.words import has_operator
from nbtensor.export.shapes import HUES

RELATIONS, OPERATORS = frozenset(("=", "+=")), frozenset("+−⊙⊗·@/")
_OPENING, _CLOSING = frozenset("([{"), frozenset(")]}")
#: After one of these, a minus is the sign of a number.
_BEFORE_OPERAND = RELATIONS | OPERATORS | _OPENING | frozenset(",<>≤≥≠")
_ROWS = ("math", "mrow", "mstyle", "mtd")
_BETWEEN = {"mfrac": "/", "msub": "_", "munder": "_", "msup": "^", "msubsup": "_^"}
_COLOURS = {"upstream": HUES["gradient"].text, "local": HUES["data"].text}
_SPACED = {"lspace": "mediummathspace", "rspace": "mediummathspace"}


def parse(latex: str) -> list[Element]:
    """The elements of a formula from left to right, with its `\\upstream` and `\\local` parts coloured."""
    latex = re.sub(r"\\(upstream|local)(?=\{)", lambda mark: rf"\textcolor{{{_COLOURS[mark[1]]}}}", latex)
    # latex2mathml misreads braces inside `\text`, and an underscore inside `\operatorname`.
    latex = re.sub(r"\\operatorname(?=\{\w+\\_)", r"\\mathrm", latex.replace("-{}", "-"))
    tidy = _tidied(element("mrow", list(convert_to_element(latex, display="block"))))
    return contents(tidy) if tidy.tag == "mrow" else [tidy]


def element(tag: str, children: Sequence[Element] = (), text: str | None = None, /, **style: str) -> Element:
    made = Element(tag, style)
    made.text = text
    made.extend(children)
    return made


def contents(row: Element) -> list[Element]:
    """A row's children, each with the style that it would have inherited."""
    return [element(child.tag, list(child), child.text, **(row.attrib | child.attrib)) for child in row]


def split(elements: Sequence[Element], signs: frozenset[str]) -> list[list[Element]]:
    """Breaks before each of these signs that stands between two operands, outside brackets."""
    runs: list[list[Element]] = [[]]
    depth = 0
    for one in elements:
        sign = _sign(one)
        if sign in signs and not depth and one.get("form") != "prefix":
            runs.append([])
            one = element("mo", (), sign, **(one.attrib | {"form": "infix"}))
        if one.get("stretchy") == "false":
            depth = max(0, depth + (sign in _OPENING) - (sign in _CLOSING))
        runs[-1].append(one)
    return list(filter(None, runs))


def with_slash(fraction: Element) -> list[Element]:
    """A fraction on one level, which can be broken into lines."""

    def bracketed(part: Element) -> list[Element]:
        if part.tag != "mrow" or len(split(list(part), OPERATORS)) == 1:
            return [part]
        left, right = (element("mo", (), sign, **fraction.attrib) for sign in "()")
        return [left, *contents(part), right]

    above, below = contents(fraction)
    return [*bracketed(above), element("mo", (), "/"), element("mrow", bracketed(below))]


def plain_text(one: Element) -> str:
    """A formula as it would be typed, such as `∂loss/∂w`."""
    parts = [plain_text(child) for child in one]
    if one.tag in _BETWEEN:
        parts = [f"({part})" if has_operator(part[1:], "+−·⊙/") else part for part in parts]
        return parts[0] + "".join(map(str.__add__, _BETWEEN[one.tag], parts[1:]))
    if one.tag in ("mtable", "mtr", "msqrt"):
        joined = {"mtable": "; ", "mtr": " ", "msqrt": ""}[one.tag].join(parts)
        return f"√({joined})" if one.tag == "msqrt" else joined
    return unicodedata.normalize("NFKC", one.text or "") + "".join(parts)


def nesting(root: Element) -> int:
    """How many rows lie one inside another."""
    return (root.tag in _ROWS) + max(map(nesting, root), default=0)


def _sign(one: Element) -> str:
    return one.text or "" if one.tag == "mo" else ""


def _tidied(old: Element) -> Element:
    """Without the rows that group nothing, since ziamath takes twice as long for each row around a symbol."""
    if old.tag in ("mi", "mn", "mo", "mtext"):
        return _token(old)
    children = [_tidied(child) for child in old]
    if old.tag == "mtable":
        return element(
            "mtable", children, **({"columnspacing": "0.6em", "columnalign": "right"} | old.attrib)
        )
    # Words under the sign would overlap its neighbours.
    if old.tag == "munder" and _sign(children[0]) in ("∑", "∏"):
        children[0].set("movablelimits", "false")
        return element("msub", children)
    if old.tag not in _ROWS:
        return element(old.tag, children, **old.attrib)
    row = element("mrow", _joined(children), **old.attrib)
    if len(row) == 1 and row[0].tag == "mo":  # as in `{<}`, which is a letter of a name
        row[0] = element("mtext", (), row[0].text)
    return contents(row)[0] if len(row) == 1 else row


def _token(old: Element) -> Element:
    # ziamath draws nothing for an operator with children, such as `\mathbin{@}`, and a stub for a hyphen.
    text, style = html.unescape("".join(old.itertext())).replace("-", "−"), dict(old.attrib)
    if old.tag == "mi" and (style == {"mathvariant": "normal"} or text in tuple("_$%#&\\…")):
        return element("mtext", (), text)
    # It would stretch these to the height of their row, and brackets around a sum without end.
    if text in ("∑", "∏", "∫", "|") and "fence" not in style:
        style["stretchy"] = "false"
    return element(old.tag, (), text, **(style | _SPACED if text in ("⊙", "⊗", "+=") else style))


def _joined(children: list[Element]) -> list[Element]:
    """Joins what LaTeX writes in parts: a name's letters, `+=`, a negative number, and `h{}_2`."""
    joined: list[Element] = []
    for one in children:
        last = joined[-1] if joined else element("mo", (), "(")
        if one.tag == "mrow" and not len(one):  # it has no size that ziamath could use
            continue
        if one.tag == last.tag == "mtext" and one.attrib == last.attrib:
            last.text = f"{last.text}{one.text}"
        elif _sign(last) == "+" and _sign(one) == "=":
            joined[-1] = _token(element("mo", (), "+="))
        elif _sign(last) == "−" and last.get("form") == "prefix" and one.tag == "mn":
            joined[-1] = element("mn", (), f"−{one.text}", **one.attrib)
        elif joined and one.tag in ("msub", "msup") and one[0].tag == "mrow" and not len(one[0]):
            joined[-1] = element(one.tag, [last, one[1]])
        else:
            if _sign(one) == "−" and _sign(last) in _BEFORE_OPERAND:
                one.set("form", "prefix")
            joined.append(one)
    return joined

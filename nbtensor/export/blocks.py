"""Pieces of a page, and the ways to put them together: side by side, in lines, or one under another."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from nbtensor.export.shapes import INK, Shape, Text, moved
from nbtensor.export.text_metrics import Font, printable, width_of

#: The height of a line of text, and the part of that above its baseline, for a font of size 1.
_LINE, _ASCENT = 1.4, 1.05


@dataclass(frozen=True)
class Block:
    """Shapes and smaller blocks, each with its offset from the top left corner."""

    width: float
    height: float
    parts: Sequence[tuple[float, float, Block | Shape]] = ()
    #: How far down the line is that it shares with blocks beside it.
    baseline: float = 0
    #: Its parts are drawn this many times their own size. Its other lengths include that.
    scale: float = 1

    def shapes(self, x: float = 0, y: float = 0, scale: float = 1) -> Iterator[Shape]:
        scale *= self.scale
        for dx, dy, part in self.parts:
            if isinstance(part, Block):
                yield from part.shapes(x + dx * scale, y + dy * scale, scale)
            else:
                yield moved(part, x + dx * scale, y + dy * scale, scale)

    def scaled(self, by: float) -> Block:
        return Block(self.width * by, self.height * by, self.parts, self.baseline * by, self.scale * by)

    def within(self, width: float, height: float = float("inf")) -> Block:
        """Itself, made smaller if it must be."""
        return self.scaled(min(1, width / (self.width or 1), height / (self.height or 1)))

    def indented(self, by: float) -> Block:
        return Block(self.width + by, self.height, [(by, 0, self)], self.baseline)


def drawn(width: float, height: float, shapes: Iterable[Shape], baseline: float = 0) -> Block:
    return Block(width, height, [(0, 0, shape) for shape in shapes], baseline)


def beside(blocks: Sequence[Block], gap: float = 0) -> Block:
    baseline, x, parts = max((block.baseline for block in blocks), default=0), 0.0, []
    for block in blocks:
        parts.append((x, baseline - block.baseline, block))
        x += block.width + gap
    return Block(
        max(x - gap, 0), max((y + block.height for _, y, block in parts), default=0), parts, baseline
    )


def stacked(blocks: Sequence[Block], gap: float = 0) -> Block:
    y, parts = 0.0, []
    for block in blocks:
        parts.append((0, y, block))
        y += block.height + gap
    width = max((block.width for block in blocks), default=0)
    return Block(width, max(y - gap, 0), parts, blocks[0].baseline if blocks else 0)


def lines_of(blocks: Iterable[Block], room: float, gap: float = 0) -> list[Block]:
    """As many side by side in each line as fit."""
    lines: list[list[Block]] = []
    left = 0.0
    for block in (block.within(room) for block in blocks):
        if not lines or block.width > left + 0.01:
            lines.append([])
            left = room
        lines[-1].append(block)
        left -= block.width + gap
    return [beside(line, gap) for line in lines]


def label(text: str, font: Font, colour: str = INK) -> Block:
    baseline = font.size * _ASCENT
    shapes = [Text(0, baseline, text, font, colour)]
    return drawn(width_of(text.rstrip(), font), font.size * _LINE, shapes, baseline)


def wrapped(text: str, font: Font, room: float) -> list[str]:
    """Lines that join to the text again. A word is broken only if it is longer than a line."""
    lines = [""]
    for word in re.findall(r"\s*\S+\s*", printable(text)):
        for piece in [word] if width_of(word.rstrip(), font) <= room else word:
            if lines[-1] and not piece.isspace() and width_of(lines[-1] + piece.rstrip(), font) > room:
                lines.append("")
            lines[-1] += piece
    return lines


def paragraph(text: str, font: Font, room: float, colour: str = INK) -> Block:
    return stacked([label(line, font, colour) for line in wrapped(text, font, room)])

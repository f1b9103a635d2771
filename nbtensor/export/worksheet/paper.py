"""Pages of A4, in points. All that is on them also lies within the shorter Letter, centred or not."""

from collections.abc import Iterable, Sequence

from nbtensor.export.blocks import Block, stacked
from nbtensor.export.shapes import MUTED, Drawing, Text
from nbtensor.export.text_metrics import Font

PAGE_WIDTH, PAGE_HEIGHT = 595, 842
_LEFT, _TOP, _BOTTOM, _FOOT = 44, 52, 748, 766
#: Blocks are made in the sizes of a slide, and shrunk by this onto paper.
SCALE = 0.7
WIDTH, HEIGHT = (PAGE_WIDTH - 2 * _LEFT) / SCALE, (_BOTTOM - _TOP) / SCALE
LINE_GAP, GROUP_GAP = 7, 20

#: Lines that stay on one page, unless they are longer than any page.
Group = Sequence[Block]


def height_of(groups: Iterable[Group]) -> float:
    return sum(stacked(group, LINE_GAP).height + GROUP_GAP for group in groups)


def pages(title: str, groups: Iterable[Group]) -> list[Drawing]:
    filled: list[list[tuple[float, Block]]] = [[]]
    y = 0.0
    for group in groups:
        whole = stacked(group, LINE_GAP)
        for block in [whole] if whole.height <= HEIGHT else group:
            block = block.within(WIDTH, HEIGHT)
            if filled[-1] and y + block.height > HEIGHT + 0.01:
                filled.append([])
                y = 0
            filled[-1].append((y, block))
            y += block.height + LINE_GAP
        y += GROUP_GAP - LINE_GAP
    return [_page(f"{title}, page {at} of {len(filled)}", blocks) for at, blocks in enumerate(filled, 1)]


def _page(footer: str, blocks: list[tuple[float, Block]]) -> Drawing:
    shapes = [shape for y, block in blocks for shape in block.shapes(_LEFT, _TOP + y * SCALE, SCALE)]
    shapes.append(Text(PAGE_WIDTH / 2, _FOOT, footer, Font(8), MUTED, "middle"))
    return Drawing(PAGE_WIDTH, PAGE_HEIGHT, footer, shapes)

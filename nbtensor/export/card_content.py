"""What is written on a card and how large it is. Neither depends on the step, so layout happens once."""

import math
from dataclasses import dataclass, replace

from nbtensor.common.elements import matrix_shape
from nbtensor.common.words import counted, shape_text
from nbtensor.explain.notation import MAX_SIDE
from nbtensor.export.moment import PARTIAL, may_have_gradient
from nbtensor.export.picture import Card, Picture
from nbtensor.export.text_metrics import (
    CELL,
    LABEL,
    NUMBER,
    SMALL,
    TITLE,
    column_widths,
    preview_text,
    width_of,
)
from nbtensor.view.schema import Fold, Preview, Value

PADDING, HEADER, ROW, THUMBNAIL_GAP, TABLE_ROW, CAPTION = 10, 24, 18, 5, 14, 12
#: The room for ∇ or ∂ at the left of a table, and the space between two tables.
GUTTER, TABLE_GAP = 12, 3
#: How far the card behind a fold sticks out.
STACK_OFFSET = 5
_MAX_SECTIONS = 3
_MAX_WIDTH, _THUMBNAIL_WIDTH = 200, 50


@dataclass(frozen=True)
class Section:
    """A header, and one value under it."""

    title: str
    label: str
    constants: str
    value: Value | None
    #: The slice that its thumbnail is of, unless that is the whole tensor.
    part: str = ""
    #: How many characters each column of its tables has.
    columns: tuple[int, ...] = ()

    @property
    def is_scalar(self) -> bool:
        return self.value is not None and self.value["shape"] in ([], [1], [1, 1])

    @property
    def rows(self) -> int:
        """How many rows its table of numbers takes. 0 if it has too many numbers, and gets a heat map."""
        shape = self.value["shape"] if self.value else []
        rows, columns = matrix_shape(shape)
        return rows if 0 < len(shape) <= 2 and rows <= MAX_SIDE and 0 < columns <= MAX_SIDE else 0

    @property
    def has_heat_map(self) -> bool:
        return self.value is not None and not self.is_scalar and not self.rows

    @property
    def footnote(self) -> str:
        """The shape, and which of the in-place writes to its tensor made this value."""
        shape, state = (self.value["shape"], self.value["state"]) if self.value else ([], 1)
        # Under a row of numbers, a bare length would read as one more of them.
        is_row = len(shape) == 1 and not self.is_scalar
        size = counted(shape[0], "element") if is_row else shape_text(tuple(shape))
        return " · ".join([size] * bool(shape) + [f"write {state - 1}"] * (state > 1))

    @property
    def captions(self) -> list[str]:
        """Lines under the footnote: the names of the axes, and the slice."""
        axes = self.value.get("axes", []) if self.value and not self.is_scalar else []
        return list(
            filter(None, (", ".join(name or "?" for name in axes), self.part and f"shows {self.part}"))
        )

    @property
    def details(self) -> str:
        return " · ".join(filter(None, (self.footnote, self.constants)))


class CardContent:
    def __init__(self, card: Card, picture: Picture, roles: list[str]) -> None:
        small = card.under is not None or card.is_copy
        #: A scalar has a row for each of these, a small tensor a table, and a larger one a thumbnail.
        self.roles = roles
        self.sections = [
            _measured(each, picture.scene["glances"]) for each in _sections(card, picture.values(card), small)
        ]
        #: Small lines at the bottom.
        self.remarks = _remarks(card, len(self.sections))
        self.thumbnail_height = 26 if small else 40
        required: list[float] = [56 if small else 80]
        preferred = [width_of(remark, SMALL) for remark in self.remarks]
        for section in self.sections:
            preferred.append(width_of(section.title, TITLE) + width_of(section.label, LABEL) + 10)
            if section.value and section.is_scalar:
                data, derivative = _number_widths(section.value, picture.scene["glances"])
                required += data, derivative + 17
                preferred.append(data + min(width_of(section.details, SMALL), 90) + 8)
            elif section.value:
                required.append(
                    GUTTER + width_of("0", CELL) * (sum(section.columns) + len(section.columns))
                    if section.rows
                    else len(roles) * (_THUMBNAIL_WIDTH + THUMBNAIL_GAP) - THUMBNAIL_GAP
                )
                preferred += width_of(section.footnote, SMALL), min(width_of(section.details, SMALL) + 6, 140)
                preferred += (width_of(caption, SMALL) for caption in section.captions)
        self.width = math.ceil(max(*required, min(max(preferred), _MAX_WIDTH))) + 2 * PADDING
        self.height = sum(map(self.height_of, self.sections)) + len(self.remarks) * ROW + 5

    def height_of(self, section: Section) -> int:
        if section.value is None:
            return HEADER
        if section.is_scalar:
            return HEADER + len(self.roles) * ROW
        return HEADER + self.body_height(section) + ROW + len(section.captions) * CAPTION

    def body_height(self, section: Section) -> int:
        """That of its tables, one under another, or of its thumbnails with their limits below them."""
        if not section.rows or section.value is None:
            return self.thumbnail_height + CAPTION
        return len(self.roles_of(section)) * (section.rows * TABLE_ROW + 6 + TABLE_GAP) - TABLE_GAP

    def roles_of(self, section: Section) -> list[str]:
        """A table that would always be empty is left out."""
        if not section.rows or section.value is None:
            return self.roles
        value = section.value
        has = {"data": True, "tangent": value["tangent"], "gradient": may_have_gradient(value)}
        return [role for role in self.roles if has[role]]


def contents_of(picture: Picture) -> dict[Card, CardContent]:
    has_tangents = any(value["tangent"] for value in picture.scene["values"].values())
    roles = ["data", *["tangent"] * has_tangents, *["gradient"] * bool(picture.scene["passes"])]
    return {card: CardContent(card, picture, roles) for card in picture.cards}


def _sections(card: Card, values: list[Value], small: bool) -> list[Section]:
    item, first = card.item, values[0] if values else None
    if card.is_fold:
        label, constants = item["type"], _op_count(item) if first and item["kind"] != "range" else ""
    else:
        label, constants = "" if small else item["label"], item["constants"]
    repeats_title = item["title"] == label or item["title"].startswith(f"{label}.")
    # Buffers are left out. Batch norm's running statistics would take more room than its result.
    others = [value for value in values[1:] if value["kind"] != "buffer"][: _MAX_SECTIONS - 1]
    return [
        Section(item["title"], "" if repeats_title else label, constants, first),
        *(Section(value["name"], "", "", value) for value in others),
    ]


def _remarks(card: Card, drawn: int) -> list[str]:
    item = card.item
    remarks = [_op_count(item)] if card.is_fold and not item["values"] else []
    if item.get("outputs", 0) > drawn:
        remarks.append(f"and {counted(item['outputs'] - drawn, 'more output')}")
    if "undrawn" in item:
        remarks.append(f"{counted(item['undrawn'], 'input')} not drawn")
    if "failure" in item and not item["values"]:
        failure = item["failure"]
        remarks += failure["error"].partition(":")[0], ", ".join(f"({shape})" for shape in failure["shapes"])
    return list(filter(None, [*remarks, item.get("transfer")]))


def _op_count(fold: Fold) -> str:
    return counted(fold["last"] - fold["first"] + 1, "op")


def _measured(section: Section, previews: list[Preview]) -> Section:
    if (value := section.value) is None:
        return section
    if not section.rows:
        return replace(section, part=previews[value["data"]].get("part", ""))
    shown = [value["data"], *([value["tangent"]["glance"]] if value["tangent"] else [])]
    for gradient in value["gradients"]:
        shown += gradient["total"], *(part["sum"] for part in gradient["arrivals"])
    return replace(section, columns=column_widths(previews[index] for index in shown))


def _number_widths(value: Value, previews: list[Preview]) -> tuple[float, float]:
    def width(index: int, suffix: str = "") -> float:
        return width_of((preview_text(previews[index]) or "…") + suffix, NUMBER)

    derivatives = [width(value["tangent"]["glance"])] if value["tangent"] else []
    for gradient in value["gradients"]:
        early = (part for part in gradient["arrivals"] if part["at"] < gradient["last"])
        derivatives += width(gradient["total"]), *(width(part["sum"], PARTIAL) for part in early)
    return width(value["data"]), max(derivatives, default=0)

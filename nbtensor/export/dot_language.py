"""Writes Graphviz's language. Every attribute is a quoted string, so no name is read as markup."""

from collections.abc import Callable, Iterator, Mapping

from nbtensor.export.picture import Card
from nbtensor.export.text_metrics import printable

Attributes = Mapping[str, object]

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def statement(subject: str, attributes: Attributes) -> str:
    """Such as `n1 [label="x"];`. An attribute that is a list is written as several lines of text."""

    def quoted(setting: object) -> str:
        lines = setting if isinstance(setting, list) else [setting]
        return '"' + "\\n".join(printable(str(line)).translate(_ESCAPES) for line in lines) + '"'

    return f"{subject} [{', '.join(f'{name}={quoted(setting)}' for name, setting in attributes.items())}];"


def clustered(nodes: Mapping[Card, str], box: Callable[[str], Attributes]) -> Iterator[str]:
    """The statements in `nodes`, each inside a cluster for each box around its card."""
    inside: tuple[str, ...] = ()
    for card in sorted(nodes, key=lambda card: card.boxes):
        while inside != card.boxes[: len(inside)]:
            inside = inside[:-1]
            yield "  " * len(inside) + "}"
        for fold in card.boxes[len(inside) :]:
            yield "  " * len(inside) + f'subgraph "cluster_{fold}" {{ {statement("graph", box(fold))}'
            inside += (fold,)
        yield "  " * len(inside) + nodes[card]
    yield from ("  " * depth + "}" for depth in reversed(range(len(inside))))


def digraph(statements: list[str]) -> str:
    return "digraph tape {\n" + "".join(f"  {line}\n" for line in statements) + "}\n"

"""What a replay must know of the code that ran without being recorded. A file holds none of it."""

from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple


@dataclass(frozen=True, slots=True)
class Hook:
    """A gradient hook, without the objects that it holds, which a tape must not keep alive."""

    name: str
    #: None unless it is written in Python.
    code: CodeType | None = None
    #: Each container that it holds: its name in the hook, and its `id`. That of `grads.append` has no name.
    containers: tuple[tuple[str, int], ...] = ()
    namespace: dict[str, Any] | None = field(default=None, compare=False, repr=False)


class Frame(NamedTuple):
    file: str
    line: int
    namespace: dict[str, Any]


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Entrance:
    """The program entered the tape's block."""

    #: The user's own frames, outermost first.
    frames: tuple[Frame, ...]
    #: How many cells the notebook had run.
    cells: int
    #: How many steps came before it.
    position: int = 0

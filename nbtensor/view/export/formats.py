"""The formats that a tape exports to. A new one is a function and a line in `FORMATS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import IO

from nbtensor.recording import Recording
from nbtensor.view.accounts import Explainer
from nbtensor.view.elements import Json
from nbtensor.view.export.dot import dot_text
from nbtensor.view.export.painter import Painter
from nbtensor.view.export.svg import svg_text
from nbtensor.view.scene import build_scene


class _NoAccounts(Explainer):
    def for_scene(self, recording: Recording) -> dict[str, Json]:
        return {}


@dataclass
class Subject:
    """What one call exports. All its files share one painter, and so one layout."""

    recording: Recording
    depth: int | None = None

    @cached_property
    def painter(self) -> Painter:
        return Painter(self.recording, build_scene(self.recording, depth=self.depth, explainer=_NoAccounts()))


@dataclass(frozen=True)
class Format:
    #: Writes the subject as it is after each of so many steps. It is given just one, unless it `has_pages`.
    write: Callable[[Subject, Sequence[int], IO[bytes]], object]
    has_pages: bool = False


def _svg(subject: Subject, steps: Sequence[int], file: IO[bytes]) -> None:
    file.write(svg_text(subject.painter.draw(steps[0])).encode())


def _dot(subject: Subject, steps: Sequence[int], file: IO[bytes]) -> None:
    file.write(dot_text(subject.painter, steps[0]).encode())


def _png(subject: Subject, steps: Sequence[int], file: IO[bytes]) -> None:
    from nbtensor.view.export.figure import write_png

    write_png(subject.painter.draw(steps[0]), file)


def _pdf(subject: Subject, steps: Sequence[int], file: IO[bytes]) -> None:
    from nbtensor.view.export.figure import write_pdf

    write_pdf(map(subject.painter.draw, steps), file)


FORMATS = {
    "svg": Format(_svg),
    "png": Format(_png),
    "pdf": Format(_pdf, has_pages=True),
    "dot": Format(_dot),
}

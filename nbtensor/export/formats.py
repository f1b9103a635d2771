"""The formats that a tape exports to. A new one is a function and a line in `FORMATS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO

from nbtensor.export.dot import dot_text
from nbtensor.export.page import page_text
from nbtensor.export.painter import Painter
from nbtensor.export.shapes import Drawing
from nbtensor.export.svg import svg_text
from nbtensor.recording import Recording
from nbtensor.reports.text import summary
from nbtensor.view.explanations import Explainer
from nbtensor.view.options import viewer_options
from nbtensor.view.quiz import as_quiz
from nbtensor.view.saved.bundle import for_file
from nbtensor.view.scene import build_scene
from nbtensor.view.schema import Json, Scene


@dataclass
class ExportJob:
    """What one call exports. All its files share one painter, and so one layout."""

    recording: Recording
    depth: int | None = None
    explainer: Explainer = field(default_factory=Explainer)
    quiz: bool = False
    #: Whether each picture is a slide with its step's rule.
    explain: bool = False

    @cached_property
    def bundle(self) -> Json:
        return for_file(self.recording, self.explainer, self.depth)

    @cached_property
    def painter(self) -> Painter:
        return Painter(self.recording, self._scene())

    @cached_property
    def draw(self) -> Callable[[int], Drawing]:
        if not self.explain:
            return self.painter.draw
        from nbtensor.export.slides import Slides  # loads the typesetter

        return Slides(self.recording, self._scene(), self.explainer).draw

    def _scene(self) -> Scene:
        return build_scene(self.recording, depth=self.depth, explain=())


@dataclass(frozen=True)
class Format:
    #: Writes the job as it is after each of so many steps. It is given just one, unless it `has_pages`.
    write: Callable[[ExportJob, Sequence[int], IO[bytes]], object]
    has_pages: bool = False


def _svg(job: ExportJob, steps: Sequence[int], file: IO[bytes]) -> None:
    file.write(svg_text(job.draw(steps[0])).encode())


def _dot(job: ExportJob, steps: Sequence[int], file: IO[bytes]) -> None:
    file.write(dot_text(job.painter, steps[0]).encode())


def _html(job: ExportJob, steps: Sequence[int], file: IO[bytes]) -> None:
    tab = "Chain rule" if job.explain and not job.quiz else None
    options = viewer_options(len(job.recording.steps), step=steps[0], tab=tab, precision=None)
    if job.quiz:
        options = as_quiz(options, job.recording, job.depth, job.explainer)
    file.write(page_text(summary(job.recording), {**job.bundle, "options": options}).encode())


def _png(job: ExportJob, steps: Sequence[int], file: IO[bytes]) -> None:
    from nbtensor.export.figure import write_png

    write_png(job.draw(steps[0]), file)


def _pdf(job: ExportJob, steps: Sequence[int], file: IO[bytes]) -> None:
    from nbtensor.export.figure import write_pdf

    write_pdf(map(job.draw, steps), file)


FORMATS = {
    "html": Format(_html),
    "svg": Format(_svg),
    "png": Format(_png),
    "pdf": Format(_pdf, has_pages=True),
    "dot": Format(_dot),
}

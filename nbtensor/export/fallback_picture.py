"""The picture that a notebook shows where the viewer cannot run."""

from dataclasses import replace

from nbtensor.export.formats import ExportJob
from nbtensor.export.heat import coarse
from nbtensor.export.painter import Painter
from nbtensor.export.shapes import MUTED, Bitmap, Drawing, Text
from nbtensor.export.svg import svg_text
from nbtensor.export.text_metrics import LABEL, width_of
from nbtensor.recording import Recording
from nbtensor.reports.text import summary
from nbtensor.view.schema import Scene

MAX_BYTES = 90_000
#: More would be neither quick nor legible.
_MAX_CARDS = 100


def fallback_svg(
    recording: Recording, scene: Scene | None = None, step: int | None = None, aim: int = MAX_BYTES
) -> str:
    """An SVG of at most `MAX_BYTES`, after `step` steps or all. Pass the scene, if it is built already.

    Past `aim` bytes, its heat maps are coarser. A picture that is still too large loses them, then has its
    folds shut, and at worst is a sentence.
    """
    painter = ExportJob(recording).painter if scene is None else Painter(recording, scene)
    position = len(recording.steps) if step is None else step
    text = _within_bounds(painter, position, aim)
    text = text or _within_bounds(Painter(recording, {**painter.picture.scene, "open": []}), position, aim)
    return text or _sentence(f"{summary(recording)}: too large to draw without the viewer.")


def _within_bounds(painter: Painter, position: int, aim: int) -> str | None:
    if len(painter.picture.cards) > _MAX_CARDS:
        return None
    drawing = painter.draw(position)
    if len((text := svg_text(drawing)).encode()) <= min(aim, MAX_BYTES):
        return text
    shapes = [
        replace(one, image=coarse(one.image)) if isinstance(one, Bitmap) else one for one in drawing.shapes
    ]
    drawing = replace(drawing, shapes=shapes)
    bare = replace(drawing, shapes=[shape for shape in drawing.shapes if not isinstance(shape, Bitmap)])
    return next((text for text in map(svg_text, (drawing, bare)) if len(text.encode()) <= MAX_BYTES), None)


def _sentence(words: str) -> str:
    return svg_text(
        Drawing(round(width_of(words, LABEL)) + 24, 36, words, [Text(12, 22, words, LABEL, MUTED)])
    )

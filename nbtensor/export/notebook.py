"""What a notebook keeps of a viewer: the bundle for our extension, and a picture for everything else."""

import base64
import json

from nbtensor.common.assets import template
from nbtensor.export.fallback_picture import fallback_svg
from nbtensor.recording import Recording
from nbtensor.reports import text
from nbtensor.view.elements import Json
from nbtensor.view.explanations import Explainer
from nbtensor.view.saved.bundle import MIME, Budget, bundle

#: The outputs of a small tape stay under 100 kB, and any tape's, with the widget's own scene, under 1 MB.
_SMALL_TOTAL, _TOTAL = 95_000, 985_000
_SMALL_OPS, _SMALL_ELEMENTS = 24, 50_000
#: A picture is stored twice.
_SMALL_PICTURE, _PICTURE = 18_000, 60_000
_MIN_BUNDLE, _MAX_BUNDLE = 20_000, 300_000
_SECONDS = 0.7


def is_small(recording: Recording) -> bool:
    return (
        len(recording.ops) <= _SMALL_OPS
        and sum(value.shape.numel() for value in recording.values) <= _SMALL_ELEMENTS
    )


def outputs(recording: Recording, scene: Json, options: Json, explainer: Explainer) -> Json:
    """By MIME type. An untrusted notebook shows no SVG, and strips one from HTML unless it is an image."""
    small = is_small(recording)
    svg = fallback_svg(recording, scene, options["step"], aim=_SMALL_PICTURE if small else _PICTURE)
    image = base64.b64encode(svg.encode()).decode()
    table = text.table(recording, gradients="quiz" not in options)
    # A notebook is indented, and this is how deep an output lies in it.
    taken = len(json.dumps([[[[[svg, image, table.splitlines(), options]]]]], indent=1))
    if small and _SMALL_TOTAL - taken >= _MIN_BUNDLE:
        room = _SMALL_TOTAL - taken
    else:
        room = max(min(_TOTAL - taken - len(json.dumps(scene)), _MAX_BUNDLE), _MIN_BUNDLE)
    saved = bundle(recording, scene, options, explainer, Budget(room, _SECONDS))
    html = template("export", "picture.html").render(
        image=image, summary=text.summary(recording), left_out=saved["leftOut"]
    )
    return {MIME: saved, "image/svg+xml": svg, "text/html": html, "text/plain": table}

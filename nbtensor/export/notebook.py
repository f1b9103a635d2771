"""What a notebook keeps of a viewer: the bundle for our extension, and a picture for everything else."""

import base64
import json

from nbtensor.common.assets import template
from nbtensor.export.fallback_picture import fallback_svg
from nbtensor.recording import Recording
from nbtensor.recording.shared_source import shared_source
from nbtensor.reports import text
from nbtensor.view.explanations import Explainer
from nbtensor.view.saved.bundle import MIME, Budget, bundle
from nbtensor.view.saved.work import work_of
from nbtensor.view.schema import Json, Scene

#: The outputs of a small tape stay under 100 kB, and any tape's, with the widget's own scene, under 1 MB.
_SMALL_TOTAL, _TOTAL = 95_000, 985_000
_SMALL_OPS, _SMALL_ELEMENTS = 24, 50_000
#: A picture is stored twice: as SVG, and inside HTML.
_SMALL_PICTURE, _PICTURE = 18_000, 60_000
_MIN_BUNDLE, _MAX_BUNDLE = 20_000, 300_000
#: The work that a saved copy may take beside its findings, and with them. The cell runs until it is done.
_WORK, _MAX_WORK = 250, 700


def is_small(recording: Recording) -> bool:
    return (
        len(recording.ops) <= _SMALL_OPS
        and sum(value.shape.numel() for value in recording.values) <= _SMALL_ELEMENTS
    )


def quick_outputs(
    recording: Recording, scene: Scene, options: Json, explainer: Explainer, key: str, note: str
) -> Json:
    """By MIME type, a saved copy that needs no more work: it has the scene alone."""
    saved = bundle(recording, scene, options, explainer, Budget(_MAX_BUNDLE, 0), note)
    summary = text.summary(recording)
    html = template("export", "picture.html").render(key=key, image=None, summary=summary)
    return {MIME: saved, "text/html": html, "text/plain": summary}


def full_outputs(
    recording: Recording, scene: Scene, options: Json, explainer: Explainer, key: str, note: str
) -> Json:
    """By MIME type. An untrusted notebook shows no SVG, and strips one from HTML unless it is an image.

    The live viewer with the same `key` hides the HTML for as long as it is on the page. Each
    output that has words has the `note`, which says where the numbers came from.
    """
    small = is_small(recording)
    svg = fallback_svg(recording, scene, options["step"], aim=_SMALL_PICTURE if small else _PICTURE)
    image = base64.b64encode(svg.encode()).decode()
    until = options["step"] if "quiz" in options else None
    table = shared_source(recording).message(text.table(recording, until=until))
    table = f"{note}\n{table}" if note else table
    # A notebook file is indented, and an output lies this deep in it.
    taken = len(json.dumps([[[[[svg, image, table.splitlines(), options]]]]], indent=1))
    if small and _SMALL_TOTAL - taken >= _MIN_BUNDLE:
        size = _SMALL_TOTAL - taken
    else:
        size = max(min(_TOTAL - taken - len(json.dumps(scene)), _MAX_BUNDLE), _MIN_BUNDLE)
    work = min(_WORK + work_of(recording, "findings", {}), _MAX_WORK)
    saved = bundle(recording, scene, options, explainer, Budget(size, work), note)
    html = template("export", "picture.html").render(
        key=key, image=image, summary=text.summary(recording), left_out=saved["leftOut"], note=note
    )
    return {MIME: saved, "image/svg+xml": svg, "text/html": html, "text/plain": table}

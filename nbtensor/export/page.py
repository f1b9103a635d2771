"""The whole viewer and one tape, as a web page that needs nothing else."""

import base64
import gzip
from functools import cache

from nbtensor.common.assets import read_static, template
from nbtensor.view.saved.bundle import MIME
from nbtensor.view.schema import Json


def page_text(title: str, bundle: Json) -> str:
    licences = read_static("THIRD-PARTY.txt").decode()
    return template("export", "page.html").render(
        title=title, mime=MIME, bundle=bundle, code=_code(), licences=licences
    )


@cache
def _code() -> str:
    return base64.b64encode(gzip.compress(read_static("page.js"), compresslevel=6, mtime=0)).decode()

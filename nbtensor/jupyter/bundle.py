"""The viewer's code, in one widget model that every viewer of this kernel imports it from.

anywidget sends its `_esm` again with each instance, so that holds only a small loader.
"""

import gzip
from pathlib import Path
from typing import ClassVar

import ipywidgets  # type: ignore[import-untyped]
import traitlets

STATIC = Path(__file__).parent.parent / "static"


def read_static(name: str) -> bytes:
    try:
        return (STATIC / name).read_bytes()
    except FileNotFoundError:
        advice = "Run `npm ci && npm run build` in extension/."
        raise RuntimeError(f"The viewer is not built: {STATIC / name} is missing. {advice}") from None


class Bundle(ipywidgets.Widget):  # type: ignore[misc]
    gzipped = traitlets.Bytes().tag(sync=True)
    _shared: ClassVar["Bundle | None"] = None

    @classmethod
    def shared(cls) -> "Bundle":
        # `Widget.close_all()` closes this one too.
        if cls._shared is None or cls._shared.comm is None:
            cls._shared = cls(gzipped=gzip.compress(read_static("viewer.js"), compresslevel=6))
        return cls._shared

    def __repr__(self) -> str:
        return object.__repr__(self)

"""The viewer's code, in one widget model that every viewer of this kernel imports it from.

anywidget sends its `_esm` again with each instance, so that holds only a small loader.
"""

from typing import ClassVar

import ipywidgets  # type: ignore[import-untyped]
import traitlets

from nbtensor.view.static import read_static


class Bundle(ipywidgets.Widget):  # type: ignore[misc]
    gzipped = traitlets.Bytes().tag(sync=True)
    _shared: ClassVar["Bundle | None"] = None

    @classmethod
    def shared(cls) -> "Bundle":
        if not cls.is_sent():
            cls._shared = cls(gzipped=read_static("viewer.js.gz"))
        assert cls._shared is not None
        return cls._shared

    @classmethod
    def is_sent(cls) -> bool:
        # `Widget.close_all()` closes this one too.
        return cls._shared is not None and cls._shared.comm is not None

    def __repr__(self) -> str:
        return object.__repr__(self)

"""The viewer's code, in one widget model that every viewer of this kernel imports it from.

anywidget sends its `_esm` again with each instance, so that holds only a small loader. The code is most of
a megabyte, and a page with our JupyterLab extension has its own, so the model starts empty.
"""

from typing import ClassVar

import ipywidgets  # type: ignore[import-untyped]
import traitlets

from nbtensor.common.assets import read_static
from nbtensor.jupyter.front_end import in_marimo


class ViewerCode(ipywidgets.Widget):  # type: ignore[misc]
    gzipped = traitlets.Bytes(None, allow_none=True).tag(sync=True)
    _shared: ClassVar["ViewerCode | None"] = None

    def __init__(self) -> None:
        super().__init__()
        self.on_msg(lambda code, _message, _buffers: code.fill())

    @classmethod
    def shared(cls) -> "ViewerCode":
        # marimo closes a model when the cell that made it is run again, so there each viewer has its own.
        if in_marimo():
            return cls()
        # `Widget.close_all()` closes this one too.
        if cls._shared is None or cls._shared.comm is None:
            cls._shared = cls()
        return cls._shared

    def fill(self) -> None:
        if self.gzipped is None:
            self.gzipped = read_static("viewer.js.gz")

    def __repr__(self) -> str:
        return object.__repr__(self)

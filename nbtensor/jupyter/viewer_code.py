"""The viewer's code, in one widget model that every viewer of this kernel imports it from.

anywidget sends its `_esm` again with each instance, so that holds only a small loader. The code is most of
a megabyte, and a page with our JupyterLab extension has its own, so the model starts empty.
"""

from typing import Any, ClassVar

import ipywidgets  # type: ignore[import-untyped]
import traitlets
from IPython.core.getipython import get_ipython

from nbtensor.common.assets import read_static


class ViewerCode(ipywidgets.Widget):  # type: ignore[misc]
    gzipped = traitlets.Bytes(None, allow_none=True).tag(sync=True)
    _shared: ClassVar["ViewerCode | None"] = None

    def __init__(self) -> None:
        super().__init__()
        self.on_msg(lambda code, _message, _buffers: code.fill())

    @classmethod
    def shared(cls) -> "ViewerCode":
        # `Widget.close_all()` closes this one too.
        if cls._shared is None or cls._shared.comm is None:
            cls._shared = cls()
        return cls._shared

    def fill(self) -> None:
        if self.gzipped is None:
            self.gzipped = read_static("viewer.js.gz")

    def __repr__(self) -> str:
        return object.__repr__(self)


def page_can_ask() -> bool:
    """Whether someone is running the cell. nbconvert and its kind say that they cannot answer `input()`."""
    kernel: Any = getattr(get_ipython(), "kernel", None)
    return hasattr(kernel, "get_parent") and bool(kernel.get_parent().get("content", {}).get("allow_stdin"))

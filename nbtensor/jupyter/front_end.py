"""What kind of notebook the code runs in, if any."""

import sys
from typing import Any

from IPython.core.getipython import get_ipython


def in_jupyter() -> bool:
    """Whether this is a Jupyter kernel, whatever page it serves: JupyterLab's, Colab's or none."""
    return hasattr(get_ipython(), "kernel")


def in_marimo() -> bool:
    return "marimo" in sys.modules and bool(sys.modules["marimo"].running_in_notebook())


def page_can_ask() -> bool:
    """Whether someone is running the cell. nbconvert and its kind say that they cannot answer `input()`."""
    kernel: Any = getattr(get_ipython(), "kernel", None)
    return hasattr(kernel, "get_parent") and bool(kernel.get_parent().get("content", {}).get("allow_stdin"))

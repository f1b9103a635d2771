"""TODO"""

from typing import Any

from IPython.display import display


def show(widget: Any, text: str | None = None) -> None:
    data, metadata = widget._repr_mimebundle_()
    display({**data, **({"text/plain": text} if text else {})}, metadata=metadata, raw=True)

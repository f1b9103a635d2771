"""Sends what a live program prints and displays to its own cell, on ipykernel 6, which Colab has.

That kernel files all output under the message that it handled last. For a click in the viewer, this is no
cell, and the output is lost. ipykernel 7 keeps the message in a context variable, as this does.
"""

import sys
from contextvars import Context, ContextVar
from functools import cache, partial
from typing import Any

#: The message that ran the program's cell.
_cell: ContextVar[Any] = ContextVar("cell", default=None)


def keep_under_this_cell(shell: Any, context: Context) -> None:
    """Whatever runs in `context`, or in a copy of it, has its output under the cell that is running now."""
    ipykernel = sys.modules.get("ipykernel")
    if ipykernel and ipykernel.version_info < (7,) and hasattr(shell.display_pub, "register_hook"):
        context.run(_cell.set, shell.parent_header)
        _wrap_publisher(shell.display_pub)
        for stream in sys.stdout, sys.stderr:
            if hasattr(stream, "pub_thread"):
                _wrap_stream(stream)


@cache
def _wrap_stream(stream: Any) -> None:
    stream.write = partial(_write, stream, stream.write)


@cache
def _wrap_publisher(publisher: Any) -> None:
    publisher.publish = partial(_publish, publisher, publisher.publish)


def _write(stream: Any, write: Any, text: str) -> Any:
    cell = _cell.get()
    if cell is None or not isinstance(text, str) or not text:
        return write(text)
    content = {"name": stream.name, "text": text}
    stream.session.send(stream.pub_thread, "stream", content, parent=cell, ident=stream.topic)
    return len(text)


def _publish(publisher: Any, publish: Any, *arguments: Any, **options: Any) -> None:
    if (cell := _cell.get()) is None:
        publish(*arguments, **options)
        return

    def refile(message: dict[str, Any]) -> dict[str, Any]:
        return {**message, "parent_header": cell["header"]}

    # A hook sees only the messages of the thread that registers it.
    publisher.register_hook(refile)
    try:
        publish(*arguments, **options)
    finally:
        publisher.unregister_hook(refile)

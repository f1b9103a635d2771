"""Ties each live session to the cell that made it, and to the kernel's interrupt."""

import sys
import traceback
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from IPython.core.getipython import get_ipython

from nbtensor.jupyter import between_cells
from nbtensor.jupyter.thread_output import keep_under_this_cell
from nbtensor.stepping.program import LiveProgram
from nbtensor.stepping.worker import Worker

#: Each session's worker, and the id of its cell if the front end gave one.
_cells: weakref.WeakKeyDictionary[Worker, str | None] = weakref.WeakKeyDictionary()
#: The programs whose sessions no variable holds, by their cell's id or else its code.
_unnamed: dict[str, LiveProgram] = {}


def track_worker(worker: Worker) -> None:
    """Close the worker when its cell is run again or the kernel is interrupted, and print its errors."""
    between_cells.watch_worker(worker)
    shell: Any = get_ipython()
    if shell is None:
        return
    _register_events(shell)
    keep_under_this_cell(shell, worker.context)
    _cells[worker] = _metadata(shell).get("cellId")
    worker.observers.append(partial(_report, shell, weakref.ref(worker)))
    # ipykernel puts this handler in place between messages. Its own ignores the interrupt.
    if hasattr(getattr(shell, "kernel", None), "saved_sigint_handler"):
        shell.kernel.saved_sigint_handler = _interrupted_while_idle


def keep(program: LiveProgram, code: str) -> None:
    """Keep a program alive until its cell is run again or deleted."""
    _unnamed[_cells.get(program.worker) or code] = program


def at_end(program: LiveProgram, show: Callable[[Worker], None]) -> None:
    """What `show` displays once the program has ended appears under the program's own cell."""
    program.worker.observers.append(partial(_show_if_ended, weakref.ref(program.worker), show))


def _metadata(shell: Any) -> dict[str, Any]:
    return dict((getattr(shell, "parent_header", None) or {}).get("metadata", {}))


@cache
def _register_events(shell: Any) -> None:
    shell.events.register("pre_run_cell", partial(_before_cell, shell))
    shell.events.register("post_run_cell", _after_cell)


def _before_cell(shell: Any, info: Any) -> None:
    for gone in (info.cell_id, *_metadata(shell).get("deletedCells", ())):
        if program := _unnamed.pop(gone, None):
            program.close()
    for worker, cell in list(_cells.items()):
        if cell is not None and cell == info.cell_id:
            worker.close()


def _after_cell(result: Any) -> None:
    """An interrupt that stopped a cell was meant for what was running, and not for a paused program."""
    if result is not None and isinstance(result.error_in_exec, KeyboardInterrupt):
        for worker in [worker for worker in _cells if worker.status == "running"]:
            worker.close()


def _interrupted_while_idle(*_: object) -> None:
    workers = list(_cells)
    for worker in [worker for worker in workers if worker.status == "running"] or workers:
        worker.close()


def _report(shell: Any, reference: weakref.ref[Worker]) -> None:
    """Print the program's exception under its own cell, unless a caller is about to be handed it."""
    worker = reference()
    if worker and worker.is_current and (error := worker.error) is not None and not worker.waiters:
        lines = shell.InteractiveTB.structured_traceback(type(error), error, error.__traceback__, tb_offset=0)
        sys.stdout.flush()
        worker.context.copy().run(print, shell.InteractiveTB.stb2text(lines), file=sys.stderr, flush=True)
        traceback.clear_frames(error.__traceback__)


def _show_if_ended(reference: weakref.ref[Worker], show: Callable[[Worker], None]) -> None:
    worker = reference()
    if worker and worker.is_current and worker.ending:
        worker.context.copy().run(show, worker)

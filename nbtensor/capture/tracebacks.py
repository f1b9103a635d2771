"""What a tape does with the traceback of an exception that ends its block."""

import contextlib
import traceback
from types import TracebackType

from torch.overrides import handle_torch_function

from nbtensor.names.frames import is_ours


def close_interrupted_blocks(error: BaseException) -> None:
    """Run the clean-up of a `contextmanager` that was interrupted as it entered or left its block.

    Torch uses one to take a mode off the stack. It would put ours back when the traceback is freed.
    """
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_filename == contextlib.__file__:
            generator = getattr(frame.f_locals.get("self"), "gen", None)
            if getattr(generator, "gi_suspended", False):
                generator.close()  # type: ignore[union-attr]


def drop_our_frames(error: BaseException) -> None:
    """Drop our frames that only pass a call along. They set `__tracebackhide__`, as for pytest."""
    kept: list[TracebackType] = []
    entry = error.__traceback__
    while entry is not None:
        code = entry.tb_frame.f_code
        if not (kept and is_ours(code) and "__tracebackhide__" in code.co_varnames):
            kept.append(entry)
        elif kept[-1].tb_frame.f_code is handle_torch_function.__code__:
            # A torch function written in Python is in the traceback twice: it called the mode, which called
            # it.
            del kept[max(1, len(kept) - 2) :]
        entry = entry.tb_next
    for entry, following in zip(kept, [*kept[1:], None], strict=False):
        entry.tb_next = following

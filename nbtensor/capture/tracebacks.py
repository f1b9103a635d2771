"""Gives an exception the traceback that it would have had with no tape."""

from types import TracebackType

from torch.overrides import handle_torch_function

from nbtensor.capture.names.frames import is_ours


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

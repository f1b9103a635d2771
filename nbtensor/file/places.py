"""Where files go and come from: a path, an fsspec URL, or a file that is open already."""

import errno
import io
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec  # type: ignore[import-untyped]

from nbtensor.common.interrupts import context_manager

FileTarget = str | os.PathLike[str] | IO[bytes]

_URL = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]+://")


def name_of(target: FileTarget) -> str:
    if isinstance(target, str | os.PathLike):
        return os.fspath(target)
    names = (getattr(target, attribute, None) for attribute in ("name", "path"))
    return next((name for name in names if isinstance(name, str)), f"<{type(target).__name__}>")


def local_path(target: FileTarget) -> Path | None:
    """The file on this machine that a path or URL stands for, if it does."""
    if not isinstance(target, str | os.PathLike):
        return None
    if not _URL.match(name_of(target)):
        return Path(target).expanduser()
    system, path = fsspec.url_to_fs(name_of(target))
    return Path(path) if isinstance(system, fsspec.get_filesystem_class("file")) else None


def fingerprint(target: str | Path) -> object:
    """Something that differs once the file has been written. None if there is no such file."""
    if path := local_path(target):
        status = path.stat() if path.exists() else None
        return status and (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    system, remote = fsspec.url_to_fs(name_of(target))
    system.invalidate_cache()
    return system.ukey(remote) if system.exists(remote) else None


@context_manager
def reading(target: FileTarget) -> Iterator[IO[bytes]]:
    """A file that can seek, as a zip's reader needs."""
    with _open(target) as file:
        if file.seekable():
            yield file
        else:
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(file, copy)
                yield copy


def writing(target: FileTarget) -> AbstractContextManager[IO[bytes]]:
    """A temporary file that goes to `target` only if the block raises nothing, so no old file is damaged."""
    if not isinstance(target, str | os.PathLike):
        return _write_then_copy(_binary(target, "write"))
    path = local_path(target)
    return _write_then_move(*fsspec.url_to_fs(name_of(target))) if path is None else _write_then_replace(path)


@context_manager
def _open(target: FileTarget) -> Iterator[IO[bytes]]:
    if not isinstance(target, str | os.PathLike):
        yield _binary(target, "read")
        return
    if path := local_path(target):
        opened = path.open("rb")
    else:
        system, remote = fsspec.url_to_fs(name_of(target))
        opened = system.open(remote, "rb")
    with opened as file:
        yield file


def _binary(file: IO[bytes], method: str) -> IO[bytes]:
    if not hasattr(file, method):
        raise TypeError(f"path must be a string, a Path or an open file, not {type(file).__name__}.")
    if isinstance(file, io.TextIOBase):
        raise TypeError(f'{name_of(file)} is open as text. Open it in binary mode, with "{method[0]}b".')
    return file


@context_manager
def _write_then_copy(file: IO[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as draft:
        yield draft
        draft.seek(0)
        shutil.copyfileobj(draft, file)


@context_manager
def _write_then_replace(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():
        # Write into a device or a pipe, which must not be replaced. For a folder, `open` raises the error.
        with path.open("wb") as special, _write_then_copy(special) as file:
            yield file
        return
    target = path.resolve()
    draft = target.with_name(_draft_name())
    if target.exists() and not os.access(target, os.W_OK):
        raise _error(errno.EACCES, path)
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno and error.filename in (None, str(draft)):
            raise _error(error.errno, path) from None
        raise
    finally:
        with suppress(OSError):
            draft.unlink()


@context_manager
def _write_then_move(system: Any, path: str) -> Iterator[IO[bytes]]:
    if system.isdir(path):
        raise _error(errno.EISDIR, path)
    draft = path.removesuffix(path.rpartition("/")[2]) + _draft_name()
    try:
        with system.open(draft, "wb") as remote, _write_then_copy(remote) as file:
            yield file
        system.mv(draft, path)
    except BaseException:
        with suppress(Exception):  # the first error is the one to report
            system.rm_file(draft)
        raise


def _draft_name() -> str:
    return f".nbtensor-{uuid.uuid4().hex}.tmp"


def _error(code: int, path: object) -> OSError:
    return OSError(code, os.strerror(code), str(path))

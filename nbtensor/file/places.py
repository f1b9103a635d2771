"""Where files go and come from: a path, an fsspec URL, or a file that is open already."""

import errno
import io
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import fsspec  # type: ignore[import-untyped]

FileTarget = str | os.PathLike[str] | IO[bytes]

_URL = re.compile(r"(\w+::)*[a-zA-Z][\w+.-]+://")


def name_of(place: FileTarget) -> str:
    if isinstance(place, str | os.PathLike):
        return os.fspath(place)
    names = (getattr(place, attribute, None) for attribute in ("name", "path"))
    return next((name for name in names if isinstance(name, str)), f"<{type(place).__name__}>")


def local_path(place: FileTarget) -> Path | None:
    """The file on this machine that a path or URL stands for, if it does."""
    if not isinstance(place, str | os.PathLike):
        return None
    if not _URL.match(name_of(place)):
        return Path(place).expanduser()
    system, path = fsspec.url_to_fs(name_of(place))
    return Path(path) if isinstance(system, fsspec.get_filesystem_class("file")) else None


@contextmanager
def reading(place: FileTarget) -> Iterator[IO[bytes]]:
    """A file that can seek, as a zip's reader needs."""
    with _open(place) as file:
        if file.seekable():
            yield file
        else:
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(file, copy)
                yield copy


def writing(place: FileTarget) -> AbstractContextManager[IO[bytes]]:
    """A file whose contents reach `place` only if the block ends well."""
    if not isinstance(place, str | os.PathLike):
        return _then_copied(_binary(place, "write"))
    path = local_path(place)
    return _then_moved(*fsspec.url_to_fs(name_of(place))) if path is None else _then_replaced(path)


@contextmanager
def _open(place: FileTarget) -> Iterator[IO[bytes]]:
    if not isinstance(place, str | os.PathLike):
        yield _binary(place, "read")
        return
    if path := local_path(place):
        opened = path.open("rb")
    else:
        system, remote = fsspec.url_to_fs(name_of(place))
        opened = system.open(remote, "rb")
    with opened as file:
        yield file


def _binary(file: IO[bytes], method: str) -> IO[bytes]:
    if not hasattr(file, method):
        raise TypeError(f"path must be a string, a Path or an open file, not {type(file).__name__}.")
    if isinstance(file, io.TextIOBase):
        raise TypeError(f'{name_of(file)} is open as text. Open it in binary mode, with "{method[0]}b".')
    return file


@contextmanager
def _then_copied(file: IO[bytes]) -> Iterator[IO[bytes]]:
    with tempfile.TemporaryFile() as draft:
        yield draft
        draft.seek(0)
        shutil.copyfileobj(draft, file)


@contextmanager
def _then_replaced(path: Path) -> Iterator[IO[bytes]]:
    if path.exists() and not path.is_file():
        # A device or a pipe must not be replaced by a file, and `open` has the words for a folder.
        with path.open("wb") as special, _then_copied(special) as file:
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


@contextmanager
def _then_moved(system: Any, path: str) -> Iterator[IO[bytes]]:
    if system.isdir(path):
        raise _error(errno.EISDIR, path)
    draft = path.removesuffix(path.rpartition("/")[2]) + _draft_name()
    try:
        with system.open(draft, "wb") as remote, _then_copied(remote) as file:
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

"""File names that say nothing of the machine or its user, for whatever may be shared."""

import os
import re
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath

_LIBRARY_FOLDERS = ("site-packages", "dist-packages")
#: A kernel names each cell as a file in a temporary folder of its own.
_KERNEL_FOLDER = re.compile(r"(ipykernel|xpython)_\d+")
_WINDOWS_ROOT = r"(?:[A-Za-z]:[\\/]|\\\\)"
#: An absolute path in a sentence. Only a quoted one may hold spaces.
_PATH = re.compile(
    rf"""(?<=["'])(?:/|{_WINDOWS_ROOT})[^"'\n]+(?=["'])"""
    rf"""|(?<![^\s(\[=])(?:/|{_WINDOWS_ROOT})(?:[\w.@+~-]+[\\/])+[\w.@+~-]*\w"""
)


def is_absolute(file: str) -> bool:
    """On any system, since a tape may come from another."""
    return _pure(file).is_absolute()


def in_library(file: str) -> bool:
    return any(part in _LIBRARY_FOLDERS for part in _pure(file).parts)


def as_library(name: str) -> str:
    """A path for which `in_library` holds, and whose `short_name` is `name`."""
    return f"{_LIBRARY_FOLDERS[0]}/{name}"


def short_name(file: str) -> str:
    """The path from site-packages, or else the working folder, or else its package; or the base name."""
    if not file or file.startswith("<"):
        return shorten_paths(file)
    path = _pure(file)
    if in_library(file):
        last = max(at for at, part in enumerate(path.parts) if part in _LIBRARY_FOLDERS)
        return "/".join(path.parts[last + 1 :])
    if not path.is_absolute() and ".." not in path.parts:
        return path.as_posix()
    if _KERNEL_FOLDER.fullmatch(path.parent.name) or (path.is_absolute() and not os.path.isabs(file)):
        return path.name
    local = Path(os.path.normpath(file))
    return _from_working_folder(local) or _from_package(local)


def shorten_paths(text: str) -> str:
    """The text, with a short name for each absolute path."""
    return _PATH.sub(lambda found: short_name(found[0]) if _is_a_path(found[0]) else found[0], text)


def _is_a_path(text: str) -> bool:
    """As opposed to the divisions in `a /b/c`."""
    path = _pure(text)
    return len(path.parts) > 2 and (bool(path.drive or path.suffix) or os.path.isdir(path.parents[-2]))


def _pure(file: str) -> PurePath:
    return PureWindowsPath(file) if os.name == "nt" or re.match(_WINDOWS_ROOT, file) else PurePosixPath(file)


def _from_working_folder(path: Path) -> str | None:
    try:
        folder = Path.cwd()
        # From "/" or "/home", a relative path would still hold the user's name.
        if folder == folder.parent or folder in Path(os.path.expanduser("~")).parents:
            return None
        path = path if path.is_relative_to(folder) else path.resolve()
        return path.relative_to(folder).as_posix()
    except (OSError, ValueError, RuntimeError):  # it is elsewhere, or the working folder was deleted
        return None


def _from_package(path: Path) -> str:
    parts = [path.name]
    for folder in path.parents:
        if folder.name in ("", "..") or not os.path.isfile(folder / "__init__.py"):
            break
        parts.insert(0, folder.name)
    return "/".join(parts)

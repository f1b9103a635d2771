"""Saves a recording as a zip, and loads one. Loading does not trust the file."""

import json
import struct
import zlib
from collections.abc import Mapping
from typing import IO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import msgspec
import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from nbtensor.file import places, schema
from nbtensor.file.consistency import contradictions
from nbtensor.file.reader import Reader
from nbtensor.file.tensors import restore
from nbtensor.file.writer import Writer
from nbtensor.recording.graph import Op
from nbtensor.recording.timeline import Recording

MANIFEST, BUNDLE, EXTRAS = "manifest.json", "viewer.json", "extras.json"
#: What a file may unpack to unless the caller allows more.
MAX_BYTES = 4 * 2**30
#: The manifest's limit is this many times smaller, since its JSON takes far more memory once parsed.
_MANIFEST_DIVISOR = 16
#: A shard is copied as it is written or read, so these bound the extra memory that either needs.
_SHARD_BYTES, _SHARD_TENSORS = 2**25, 4096
#: A larger shard is not compressed. It is mostly floats, which take long to compress and barely shrink.
_MAX_COMPRESSED = 2**22
_ZIP_MAGIC = b"PK\x03\x04"
#: What zipfile, msgspec, safetensors and torch raise for a corrupt file.
_FORMAT_ERRORS = (BadZipFile, zlib.error, struct.error, EOFError, SafetensorError, msgspec.MsgspecError)
_CONTENT_ERRORS = (ValueError, TypeError, LookupError, RuntimeError, OverflowError)


class TapeFileError(ValueError):
    """A file cannot be read as a tape. The message names the file and the cause."""


class _BadFile(Exception):
    """Its message continues a sentence that starts with the file's name, such as "is empty"."""


def save(
    recording: Recording, target: places.FileTarget, jacobians: Mapping[Op, Mapping[int, Tensor]], bundle: str
) -> None:
    """`bundle` is for a viewer with no Python. It goes before the tensors, which a browser need not fetch."""
    writer = Writer(recording, jacobians)
    manifest, shards = writer.manifest(), _shards(writer.tensors.blocks)
    manifest.shards = len(shards)
    with places.writing(target) as file, ZipFile(file, "w") as archive:
        _write_member(archive, MANIFEST, _as_json(manifest), ZIP_DEFLATED)
        _write_member(archive, BUNDLE, bundle.encode(), ZIP_DEFLATED)
        for number, indices in enumerate(shards):
            content = safetensors.torch.save({str(index): writer.tensors.entry(index) for index in indices})
            method = ZIP_DEFLATED if len(content) <= _MAX_COMPRESSED else ZIP_STORED
            _write_member(archive, _shard_name(number), content, method)
        if (extras := writer.extras()) != schema.Extras():
            _write_member(archive, EXTRAS, _as_json(extras), ZIP_DEFLATED)


def _as_json(record: msgspec.Struct) -> bytes:
    # Use `json`, since msgspec refuses the lone surrogates that a path or an error message may hold.
    text = json.dumps(msgspec.to_builtins(record), ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="replace")


def _shards(blocks: dict[int, Tensor]) -> list[list[int]]:
    shards: list[list[int]] = []
    room = 0
    for index, block in blocks.items():
        if not shards or block.nbytes > room or len(shards[-1]) == _SHARD_TENSORS:
            shards.append([])
            room = _SHARD_BYTES
        shards[-1].append(index)
        room -= block.nbytes
    return shards


def _shard_name(number: int) -> str:
    return f"tensors-{number}.safetensors"


def _write_member(archive: ZipFile, name: str, content: bytes, method: int) -> None:
    # With no date in it, the same content always gives the same file.
    info = ZipInfo(name)
    info.external_attr = 0o644 << 16
    archive.writestr(info, content, method)


def load(target: places.FileTarget, max_bytes: int = MAX_BYTES) -> Recording:
    name = places.name_of(target)
    with places.reading(target) as file:
        try:
            with _open_zip(file) as archive:
                return _read(archive, max_bytes)
        except _BadFile as problem:
            raise TapeFileError(f"{name} {problem}.") from None
        except (*_FORMAT_ERRORS, *_CONTENT_ERRORS) as error:
            cause = str(error).partition("\n")[0][:300].rstrip(".") or "it ends too soon"
            raise TapeFileError(f"{name} is corrupt: {cause}.") from error


def _open_zip(file: IO[bytes]) -> ZipFile:
    file.seek(0)
    start = file.read(len(_ZIP_MAGIC))
    if not start:
        raise _BadFile("is empty")
    try:
        return ZipFile(file)
    except BadZipFile:
        if _ZIP_MAGIC.startswith(start):
            raise _BadFile("is truncated or corrupt: the zip's table of contents cannot be read") from None
        raise _BadFile("is not a tape file: it is not a zip archive") from None


def _read(archive: ZipFile, max_bytes: int) -> Recording:
    if MANIFEST not in archive.namelist():
        raise _BadFile(f"is not a tape file: it is a zip archive with no {MANIFEST}")
    total = sum(info.file_size for info in archive.infolist())
    _check_size("contents", total, max_bytes)
    manifest_limit = max(max_bytes, MAX_BYTES) // _MANIFEST_DIVISOR
    _check_size("a manifest", archive.getinfo(MANIFEST).file_size, manifest_limit)
    manifest = _manifest(_read_member(archive, MANIFEST))
    extras = schema.Extras()
    if EXTRAS in archive.namelist():
        _check_size(f"an {EXTRAS}", archive.getinfo(EXTRAS).file_size, manifest_limit)
        extras = msgspec.json.decode(_read_member(archive, EXTRAS), type=schema.Extras)
    if BUNDLE in archive.namelist():
        _read_member(archive, BUNDLE)  # only to verify its checksum
    entries: dict[str, Tensor] = {}
    for number in range(manifest.shards):
        entries |= safetensors.torch.load(_read_member(archive, _shard_name(number)))
    recording = Reader(manifest, extras, restore(manifest.tensors, entries)).recording
    if contradiction := next(contradictions(recording), None):
        raise ValueError(contradiction)
    return recording


def _check_size(what: str, size: int, most: int) -> None:
    if size > most:
        raise _BadFile(
            f"declares {what} of {size:,} bytes, which is past the limit of {most:,}. "
            "If you trust it, give nt.load a larger max_bytes"
        )


def _read_member(archive: ZipFile, name: str) -> bytes:
    try:
        info = archive.getinfo(name)
    except KeyError:
        raise ValueError(f"{name} is missing") from None
    # Guards against zip bombs. zipfile limits what it unpacks only for these methods, and a `read(size)`.
    if info.compress_type not in (ZIP_STORED, ZIP_DEFLATED):
        raise ValueError(f"{name} is neither stored nor deflated")
    if not 0 <= info.header_offset <= archive.start_dir - info.compress_size:
        raise ValueError(f"{name} lies outside the file")
    with archive.open(info) as member:
        return member.read(info.file_size)


def _manifest(content: bytes) -> schema.Manifest:
    try:
        header = msgspec.json.decode(content, type=schema.Header)
    except msgspec.ValidationError as error:
        raise _BadFile(f"is not a tape file: its {MANIFEST} gives no format and version ({error})") from None
    if header.format != schema.FORMAT:
        raise _BadFile(f"is not a tape file: its format is {header.format[:40]!r}")
    if header.version > schema.VERSION:
        raise _BadFile(
            f"has format version {header.version}, which is newer than the version {schema.VERSION} "
            "that this release reads. Upgrade nbtensor"
        )
    return msgspec.json.decode(content, type=schema.Manifest)

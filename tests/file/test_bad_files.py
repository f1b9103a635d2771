"""A file that is no sound tape is refused by name, and nothing in it is run."""

import io
import json
import pickle
import random
import struct
import sys
import tracemalloc
import zipfile

import pytest
import torch

import nbtensor as nt
from nbtensor.view.scene import build_scene

MANIFEST, TENSORS = "manifest.json", "tensors-0.safetensors"


def members(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(files, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def edited(content, *path, to):
    files = members(content)
    node = manifest = json.loads(files[MANIFEST])
    for key in path[:-1]:
        node = node[key]
    node[path[-1]] = to
    return zipped(files | {MANIFEST: json.dumps(manifest)})


def declaring(content, size):
    """The manifest's size in the zip's table of contents."""
    at = content.index(b"PK\x01\x02") + 24
    return content[:at] + struct.pack("<I", size) + content[at + 4 :]


def checkpoint(_):
    torch.save({"weight": torch.ones(2)}, buffer := io.BytesIO())
    return buffer.getvalue()


def vast_entry(content):
    header = json.dumps({"0": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4 * 10**12]}}).encode()
    return zipped(members(content) | {TENSORS: struct.pack("<Q", len(header)) + header})


def nested(depth):
    return json.loads('{"type": "compound", "kind": "list", "items": [' * depth + "]}" * depth)


FAULTS = {
    "empty": (lambda good: b"", "is empty"),
    "cut in half": (lambda good: good[: len(good) // 2], "is truncated"),
    "cut at once": (lambda good: good[:2], "is truncated"),
    "text": (lambda good: b"x = 1\n", "is not a tape file"),
    "pickle": (lambda good: pickle.dumps({"a": 1}), "is not a tape file"),
    "checkpoint": (checkpoint, "is not a tape file: it is a zip archive with no manifest.json"),
    "another manifest": (lambda good: zipped({MANIFEST: '{"name": "app"}'}), "is not a tape file"),
    "another format": (lambda good: edited(good, "format", to="epub"), "its format is 'epub'"),
    "newer": (lambda good: zipped({MANIFEST: '{"format": "nbtape", "version": 2}'}), "version 2.*Upgrade"),
    "flipped": (lambda good: good[:200] + bytes([good[200] ^ 1]) + good[201:], "is corrupt"),
    "no json": (lambda good: zipped({MANIFEST: "{"}), "is corrupt"),
    "endless json": (lambda good: zipped({MANIFEST: '{"a":' + "[" * 10**6}), "is corrupt"),
    "no tensors": (lambda good: zipped({MANIFEST: members(good)[MANIFEST]}), f"{TENSORS} is missing"),
    "bzip2": (lambda good: zipped(members(good), zipfile.ZIP_BZIP2), "neither stored nor deflated"),
    "wrong type": (lambda good: edited(good, "ops", 1, "name", to=3), r"Expected `str`.*ops\[1\]\.name"),
    "dangling": (lambda good: edited(good, "ops", 1, "inputs", to=[999]), "value 999, which is not there"),
    "negative": (lambda good: edited(good, "ops", 1, "inputs", to=[-1]), ">= 0"),
    "looping states": (lambda good: edited(good, "values", 3, "previous", to=3), "its previous state"),
    "looping groups": (lambda good: edited(good, "groups", 0, "parent", to=0), "group 0"),
    "deep argument": (lambda good: edited(good, "ops", 0, "args", to=[nested(50)]), "nested more than"),
    "unknown dtype": (lambda good: edited(good, "values", 0, "dtype", to="load"), "no dtype named 'load'"),
    "vast value": (lambda good: edited(good, "values", 0, "shape", to=[10**12]), "declared with shape"),
    "vast tensor": (lambda good: edited(good, "tensors", 0, "shape", to=[10**12]), "but stored as"),
    "vast entry": (vast_entry, "is corrupt"),
    "vast manifest": (lambda good: declaring(good, 2**30), "1,073,741,824 bytes.*limit of 268,435,456"),
    "vast contents": (lambda good: declaring(good, 2**32 - 2), "limit of 4,294,967,296"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_error_names_the_file_and_the_cause(fault, tape, saved, tmp_path):
    spoil, cause = FAULTS[fault]
    (path := tmp_path / "run.nbtape").write_bytes(spoil(saved(tape)))
    with pytest.raises(nt.TapeFileError, match=cause) as raised:
        nt.load(path)
    assert str(raised.value).startswith(f"{path} ")
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("declared", [None, 100])
def test_a_bomb_is_not_unpacked_whatever_size_it_declares(declared):
    bomb = zipped({MANIFEST: bytes(20_000_000)}, zipfile.ZIP_DEFLATED)
    file = io.BytesIO(declaring(bomb, declared) if declared else bomb)
    tracemalloc.start()
    try:
        with pytest.raises(nt.TapeFileError, match="CRC" if declared else "past the limit"):
            nt.load(file, max_bytes=10**6)
        assert tracemalloc.get_traced_memory()[1] < 10**6
    finally:
        tracemalloc.stop()


def test_sparse_indices_are_checked(saved):
    x = torch.eye(3).to_sparse()
    with nt.GradientTape() as tape:
        x.clone()
    with pytest.raises(nt.TapeFileError, match="inconsistent with indices"):
        nt.load(io.BytesIO(edited(saved(tape), "tensors", 2, "shape", to=[2, 2])))


def test_nothing_that_a_file_names_is_imported(tape, saved, tmp_path, monkeypatch):
    (tmp_path / "named_by_a_tape.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    name = "named_by_a_tape.run"
    content = edited(saved(tape), "ops", 0, "function", to=name)
    content = edited(
        content, "ops", 0, "kwargs", to={"f": {"type": "constant", "kind": "object", "text": name}}
    )
    loaded = nt.load(io.BytesIO(content))
    loaded.explain(loaded.ops[0]), loaded.diagnose(), build_scene(loaded._read())
    assert "named_by_a_tape" not in sys.modules


def test_changed_bytes_are_refused_or_change_nothing(tape, saved):
    good, chance, refused = saved(tape), random.Random(0), 0
    for _ in range(300):
        content = bytearray(good)
        # Headers are a small part of a zip, and the only part with no checksum.
        at = chance.choice([chance.randrange(len(good)), chance.randrange(45), -chance.randrange(2, 150)])
        content[at : at + 1] = chance.randbytes(chance.choice([1, 1, 1, 0, 4]))
        try:
            assert str(nt.load(io.BytesIO(content))) == str(tape)
        except nt.TapeFileError:
            refused += 1
    assert refused > 150


def paths(node, path=()):
    yield path
    if isinstance(node, dict | list) and path != ("files",):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from paths(node[key], (*path, key))


@pytest.mark.filterwarnings("ignore")
def test_a_changed_manifest_is_refused_or_still_shows(any_tape, saved):
    good, chance, refused = saved(any_tape), random.Random(0), 0
    places = list(paths(json.loads(members(good)[MANIFEST])))[1:]
    for path in chance.choices(places, k=20):
        junk = chance.choice([None, True, -1, 0, 1, 2, 7, 2**62, 0.5, "", "x", [], [0], [1, 2], {}])
        try:
            loaded = nt.load(io.BytesIO(edited(good, *path, to=junk)))
        except nt.TapeFileError:
            refused += 1
        else:
            assert str(loaded) and build_scene(loaded._read()) and loaded.diagnose() is not None
    assert refused

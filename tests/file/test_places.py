"""Paths, URLs and open files, and what a failed save leaves."""

import errno
import io
import os
import stat

import pytest
import safetensors.torch

import nbtensor as nt


@pytest.fixture
def full_disk(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    return lambda: monkeypatch.setattr(safetensors.torch, "save", fail)


@pytest.mark.parametrize("spell", [str, lambda path: path, lambda path: f"file://{path}"])
@pytest.mark.parametrize("name", ["run.nbtape", "Größe 1 [*].NBTAPE", "no suffix"])
def test_a_tape_goes_to_the_path_as_it_is_written(tape, tmp_path, spell, name):
    tape.save(spell(tmp_path / name))
    assert os.listdir(tmp_path) == [name]
    assert str(nt.load(spell(tmp_path / name))) == str(tape)


@pytest.mark.parametrize("name", ["run.nbtape", "run[1].nbtape"])
def test_a_url_goes_through_fsspec(tape, memory, name):
    for _ in range(2):
        tape.save(f"memory://runs/{name}")
    assert memory.find("/") == [f"/runs/{name}"]
    assert str(nt.load(f"memory://runs/{name}")) == str(tape)


def test_a_tilde_is_the_home_folder(tape, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    tape.save("~/run.nbtape")
    assert str(nt.load(tmp_path / "run.nbtape")) == str(nt.load("~/run.nbtape"))


def test_an_open_file_stays_open(tape, tmp_path):
    with open(tmp_path / "run.nbtape", "w+b") as file:
        tape.save(file)
        assert str(nt.load(file)) == str(tape)
        assert not file.closed


def test_a_stream_need_not_seek(tape, saved):
    class Stream(io.BytesIO):
        seek = None

        def seekable(self):
            return False

    tape.save(written := Stream())
    assert str(nt.load(Stream(written.getvalue()))) == str(tape)


def test_a_wrong_place_is_named(tape, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere.run\.nbtape"):
        tape.save(tmp_path / "nowhere" / "run.nbtape")
    with pytest.raises(FileNotFoundError, match=r"run\.nbtape"):
        nt.load(tmp_path / "run.nbtape")
    with pytest.raises(IsADirectoryError):
        tape.save(tmp_path)
    with pytest.raises(TypeError, match="binary mode"):
        tape.save(io.StringIO())
    with pytest.raises(TypeError, match="not bytes"):
        nt.load(b"PK")


def test_a_failed_save_leaves_everything_as_it_was(tape, tmp_path, memory, full_disk):
    (path := tmp_path / "run.nbtape").write_bytes(b"old")
    memory.pipe("/run.nbtape", b"old")
    full_disk()
    for place in (path, f"file://{path}", "memory://run.nbtape", file := io.BytesIO(b"old")):
        with pytest.raises(OSError, match="No space"):
            tape.save(place)
    assert path.read_bytes() == memory.cat("/run.nbtape") == file.getvalue() == b"old"
    assert (os.listdir(tmp_path), memory.find("/")) == (["run.nbtape"], ["/run.nbtape"])


def test_saving_over_a_file_keeps_its_links_and_permissions(tape, tmp_path):
    (path := tmp_path / "run.nbtape").touch(0o600)
    (link := tmp_path / "latest.nbtape").symlink_to(path)
    tape.save(link)
    assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o600
    assert str(nt.load(path)) == str(tape)

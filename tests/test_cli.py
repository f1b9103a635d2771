"""The `nbtensor` command."""

import os
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import fsspec
import pytest

import nbtensor as nt
from nbtensor.cli import main

HEALTHY = "import torch\nx = torch.tensor(3.0, requires_grad=True)\ny = x * x\ny.backward()\n"
SICK = "import torch\nx = torch.zeros(2, requires_grad=True)\ngröße = x.sqrt()\ngröße.sum().backward()\n"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and gives back to the tests what a script takes over."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", sys.argv)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def command(line, script=None):
        if script is not None:
            Path("s.py").write_bytes(
                script if isinstance(script, bytes) else textwrap.dedent(script).encode()
            )
        try:
            status = main(line.split())
        except SystemExit as leaving:
            status = leaving.code
        return status, *capsys.readouterr()

    return command


def test_a_script_runs_as_python_runs_it(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "neighbour.py").write_text("SLOPE = 4.0")
    (tmp_path / "code" / "s.py").write_text(
        "import os, pickle, sys, torch, neighbour\n"
        "class Own: pass\n"
        "print(__name__, __file__, sys.argv, sys.path[0], __spec__, pickle.loads(pickle.dumps(Own)))\n"
        "os.chdir('code')\n"
        "x = torch.ones(2, requires_grad=True)\n"
        "(neighbour.SLOPE * x).sum().backward()\n"
        "x @ torch.ones(3)\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(nt.__file__).parents[1])}
    plain, taped = (
        subprocess.run(
            [sys.executable, *line.split()], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        for line in ("code/s.py --lr 3", "-m nbtensor record code/s.py -o run.nbtape --lr 3")
    )
    assert (taped.returncode, taped.stdout) == (plain.returncode, plain.stdout)
    assert taped.stderr.startswith(plain.stderr + "nbtensor: saved run.nbtape")
    tape = nt.load(tmp_path / "run.nbtape")
    assert tape["x"].grad.tolist() == [4, 4]
    assert (tape.ops[-1].source.line, tape.ops[-1].callers, bool(tape.ops[-1].error)) == (7, (), True)


@pytest.mark.parametrize(
    ("line", "output", "arguments"),
    [
        ("record s.py", "s.nbtape", []),
        ("record -o r.nbtape s.py -o 1 -h", "r.nbtape", ["-o", "1", "-h"]),
        ("record s.py -opt adam -o r.nbtape 7", "r.nbtape", ["-opt", "adam", "7"]),
        ("record s.py --output m.pt --output=r.nbtape", "r.nbtape", ["--output", "m.pt"]),
        ("record s.py -- -o r.nbtape", "s.nbtape", ["-o", "r.nbtape"]),
        ("record s.py -o model.pt", "s.nbtape", ["-o", "model.pt"]),
        ("record s.py -o adam -o r.nbtape -o", "r.nbtape", ["-o", "adam", "-o"]),
        ("record s.py --max 3 --include-source", "s.nbtape", ["--max", "3", "--include-source"]),
    ],
)
def test_a_script_gets_the_arguments_that_are_not_ours(run, line, output, arguments):
    assert run(line, "import sys; print(sys.argv[1:])")[:2] == (0, f"{arguments}\n")
    assert sorted(os.listdir()) == sorted([output, "s.py"])


@pytest.mark.parametrize(
    ("ending", "status", "said"),
    [
        ("", 0, ""),
        ("raise SystemExit(7)", 7, ""),
        ("raise SystemExit('no data')", 1, "no data\n"),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("raise KeyboardInterrupt", 130, "KeyboardInterrupt"),
    ],
)
def test_the_tape_is_kept_however_the_script_ends(run, ending, status, said):
    code, _, errors = run("record s.py", HEALTHY + ending)
    assert (code, nt.load("s.nbtape")["x"].grad) == (status, 6)
    assert said in errors and "script_tape" not in errors


@pytest.mark.parametrize(
    "source",
    [
        SICK.encode("utf-8-sig"),
        SICK.replace("\n", "\r\n").encode(),
        f"# coding: latin-1\n{SICK}".encode("latin-1"),
    ],
)
def test_a_script_may_be_saved_in_any_way_that_python_reads(run, source):
    run("record s.py", source)
    assert nt.load("s.nbtape")["größe"].op.source.text == "größe = x.sqrt()"


def test_a_script_that_does_not_compile_leaves_the_last_tape(run):
    run("record s.py", HEALTHY)
    status, _, errors = run("record s.py", "x = (")
    assert status == 1 and "SyntaxError" in errors
    assert "y" in nt.load("s.nbtape")


@pytest.mark.parametrize(
    ("line", "written", "tape"),
    [
        ("record -o model.pt s.py", "model.pt", "model.nbtape"),
        ("record s.py", "s.nbtape", "s-2.nbtape"),
        ("record s.py -o old.nbtape", "old.nbtape", "old-3.nbtape"),
        ("record -o memory://cli/model.pt s.py", "memory://cli/model.pt", "memory://cli/model.nbtape"),
    ],
)
def test_a_file_that_the_script_wrote_is_never_replaced(run, memory, line, written, tape):
    for name in "old.nbtape", "old-2.nbtape":
        Path(name).write_text("earlier")
    script = f"import fsspec\nwith fsspec.open({written!r}, 'w') as file: file.write('weights')\n"
    status, _, errors = run(line, HEALTHY + script)
    with fsspec.open(written) as file:
        assert (status, file.read(), nt.load(tape)["x"].grad) == (0, b"weights", 6)
    assert f"{written} was written while the script ran" in errors and f"saved {tape}" in errors
    assert Path("old-2.nbtape").read_text() == "earlier"


def test_the_whole_source_is_saved_only_on_request(run):
    for option, expected in ("", False), ("--include-source", True):
        run(f"record {option} s.py", "KEY = 'made-up'\n" + HEALTHY)
        with zipfile.ZipFile("s.nbtape") as archive:
            assert (b"made-up" in archive.read("manifest.json")) == expected


@pytest.mark.filterwarnings("ignore:Recording stopped")
def test_diagnose_gives_no_all_clear_for_a_cut_tape(run):
    run("record --max-ops 1 s.py", SICK)
    ignored = " ".join(f"--ignore {finding.kind}" for finding in nt.load("s.nbtape").diagnose())
    for options in "", ignored:
        status, printed, _ = run(f"diagnose s.nbtape {options}")
        assert status == 1 and "max_ops" in printed and "No findings" not in printed
    run("export s.nbtape s.svg")
    assert "stopped at max_ops" in Path("s.svg").read_text(encoding="utf-8")


@pytest.mark.filterwarnings("always")
def test_diagnose_gives_no_all_clear_for_a_gradient_that_it_could_not_check(run):
    wrong = """
        import torch
        class Square(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * x)
            backward = staticmethod(lambda ctx, grad: grad)
        Square.apply(torch.tensor(3.0, requires_grad=True)).backward()
    """
    run("record s.py", wrong)
    _, printed, errors = run("diagnose s.nbtape")
    assert "was not checked" in printed and "Checking the backward of Square" in errors


def test_diagnose_tells_health_from_findings_by_its_status(run):
    run("record s.py", HEALTHY)
    assert run("diagnose s.nbtape") == (0, "No findings.\n", "")
    run("record s.py", SICK)
    status, printed, _ = run("diagnose s.nbtape")
    assert status == 1 and printed.startswith("nan-backward") and "s.py:3" in printed
    assert run("diagnose s.nbtape --ignore nan-backward")[0] == 0


def test_export_writes_and_lists_its_files(run):
    run("record s.py", HEALTHY)
    assert run("export s.nbtape s.SVG --step 2") == (0, "s.SVG\n", "")
    assert "Forward 2 of 2" in Path("s.SVG").read_text(encoding="utf-8")
    assert run("export s.nbtape s.dot --step all")[1].split() == [f"s-{step}.dot" for step in range(4)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required"),
        ("export s.nbtape", "output"),
        ("record missing.py", "missing.py: No such file"),
        ("record -o ./s.py s.py", "would overwrite s.py"),
        ("record -o notes.txt s.py", "notes.txt exists"),
        ("record s.py -o notes.nbtape", "notes.nbtape exists"),
        ("record s.py -o nowhere/r.nbtape", "folder is missing"),
        ("record -o", "expected one argument"),
        ("record --max-ops 0 s.py", "at least 1"),
        ("diagnose missing.nbtape", "missing.nbtape: No such file"),
        ("diagnose s.py", "s.py is not a tape file"),
        ("diagnose s.nbtape --ignore nonsense", "no kind of finding"),
        ("diagnose s.nbtape --max-bytes 10", "past the limit"),
        ("export s.nbtape s.gif", "The formats are"),
        ("export s.nbtape link.svg", "would overwrite s.nbtape"),
        ("export s.nbtape s.svg --step 99", "from -4 to 3"),
        ("export s.nbtape s.svg --step last", "invalid step"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(run, line, cause):
    run("record s.py", HEALTHY + "print('ran')")
    Path("notes.txt").write_text("mine")
    Path("notes.nbtape").symlink_to("notes.txt")
    Path("link.svg").symlink_to("s.nbtape")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, printed, errors = run(line)
    assert (status, printed, errors.count("\n")) == (2, "", 1)
    assert errors.startswith("nbtensor: error: ") and cause in errors
    assert {path: path.read_bytes() for path in Path().iterdir()} == before

"""No way out of a tape holds code that made no op, or a path of this machine."""

import base64
import gzip
import io
import json
import re
import runpy
import sys
import warnings
import zipfile
from pathlib import Path

import nbformat
import pytest
import torch
from IPython.lib.pretty import pretty
from nbclient import NotebookClient

import nbtensor as nt
from nbtensor.common.torch_versions import HAS_TORCHSCRIPT
from nbtensor.recording.shared_source import set_program
from nbtensor.view.scene import build_scene

PROGRAM = '''\
"""secret-docstring"""
import torch, nbtensor as nt
TOKEN = "secret-constant"
LAYERS = dict(key="secret-beside-lambda", act=lambda x: x.tanh())

def tagged(_):
    return lambda function: function

class Net(torch.nn.Module):
    @tagged("secret-decorator")
    def forward(self, x, key="secret-default"):
        # secret-comment
        for _ in range(2):
            key = "secret-before"; x = LAYERS["act"](x * 2); key = "secret-after"
        if x.sum():
            key = "secret-in-branch"
        log = dict(key="secret-event", first=total.item())
        return x.sqrt()  # secret-beside-op

x, total = torch.zeros(2, requires_grad=True), torch.ones(())
with nt.GradientTape() as tape:
    plan = "shown in the block"  # and its comment
    loss = Net()(x + total - 1).sum()
    loss.backward()
TOKEN = "secret-below"
'''


def unpacked(text):
    """The text, and that of each bundle in it."""
    bundles = re.findall(r'"gzip": ?"([^"]+)"', text)
    return "\n".join([text, *(gzip.decompress(base64.b64decode(found)).decode() for found in bundles)])


def saved(tape):
    tape.save(file := io.BytesIO())
    with zipfile.ZipFile(file) as archive:
        return unpacked("".join(archive.read(name).decode() for name in archive.namelist() if "json" in name))


def reloaded(tape):
    tape.save(file := io.BytesIO())
    return nt.load(file)


def exported(tape, format, step=None):
    tape.export(file := io.BytesIO(), format=format, step=step)
    return unpacked(file.getvalue().decode())


def shown(tape):
    widget = tape.show()
    return unpacked(json.dumps([widget._scene, widget._options, widget.saved_outputs()]))


WAYS_OUT = {
    "file": saved,
    "page": lambda tape: exported(tape, "html"),
    "notebook": shown,
    "svg": lambda tape: "".join(exported(tape, "svg", step) for step in range(len(tape.steps) + 1)),
    "dot": lambda tape: "".join(exported(tape, "dot", step) for step in range(len(tape.steps) + 1)),
    "file, loaded and saved": lambda tape: saved(reloaded(tape)),
    "file of a what-if": lambda tape: saved(tape.what_if({"total": 1.0})),
}


def leaks(text, *folders):
    paths = [str(folder) for folder in (*folders, Path(torch.__file__).parent, Path(nt.__file__).parent)]
    return {*re.findall(r"secret-[a-z-]+", text), *(path for path in paths if path in text)}


@pytest.fixture
def tape(run_file):
    return run_file(PROGRAM)["tape"]


@pytest.mark.parametrize("way_out", WAYS_OUT.values(), ids=WAYS_OUT)
def test_nothing_leaks(tape, way_out, tmp_path):
    text = way_out(tape)
    assert "sqrt" in text and leaks(text, tmp_path) == set()


@pytest.mark.parametrize("name", ["file", "page", "notebook", "file, loaded and saved"])
def test_the_block_is_whole_and_the_rest_comes_on_request(tape, name, tmp_path):
    assert "and its comment" in WAYS_OUT[name](tape)
    assert leaks(WAYS_OUT[name](tape.include_source()), tmp_path) == leaks(PROGRAM)
    assert leaks(WAYS_OUT[name](tape.include_source(False)), tmp_path) == set()


def test_sharing_leaves_the_tape_in_memory_whole(tape, tmp_path):
    saved(tape)
    source = tape.diagnose()[0].source
    assert (source.file, source.text) == (str(tmp_path / "program.py"), "return x.sqrt()  # secret-beside-op")


def test_each_op_keeps_its_line_and_its_columns_cut_out_its_expression(tape):
    loaded = reloaded(tape)
    scene = build_scene(loaded._read(), depth=9)
    for op, site in zip(tape.ops, scene["opSites"], strict=True):
        span = scene["sites"][site]["span"]
        excerpt, (line, start), (_, end) = scene["excerpts"][span["excerpt"]], span["start"], span["end"]
        assert (excerpt["file"], line) == ("program.py", op.source.line)
        assert excerpt["lines"][line - excerpt["first"]][start:end] == op.source.expression


def test_a_loaded_tape_folds_and_diagnoses_as_before(run_file):
    tape = run_file(PROGRAM.replace("range(2)", "range(60)"))["tape"]

    def readings(tape):
        folds = build_scene(tape._read(), depth=9)["folds"]
        return folds, [(finding.message, finding.source.line) for finding in tape.diagnose()]

    folds, findings = readings(tape)
    assert findings and "turn" in [fold["kind"] for fold in folds]
    assert readings(reloaded(tape)) == (folds, findings)


def test_a_library_is_still_one_and_files_of_one_name_stay_apart(tmp_path):
    functions = []
    for folder, body in ("one", "x * 0"), ("two", "x + 0"), ("site-packages/pack", "x.sqrt()"):
        (path := tmp_path / folder / "ops.py").parent.mkdir(parents=True)
        path.write_text(f"def f(x):\n    return {body}\n")
        functions.append(runpy.run_path(str(path))["f"])
    x = torch.ones((), requires_grad=True)
    with nt.GradientTape() as tape:
        functions[2](functions[1](functions[0](x))).backward()
    loaded = reloaded(reloaded(tape))
    assert [op.source.file for op in loaded.ops] == ["ops.py", "ops (2).py", "site-packages/pack/ops.py"]
    assert [finding.message for finding in loaded.diagnose()] == [one.message for one in tape.diagnose()]
    assert "Your code gets there" in loaded.diagnose()[0].message


def test_an_old_file_opens_whole_and_is_shared_like_any_tape(tape, tmp_path):
    """Earlier releases saved whole files under their absolute paths."""
    tape.include_source().save(new := io.BytesIO())
    with zipfile.ZipFile(new) as archive, zipfile.ZipFile(old := io.BytesIO(), "w") as copy:
        for name in set(archive.namelist()) - {"extras.json"}:
            content = archive.read(name)
            copy.writestr(name, content.replace(b'"program.py"', b'"/home/ada/program.py"'))
    loaded = nt.load(old)
    assert loaded.ops[0].source.file == "/home/ada/program.py"
    for way_out in saved, shown, WAYS_OUT["page"]:
        assert leaks(way_out(loaded), "/home/ada") == set()
    assert leaks(saved(loaded.include_source()), "/home/ada") == leaks(PROGRAM)


@pytest.mark.skipif(not HAS_TORCHSCRIPT, reason="this torch has no TorchScript")
@pytest.mark.parametrize("name", ["file", "page", "notebook", "svg"])
def test_an_error_keeps_its_cause_and_loses_its_paths_and_quoted_code(run_file, name, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        tape = run_file("""
            import contextlib, os, torch
            @torch.jit.script
            def product(x):
                # secret-in-traceback
                return x @ torch.ones(3)

            class Read(torch.autograd.Function):
                @staticmethod
                def forward(ctx, x):
                    return x * 1

                @staticmethod
                def backward(ctx, grad):
                    open(os.path.join(os.path.dirname(__file__), "my data.csv"))

            with contextlib.suppress(RuntimeError), nt.GradientTape() as tape:
                with contextlib.suppress(OSError):
                    Read.apply(torch.ones((), requires_grad=True)).backward()
                product(torch.ones(2))
        """)["tape"]
    assert leaks(str(tape), tmp_path) == {"secret-in-traceback", str(tmp_path)}
    text = WAYS_OUT[name](tape)
    assert leaks(text, tmp_path) == set()
    assert name == "svg" or ("'my data.csv'" in text and "inconsistent tensor size" in text)


def test_a_header_that_makes_a_call_does_not_bring_its_body(run_file):
    tape = run_file("""
        import contextlib
        @contextlib.contextmanager
        def noisy(x):
            yield x * 2

        def run(x):
            with noisy(x):
                key = "secret-in-with"
            if x:
                key = "secret-in-if"

        with nt.GradientTape() as tape:
            run(torch.ones(()))
    """)["tape"]
    assert (tape.ops[1].callers[0].text, tape._read().events[0].source.text) == ("with noisy(x):", "if x:")
    assert leaks(saved(tape)) == set()


def test_a_finding_quotes_an_assignment_without_its_comment_or_path(run_file, tmp_path):
    tape = run_file("""
        def clear(y):
            y[0] = 0  # secret-comment
        with nt.GradientTape() as tape:
            y = torch.ones(2, requires_grad=True).exp()
            clear(y)
            try:
                y.sum().backward()
            except RuntimeError:
                pass
    """)["tape"]
    findings = tape.diagnose()
    assert "`y[0] = 0`" in findings[0].message and leaks(saved(tape)) == set()
    assert str(tmp_path) not in pretty(findings) + findings._repr_html_()


def test_a_trace_does_not_bring_the_function_that_asked_for_it(run_file):
    tape = run_file("""
        def main():
            key = "secret-in-main"
            return nt.trace(torch.nn.Linear(2, 2), torch.ones(2))
        tape = main()
    """)["tape"]
    assert "nt.trace(" in saved(tape) and leaks(saved(tape)) == set()


def test_a_sessions_function_is_whole_before_it_runs(tmp_path):
    (path := tmp_path / "program.py").write_text("key = 1\ndef f(x):\n    n = 2  # two\n    return x * n\n")
    recording = nt.GradientTape()._read()
    set_program(recording, str(path), range(2, 5))
    lines = path.read_text().splitlines()[1:]
    assert build_scene(recording)["excerpts"] == [{"file": "program.py", "first": 2, "lines": lines}]


def test_a_notebook_with_widget_state_holds_only_the_taped_cell():
    cells = [
        "%load_ext nbtensor\nimport torch\nx = torch.zeros(2, requires_grad=True)",
        "%%tape\nKEY = 'secret-earlier-cell'\ndef root(x):\n    return x.sqrt()  # secret-beside-op",
        "%%tape\nplan = 'shown in the cell'\nroot(x).sum().backward()\nraise ValueError",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, kernel_name="python3", timeout=300, allow_errors=True).execute()
    outputs = [output for output in notebook.cells[2].outputs if output.output_type != "error"]
    key = outputs[0].data["application/vnd.jupyter.widget-view+json"]["model_id"]
    (widgets,) = notebook.metadata.widgets.values()
    text = unpacked(json.dumps([outputs, widgets["state"][key]["state"]["_scene"]]))
    assert "shown in the cell" in text and "nan-backward" in outputs[1].data["text/plain"]
    assert leaks(text, "ipykernel_", sys.prefix) == set()


def test_a_key_that_a_cut_tape_lacks_names_max_ops():
    with pytest.warns(UserWarning, match="max_ops"), nt.GradientTape(max_ops=1) as tape:
        late = torch.ones(2) * 2
    for key in "late", late:
        with pytest.raises(KeyError, match="max_ops"):
            tape[key]

"""Each way of installing gives a working viewer, outside the checkout and with no Node.js on PATH."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
STALE = "an old bundle"

DISPLAY = """
import gzip, pathlib, torch
import nbtensor as nt
from nbtensor.api.gradient_check import check_gradients
from nbtensor.jupyter.viewer_code import ViewerCode

with nt.GradientTape() as tape:
    torch.tensor(3.0, requires_grad=True).square().backward()
assert "application/vnd.jupyter.widget-view+json" in tape._repr_mimebundle_()[0]
package = pathlib.Path(nt.__file__).parent
assert ViewerCode.shared().gzipped == (package / "static" / "viewer.js.gz").read_bytes()
assert b"nbt-card" in gzip.decompress(ViewerCode.shared().gzipped)
assert "<table" in check_gradients(torch.sin, 1.0)._repr_html_()
print(package)
"""

IN_JUPYTERLAB = r"""
import os
from lab import open_lab

with open_lab(extension=os.environ["DATA"]) as lab:
    cell = "%%tape\nx = torch.tensor(3.0, requires_grad=True)\ny = x * x\ny.backward()"
    viewer = lab.run("import nbtensor, torch\n%load_ext nbtensor", cell)
    viewer.card("y").wait_for()
    print(viewer.numbers("gradient")["x"], lab.ask("nbtensor.__path__[0]"))
    lab.command("nbtensor:tour")
    assert (lab.folder / "nbtensor-notebooks" / "tour.ipynb").exists()
"""


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in found}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """A repository of what a commit of the working tree would hold."""
    folder = tmp_path_factory.mktemp("tree")
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in ["init"], ["add", "."], ["commit", "--no-verify", "--message=Everything"]:
        run("git", *settings, *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def install(tree, tmp_path_factory):
    """Installs the package alone, since torch is large, and returns the folder that holds it."""
    tools = tmp_path_factory.mktemp("tools")
    for tool in "git", "sh":
        (tools / tool).symlink_to(shutil.which(tool))
    installed = {}

    def python(*arguments):
        run(sys.executable, "-m", *arguments, cwd=tools, PATH=str(tools))

    def install(way):
        if way not in installed:
            work, source = tmp_path_factory.mktemp(way), f"git+{tree.as_uri()}"
            if way != "git":
                run("git", "clone", tree, "checkout", cwd=work)
                (static := work / "checkout" / "nbtensor" / "static").mkdir()
                for name in "viewer.js.gz", "left-over.js":
                    (static / name).write_text(STALE)
                python("build", f"--{way}", "--outdir", work / "dist", work / "checkout")
                (source,) = (work / "dist").iterdir()
                shutil.rmtree(work / "checkout")
            python("pip", "install", "--no-deps", "--target", work / "site", source)
            installed[way] = work / "site"
        return installed[way]

    return install


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_an_installed_copy_is_whole_and_displays_a_tape(way, install, tree, tmp_path):
    site = install(way)
    bundle = {f"static/{name}" for name in files(ROOT / "nbtensor" / "static")}
    assert "static/viewer.js.gz" in bundle
    assert files(site / "nbtensor") == files(tree / "nbtensor") | bundle
    assert (site / "nbtensor" / "static" / "viewer.js.gz").read_bytes() != STALE.encode()
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"nbtensor", "bin", "share"}
    assert files(site / "share" / "jupyter") >= {"labextensions/nbtensor/package.json"}
    assert run(sys.executable, "-c", DISPLAY, cwd=tmp_path, PYTHONPATH=str(site)) == str(site / "nbtensor")


def test_the_wheels_viewer_works_in_jupyterlab(install, tmp_path):
    site = install("wheel")
    path = os.pathsep.join([str(site), str(ROOT / "tests" / "browser")])
    assert (
        run(
            sys.executable,
            "-c",
            IN_JUPYTERLAB,
            cwd=tmp_path,
            PYTHONPATH=path,
            DATA=str(site / "share" / "jupyter"),
        )
        == f"6 {str(site / 'nbtensor')!r}"
    )

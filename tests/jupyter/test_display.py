"""What a real kernel sends for a tape: the picture first, and the full saved copy after it."""

import base64
import gzip
import json

import nbformat
import pytest
from nbclient import NotebookClient
from nbconvert import HTMLExporter

from nbtensor.view.saved.bundle import MIME

WIDGET = "application/vnd.jupyter.widget-view+json"
SETUP = """
%load_ext nbtensor
import torch, nbtensor as nt
x = torch.arange(50.0, requires_grad=True)
with nt.GradientTape() as tape:
    (x * x).sum().backward()
"""
CELLS = {
    "magic": "%%tape\n(x * x).sum().backward()",
    "last expression": "tape",
    "show": "tape.show(step=1)",
    "display": "display(tape)",
    "interact": "nt.interact(lambda a: (a * x).sum(), a=(0.0, 1.0));",
}
INTERRUPTED = """
from nbtensor.export import notebook

def interrupt(*_, **__):
    raise KeyboardInterrupt

notebook.fallback_svg = interrupt
tape
"""
LATER = {
    "session": "%%tape --live session\n(x * x).sum().backward()",
    "slider": "@nt.interact(a=(0.0, 4.0))\ndef square(a=1.0):\n    return a * a",
    "moving both": "session.resume()\nsquare.widget.children[0].value = 3.0",
}
SOURCES = {"setup": SETUP, **CELLS, **LATER, "interrupted": INTERRUPTED}


class Client(NotebookClient):
    def process_message(self, message, cell, index):
        if MIME in message["content"].get("data", ()):
            cell.metadata.setdefault("messages", []).append((message["msg_type"], message["content"]["data"]))
        return super().process_message(message, cell, index)


@pytest.fixture(scope="module")
def notebook():
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, SOURCES.values())))
    Client(notebook, kernel_name="python3", timeout=300, allow_errors=True).execute()
    return notebook


@pytest.fixture
def cells(notebook):
    return dict(zip(SOURCES, notebook.cells, strict=True))


def kinds_in(data):
    return {
        json.loads(line)[0] for line in gzip.decompress(base64.b64decode(data[MIME]["gzip"])).splitlines()
    }


@pytest.mark.parametrize("name", CELLS)
def test_the_picture_comes_first_and_the_cell_ends_with_the_whole_copy(cells, name):
    (first_kind, first), (second_kind, second) = cells[name].metadata["messages"]
    assert (first_kind, second_kind) == ("display_data", "update_display_data")
    assert "scene" in kinds_in(first) and "tensor" not in kinds_in(first)
    output, live = cells[name].outputs
    assert output.data == second and output.metadata[MIME]["widget"] == live.data[WIDGET]
    assert {"scene", "account", "tensor"} <= kinds_in(output.data)
    assert output.data[MIME]["leftOut"] == "" and "<svg" in output.data["image/svg+xml"]


def test_nbconvert_shows_each_picture_though_the_widgets_state_is_saved(notebook):
    assert notebook.metadata.widgets
    page, _ = HTMLExporter().from_notebook_node(notebook)
    assert page.count('alt="Tape of') == len(CELLS) + 2


def test_a_session_and_a_slider_are_saved_as_a_later_cell_left_them(cells):
    session, slider = (cells[name].outputs[0].data for name in ("session", "slider"))
    assert "2 ops and 1 backward pass" in session["text/plain"] and "tensor" in kinds_in(session)
    assert "The controls were at a = 3." in slider["text/html"] and ">9<" in slider["image/svg+xml"]


def test_an_interrupt_leaves_a_copy_that_steps_and_says_what_it_lacks(cells):
    shown, _, error = cells["interrupted"].outputs[:3]
    assert error.ename == "KeyboardInterrupt"
    assert "scene" in kinds_in(shown.data) and "tensors' numbers" in shown.data[MIME]["leftOut"]

"""Sessions in a real kernel, which handles a widget's messages on its main thread or on a subshell."""

from functools import partial

import pytest
from jupyter_client.manager import start_new_kernel

WIDGET = "application/vnd.jupyter.widget-view+json"
CELL = "%%tape --live\ny = w * w\nprint('forward')\ny.backward()\nprint('backward')\nmissing"
SPY = """
from nbtensor.jupyter.step_commands import StepCommands
w.grad, on_main, ask = None, [], globals().get("ask", StepCommands.ask)
is_main = lambda: threading.current_thread() is threading.main_thread()
StepCommands.ask = lambda *args: on_main.append(is_main()) or ask(*args)
"""
IDLE = {"execution_state": "idle"}
THREADS = "print(sum(thread.name == 'nbtensor live' for thread in threading.enumerate()))"


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client, self.heard = manager, client, []

    def send(self, kind, content, subshell=None, **metadata):
        message = self.client.session.msg(kind, content, metadata=metadata)
        message["header"]["subshell_id"] = subshell
        self.client.shell_channel.send(message)
        return message["header"]["msg_id"]

    def listen(self, until):
        while True:
            self.heard.append(message := self.client.get_iopub_msg(timeout=60))
            if until(message):
                return message["content"]

    def start(self, code, **metadata):
        return self.send("execute_request", {"code": code, "silent": False}, **metadata)

    def finish(self, cell):
        self.listen(lambda m: m["parent_header"].get("msg_id") == cell and m["content"] == IDLE)
        return cell

    def run(self, code, **metadata):
        return self.finish(self.start(code, **metadata))

    def under(self, cell):
        return [
            message["content"] for message in self.heard if message["parent_header"].get("msg_id") == cell
        ]

    def printed(self, cell):
        return "".join(content.get("text", "") for content in self.under(cell))

    def command(self, cell, status, subshell=None, **request):
        (model,) = {c["data"][WIDGET]["model_id"] for c in self.under(cell) if WIDGET in c.get("data", {})}
        content = {"id": "0", "kind": "command", "request": request}
        self.send("comm_msg", {"comm_id": model, "data": {"method": "custom", "content": content}}, subshell)
        self.await_status(status)

    def await_status(self, status):
        def scene(message):
            return message["content"].get("data", {}).get("state", {}).get("_scene")

        self.listen(lambda message: scene(message) and scene(message)["session"]["status"] == status)

    def new_subshell(self):
        if "kernel subshells" not in self.client.kernel_info(reply=True)["content"].get(
            "supported_features", ()
        ):
            pytest.skip("This kernel has no subshells. tests/jupyter/test_between_cells.py uses threads.")
        self.client.control_channel.send(self.client.session.msg("create_subshell_request", {}))
        return self.client.get_control_msg(timeout=60)["content"]["subshell_id"]


@pytest.fixture(scope="module")
def notebook():
    manager, client = start_new_kernel()
    notebook = Notebook(manager, client)
    notebook.run("%load_ext nbtensor\nimport threading, torch\nw = torch.tensor(3.0, requires_grad=True)")
    yield notebook
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("thread", ["main", "subshell"])
def test_prints_and_errors_appear_under_the_programs_own_cell(notebook, thread):
    # The kernel handles a widget's messages on the shell that last used it, so the cells go there too.
    subshell = notebook.new_subshell() if thread == "subshell" else None
    run = partial(notebook.run, subshell=subshell)
    cell = run(CELL)
    run(SPY)
    notebook.command(cell, "paused", subshell, do="step", to=2)
    assert notebook.printed(run("print(y.item(), w.grad)")) == "9.0 None\n"
    assert notebook.printed(cell) == "forward\n"
    notebook.command(cell, "raised", subshell, do="resume")
    assert notebook.printed(run("print(w.grad.item(), on_main)")) == f"6.0 {[thread == 'main'] * 2}\n"
    assert notebook.printed(cell).startswith("forward\nbackward\n") and "NameError" in notebook.printed(cell)
    assert "nbtensor" not in notebook.printed(cell)


@pytest.mark.parametrize("metadata", [{"cellId": "a"}, {"deletedCells": ["a"]}], ids=["run again", "deleted"])
def test_a_session_goes_with_its_cell_and_no_other(notebook, metadata):
    notebook.command(notebook.run(CELL, cellId="a"), "paused", do="step", to=2)
    assert notebook.printed(notebook.run(THREADS, cellId="b")) == "1\n"
    assert notebook.printed(notebook.run(THREADS, **metadata)) == "0\n"


def test_an_interrupt_ends_the_running_programs_first_and_then_the_paused(notebook):
    notebook.command(notebook.run(CELL, cellId="a"), "paused", do="step", to=2)
    notebook.command(notebook.run("%%tape --live\nwhile True:\n    pass", cellId="b"), "running", do="resume")
    for left in ("1\n", "0\n"):
        notebook.manager.interrupt_kernel()
        notebook.await_status("closed")
        assert notebook.printed(notebook.run(THREADS)) == left


def test_a_taped_cell_awaits_on_the_kernels_own_loop(notebook):
    notebook.run("import asyncio\nloop = asyncio.get_running_loop()\nlater = loop.create_future()")
    cell = "%%tape t\nloop.call_soon(later.set_result, 2)\ny = w * await later"
    notebook.run(cell)
    assert notebook.printed(notebook.run("print(t['y'].data.item(), t['w'].grad.item())")) == "6.0 2.0\n"


#: A cell that draws numbers until a request has been delivered, and for a while after.
DRAWS = """
torch.manual_seed(0)
draws, after = [], 0
print("started", flush=True)
while after < 2000:
    draws.append(torch.rand(1))
    after += bool(delivered)
    time.sleep(0.0002)
torch.manual_seed(0)
print({draw.dtype for draw in draws}, all(torch.equal(draw, torch.rand(1)) for draw in draws), delivered)
"""
CUSTOM = """
import time, nbtensor as nt

@nt.custom_gradient
def slow(x):
    time.sleep(0.02)
    return x * x, lambda upstream: 2 * x * upstream

with nt.GradientTape() as tape:
    slow(w).backward()
viewer, delivered = tape.show(), []
viewer.on_msg(lambda *_: delivered.append(threading.current_thread() is threading.main_thread()))
# Some kernels hand a widget's messages to the shell that last used it. This one's go where they are sent.
viewer.comm._reply_subshell_for = None
print(viewer.model_id, end="")
"""


def test_a_request_on_a_subshell_changes_nothing_in_a_running_cell(notebook):
    subshell, model = notebook.new_subshell(), notebook.printed(notebook.run(CUSTOM))
    cell = notebook.start(DRAWS)
    notebook.listen(lambda message: "started" in message["content"].get("text", ""))
    content = {"id": "0", "kind": "check-custom-gradients", "request": {}}
    notebook.send("comm_msg", {"comm_id": model, "data": {"method": "custom", "content": content}}, subshell)
    assert notebook.printed(notebook.finish(cell)) == "started\n{torch.float32} True [False]\n"

    def is_answer(message):
        return "answer" in message["content"].get("data", {}).get("content", {})

    assert any(map(is_answer, notebook.heard)) or notebook.listen(is_answer)

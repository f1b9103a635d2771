"""A private JupyterLab in a real browser, for the tests, the screenshot and the benchmark."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import nbformat
from playwright.sync_api import sync_playwright

NOTEBOOK = "window.jupyterapp.shell.currentWidget"
AXE = Path(__file__).parents[2] / "extension" / "node_modules" / "axe-core" / "axe.min.js"
#: The JupyterLab extension, as `npm run build:lab` leaves it. It outranks a copy that is installed.
EXTENSION = Path(__file__).parents[2] / "extension" / "dist"
OVERRIDES = {
    # A windowed notebook leaves the cells that are out of sight out of the page.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}


class Lab:
    """One page with one notebook, whose cells are replaced by each call of `run`."""

    def __init__(self, page, url, folder):
        self.page, self.folder = page, folder
        self.errors = []
        #: The size of each message from the kernel, and the widget messages that the page has sent it.
        self.received, self.sent = [], []
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("dialog", lambda dialog: dialog.accept())
        page.on("websocket", self._listen)
        self._url = url
        self.load()

    def _listen(self, socket):
        def note_sent(frame):
            if b'"comm_msg"' in (frame.encode() if isinstance(frame, str) else frame):
                self.sent.append(frame)

        socket.on("framesent", note_sent)
        socket.on("framereceived", lambda frame: self.received.append(len(frame)))

    def load(self):
        """Loads the page afresh and opens the notebook. A kernel that it had goes on running."""
        self.page.goto(self._url)
        self.page.wait_for_function("window.jupyterapp !== undefined")
        self.page.evaluate("window.jupyterapp.restored.then(() => null)")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")
        self.command("docmanager:open", path="notebook.ipynb")
        self.page.evaluate("window.jupyterapp.shell.collapseLeft()")
        self.page.wait_for_function(f"{NOTEBOOK}?.sessionContext?.session?.kernel?.status === 'idle'")

    def command(self, command, **arguments):
        self.page.evaluate(
            "([command, args]) => window.jupyterapp.commands.execute(command, args).then(() => null)",
            [command, arguments],
        )

    def save(self):
        self.page.evaluate(f"{NOTEBOOK}.context.save()")

    def theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        self.page.locator(f"body[data-jp-theme-name='JupyterLab {name}']").wait_for(state="attached")
        self.page.locator("#jupyterlab-splash").wait_for(state="detached")

    def start(self, *cells):
        """Starts to run these cells in place of the notebook's. `finish` waits for them."""
        self.page.evaluate(
            f"""sources => {{
                const cells = {NOTEBOOK}.model.sharedModel;
                const old = cells.cells.length;
                const metadata = {{ trusted: true }};
                cells.insertCells(old, sources.map(source => ({{ cell_type: "code", source, metadata }})));
                cells.deleteCellRange(0, old);
                window.jupyterapp.shell.activateById({NOTEBOOK}.id);
            }}""",
            [textwrap.dedent(cell).strip() for cell in cells],
        )
        self.page.evaluate(
            """() => {
                window.cellsStarted = performance.now();
                window.cellsRun = window.jupyterapp.commands.execute("notebook:run-all-cells");
            }"""
        )

    def finish(self):
        self.page.evaluate("window.cellsRun.then(() => null)")
        errors = [output for output in self.outputs() if output["output_type"] == "error"]
        assert not errors, "\n".join(errors[0]["traceback"])

    def run(self, *cells, viewers=1):
        """Runs these cells in place of the notebook's, and returns the first of the viewers they show."""
        self.start(*cells)
        self.finish()
        if viewers:
            self.viewer(viewers - 1).root.wait_for()
        return self.viewer(0)

    def cells(self):
        return self.page.evaluate(f"{NOTEBOOK}.model.toJSON().cells")

    def outputs(self):
        return [output for cell in self.cells() for output in cell.get("outputs", [])]

    def ask(self, expression):
        """The text of an expression's value in the kernel, without touching the notebook."""
        reply = self.page.evaluate(
            f"""expression => {NOTEBOOK}.sessionContext.session.kernel
                .requestExecute({{ code: "", silent: true, user_expressions: {{ expression }} }})
                .done.then(reply => reply.content.user_expressions.expression)""",
            expression,
        )
        assert reply["status"] == "ok", reply
        return reply["data"]["text/plain"]

    def wait_until(self, expression):
        """Asks the kernel again and again, until the expression is true there."""
        deadline = time.monotonic() + 30
        while self.ask(f"bool({expression})") != "True":
            assert time.monotonic() < deadline, f"{expression} is still false"

    def viewer(self, index):
        return Viewer(self.page.locator(".nbtensor").nth(index))


class Viewer:
    def __init__(self, root):
        self.root = root
        self.caption = root.get_by_role("status")
        self.panel = root.get_by_role("tabpanel")

    def press(self, name, times=1):
        for _ in range(times):
            self.root.get_by_role("button", name=name).click()

    def go_to(self, step):
        self.root.get_by_role("slider", name="Timeline").fill(str(step))

    def tab(self, name):
        self.root.get_by_role("tab", name=name).click()

    def card(self, title):
        return self.root.locator(
            f".nbt-card:has(.nbt-title:text-is({json.dumps(title, ensure_ascii=False)}))"
        )

    def numbers(self, role="data"):
        """What each card on screen says its value, "gradient" or "tangent" is, by the card's title."""
        return self.root.evaluate(
            """(root, role) => Object.fromEntries(
                [...root.querySelectorAll(`svg [data-role=${role}] .nbt-number`)].map(text => [
                    text.closest("[transform]").querySelector(".nbt-title").textContent,
                    text.textContent,
                ]))""",
            role,
        )

    def serious_violations(self):
        """What axe finds, once all animations have ended."""
        if not self.root.evaluate("() => 'axe' in window"):
            self.root.page.add_script_tag(path=AXE)
        violations = self.root.evaluate(
            """async root => {
                await Promise.allSettled(root.getAnimations({ subtree: true }).map(a => a.finished));
                return (await axe.run(root)).violations;
            }"""
        )
        serious = [found for found in violations if found["impact"] in ("serious", "critical")]
        return [(found["id"], found["nodes"][0]["html"]) for found in serious]

    def titles(self):
        return self.root.locator(".nbt-card .nbt-title").all_text_contents()


@contextmanager
def server(extension=EXTENSION):
    """Yields the address and folder of a JupyterLab that shares no settings or kernels with the user's."""
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        for plugin, settings in OVERRIDES.items():
            file = home / "JUPYTERLAB_SETTINGS_DIR" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
            file.parent.mkdir(parents=True)
            file.write_text(json.dumps(settings))
        (home / "root").mkdir()
        kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
        nbformat.write(nbformat.v4.new_notebook(metadata=kernel), home / "root" / "notebook.ipynb")
        private = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
        private += ["JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR"]
        environment = {**os.environ, **{name: str(home / name) for name in private}}
        environment["JUPYTER_TOKEN"] = secrets.token_hex(16)
        if extension:
            environment["JUPYTER_PATH"] = str(extension)
        else:
            (config := home / "JUPYTER_CONFIG_DIR" / "labconfig").mkdir(parents=True)
            (config / "page_config.json").write_text(json.dumps({"disabledExtensions": {"nbtensor": True}}))
        flags = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"]
        flags += [f"--ServerApp.root_dir={home / 'root'}", "--LabApp.extension_manager=readonly"]
        with (home / "log").open("w") as log:
            command = [sys.executable, "-m", "jupyterlab", *flags]
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            port = _wait_for_port(process, home)
            yield f"http://127.0.0.1:{port}/lab?reset&token={environment['JUPYTER_TOKEN']}", home / "root"
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()


def _wait_for_port(process, home):
    """A server says which port it was given in a file, once it is listening."""
    deadline = time.monotonic() + 120
    while process.poll() is None and time.monotonic() < deadline:
        for file in home.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json"):
            if (text := file.read_text()).endswith("}"):
                return json.loads(text)["port"]
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(home / 'log').read_text()}")


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        # With no Chromium on PATH this is None, and Playwright uses its own.
        path = shutil.which("chromium") or shutil.which("chromium-browser")
        yield playwright.chromium.launch(executable_path=path)


@contextmanager
def open_lab(width=1280, height=1000, scale=1, extension=EXTENSION, browser=None):
    """A thread can run only one Playwright, so a second lab needs the first one's browser."""
    with server(extension) as (url, folder), nullcontext(browser) if browser else chromium() as browser:
        size = {"width": width, "height": height}
        with browser.new_context(viewport=size, device_scale_factor=scale) as context:
            context.set_default_timeout(60_000)
            yield Lab(context.new_page(), url, folder)

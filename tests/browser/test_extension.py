"""The JupyterLab extension. No test here may leave the shared notebook without its kernel."""

import re
import shutil
from pathlib import Path

import nbformat
import pytest
import torch
from playwright.sync_api import expect

import nbtensor as nt

from .lab import NOTEBOOK, Viewer, open_lab

SAVED = Path(__file__).with_name("version-1.ipynb")
NOTEBOOKS = Path(__file__).parents[2] / "notebooks"
KERNEL = f"{NOTEBOOK}.sessionContext"
CELL = "%%tape\nx = torch.tensor(3.0, requires_grad=True)\ny = x * x\ny.backward()"
LARGE = CELL.replace("x * x", "sum(x * i for i in range(30))")
BUTTON = ".jp-mod-active [data-command='nbtensor:tape-cell']"
SETUP = "%load_ext nbtensor\nimport torch"
#: The next saved copy is not made until the test says so.
WAITS_FOR_A_FILE = """
import os, time
from nbtensor.export import notebook

def waiting(*args, draw=notebook.fallback_svg, **kwargs):
    notebook.fallback_svg = draw
    while not os.path.exists("go on"):
        time.sleep(0.01)
    return draw(*args, **kwargs)

notebook.fallback_svg = waiting
"""


def is_live(viewer):
    viewer.tab("What if")
    expect(viewer.panel.get_by_role("button", name="Descend")).to_be_visible()


def is_saved(viewer):
    expect(viewer.root.locator("xpath=ancestor::*[@data-kernel]")).to_have_count(0)
    viewer.tab("What if")
    expect(viewer.panel).to_contain_text("needs a kernel")


def test_a_notebook_that_was_just_saved_reopens_with_no_kernel(lab, opened):
    is_live(lab.run(CELL))
    lab.save()
    assert (lab.folder / "notebook.ipynb").stat().st_size < 100_000
    shutil.copy(lab.folder / "notebook.ipynb", lab.folder / "copy.ipynb")
    viewer = Viewer(opened("copy.ipynb").locator(".nbtensor"))
    is_saved(viewer)
    assert lab.page.evaluate(f"{NOTEBOOK}.model.cells.get(0).trusted && !{KERNEL}.session")
    assert viewer.numbers("gradient")["x"] == "6"
    viewer.press("Step back")
    expect(viewer.caption).to_contain_text("Forward 2 of 2")


def test_a_notebook_that_reopens_with_a_new_kernel_logs_no_missing_widget(lab, opened):
    monitored = "layer = nn.Linear(2, 1)\nwith nt.monitor(layer, record=0) as run:\n"
    monitored += "    layer(torch.ones(2)).backward()"
    lab.run(CELL, monitored, "%%tape --live\ntorch.ones(2).exp()", viewers=2)
    lab.page.get_by_role("button", name="Open step 0").wait_for()
    lab.save()
    shutil.copy(lab.folder / "notebook.ipynb", lab.folder / "again.ipynb")
    logged = []
    lab.page.on("console", lambda message: logged.append(message.text))
    lab.command("docmanager:open", path="again.ipynb")
    lab.page.wait_for_function(f"{KERNEL}.session?.kernel?.status === 'idle'")
    # ipywidgets looks for a widget for two seconds before it gives up.
    lab.ask("__import__('time').sleep(4)")
    is_saved(Viewer(lab.page.locator(".nbtensor:visible").first))
    expect(
        lab.page.locator(".jp-CodeCell:visible").first.locator(".jp-OutputArea-child:visible")
    ).to_have_count(1)
    expect(lab.page.get_by_text("This session had not run its first step.")).to_be_visible()
    assert [text for text in logged if "model not found" in text] == []


def test_the_picture_steps_before_the_saved_copy_comes_and_is_not_drawn_again(lab):
    lab.run(WAITS_FOR_A_FILE, viewers=0)
    lab.start(CELL)
    try:
        viewer = lab.viewer(0)
        viewer.go_to(2)
        viewer.root.evaluate("root => { root.isFirst = true }")
        assert "image/svg+xml" not in lab.outputs()[0]["data"]
    finally:
        (lab.folder / "go on").touch()
    lab.finish()
    assert "image/svg+xml" in lab.outputs()[0]["data"]
    assert viewer.root.evaluate("root => root.isFirst")
    expect(viewer.caption).to_contain_text("Forward 2 of 2")
    is_live(viewer)


def test_a_new_view_for_an_output_is_live_or_saved_as_its_cell_is(lab, opened):
    def beside(check):
        lab.command("notebook:create-output-view")
        check(viewer := Viewer(lab.page.locator(".jp-LinkedOutputView .nbtensor")))
        viewer.press("Go to start")
        assert viewer.numbers("gradient") == {}
        lab.page.locator(".lm-TabBar-tab", has_text="Output View").locator(".lm-TabBar-tabCloseIcon").click()

    lab.run(CELL)
    beside(
        lambda viewer: (
            viewer.root.locator("xpath=parent::*[@data-kernel='true']").wait_for(),
            is_live(viewer),
        )
    )
    shutil.copy(SAVED, lab.folder)
    opened(SAVED.name).locator(".nbtensor").get_by_role("status").click()
    beside(is_saved)


def test_an_untrusted_notebook_of_version_1_steps_explains_and_diagnoses(lab, opened):
    """Never run that notebook again: a new version gets a file of its own."""
    shutil.copy(SAVED, lab.folder)
    viewer = Viewer(opened(SAVED.name).locator(".nbtensor"))
    expect(viewer.root.locator(".nbt-source")).to_contain_text("root = x.sqrt()")
    assert not lab.page.evaluate(f"{NOTEBOOK}.model.cells.get(1).trusted")
    assert viewer.numbers()["loss"] == f"{2 * torch.arange(42.0).sqrt().sum():.3g}"
    expect(viewer.panel.locator(".katex").first).to_be_visible()
    viewer.card("x").click()
    viewer.tab("Value")
    viewer.panel.get_by_alt_text("Heat map").hover(position={"x": 2, "y": 2})
    expect(viewer.panel.locator(".nbt-readout")).to_contain_text("[0, 0] = 0")
    viewer.tab("Findings")
    expect(viewer.panel).to_contain_text("nan-backward")


@pytest.mark.parametrize("path", ["browser/release-317a446.ipynb", "file/release-317a446.nbtape"])
def test_what_the_first_release_saved_opens_whole(lab, opened, path):
    """Both hold the same seeded program. Never write them again."""
    tests = Path(__file__).parents[1]
    tape = nt.load(tests / "file/release-317a446.nbtape")
    shutil.copy(tests / path, lab.folder)
    viewer = Viewer(opened(Path(path).name).locator(".nbtensor"))
    expect(viewer.card("loss")).to_be_visible()
    assert viewer.numbers()["loss"] == f"{tape['loss'].data:.3g}"
    viewer.card("x").click()
    viewer.tab("Value")
    largest = viewer.panel.locator("tr:has(th:text-is('max')) [data-of=whole]")
    expect(largest).to_have_text(f"{tape['x'].data.max():.3g}")
    viewer.root.press("Escape")
    viewer.tab("Chain rule")
    for position, step in enumerate(tape.steps, 1):
        viewer.go_to(position)
        expect(viewer.caption).to_contain_text(re.compile(f"{step.phase.title()} .* {step.op.name}"))
        expect(viewer.panel.locator(".katex").first).to_be_visible()
    viewer.go_to(3)
    viewer.press("Step into")
    expect(viewer.card("0.weight")).to_be_attached()
    viewer.tab("Findings")
    expect(viewer.panel).to_contain_text("softmax")


def test_a_newer_bundle_says_so_above_its_picture(lab, opened):
    notebook = nbformat.read(SAVED, 4)
    notebook.cells[1].outputs[0].data["application/vnd.nbtensor.tape+json"]["version"] = 1000
    nbformat.write(notebook, lab.folder / "newer.ipynb")
    document = opened("newer.ipynb")
    expect(document.get_by_role("alert")).to_contain_text("Upgrade nbtensor")
    expect(document.get_by_alt_text("A picture of the tape")).to_be_visible()


def test_a_viewer_is_live_after_a_reload_and_goes_on_from_its_step_after_a_restart(lab):
    lab.run(CELL)
    lab.save()
    lab.load()
    lab.page.locator("[data-kernel=true] .nbtensor").wait_for()
    is_live(viewer := lab.viewer(0))
    viewer.go_to(2)
    lab.page.evaluate(f"{KERNEL}.restartKernel()")
    try:
        is_saved(viewer)
        expect(viewer.caption).to_contain_text("Forward 2 of 2")
        # The button must work in a kernel that has not loaded the magic.
        lab.run(
            "import torch\nfrom torch import nn\nimport nbtensor as nt", CELL.partition("\n")[2], viewers=0
        )
        lab.page.locator(".jp-Cell .cm-content").nth(1).click()
        lab.page.locator(BUTTON).click()
        assert [cell["source"] for cell in lab.cells()[1:]] == ["%load_ext nbtensor", CELL]
        lab.page.keyboard.press("Shift+Enter")
        is_live(lab.viewer(0))
    finally:
        lab.run(f"{SETUP}\nfrom torch import nn\nimport nbtensor as nt", viewers=0)


def test_the_button_takes_the_magic_off_with_its_options_and_leaves_the_cell_ready_to_run(lab):
    lab.run("%load_ext nbtensor\nruns = 0", "%%tape --quiz t\nruns += 1", viewers=0)
    lab.page.locator(".jp-Cell .cm-content").nth(1).click()
    for source in "runs += 1", "%%tape\nruns += 1", "runs += 1":
        lab.page.locator(BUTTON).click()
        assert [cell["source"] for cell in lab.cells()[1:]] == [source]
    lab.page.keyboard.press("Shift+Enter")
    lab.wait_until("runs == 2")


def test_the_palette_puts_a_cell_under_the_tape(lab):
    lab.run("%load_ext nbtensor", "1 + 1", viewers=0)
    lab.page.locator(".jp-Cell .cm-content").nth(1).click()
    lab.command("apputils:activate-command-palette")
    lab.page.locator(".lm-CommandPalette-input").fill("%%tape")
    lab.page.locator(".lm-CommandPalette-item[data-command='nbtensor:tape-cell']").click()
    assert [cell["source"] for cell in lab.cells()] == ["%load_ext nbtensor", "%%tape\n1 + 1"]


def test_a_double_click_opens_a_tape_file_and_saving_leaves_it_alone(lab, opened):
    x = torch.tensor(3.0, requires_grad=True)
    with nt.GradientTape() as tape:
        (x**3).backward()
    tape.save(file := lab.folder / "Größe #1.NBTAPE")
    content = file.read_bytes()
    lab.command("filebrowser:go-to-path", path="/")
    lab.command("filebrowser:refresh")
    lab.page.locator(".jp-DirListing-item", has_text=file.name).dblclick()
    viewer = Viewer(lab.page.locator(".jp-Document:not(.jp-NotebookPanel) .nbtensor"))
    viewer.card("x").wait_for()
    assert viewer.numbers("gradient")["x"] == "27"
    lab.page.evaluate(f"{NOTEBOOK}.context.save().catch(() => {{}})")
    lab.page.evaluate("window.jupyterapp.shell.collapseLeft()")
    lab.page.keyboard.press("Escape")
    assert file.read_bytes() == content


def train(steps, width):
    torch.manual_seed(0)
    weight, x = torch.randn(width, width, requires_grad=True), torch.randn(width, width)
    with nt.GradientTape() as tape:
        for _ in range(steps):
            x = (x @ weight).tanh()
        x.sum().backward()
    return tape


def open_turn(viewer, turn):
    field = viewer.root.locator("svg input[type=number]")
    field.fill(str(turn))
    field.press("Enter")
    expect(viewer.root.locator("svg").get_by_text(f"turn {turn}", exact=True)).to_be_attached()


def file_kernels(lab):
    return lab.page.evaluate(
        """async () => {
            const { sessions } = window.jupyterapp.serviceManager;
            await sessions.refreshRunning();
            return [...sessions.running()].filter(({ type }) => type === "nbtape").length;
        }"""
    )


def test_a_files_tab_reaches_every_turn_and_starts_a_kernel_only_for_what_its_bundle_lacks(lab, opened):
    (tape := train(100, 100)).save(lab.folder / "loop.nbtape")
    (lab.folder / "nbtensor.py").write_text("raise SystemExit")
    try:
        viewer = Viewer(opened("loop.nbtape").locator(".nbtensor"))
        open_turn(viewer, 77)
        viewer.card("(x @ weight)₇₇").click()
        viewer.tab("Gradient")
        largest = tape.all("x @ weight")[76].grad.max().item()
        expect(viewer.panel.get_by_alt_text("Heat map")).to_be_visible(timeout=90_000)
        shown = viewer.panel.locator("tr:has(th:text-is('max')) [data-of=whole]").text_content()
        assert float(shown.replace(",", "")) == pytest.approx(largest, rel=0.01)
        assert file_kernels(lab) == 1
    finally:
        (lab.folder / "nbtensor.py").unlink()
    lab.page.evaluate(f"{NOTEBOOK}.dispose()")
    while file_kernels(lab):
        lab.page.wait_for_timeout(100)


def test_a_files_tab_follows_the_file_and_has_nothing_to_save(lab, opened):
    train(30, 2).save(file := lab.folder / "again.nbtape")
    viewer = Viewer(opened(file.name).locator(".nbtensor"))
    expect(viewer.caption).to_contain_text("61 of 61")
    viewer.go_to(2)
    lab.page.wait_for_timeout(4000)  # in which the tab finds the file unchanged
    expect(viewer.caption).to_contain_text("Forward 2 of 61")
    train(100, 2).save(file)
    expect(viewer.caption).to_contain_text("201 of 201")
    open_turn(viewer, 99)
    viewer.root.press("ControlOrMeta+s")
    lab.page.wait_for_timeout(500)
    expect(lab.page.locator(".jp-Dialog, .Toastify__toast")).to_have_count(0)
    assert file_kernels(lab) == 0


def test_a_session_and_what_if_are_saved_as_they_were_last_seen(lab, opened):
    session = lab.run(CELL.replace("%%tape", "%%tape --live"), CELL, viewers=2)
    session.press("Go to end")
    is_live(changed := lab.viewer(1))
    changed.press("Descend")
    lab.page.wait_for_function(
        f"""() => {{
            const texts = {NOTEBOOK}.model.toJSON().cells.map(cell => cell.outputs[0].data["text/plain"]);
            return `${{texts[0]}}`.includes("1 backward pass") && `${{texts[1]}}`.includes("what-if numbers");
        }}"""
    )
    lab.save()
    shutil.copy(lab.folder / "notebook.ipynb", lab.folder / "seen.ipynb")
    session, changed = (Viewer(opened("seen.ipynb").locator(".nbtensor").nth(index)) for index in (0, 1))
    expect(changed.root).to_contain_text("what-if numbers, not the program's: x had been changed")
    session.card("x").wait_for()
    assert (session.numbers("gradient")["x"], changed.numbers()["x"]) == ("6", "2.4")


def test_a_session_what_if_and_sliders_are_still_saved_after_a_reload(lab):
    def wait_until_saved(cell, words):
        text = f"`${{{NOTEBOOK}.model.toJSON().cells[{cell}].outputs[0].data['text/plain']}}`"
        lab.page.wait_for_function(f"words => {text}.includes(words)", arg=words)

    sliders = "nt.interact(lambda a: a * a, a=(0.0, 4.0));"
    lab.run(CELL.replace("%%tape", "%%tape --live session"), CELL, sliders, viewers=3)
    lab.save()
    # The page that is reloaded has never had this change in its file.
    lab.viewer(0).press("Step forward")
    wait_until_saved(0, "Tape of 1 op")
    is_live(changed := lab.viewer(1))
    changed.press("Descend", times=2)
    lab.load()
    lab.page.locator("[data-kernel=true] .nbtensor").nth(2).wait_for()
    wait_until_saved(0, "Tape of 1 op")

    lab.viewer(0).press("Go to end")
    wait_until_saved(0, "1 backward pass")
    is_live(changed)
    changed.press("Descend")
    wait_until_saved(1, "what-if numbers")
    changed.root.get_by_role("button", name="Reset").first.click()
    wait_until_saved(1, "x     tensor  scalar  3 ")
    lab.page.locator(".widget-slider [role=slider]").press("End")
    wait_until_saved(2, "The controls were at a = 4")
    lab.save()
    saved = nbformat.read(lab.folder / "notebook.ipynb", 4).cells
    assert (
        "a = 4" in saved[2].outputs[0].data["text/plain"] and [len(cell.outputs) for cell in saved] == [2] * 3
    )


@pytest.mark.parametrize(("length", "cause"), [(0, "is empty"), (300, "is truncated")])
def test_a_bad_tape_file_is_named_with_its_fault(lab, opened, length, cause):
    fixture = Path(__file__).parents[1] / "file" / "version-1.nbtape"
    (lab.folder / f"{length}.nbtape").write_bytes(fixture.read_bytes()[:length])
    expect(opened(f"{length}.nbtape").get_by_role("alert")).to_contain_text(f"{length}.nbtape {cause}")


def test_the_tape_file_of_version_1_opens(lab, opened):
    shutil.copy(Path(__file__).parents[1] / "file" / "version-1.nbtape", lab.folder)
    viewer = Viewer(opened("version-1.nbtape").locator(".nbtensor"))
    viewer.tab("Findings")
    expect(viewer.panel).to_contain_text("nan-backward")


@pytest.mark.usefixtures("opened")
def test_the_launcher_copies_the_notebooks_and_never_overwrites_one(lab):
    folder = lab.folder / "nbtensor-notebooks"

    def launch():
        lab.command("launcher:create")
        lab.page.locator(".jp-LauncherCard:visible", has_text="nbtensor tour").click()
        lab.page.wait_for_function(f"{NOTEBOOK}?.context?.path === 'nbtensor-notebooks/tour.ipynb'")
        lab.page.evaluate(f"{KERNEL}.ready")

    launch()
    for original in NOTEBOOKS.glob("*.ipynb"):
        assert (folder / original.name).read_bytes() == original.read_bytes()
    nbformat.write(nbformat.v4.new_notebook(), folder / "tour.ipynb")
    mine = (folder / "tour.ipynb").read_bytes()
    launch()
    assert (folder / "tour.ipynb").read_bytes() == mine


def test_without_the_extension_the_widget_works_and_a_reopened_notebook_shows_the_picture(browser):
    with open_lab(extension=None, browser=browser) as lab:
        assert not lab.page.evaluate("window.jupyterapp.commands.hasCommand('nbtensor:tour')")
        # A large tape comes without the viewer's code, so the page asks for it, once.
        is_live(lab.run(SETUP, LARGE, LARGE, viewers=2))
        assert sum(size > 800_000 for size in lab.received) == 1
        is_live(viewer := lab.run(SETUP, CELL))
        picture = lab.page.get_by_alt_text("Tape of")
        expect(picture).to_be_attached()
        expect(picture).to_be_hidden()
        lab.save()
        lab.page.evaluate(f"{KERNEL}.shutdown()")
        viewer.press("Descend")
        expect(viewer.root).to_contain_text("kernel that recorded the tape, which has gone")

        lab.load()
        assert lab.page.evaluate(f"{NOTEBOOK}.model.cells.get(1).trusted")
        error = lab.page.get_by_text("model not found")
        expect(error).to_be_attached()
        expect(error).to_be_hidden()
        expect(picture).to_be_visible()
        lab.run("", viewers=0)

        shutil.copy(SAVED, lab.folder)
        lab.command("docmanager:open", path=SAVED.name, kernelPreference={"shouldStart": False})
        expect(picture).to_be_visible()
        expect(picture).not_to_have_js_property("naturalWidth", 0)


def test_the_extensions_viewer_serves_a_kernel_of_the_same_build_alone(lab):
    def unpacks():
        lab.page.evaluate("() => { window.unpacked = false }")
        is_live(
            lab.run("from nbtensor.jupyter.viewer_code import ViewerCode\nViewerCode._shared = None", CELL)
        )
        return lab.page.evaluate("window.unpacked")

    lab.page.evaluate(
        """() => {
            const create = URL.createObjectURL;
            URL.createObjectURL = blob => ((window.unpacked ||= blob.size > 2e6), create(blob));
        }"""
    )
    assert not unpacks()
    # It looks to the kernel's loader as if the extension's were of another build.
    lab.page.evaluate("() => { nbtensorWidgets.get = () => undefined }")
    try:
        assert unpacks()
    finally:
        lab.page.evaluate("delete nbtensorWidgets.get")

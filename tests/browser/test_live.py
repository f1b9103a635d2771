import re
from pathlib import Path

import nbformat
import pytest
import torch
from playwright.sync_api import expect

from .lab import NOTEBOOK

TOUR = Path(__file__).parents[2] / "notebooks" / "tour.ipynb"
THREADS = "[thread.name for thread in threading.enumerate()].count('nbtensor live')"


@pytest.fixture
def live(lab):
    yield lab.run(
        "import threading\nw = torch.tensor(0.5, requires_grad=True)",
        """
        %%tape --live session
        z = w * 3
        print("made z")
        y = torch.tanh(z)
        loss = y + w
        loss.backward()
        print("went back")
        """,
        "print(w.grad)",
    )
    lab.ask("session.close()")


def standing(viewer):
    return viewer.root.locator(".nbt-standing")


def printed(lab, cell):
    return "".join("".join(output.get("text", "")) for output in lab.cells()[cell]["outputs"])


def run_cell(lab, cell):
    lab.page.evaluate(f"{NOTEBOOK}.content.activeCellIndex = {cell}")
    lab.command("notebook:run-cell")


def test_the_viewer_grows_as_it_is_stepped_and_nothing_runs_ahead(lab, live):
    expect(live.root.get_by_role("region", name="Source")).to_contain_text("y = torch.tanh(z)")
    live.press("Step forward")
    expect(live.caption).to_have_text("Forward 1 of 1 so far · mul")
    assert (sorted(live.titles()), printed(lab, 1)) == (["w", "z"], "")

    for key in ("ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft"):
        lab.page.keyboard.press(key)
    expect(live.caption).to_have_text("Forward 3 of 3 so far · add")
    live.press("Return to the present")
    expect(live.caption).to_have_text("Backward 1 of 3 · add")
    assert live.numbers("gradient")["w"] == "1 + …"
    run_cell(lab, 2)
    assert (printed(lab, 1), printed(lab, 2)) == ("made z\n", "None\n")

    live.press("Speed", times=3)
    live.press("Play")
    expect(standing(live)).to_have_text("Finished")
    expect(live.root.get_by_role("button", name="Play")).to_be_visible()
    run_cell(lab, 2)
    assert printed(lab, 1) == "made z\nwent back\n"


def test_a_gradient_edited_at_a_backward_breakpoint_reaches_the_next_cell(lab, live):
    live.press("Break at line 4")
    live.press("Go to end")
    expect(live.caption).to_have_text("Forward 2 of 2 so far · tanh")
    live.press("Remove the breakpoint at line 4")
    live.root.locator(".nbt-dot", has_text="Break at y").click()
    live.press("Go to end")
    expect(live.caption).to_have_text("Backward 2 of 3 · tanh")
    expect(standing(live)).to_contain_text("at a breakpoint")

    live.tab("Gradient")
    expect(live.panel).to_contain_text("Backward has passed this gradient on")
    expect(live.panel.get_by_label("New gradient")).to_have_count(0)
    live.panel.get_by_role("button", name="Edit ∇ z").click()
    live.panel.get_by_label("New gradient").fill("10")
    lab.page.keyboard.press("Enter")
    expect(live.root.locator(".nbt-edited")).to_have_text("∇ edited")
    live.press("Go to end")
    expect(standing(live)).to_have_text("Finished")
    run_cell(lab, 2)
    assert printed(lab, 2) == "tensor(31.)\n"

    afterwards = lab.run("session.tape")
    expect(afterwards.root.locator(".nbt-edited")).to_have_text("∇ edited")
    expect(standing(afterwards)).to_have_count(0)


def test_the_tours_breakpoint_leads_to_a_gradient_that_can_be_edited(lab):
    cells = [cell.source for cell in nbformat.read(TOUR, 4).cells]
    at = next(index for index, cell in enumerate(cells) if cell.startswith("%%tape --live"))
    viewer = lab.run(next(cell for cell in cells if cell.startswith("x = ")), cells[at - 1], cells[at])
    viewer.press("Break at line 5")
    expect(standing(viewer)).to_contain_text("Line 5 runs no op and no backward pass")
    viewer.press("Break at line 4")
    viewer.press("Go to end")
    expect(viewer.caption).to_contain_text("Backward 1 of 5")
    viewer.press("Edit ∇")
    expect(viewer.panel.get_by_label("New gradient")).to_be_focused()
    lab.page.keyboard.type("2")
    viewer.panel.get_by_role("button", name="Set").click()
    expect(viewer.root.locator(".nbt-edited")).to_have_text("∇ edited")
    viewer.press("Go to end")
    expect(standing(viewer)).to_have_text("Finished")
    v = torch.tensor(0.8, requires_grad=True)
    (v * 1.5 - 0.4).tanh().backward(torch.tensor(2.0))
    expect(lab.page.get_by_text(f"the gradient of v is {v.grad!r}")).to_be_visible()


def test_a_long_run_shows_its_progress_and_each_step_after_pause_is_unfolded_and_can_be_edited(lab):
    viewer = lab.run(
        "model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())\noptimizer = torch.optim.SGD(model.parameters())",
        """
        %%tape --live
        import time
        while True:
            loss = model(torch.ones(2)).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            time.sleep(0.02)
        """,
    )
    viewer.press("Break at line 5")
    viewer.press("Go to end")
    progress = viewer.root.locator(".nbt-progress")
    expect(progress).to_contain_text(re.compile(r"\d+ ops and \d\d+ backward passes so far"))
    expect(progress).not_to_have_text(progress.text_content())
    expect(progress).to_contain_text("No op or backward pass has reached the breakpoint at line 5")
    viewer.press("Pause")
    expect(standing(viewer)).to_contain_text("Paused")
    current = viewer.root.locator(".nbt-card[data-current=true]")
    for _ in range(10):  # a whole turn, and into the next
        caption = viewer.caption.text_content()
        viewer.press("Step forward")
        expect(viewer.caption).not_to_have_text(caption)
        expect(current).to_have_attribute("data-id", re.compile("^op"))
        viewer.root.get_by_role("button", name="Edit").first.click()
        expect(viewer.panel.get_by_role("button", name="Zero")).to_be_visible()
    viewer.press("Close")
    expect(standing(viewer)).to_have_text("Closed")


def test_running_the_cell_again_ends_its_program_and_so_does_an_interrupt(lab, live):
    live.press("Step forward")
    expect(live.caption).to_contain_text("Forward 1")
    lab.ask("globals().update(first=session)")
    run_cell(lab, 1)
    expect(standing(live)).to_contain_text("before the first op")
    assert (lab.ask("first.finished"), lab.ask(THREADS)) == ("True", "0")

    live.press("Step forward")
    expect(live.caption).to_contain_text("Forward 1")
    lab.command("notebook:interrupt-kernel")
    expect(standing(live)).to_have_text("Closed")
    assert lab.ask(THREADS) == "0"


def test_a_breakpoint_deep_in_a_model_is_brought_into_view(lab):
    viewer = lab.run(
        """
        blocks = [nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(100)]
        deep = nt.live(lambda model: model(torch.ones(2)).sum().backward(), nn.Sequential(*blocks))
        deep.break_at("tanh", phase="backward", module="70")
        deep
        """
    )
    viewer.press("Go to end")
    expect(viewer.root.locator(".nbt-card[data-current=true] .nbt-label")).to_have_text("tanh")
    expect(viewer.root.locator(".nbt-dot[data-set=true]")).to_have_count(1)
    viewer.press("Close")
    expect(standing(viewer)).to_have_text("Closed")


def test_a_run_can_be_paused_and_stops_at_the_first_nan(lab):
    viewer = lab.run(
        """
        %%tape --live
        import time
        x, waiting = torch.tensor(-1.0), True
        while waiting:
            x = x + 0
            time.sleep(0.1)
        x.sqrt().exp()
        """
    )
    viewer.press("Stop at the first NaN or infinity")
    viewer.press("Go to end")
    viewer.press("Pause")
    expect(standing(viewer)).to_contain_text("Paused")
    lab.ask("globals().update(waiting=False)")
    viewer.press("Go to end")
    expect(viewer.caption).to_contain_text("sqrt")
    viewer.press("Close")
    expect(standing(viewer)).to_have_text("Closed")


def test_stepping_goes_on_past_max_ops_and_findings_name_the_nan(lab):
    viewer = lab.run(
        """
        %%tape --live --max-ops 8
        x = torch.tensor(40.0)
        while True:
            x = x - 1
            root = x.sqrt()
        """
    )
    for count in range(1, 9):
        viewer.press("Step forward")
        expect(viewer.caption).to_contain_text(f"Forward {count} of {count} so far")
    viewer.press("Step forward")
    expect(viewer.root).to_contain_text("Earlier steps were dropped")
    kept = int(viewer.caption.inner_text().split()[1])
    viewer.press("Step forward")
    expect(viewer.caption).to_have_text(f"Forward {kept + 1} of {kept + 1} so far · sub")
    viewer.press("Step back")
    expect(viewer.caption).to_have_text(f"Forward {kept} of {kept + 1} so far · sqrt")

    viewer.press("Stop at the first NaN or infinity")
    viewer.press("Go to end")
    expect(standing(viewer)).to_contain_text("at a breakpoint")
    viewer.tab("Findings")
    expect(viewer.panel).to_contain_text("gives NaN where x is")
    viewer.press("Close")
    expect(standing(viewer)).to_have_text("Closed")

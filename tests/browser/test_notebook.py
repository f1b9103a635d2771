"""The viewer as a guest in JupyterLab."""

import pytest
from playwright.sync_api import expect

from .lab import NOTEBOOK

LARGE = "with nt.GradientTape() as tape:\n    y = torch.full((9, 9), {})\ndisplay(tape)"


def maximum(viewer):
    return viewer.panel.locator("tr:has(th:text-is('max')) [data-of=whole]")


def test_keys_step_and_never_reach_the_notebook(lab, neuron):
    keyboard = lab.page.keyboard
    neuron.card("y").click()
    cells = [cell["source"] for cell in lab.cells()]
    for key, caption in [
        ("ArrowLeft", "Backward 6 of 7"),
        ("Home", "Start"),
        ("ArrowRight", "Forward 1 of 7"),
        ("End", "Backward 7 of 7"),
    ]:
        keyboard.press(key)
        expect(neuron.caption).to_contain_text(caption)
    for focused in (neuron.root, neuron.root.get_by_role("slider"), neuron.root.get_by_role("button").first):
        focused.focus()
        for key in ("ArrowUp", "ArrowDown", "k", "a", "x", "d", "d"):
            keyboard.press(key)
        assert lab.page.evaluate(f"{NOTEBOOK}.content.activeCellIndex") == 1
    assert [cell["source"] for cell in lab.cells()] == cells


def test_arrows_still_step_after_a_click_on_code_a_tab_or_a_button(lab, neuron):
    targets = [neuron.root.locator("mark"), neuron.root.get_by_role("tab", name="Tape")]
    targets += [neuron.panel.get_by_role("option").first, neuron.root.get_by_role("button", name="Fit")]
    for steps, target in enumerate(targets, 1):
        target.click()
        lab.page.keyboard.press("ArrowLeft")
        expect(neuron.caption).to_contain_text(f"Backward {7 - steps} of 7")


def test_the_wheel_scrolls_the_page_and_zooms_only_with_control(lab):
    viewer = lab.run(LARGE.format(1.0), "print('\\n' * 80)")
    page, stage = lab.page, viewer.root.locator(".nbt-stage")
    viewer.card("y").hover()
    view, top = stage.get_attribute("style"), viewer.root.bounding_box()["y"]
    page.mouse.wheel(0, 30)
    page.wait_for_function(
        "top => document.querySelector('.nbtensor').getBoundingClientRect().y < top", arg=top
    )
    assert stage.get_attribute("style") == view

    viewer.card("y").hover()
    page.keyboard.down("Control")
    page.mouse.wheel(0, -100)
    page.keyboard.up("Control")
    expect(stage).not_to_have_attribute("style", view)
    viewer.press("Fit")
    expect(stage).to_have_attribute("style", view)


def test_full_screen_fills_the_screen_and_still_steps(lab, neuron):
    neuron.press("Full screen")
    expect(lab.page.locator(".nbtensor:fullscreen")).to_have_count(1)
    lab.page.keyboard.press("PageUp")
    expect(neuron.caption).to_contain_text("Backward 6 of 7")
    neuron.press("Leave full screen")
    expect(lab.page.locator(".nbtensor:fullscreen")).to_have_count(0)


def test_viewers_are_independent_and_are_not_sent_the_bundle_again(lab, neuron):
    lab.received.clear()
    first = lab.run(LARGE.format(1.0), LARGE.format(2.0), viewers=2)
    second = lab.viewer(1)
    expect(maximum(first)).to_have_text("1")
    expect(maximum(second)).to_have_text("2")
    first.press("Go to start")
    expect(first.caption).to_contain_text("Start")
    expect(second.caption).to_contain_text("Forward 1 of 1")
    assert sum(lab.received) < 200_000


@pytest.mark.parametrize(
    "cell",
    [LARGE.format(1.0), "%%tape tape\ny = nn.Linear(9, 9)(torch.ones(9, 9)).sum()"],
    ids=["block", "magic"],
)
def test_a_tape_is_freed_without_the_collector_once_its_output_and_its_variable_are_gone(lab, cell):
    viewer = lab.run(cell, "import gc, weakref\nalive = weakref.ref(tape._recording)\ndel tape")
    viewer.tab("Value")
    expect(maximum(viewer)).to_be_visible()
    assert lab.ask("gc.collect() >= 0 and alive() is None") == "False"
    lab.ask("gc.disable()")
    try:
        lab.command("notebook:clear-all-cell-outputs")
        lab.wait_until("alive() is None")
    finally:
        lab.ask("gc.enable()")


def test_a_viewer_works_after_a_reload_and_in_a_second_view(lab):
    lab.run(LARGE.format(3.0))
    lab.save()
    lab.load()
    expect(maximum(lab.viewer(0))).to_have_text("3", timeout=60_000)
    lab.command("notebook:create-output-view")
    second = lab.viewer(1)
    expect(maximum(second)).to_have_text("3", timeout=60_000)
    second.press("Go to start")
    expect(second.caption).to_contain_text("Start")
    expect(lab.viewer(0).caption).to_contain_text("Forward 1 of 1")
    lab.load()


def test_nothing_moves_when_the_user_asks_for_reduced_motion(lab, neuron):
    step_and_count = """async root => {
        root.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowLeft" }));
        await new Promise(requestAnimationFrame);
        return root.getAnimations({ subtree: true }).length;
    }"""
    assert neuron.root.evaluate(step_and_count) > 0
    lab.page.emulate_media(reduced_motion="reduce")
    try:
        assert neuron.root.evaluate(step_and_count) == 0
    finally:
        lab.page.emulate_media(reduced_motion="no-preference")


@pytest.mark.parametrize(("theme", "paper"), [("Dark", "rgb(22, 24, 29)"), ("Light", "rgb(255, 255, 255)")])
def test_axe_finds_nothing_serious(lab, theme, paper):
    lab.theme(theme)
    lab.run(
        """
        %%tape
        x = torch.tensor([[-2.0, 0.0], [1.0, 2.0]], requires_grad=True)  # A table with a NaN in it
        loss = x.sqrt().sum()
        """,
        """
        %%tape
        nn.Sequential(nn.Linear(9, 9), nn.Tanh())(torch.ones(2, 9, 9)).sum().backward()
        """,
        viewers=2,
    )
    for viewer in (lab.viewer(0), lab.viewer(1)):
        expect(viewer.root).to_have_css("background-color", paper)
        for tab, step in [("Chain rule", 6), ("Value", 2), ("Gradient", 6), ("Tape", 2)]:
            viewer.tab(tab)
            viewer.go_to(
                min(step, int(viewer.root.get_by_role("slider", name="Timeline").get_attribute("max")))
            )
            expect(viewer.panel.locator(".nbt-waiting")).to_have_count(0)
            assert viewer.serious_violations() == []

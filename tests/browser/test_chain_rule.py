import torch
from playwright.sync_api import expect

import nbtensor as nt

from .lab import NOTEBOOK


def marked(viewer, label):
    return viewer.panel.get_by_role("img", name=label, exact=True).locator(".nbt-marked")


def point_at(viewer, label, across, down):
    cells = viewer.panel.get_by_role("img", name=label, exact=True)
    box = cells.bounding_box()
    cells.hover(position={"x": box["width"] * across, "y": box["height"] * down})


def test_a_backward_step_shows_its_rule_numbers_and_sentence_and_copies_them(lab, neuron):
    neuron.press("Step back", times=2)
    expect(neuron.root.get_by_role("tab", selected=True)).to_have_text("Chain rule")
    expect(neuron.panel.locator(".katex-html .nbt-local")).to_have_text(["(1−y2)", "0.559"])
    expect(neuron.panel).to_contain_text("times the slope of tanh at z = 0.8.")
    expect(neuron.panel).to_contain_text("tanh saved 4 bytes")
    assert lab.page.evaluate(
        "[...document.fonts].some(f => f.family == 'KaTeX_Math' && f.status == 'loaded')"
    )

    lab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    neuron.press("Copy LaTeX")
    expect(neuron.panel).to_contain_text("Copied")
    assert r"= -0.672 \cdot 0.559 = -0.376" in lab.page.evaluate("navigator.clipboard.readText()")

    neuron.press("Go to end")
    neuron.card("w").click()
    expect(neuron.panel).to_contain_text("w was used twice")
    expect(neuron.root.get_by_role("status")).to_have_count(1)


def test_pointing_at_an_element_marks_those_that_it_depends_on(lab):
    viewer = lab.run(
        """
        a, b = torch.ones(2, 3, requires_grad=True), torch.ones(3, 4, requires_grad=True)
        with nt.GradientTape() as tape:
            c = a @ b
            c.sum().backward()
        tape.show(tab="chain rule")
        """
    )
    viewer.press("To b")
    point_at(viewer, "passed on", 2.5 / 4, 1.5 / 3)
    expect(marked(viewer, "aᵀ")).to_have_attribute("data-elements", "2 3")
    expect(marked(viewer, "from above")).to_have_attribute("data-elements", "2 6")
    viewer.go_to(1)
    point_at(viewer, "c", 2.5 / 4, 1.5 / 2)
    expect(marked(viewer, "a")).to_have_attribute("data-elements", "3 4 5")
    expect(marked(viewer, "b")).to_have_attribute("data-elements", "2 6 10")


def test_a_large_tape_is_explained_on_request_and_a_new_scene_forgets_the_answers(lab):
    viewer = lab.run(
        """
        w = torch.tensor(2.0, requires_grad=True)
        with nt.GradientTape() as tape:
            h = w.log()
            for _ in range(100):
                h = h + 1
            h.backward()
        shown = tape.show(step=0)
        shown
        """
    )
    viewer.press("Go to end")  # only the opening step is explained in the scene
    expect(viewer.panel).to_contain_text("at w = 2")
    lab.ask("setattr(tape['w'], 'name', 'v'), setattr(shown, '_scene', {**shown._scene, 'notes': ['new']})")
    expect(viewer.panel).to_contain_text("at v = 2")


def test_a_viewer_keeps_its_step_when_a_windowed_notebook_scrolls_it_away(lab):
    def windowing(mode):
        config = f"{NOTEBOOK}.content.notebookConfig"
        lab.page.evaluate(f"() => {{ {config} = {{ ...{config}, windowingMode: '{mode}' }}; }}")

    def scroll_to(cell):
        lab.page.evaluate(f"{NOTEBOOK}.content.scrollToItem({cell}, 'start').then(() => null)")

    cell = "%%tape\ntorch.ones(2, 3, requires_grad=True).exp().sum().backward()"
    viewer = lab.run(cell, *["#\n" * 30] * 12)
    viewer.go_to(4)
    windowing("full")
    try:
        scroll_to(12)
        # JupyterLab parks the active cell just above the view, where the foot of a tall one still counts.
        expect(viewer.root).not_to_be_in_viewport(ratio=0.1)
        scroll_to(0)
        expect(viewer.caption).to_have_text("Backward 1 of 2 · sum")
        viewer.press("Step forward")
        expect(viewer.root.locator("[data-current=true]")).to_be_in_viewport(ratio=1)
        expect(viewer.panel.get_by_role("img", name="local slope")).to_be_in_viewport()
    finally:
        windowing("none")


def test_a_page_writes_out_an_elements_sum_and_shows_the_jacobian(show):
    z = torch.tensor([2.0, 1.0, 0.1], requires_grad=True)
    with nt.GradientTape() as tape:
        p = z.softmax(0)
        (-p[0].log()).backward()
    viewer = show(tape)
    viewer.tab("Chain rule")

    def digits(label):
        return viewer.panel.get_by_role("img", name=label, exact=True).locator("text")

    expect(digits("passed on")).to_have_text([f"{number:.3g}" for number in z.grad])
    point_at(viewer, "passed on", 0.5, 0.5)
    written = viewer.panel.locator(".nbt-element-sum .katex-html").last
    expect(written).to_have_text("=(−1.52)⋅(−0.16)+0⋅0.184+0⋅(−0.0239)=0.242")
    viewer.press("Show the Jacobian")
    expect(digits("Jacobian")).to_have_text([f"{n:.3g}" for n in (p.diag() - p.outer(p)).flatten()])
    point_at(viewer, "passed on", 0.9, 0.5)
    expect(marked(viewer, "Jacobian")).to_have_attribute("data-elements", "2 5 8")
    expect(written).to_contain_text("=0.0986")


def test_a_wide_rule_of_small_tensors_breaks_its_line_and_keeps_its_numbers(show):
    x, weights = torch.randn(4, 3, requires_grad=True), torch.randn(4, 3)
    with nt.GradientTape() as tape:
        (torch.nn.functional.batch_norm(x, None, None, training=True) * weights).sum().backward()
    viewer = show(tape)
    viewer.tab("Chain rule")
    passed = viewer.panel.get_by_role("img", name="passed on", exact=True)
    expect(passed.locator("text")).to_have_text([f"{number:.3g}" for number in x.grad.flatten()])
    assert viewer.panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    point_at(viewer, "passed on", 0.5, 0.9)
    expect(viewer.panel.locator(".nbt-element-sum")).to_be_in_viewport(ratio=1)

"""Changing a leaf in the viewer, and sliders that run a function again."""

import pytest
import torch
from playwright.sync_api import expect

PLACES = """root => [...root.querySelectorAll(".nbt-card > .nbt-frame")].map(frame => {
    const { x, y, width } = frame.getBoundingClientRect();
    return [x, y - root.getBoundingClientRect().y, width].map(Math.round);
})"""


def neuron_at(w=0.8, b=-0.4, steps=0):
    """The loss and the gradient of `w`, from plain torch."""
    w, b = (torch.tensor(number, requires_grad=True) for number in (w, b))
    optimizer = torch.optim.SGD([w, b], 0.25)
    for _ in range(steps + 1):
        optimizer.step()
        optimizer.zero_grad()
        loss = (torch.tanh(w * 1.5 + b) - 1) ** 2 + w**2
        loss.backward()
    return f"{loss.item():.3g}", f"{w.grad.item():.3g}"


def number(viewer, title, role="data"):
    return viewer.card(title).locator(f"[data-role={role}] .nbt-number")


def field(viewer, name):
    return viewer.root.get_by_role("spinbutton", name=name, exact=True)


def drag(lab, target, pixels):
    target.scroll_into_view_if_needed()
    box = target.bounding_box()
    x, y = round(box["x"] + box["width"] / 2), box["y"] + box["height"] / 2
    lab.page.mouse.move(x, y)
    lab.page.mouse.down()
    lab.page.mouse.move(x + pixels, y, steps=10)
    lab.page.mouse.up()


def zoom_out(viewer):
    """A new layout would undo this."""
    viewer.press("Zoom out")
    viewer.root.evaluate(
        "root => Promise.allSettled(root.getAnimations({subtree: true}).map(a => a.finished))"
    )


def test_a_dragged_leaf_changes_every_number_and_moves_nothing(lab, neuron):
    neuron.go_to(13)
    zoom_out(neuron)
    places, caption = neuron.root.evaluate(PLACES), neuron.caption.text_content()
    drag(lab, number(neuron, "w"), 40)
    expect(number(neuron, "w")).to_have_text("1.2")
    loss, slope = neuron_at(w=1.2)
    expect(number(neuron, "loss")).to_have_text(loss)
    assert (neuron.root.evaluate(PLACES), neuron.caption.text_content()) == (places, caption)
    expect(neuron.root).to_contain_text("What-if numbers")

    neuron.press("Go to end")
    expect(number(neuron, "w", "gradient")).to_have_text(slope)
    expect(neuron.panel).to_contain_text(slope)
    assert lab.ask("round(w.item(), 3), f'{w.grad:.3g}'") == f"(0.8, '{neuron_at()[1]}')"

    number(neuron, "b").click()
    expect(neuron.card("b")).to_have_attribute("data-selected", "true")
    neuron.press("Reset")
    expect(number(neuron, "loss")).to_have_text(neuron_at()[0])
    expect(neuron.root).not_to_contain_text("What-if numbers")


def test_a_typed_leaf_shows_its_slope_and_descends(lab, neuron):
    neuron.tab("What if")
    field(neuron, "w").click()
    lab.page.keyboard.press("ControlOrMeta+a")
    lab.page.keyboard.type("-0.5")
    loss, slope = neuron_at(w=-0.5)
    expect(neuron.panel).to_contain_text(f"loss = {loss}slope = {slope}")
    expect(neuron.panel.get_by_role("img", name="loss against w")).to_be_visible()

    field(neuron, "Learning rate").fill("0.25")
    neuron.press("Descend", times=3)
    after = neuron_at(w=-0.5, steps=3)[0]
    expect(neuron.panel).to_contain_text(f"{loss} → {after}loss, 3 steps")
    expect(number(neuron, "loss")).to_have_text(after)
    assert len(lab.cells()) == 2

    field(neuron, "b").fill("1")
    expect(number(neuron, "b")).to_have_text("1")
    drag(lab, number(neuron, "b"), -25)
    expect(field(neuron, "b")).to_have_value("0.75")
    drag(lab, field(neuron, "x"), 25)
    expect(number(neuron, "x")).to_have_text("2")


@pytest.mark.parametrize(("start", "pixels", "end"), [(-3, 180, "6"), (0.03, -60, "0"), (150, 75, "300")])
def test_a_drag_of_at_most_a_hundred_pixels_changes_a_number_by_its_own_size(lab, start, pixels, end):
    viewer = lab.run(f"x = torch.tensor({start:f}, requires_grad=True)", "%%tape\ny = x * 2")
    drag(lab, number(viewer, "x"), pixels)
    expect(number(viewer, "x")).to_have_text(end)


def test_a_drag_with_shift_reaches_the_numbers_in_between(lab):
    viewer = lab.run("x = torch.tensor(3.0, requires_grad=True)", "%%tape\ny = x * 2")
    lab.page.keyboard.down("Shift")
    drag(lab, number(viewer, "x"), 12)
    lab.page.keyboard.up("Shift")
    expect(number(viewer, "x")).to_have_text("3.06")


def test_a_branch_that_would_flip_is_refused_and_the_last_good_numbers_stay(lab):
    viewer = lab.run(
        """
        x = torch.tensor(2.0, requires_grad=True)
        with nt.GradientTape() as tape:
            y = x * 2 if x > 0 else -x
            y.backward()
        tape.show(tab="What if")
        """
    )
    field(viewer, "x").fill("3")
    expect(number(viewer, "y")).to_have_text("6")
    field(viewer, "x").fill("-1")
    expect(viewer.root.get_by_role("alert")).to_contain_text("The branch on line 3")
    expect(number(viewer, "y")).to_have_text("6")
    field(viewer, "x").fill("4")
    expect(viewer.root.get_by_role("alert")).to_have_count(0)


def test_a_change_to_a_number_that_left_torch_is_refused(lab):
    viewer = lab.run(
        """
        x = torch.tensor(2.0, requires_grad=True)
        with nt.GradientTape() as tape:
            y = x * x.item()
            y.backward()
        tape.show(tab="What if")
        """
    )
    field(viewer, "x").fill("3")
    expect(viewer.root.get_by_role("alert")).to_contain_text("line 3")
    expect(number(viewer, "y")).to_have_text("4")


def test_an_element_changes_in_one_view_alone_and_the_inspector_follows(lab):
    first = lab.run(
        """
        v = torch.tensor([1.0, 2.0], requires_grad=True)
        with nt.GradientTape() as tape:
            wide = v.repeat(9, 9)
            total = wide.sum()
            total.backward()
        shown = tape.show(tab="What if")
        display(shown, shown)
        """,
        viewers=2,
    )
    second = lab.viewer(1)
    field(first, "v[1]").fill("5")
    expect(number(first, "total")).to_have_text("486")
    for viewer, most in (first, "5"), (second, "2"):
        viewer.card("wide").click()
        viewer.tab("Value")
        expect(viewer.panel.locator("tr:has(th:text-is('max')) [data-of=whole]")).to_have_text(most)
    expect(number(second, "total")).to_have_text("243")


def test_a_group_that_is_opened_later_holds_the_changed_numbers(lab):
    viewer = lab.run(
        """
        w, x = torch.tensor(1.0, requires_grad=True), torch.tensor(0.0)
        with nt.GradientTape() as tape:
            h = x * w
            for _ in range(2000):
                h = h + 1
            total = h * 2
        tape.show(tab="What if")
        """
    )
    field(viewer, "x").fill("100")
    expect(number(viewer, "total")).to_have_text("4200", timeout=60_000)
    viewer.root.locator(".nbt-card .nbt-handle").first.dispatch_event("click")
    expect(viewer.root.locator(".nbt-box")).not_to_have_count(0, timeout=60_000)
    expect(viewer.card("h₁").get_by_text("101", exact=True)).to_have_count(1)
    assert viewer.numbers()["total"] == "4200"


def test_a_slider_runs_the_function_again_in_one_viewer_and_may_flip_a_branch(lab):
    viewer = lab.run(
        """
        @nt.interact(x=(-3.0, 3.0))
        def f(x=1.0):
            y = x * x if x > 0 else torch.sin(x)
            return y
        """
    )
    slider = lab.page.locator(".widget-slider [role=slider]")
    viewer.go_to(2)
    for key in "End", "Home", "End":
        slider.press(key)
        expect(number(viewer, "y")).to_have_text("9" if key == "End" else "-0.141")
        expect(viewer.caption).to_have_text("Forward 2 of 2 · " + ("mul" if key == "End" else "sin"))
    viewer.press("Go to end")
    expect(number(viewer, "x", "gradient")).to_have_text("6")
    assert lab.page.locator(".nbtensor").count() == 1

    drag(lab, number(viewer, "x"), -10)
    expect(number(viewer, "y")).to_have_text("6.25")
    zoom_out(viewer)
    places = viewer.root.evaluate(PLACES)
    slider.press("ArrowLeft")
    expect(number(viewer, "y")).to_have_text("8.41")
    expect(viewer.root).not_to_contain_text("What-if numbers")
    assert viewer.root.evaluate(PLACES) == places

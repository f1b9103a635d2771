"""The gestures "Why?" and "Differentiate from here", and the Why tab."""

import pytest
import torch
from playwright.sync_api import expect

import nbtensor as nt

OUTLIER = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Sequential(nn.Tanh(), nn.Linear(8, 1)))
x, y = torch.randn(16, 4), torch.randn(16, 1)
y[11] = 100.0
with nt.GradientTape() as tape:
    squares = (model(x) - y).square()
    fit = squares.mean()
    decay = model[0].weight.square().sum()
    loss = fit - 3 * decay
    loss.backward()

plain = {"example": (model(x) - y).square()[11, 0] / 16, "decay": -3 * model[0].weight.square().sum()}
plain["loss"] = (model(x) - y).square().mean() + plain["decay"]

def flat(loss, parameters):
    grads = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return torch.cat([grad.flatten() for grad in grads])

def share(part, module=model):
    whole = flat(plain["loss"], list(module.parameters()))
    return float(flat(plain[part], list(module.parameters())) @ whole / whole.norm())

tape.show(depth=1)
"""


def why(viewer, title):
    viewer.card(title).click()
    viewer.root.locator(".nbt-inquire-card").click()


def shares(viewer, title):
    return viewer.panel.get_by_role("list", name=title).get_by_role("button")


def flows(viewer):
    """Those drawn, in order of size, each with its width."""
    drawn = viewer.root.locator(".nbt-flows [data-flow]").evaluate_all(
        "paths => paths.map(path => [Number(path.dataset.flow), Number(path.getAttribute('stroke-width'))])"
    )
    return [list(column) for column in zip(*sorted(drawn), strict=True)]


def test_a_scalars_gradient_is_a_sum_over_paths_with_no_kernel(show):
    x = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        u = x * x
        a = 6 * u
        b = x * 8
        y = a - b
        y.backward()
    viewer = show(tape)
    why(viewer, "x")
    expect(viewer.panel).to_contain_text("16 = 24 − 8")
    expect(shares(viewer, "Paths")).to_have_text(["150%24 = 4→ u × 6→ a × 1→ y", "−50%−8 = 8→ b × −1→ y"])
    numbers, widths = flows(viewer)
    assert numbers == [-8, -8, 12, 12, 24, 24]
    assert widths == pytest.approx([widths[-1] * abs(number) / 24 for number in numbers])
    expect(viewer.root.locator(".nbt-flows [data-sign=negative]")).to_have_count(2)
    assert viewer.serious_violations() == []

    shares(viewer, "Paths").last.click()
    expect(viewer.card("a")).to_have_attribute("data-dim", "true")
    assert flows(viewer)[0] == [-8, -8]
    viewer.tab("Value")
    expect(viewer.card("a")).to_have_attribute("data-dim", "false")
    expect(viewer.root.locator(".nbt-flows")).to_have_count(0)


def test_a_path_that_is_stopped_still_shows_its_slopes(show):
    w = torch.tensor(2.0, requires_grad=True)
    with nt.GradientTape() as tape:
        z = w * -3
        h = z.relu()
        loss = h * 5
        loss.backward()
    viewer = show(tape)
    why(viewer, "w")
    expect(shares(viewer, "Paths")).to_have_text(["0 = −3→ z × 0→ h × 5→ loss"])
    expect(viewer.panel).to_contain_text("The slope of h by z is 0.")


def test_paths_that_are_too_many_to_list_still_add_up(show):
    x = torch.tensor(1.0, requires_grad=True)
    with nt.GradientTape() as tape:
        a = x * 2 + x
        b = a * 2 + a
        c = b * 2 + b
        d = c * 2 + c
        d.backward()
    viewer = show(tape)
    why(viewer, "x")
    expect(viewer.panel).to_contain_text(f"{x.grad:g} = 16 + 8 + 8 + 8 + 8 + 4 + 4 + 4 + 21")
    expect(viewer.panel).to_contain_text("And 8 lighter paths: 21 in all.")


def test_paths_are_not_said_to_add_up_past_a_hook(show):
    x = torch.tensor(1.0, requires_grad=True)
    with nt.GradientTape() as tape:
        u = x * 2
        u.register_hook(lambda grad: grad * 10)
        y = u * 3 + x
        y.backward()
    viewer = show(tape)
    why(viewer, "x")
    expect(viewer.panel).to_contain_text("made the gradient of u 30, not 3.")
    expect(viewer.panel).not_to_contain_text("61 =")


def test_with_no_kernel_the_other_gestures_say_that_they_need_one(show):
    w = torch.ones(3, requires_grad=True)
    with nt.GradientTape() as tape:
        w.square().sum().backward()
    viewer = show(tape)
    why(viewer, "w")
    expect(viewer.panel.get_by_role("alert")).to_contain_text("needs a kernel")
    viewer.tab("Value")
    viewer.press("Differentiate from here")
    expect(viewer.root.get_by_role("alert")).to_contain_text("needs a kernel")
    viewer.press("Reset")
    expect(viewer.root.get_by_role("alert")).to_have_count(0)


def test_why_ranks_the_examples_and_draws_each_share_through_folds(lab):
    viewer = lab.run(OUTLIER)
    total, example, decay = (float(lab.ask(f"share({of!r})")) for of in ("loss", "example", "decay"))
    viewer.tab("Why")
    viewer.press("all parameters")
    expect(viewer.panel).to_contain_text(
        f"has norm {total:.3g}. Example 11 gives {example / total:.0%} of it, through squares."
    )
    expect(shares(viewer, "Examples").first).to_contain_text("y = 100")
    assert viewer.serious_violations() == []

    shares(viewer, "Terms of the loss").last.click()
    expect(viewer.card("fit")).to_have_attribute("data-dim", "true")
    assert flows(viewer)[0] == pytest.approx([decay] * 4, rel=1e-4)
    shares(viewer, "Examples").first.click()
    expect(viewer.card("decay")).to_have_attribute("data-dim", "true")
    assert flows(viewer)[0].count(pytest.approx(example, rel=1e-4)) == 4

    why(viewer, "model.1")
    of_module = float(lab.ask("share('loss', model[1])"))
    expect(viewer.panel).to_contain_text(f"The gradient of model.1 has norm {of_module:.3g}.")
    assert flows(viewer)[0] == pytest.approx([of_module] * 4, rel=1e-4)
    viewer.card("model.1").locator(".nbt-handle").click()
    expect(viewer.root.locator(".nbt-flows [data-flow]")).to_have_count(6)
    assert sum(flows(viewer)[0][:2]) == pytest.approx(of_module, rel=1e-4)


def test_an_element_is_differentiated_then_asked_about_and_reset(lab):
    viewer = lab.run(
        """
        x = torch.tensor([1.0, 2.0, 3.0], requires_grad=True)
        with nt.GradientTape() as tape:
            y = x.square().cumsum(0)
            y.sum().backward()
        tape
        """
    )
    gradient, element = viewer.panel.locator("td[data-finite]"), viewer.panel.get_by_label("Element")
    viewer.card("y").click()
    viewer.tab("Value")
    element.fill("3")
    element.press("Enter")
    expect(viewer.panel.get_by_role("alert")).to_have_text("An element of y has an index from [0] to [2].")
    element.fill("1")
    viewer.press("Differentiate from here")
    expect(viewer.root).to_contain_text("New backward passOn a copy, from y[1]")
    expect(viewer.caption).to_contain_text("Backward 2 of 2")
    viewer.card("x").click()
    viewer.tab("Gradient")
    expect(gradient).to_have_text(["2", "4", "0"])

    element.fill("1")
    viewer.press("Why?")
    expect(viewer.panel).to_contain_text("The gradient of x[1] is 4.")
    viewer.press("Reset")
    expect(viewer.root).not_to_contain_text("New backward pass")
    expect(viewer.root.locator(".nbt-flows")).to_have_count(0)
    viewer.press("Ask again")
    expect(viewer.panel).to_contain_text("The gradient of x[1] is 8.")
    assert lab.ask("x.grad.tolist()") == "[6.0, 8.0, 6.0]"


def test_a_click_picks_an_element_in_a_table_a_heat_map_or_a_ranking(lab):
    viewer = lab.run(
        """
        x = torch.arange(6.0).view(2, 3).requires_grad_()
        with nt.GradientTape() as tape:
            wide = x.repeat(4, 4)[None]
            logits = torch.arange(300.0)[None] * x[1, 2]
            (wide.square().sum() + logits.sum()).backward()
        tape.label(logits, "batch", "class", **{"class": [f"c{i}" for i in range(300)]})
        tape
        """
    )
    element = viewer.panel.get_by_label("Element")
    viewer.card("logits").click()
    viewer.tab("Value")
    viewer.panel.get_by_text("c298").click()
    expect(element).to_have_value("0, 298")

    viewer.card("wide").click()
    expect(element).to_have_value("")
    picture = viewer.panel.locator(".nbt-heat")
    box = picture.bounding_box()
    picture.click(position={"x": box["width"] * 7.5 / 12, "y": box["height"] * 2.5 / 8})
    expect(element).to_have_value("0, 2, 7")

    viewer.card("x").click()
    viewer.tab("Gradient")
    cell = viewer.panel.locator("td[data-finite]").nth(4)
    cell.click()
    expect(cell).to_have_attribute("data-marked", "true")
    cell.click()
    expect(element).to_have_value("")
    cell.click()
    viewer.press("Why?")
    # x[1, 1] is 4, and is in the sum of squares 16 times.
    expect(viewer.panel).to_contain_text("The gradient of x[1, 1] is 128.")


def test_the_sum_over_paths_follows_what_if_numbers(neuron):
    why(neuron, "w")
    neuron.tab("What if")
    neuron.root.get_by_role("spinbutton", name="w", exact=True).fill("2")
    neuron.tab("Why")
    w = torch.tensor(2.0, requires_grad=True)
    ((torch.tanh(w * 1.5 - 0.4) - 1) ** 2).backward()
    expect(neuron.panel).to_contain_text(f"{4 + w.grad:.3g} = 4 − {-w.grad:.3g}")


def test_the_reports_bars_line_up_and_its_paths_fit(lab):
    lab.run(OUTLIER.replace("tape.show(depth=1)", "tape.why()"), viewers=0)
    report = lab.page.locator(".nbtensor-why")
    bars = report.get_by_role("table", name="Examples").locator(".bar").all()
    assert len(bars) == 5 and len({bar.bounding_box()["x"] for bar in bars}) == 1
    assert report.locator("section").last.evaluate("paths => paths.scrollWidth <= paths.clientWidth")

import pytest
import torch
from playwright.sync_api import expect


def test_clicking_code_selects_its_node_and_the_reverse(neuron):
    source = neuron.root.get_by_role("region", name="Source")
    source.get_by_text("tanh").click()
    expect(neuron.card("y")).to_have_attribute("data-selected", "true")
    source.get_by_text("b", exact=True).click()
    expect(neuron.card("b")).to_have_attribute("data-selected", "true")
    neuron.card("y - 1").click()
    expect(source.locator("mark")).to_have_text("y - 1")


def test_the_tape_tab_writes_an_assignment_only_where_there_is_a_variable(lab):
    viewer = lab.run(
        """
        net, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(2)
        with nt.GradientTape() as tape:
            total = net(x).sum()
        tape.show(tab="Tape")
        """
    )
    written = viewer.panel.locator(".nbt-row > code:not([data-role])")
    expect(written).to_have_text(["net.0(…)", "net(x)", "total = net(x).sum()"])


def test_the_tape_tab_lists_the_ops_and_steps_to_one_that_is_ahead(neuron):
    neuron.tab("Tape")
    neuron.press("Go to start")
    rows = neuron.panel.get_by_role("option")
    expect(rows.locator("b")).to_have_text(["mul", "add", "tanh", "sub", "pow", "pow", "add"])
    expect(rows.nth(2)).not_to_contain_text("0.664")
    rows.nth(2).click()
    expect(neuron.caption).to_have_text("Forward 3 of 7 · tanh")
    expect(rows.nth(2)).to_contain_text("0.664")


def test_a_large_tensor_has_slices_a_read_out_and_statistics(network):
    batch = torch.arange(3 * 8 * 12.0).view(3, 8, 12)
    network.tab("Value")
    network.card("batch").click()
    expect(network.panel.locator("dt:text-is('max') + dd")).to_have_text(f"{batch.max():.0f}")
    expect(network.panel.get_by_role("img", name="Histogram")).to_be_visible()
    network.panel.get_by_role("slider", name="Axis 0").fill("2")
    heat_map = network.panel.get_by_alt_text("Heat map")
    box = heat_map.bounding_box()
    heat_map.hover(position={"x": box["width"] * 5.5 / 12, "y": box["height"] * 3.5 / 8})
    expect(network.panel.locator(".nbt-readout")).to_have_text(f"[2, 3, 5] = {batch[2, 3, 5]:.0f}")


def test_a_group_opens_and_folds_without_losing_the_step(network):
    network.go_to(6)
    expect(network.card("model.1")).to_have_attribute("data-current", "true")
    network.card("model.1").locator(".nbt-handle").click()
    expect(network.card("model.1.1.weight")).to_be_visible()
    expect(network.caption).to_have_text("Backward 2 of 4 · linear")
    network.root.press("Backspace")
    expect(network.card("model.1.1.weight")).to_have_count(0)


def test_show_opens_where_it_is_asked_to(lab):
    viewer = lab.run(
        """
        with nt.GradientTape() as tape:
            third = torch.tensor(1.0) / 3
            third * 2
        tape.show(step=-2, tab="tape", precision=5)
        """
    )
    expect(viewer.caption).to_have_text("Forward 2 of 3 · div")
    expect(viewer.root.get_by_role("tab", selected=True)).to_have_text("Tape")
    assert viewer.numbers()["third"] == "0.33333"
    expect(viewer.root).to_contain_text("requires_grad=True")


def test_a_nan_is_marked_from_the_step_that_makes_it(lab):
    viewer = lab.run(
        """
        %%tape
        x = torch.zeros(8, 8, requires_grad=True)
        (x.sqrt() * 0).sum().backward()
        """
    )
    expect(viewer.card("x").locator(".nbt-alarm")).to_have_text("NaN")
    viewer.press("Step back")
    expect(viewer.root.locator(".nbt-alarm")).to_have_count(0)


def test_empty_failed_sourceless_and_unkept_tapes_say_what_they_are(lab):
    empty = lab.run(
        "with nt.GradientTape() as tape:\n    pass\ntape",
        """
        import contextlib
        with contextlib.suppress(RuntimeError), nt.GradientTape() as tape:
            torch.ones(2, 3) @ torch.ones(4, 5)
        tape
        """,
        """exec("with nt.GradientTape() as tape:\\n    torch.ones(()) * 7")\ntape""",
        "with nt.GradientTape() as tape:\n    y = torch.ones(9, 9) * 2\ntape['y'].kept = None\ntape",
        viewers=4,
    )
    expect(empty.root).to_contain_text("This tape is empty")
    expect(lab.viewer(1).root.locator("[data-alarm=failed]")).to_contain_text("(2 × 3), (4 × 5)")
    assert "7" in lab.viewer(2).numbers().values()
    expect(lab.viewer(3).panel).to_contain_text("not kept")


def test_markup_in_names_and_source_stays_text(lab):
    expression = """d["🙂<img src=x onerror=window.ran=1><u>"]"""
    viewer = lab.run(
        f"""
        d = {{}}
        {expression} = torch.ones((), requires_grad=True)
        with nt.GradientTape() as tape:
            "🙂", {expression}.exp().backward()
        tape._recording.notes.append("<u>note</u>")
        tape
        """
    )
    expect(viewer.root.locator("mark")).to_have_text(f"{expression}.exp()")
    for tab in ("Chain rule", "Value", "Gradient", "Tape"):
        viewer.tab(tab)
        expect(viewer.panel).to_contain_text("<img src=x")
        expect(viewer.root.locator("img[src=x], u")).to_have_count(0)
    assert lab.page.evaluate("window.ran") is None


def test_a_tiny_tensors_card_has_its_numbers_as_the_timeline_reaches_them(lab):
    viewer = lab.run(
        "m, v = torch.tensor([[1.0, -2.0], [3.0, 4.0]]), torch.tensor([5.0, 0.5], requires_grad=True)",
        "%%tape\ny = m @ v\nwide = y.repeat(4)\n(wide.sum() + v.sum()).backward()",
    )

    def cells(title, role):
        return viewer.card(title).locator(f"[data-role={role}] .nbt-cell text")

    expect(cells("m", "data")).to_have_text(["1", "-2", "3", "4"])
    expect(cells("v", "gradient")).to_have_text(["17", "9"])
    expect(viewer.card("wide").locator("image")).to_have_count(2)
    viewer.press("Step back")
    expect(cells("v", "gradient")).to_have_text(["1", "1"])
    expect(viewer.card("v")).to_contain_text("+ …")
    viewer.go_to(1)
    expect(cells("y", "data")).to_have_text(["4", "17"])
    expect(cells("v", "gradient")).to_have_count(0)


def test_a_wrapped_line_hangs_under_its_own_indent(lab):
    viewer = lab.run(f"%%tape\nif True:\n    if True:\n        y = torch.ones(()){' + 1' * 30}")
    first, *rest = viewer.root.locator(".nbt-code:has-text('ones')").evaluate(
        """line => {
            const words = [...line.querySelectorAll("span")].filter(span => span.textContent.trim());
            const rows = Map.groupBy(words.map(word => word.getBoundingClientRect()), box => box.top);
            return [...rows.values()].map(row => row[0].left);
        }"""
    )
    assert rest and all(first < left < first + 24 for left in rest)


def test_a_blank_line_of_source_has_a_row_of_its_own(lab):
    viewer = lab.run("%%tape\nx = torch.ones(())\n\ny = x + 1")
    written, blank = (viewer.root.locator(f"[data-line='{line}']").bounding_box() for line in (2, 3))
    assert blank["height"] == pytest.approx(written["height"], abs=1)


def test_two_terms_and_their_sum_are_in_view_together(lab):
    viewer = lab.run("x = torch.tensor(3.0, requires_grad=True)", "%%tape\ny = x * x\ny.backward()")
    expect(viewer.panel).to_contain_text("x was used twice")
    assert viewer.panel.evaluate("panel => panel.scrollHeight <= panel.clientHeight")


def test_a_new_viewer_has_scrolled_its_source_and_its_tape_to_the_step(lab):
    steps = "".join(f"    y = y * {factor}\n" for factor in range(100))
    viewer = lab.run(
        f"y = torch.tensor(1.0)\nwith nt.GradientTape() as tape:\n{steps}tape.show(step=80, tab='tape')"
    )
    viewer.panel.scroll_into_view_if_needed()
    expect(viewer.root.get_by_role("region", name="Source").locator("mark")).to_be_in_viewport()
    expect(viewer.panel.get_by_role("option", selected=True)).to_be_in_viewport()

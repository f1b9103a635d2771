import torch
from playwright.sync_api import expect


def digits(tensor):
    return f"{tensor.item():.3g}"


def plain_neuron():
    """The `neuron` fixture's values, with their gradients, from torch alone."""
    x = torch.tensor(1.5)
    w, b = torch.tensor(0.8, requires_grad=True), torch.tensor(-0.4, requires_grad=True)
    z = w * x + b
    y = torch.tanh(z)
    error = (y - 1) ** 2
    loss = error + w**2
    named = {"w": w, "b": b, "z": z, "y": y, "error": error, "loss": loss}
    return named, dict(zip(named, torch.autograd.grad(loss, list(named.values())), strict=True))


def test_a_cell_opens_at_its_last_step_with_torchs_numbers(neuron):
    values, gradients = plain_neuron()
    expect(neuron.caption).to_have_text("Backward 7 of 7 · mul")
    assert neuron.numbers().items() >= {name: digits(value) for name, value in values.items()}.items()
    assert neuron.numbers("gradient").items() >= {name: digits(g) for name, g in gradients.items()}.items()
    assert "x" not in neuron.numbers("gradient")
    expect(neuron.root.locator(".nbt-edge[data-carries=false]")).to_have_count(1)


def test_stepping_shows_only_what_the_timeline_has_reached(neuron):
    values, gradients = plain_neuron()
    neuron.press("Go to start")
    assert neuron.numbers() == {"x": "1.5", "w": "0.8", "b": "-0.4"}
    assert neuron.numbers("gradient") == {}
    neuron.press("Step forward")
    expect(neuron.caption).to_have_text("Forward 1 of 7 · mul")
    assert sorted(neuron.titles()) == ["b", "w", "w * x", "x"]

    neuron.press("Go to end")
    neuron.press("Step back", times=2)
    expect(neuron.caption).to_have_text("Backward 5 of 7 · tanh")
    shown = neuron.numbers("gradient")
    assert shown["z"] == digits(gradients["z"])
    assert shown["w"] == f"{digits(2 * values['w'])} + …"
    assert "b" not in shown
    expect(neuron.root.locator(".nbt-parcel")).to_have_text(digits(gradients["z"]))
    expect(neuron.root.locator("mark")).to_have_text("torch.tanh(z)")


def test_a_value_used_twice_adds_its_contributions_up(neuron):
    values, gradients = plain_neuron()
    terms = f"{digits(2 * values['w'])} − {digits(-1.5 * gradients['z'])}"
    expect(neuron.root.locator(".nbt-sum")).to_have_text(f"{terms} = {digits(gradients['w'])}")


def test_play_runs_from_the_start_to_the_end_and_stops(neuron):
    neuron.press("Speed", times=2)
    neuron.press("Play")
    expect(neuron.caption).to_contain_text("Forward")
    neuron.press("Speed")
    expect(neuron.caption).to_have_text("Backward 7 of 7 · mul")
    expect(neuron.root.get_by_role("button", name="Play")).to_be_visible()


def test_a_click_on_a_segment_of_the_timeline_goes_to_its_step(lab, neuron):
    for step in (1, 3, 7):
        box = neuron.root.locator(".nbt-done i").nth(step).bounding_box()
        for across in (0.1, 0.9):
            neuron.press("Go to end")
            lab.page.mouse.click(box["x"] + across * box["width"], box["y"] + box["height"] / 2)
            expect(neuron.caption).to_contain_text(f"Forward {step} of 7")


def test_stepping_needs_no_layout_and_no_kernel(lab, neuron):
    lab.page.evaluate(
        """() => {
            window.layouts = 0;
            const post = Worker.prototype.postMessage;
            Worker.prototype.postMessage = function (...args) { window.layouts++; post.apply(this, args); };
        }"""
    )
    requests = sum(b'"request"' in frame for frame in lab.sent)
    neuron.press("Step back", times=14)
    neuron.press("Step forward", times=14)
    # Timers fire in order, so this one ends after any that would have sent a request.
    lab.page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done, 300)))")
    lab.ask("None")
    assert lab.page.evaluate("window.layouts") == 0
    assert sum(b'"request"' in frame for frame in lab.sent) == requests

    # Both counters do move when there is a new graph and a large tensor.
    lab.run("%%tape\ntorch.ones(99)").panel.get_by_alt_text("Heat map").wait_for()
    assert lab.page.evaluate("window.layouts") > 0
    assert sum(b'"request"' in frame for frame in lab.sent) > requests


def test_each_pass_shows_its_own_gradients(lab):
    viewer = lab.run(
        """
        %%tape
        w = torch.tensor(3.0, requires_grad=True)
        (w * 2).backward()
        (w * w).exp().log().backward()
        """
    )
    assert viewer.numbers("gradient")["w"] == "6"
    viewer.press("Step back")
    expect(viewer.caption).to_have_text("Backward 2 of 3 · exp · pass 2 of 2")
    assert "w" not in viewer.numbers("gradient")
    viewer.go_to(3)
    assert viewer.numbers("gradient")["w"] == "2"


def test_tangents_sweep_from_left_to_right(lab):
    viewer = lab.run(
        """
        from nbtensor.recording import Step
        x = torch.tensor(2.0)
        with nt.GradientTape() as tape:
            u = x * 3
            v = u * u
        for name, tangent in {"x": 1.0, "u": 3.0, "v": 36.0}.items():
            tape[name].tangent = torch.tensor(tangent)
        tape._recording.steps += [Step("tangent", op) for op in tape.ops]
        tape.show(step=2)
        """
    )
    assert viewer.numbers("tangent") == {}
    viewer.press("Step forward")
    expect(viewer.caption).to_have_text("Tangent 1 of 2 · mul")
    assert viewer.numbers("tangent") == {"x": "1", "u": "3"}
    viewer.press("Step forward")
    assert viewer.numbers("tangent")["v"] == "36"


def test_a_long_loop_opens_at_the_turn_of_the_current_step(lab):
    viewer = lab.run(
        """
        w = torch.tensor(1.0, requires_grad=True)
        with nt.GradientTape() as tape:
            h = w + w
            for _ in range(2999):
                h = h + w
            h.backward()
        tape
        """
    )
    expect(viewer.caption).to_have_text("Backward 3000 of 3000 · add")
    assert viewer.numbers("gradient")["w"] == "3001"
    viewer.go_to(2345)
    expect(viewer.caption).to_have_text("Forward 2345 of 3000 · add")
    viewer.root.press("Enter")
    expect(viewer.root.locator("[data-current=true] .nbt-number")).to_have_text("2346")
    expect(viewer.root.locator("[data-current=true]")).to_be_in_viewport(ratio=1)


def test_a_large_open_graph_draws_what_is_near_the_step_and_everything_when_fitted(lab):
    viewer = lab.run(
        """
        with nt.GradientTape() as tape:
            h = torch.tensor(0.0)
            for _ in range(12):
                h = h + 1 + 1 + 1 + 1 + 1 + 1 + 1 + 1 + 1 + 1 + 1 + 1
        tape.show(depth=9)
        """
    )
    cards = viewer.root.locator(".nbt-card")
    for step in (145, 2, 75):
        viewer.go_to(step)
        expect(viewer.root.locator("[data-current=true] .nbt-number")).to_have_text(str(step - 1))
        assert cards.count() < 60
    viewer.press("Fit")
    expect(cards).to_have_count(75)

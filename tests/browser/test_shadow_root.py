"""The widget inside a shadow root, where marimo puts it. This process is its kernel."""

import base64
import json

import pytest
import torch
from playwright.sync_api import expect

import nbtensor as nt
from nbtensor.common.assets import read_static

from .lab import Viewer

#: As much of anywidget's interface as the viewer uses. The element is attached after it is rendered.
HOST = """async ({ state, gzipped, theme }) => {
    const listeners = {};
    const code = { get: () => Uint8Array.from(atob(gzipped), (byte) => byte.charCodeAt(0)), on() {} };
    const model = {
        get: (name) => state[name],
        on: (event, listener) => { listeners[event] = listener },
        send: async (message) => (await toKernel(message)).forEach(listeners["msg:custom"]),
        widget_manager: { get_model: async () => code },
    };
    const loader = await import(URL.createObjectURL(new Blob([state._esm], { type: "text/javascript" })));
    const el = Object.assign(document.createElement("div"), { className: theme });
    await loader.default.render({ model, el });
    const host = document.body.appendChild(document.createElement("div"));
    host.style.margin = "70px 40px";
    host.attachShadow({ mode: "open" }).append(el);
    window.keysHeard = [];
    document.addEventListener("keydown", (event) => keysHeard.push(event.key));
}"""


@pytest.fixture
def tape():
    x, w = torch.tensor(1.5), torch.tensor(0.8, requires_grad=True)
    with nt.GradientTape() as tape:
        y = torch.tanh(w * x)
        loss = (y - 1) ** 2
        loss.backward()
    return tape


@pytest.fixture
def in_shadow(page, tmp_path):
    def in_shadow(tape, theme="light"):
        widget, replies = tape.show(), []
        widget.send = replies.append

        def to_kernel(message):
            replies.clear()
            widget._handle_custom_msg(message, [])
            return json.loads(json.dumps(replies))

        (file := tmp_path / "host.html").write_text("<!doctype html>")
        page.expose_function("toKernel", to_kernel)
        page.goto(file.as_uri())
        gzipped = base64.b64encode(read_static("viewer.js.gz")).decode()
        state = json.loads(json.dumps(widget.get_state()))
        page.evaluate(HOST, {"state": state, "gzipped": gzipped, "theme": theme})
        page.locator(".nbtensor .katex").first.wait_for()
        return Viewer(page.locator(".nbtensor"))

    return in_shadow


@pytest.mark.parametrize(("theme", "paper"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(22, 24, 29)")])
def test_it_has_its_styles_and_fonts(page, in_shadow, tape, theme, paper):
    viewer = in_shadow(tape, theme)
    expect(viewer.root).to_have_css("background-color", paper)
    expect(viewer.card("y").locator("rect").first).not_to_have_css("fill", "rgb(0, 0, 0)")
    assert "KaTeX_Main" in viewer.root.locator(".katex").first.evaluate("e => getComputedStyle(e).fontFamily")
    loaded = page.evaluate("[...document.fonts].filter(f => f.status === 'loaded').map(f => f.family)")
    assert {"nbtensor Inter", "nbtensor Mono", "KaTeX_Main"} <= {family.strip('"') for family in loaded}


def test_keys_step_and_never_reach_the_page(page, in_shadow, tape):
    viewer = in_shadow(tape)
    viewer.card("y").click()
    for key in "ArrowLeft", "d":
        page.keyboard.press(key)
    expect(viewer.caption).to_contain_text("Backward 3 of 4")
    assert page.evaluate("keysHeard") == []


def test_a_dragged_leaf_changes_the_loss(page, in_shadow, tape):
    viewer = in_shadow(tape)
    number = viewer.card("w").locator("[data-role=data] .nbt-number")
    box = number.bounding_box()
    x, y = round(box["x"] + box["width"] / 2), box["y"] + box["height"] / 2
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 40, y, steps=10)
    page.mouse.up()
    expect(number).to_have_text("1.2")
    loss = (torch.tensor(1.2 * 1.5).tanh() - 1) ** 2
    expect(viewer.card("loss").locator("[data-role=data] .nbt-number")).to_have_text(f"{loss:.3g}")


def test_full_screen_can_be_left(page, in_shadow, tape):
    viewer = in_shadow(tape)
    viewer.press("Full screen")
    viewer.press("Leave full screen")
    expect(page.locator(".nbtensor:fullscreen")).to_have_count(0)

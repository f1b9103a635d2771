"""The HTML export, and the viewer with no kernel behind it, with the network off."""

import base64
import gzip
import json
import random
import re
from xml.etree import ElementTree

import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from torch import nn

import nbtensor as nt
from nbtensor.common.assets import STATIC
from nbtensor.view.saved import bundle

from .lab import Viewer

HOSTILE = "</script><img src=missing onerror=alert(1)>"


@pytest.fixture
def tape():
    x = torch.tensor(3.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x * x
        loss = y + x
        loss.backward()
    return tape


def test_a_page_steps_and_explains_and_is_small(show, tape, tmp_path):
    viewer = show(tape)
    assert (tmp_path / "tape.html").stat().st_size < 3_000_000
    assert viewer.numbers("gradient")["x"] == "7"
    expect(viewer.panel.locator(".katex").first).to_be_visible()
    viewer.press("Go to start")
    viewer.press("Step forward")
    assert viewer.numbers() == {"x": "3", "y": "9"}
    viewer.tab("What if")
    expect(viewer.panel).to_contain_text("needs a kernel")


def test_the_source_marks_its_gaps_and_the_expression_beside_one(show, run_file):
    tape = run_file("""\
        KEY = "made-up"
        def double(x, key="made-up"):
            print(key)
            key = "made-up"; y = x * 2  # made-up
            return y

        x = torch.tensor(3.0, requires_grad=True)
        with nt.GradientTape() as tape:
            double(x).sin().backward()
    """)["tape"]
    source = show(tape, step=1).root.locator(".nbt-source")
    expect(source.locator(".nbt-gap")).to_have_text(["line 3 left out", "lines 5–7 left out"])
    expect(source.locator("[data-line='4'] mark")).to_have_text("x * 2")
    expect(source).not_to_contain_text("made-up")
    source.get_by_text("sin").click()
    expect(source.locator("[data-line='9'] mark")).to_have_text("double(x).sin()")


def test_the_address_holds_the_step_both_ways(show, tape, page):
    expect(show(tape, step=1).caption).to_contain_text("Forward 1 of 2")
    viewer = show(tape, "#step=2", step=1)
    expect(viewer.caption).to_contain_text("Forward 2 of 2")
    viewer.press("Step forward")
    expect(page).to_have_url(re.compile("#step=3$"))
    page.evaluate("location.hash = 'step=1'")
    expect(viewer.caption).to_contain_text("Forward 1 of 2")
    expect(show(tape, "#step=99").caption).to_contain_text("Backward 2 of 2")


def test_it_works_in_a_sandboxed_frame_and_follows_the_colour_scheme(tape, page, tmp_path):
    tape.export(tmp_path / "tape.html")
    frame = '<iframe src="tape.html#step=1" sandbox="allow-scripts" width="900" height="600"></iframe>'
    (tmp_path / "course.html").write_text(frame)
    page.goto((tmp_path / "course.html").as_uri())
    viewer = Viewer(page.frame_locator("iframe").locator(".nbtensor"))
    viewer.press("Step forward")
    expect(viewer.caption).to_contain_text("Forward 2 of 2")
    expect(viewer.root).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    page.goto((tmp_path / "tape.html").as_uri())
    expect(page.locator(".nbtensor")).to_have_css("background-color", "rgb(22, 24, 29)")


def test_names_and_source_stay_text(show, page):
    model = nn.ModuleDict({HOSTILE: nn.Linear(1, 1)})
    with nt.GradientTape() as tape:
        for layer in model.values():
            layer(torch.ones(1)).sum().backward()  # </script><b id="hostile"><!--<script>
    viewer = show(tape)
    expect(viewer.root).to_contain_text('</script><b id="hostile">')
    expect(page.locator("#hostile, img[onerror]")).to_have_count(0)


def test_tensors_slices_and_colours_come_from_the_bundle(show):
    x = torch.arange(2 * 6 * 7.0).view(2, 6, 7).requires_grad_()
    with nt.GradientTape() as tape:
        y = x
        for _ in range(16):
            y = y + 1
        y.sum().backward()
    viewer = show(tape, step=0)
    viewer.root.locator(".nbt-card").click()
    viewer.panel.get_by_role("slider", name="axis 0").fill("1")
    expect(viewer.panel).to_contain_text("axis 0 = 1.")
    viewer.panel.get_by_alt_text("Heat map").hover(position={"x": 2, "y": 2})
    expect(viewer.panel.locator(".nbt-readout")).to_contain_text("= 42")
    viewer.root.get_by_label("Colour by").select_option("gradient")
    viewer.go_to(len(tape.steps))
    expect(viewer.root.locator(".nbt-legend")).to_contain_text("Log scale")


def test_a_turn_that_was_saved_opens_and_one_that_was_not_says_so(show, monkeypatch):
    monkeypatch.setattr(bundle, "_FOR_FILE", bundle.Budget(14_000, 10**6))
    h = torch.tensor(0.0, requires_grad=True)
    with nt.GradientTape() as tape:
        for _ in range(100):
            h = h.add(1).clamp(min=-1)
    viewer = show(tape, depth=1)
    expect(viewer.root).to_contain_text("Left out to keep this copy small: the inside of some groups")
    picker = viewer.root.get_by_role("spinbutton")
    picker.fill("2")
    picker.press("Enter")
    expect(viewer.root.locator(".nbt-box", has_text="turn 2")).to_be_attached()
    picker.fill("90")
    picker.press("Enter")
    expect(viewer.root.locator(".nbt-activity")).to_contain_text("left out of this saved copy")


def test_export_saves_the_step_on_screen_as_svg_or_png(show, tape, page):
    viewer = show(tape, step=3)
    button = viewer.root.get_by_role("button", name="Export")
    with page.expect_download() as download:
        button.click()
    assert download.value.suggested_filename == "tape-step-3.svg"
    svg = ElementTree.parse(download.value.path()).getroot()
    words = [text.text for text in svg.iterfind(".//{*}text")]
    assert {"loss", "12", "9"} <= set(words) and "7" not in words
    assert "var(" not in download.value.path().read_text()
    with page.expect_download() as download:
        button.click(modifiers=["Shift"])
    image = Image.open(download.value.path())
    assert image.width == 3 * int(svg.get("width")) and image.convert("L").getextrema()[0] < 100


@pytest.mark.parametrize("far", [False, True])
def test_export_has_every_card_of_a_wide_graph_whole_wherever_the_view_is(show, page, far, tmp_path):
    x = torch.tensor(0.5, requires_grad=True)
    with nt.GradientTape() as tape:
        # With no pattern, so that no turns are folded.
        for name in random.Random(0).choices(["sin", "cos", "tanh", "neg", "atan", "sigmoid", "erf"], k=130):
            x = getattr(x, name)()
    viewer = show(tape, depth=9)
    if far:
        viewer.press("Fit")
    before = len(viewer.titles())
    with page.expect_download() as download:
        viewer.root.get_by_role("button", name="Export").click(modifiers=["Shift"])
    picture = Image.open(download.value.path())
    with page.expect_download() as download:
        viewer.press("Export")
    download.value.save_as(tmp_path / "graph.svg")
    expect(viewer.root.locator(".nbt-card")).to_have_count(before)
    page.goto((tmp_path / "graph.svg").as_uri())
    whole = page.locator("svg").first.bounding_box()
    titles = page.locator(".nbt-card .nbt-title")
    frames = page.locator(".nbt-card > .nbt-frame").evaluate_all(
        "all => all.map(it => it.getBoundingClientRect())"
    )
    assert len(frames) == 131 and picture.width >= whole["width"] > 10_000
    assert all(0 < at["left"] < at["right"] < whole["width"] for at in frames)
    assert all(0 < at["top"] < at["bottom"] < whole["height"] for at in frames)
    expect(titles.last).to_be_visible()


def test_a_page_takes_the_keys_with_no_click_and_after_a_click_beside_the_viewer(show, tape, page):
    viewer = show(tape, step=0)
    page.keyboard.press("ArrowRight")
    expect(viewer.caption).to_contain_text("Forward 1 of 2")
    viewer.caption.click()
    page.keyboard.press("ArrowRight")
    expect(viewer.caption).to_contain_text("Forward 2 of 2")
    page.mouse.click(1, 890)
    page.keyboard.press("ArrowLeft")
    expect(viewer.caption).to_contain_text("Forward 1 of 2")


def changed(payload, **fields):
    first, *rest = gzip.decompress(base64.b64decode(payload["gzip"])).decode().splitlines()
    first = json.dumps(["scene", {}, json.loads(first)[2] | fields])
    return payload | {"gzip": base64.b64encode(gzip.compress("\n".join([first, *rest]).encode())).decode()}


def test_one_script_mounts_every_bundle_and_refuses_the_bad_ones(tape, page, tmp_path):
    good = tape._repr_mimebundle_()[0][bundle.MIME]
    formula = {"rule": r"\href{other.html}{a}\includegraphics{missing.png}", "where": []}
    account = ["account", {"phase": "backward", "op": 0, "pass": 0}, {"parts": [formula | {"picture": []}]}]
    lines = gzip.decompress(base64.b64decode(good["gzip"])) + json.dumps(account).encode()
    payloads = [
        changed(good, notes=[HOSTILE]),
        good | {"gzip": base64.b64encode(gzip.compress(lines)).decode(), "leftOut": HOSTILE},
        good | {"version": 2},
        good | {"gzip": good["gzip"][:200]},
        changed(good, runs=[["forward", None, 0, 10**12, 0]]),
        changed(good, folds=[{"id": "a", "parent": "a"}]),
    ]
    tags = (json.dumps(payload).replace("<", r"\u003c") for payload in payloads)
    html = "".join(f'<script type="{bundle.MIME}">{tag}</script>' for tag in tags)
    script = f'<!doctype html><meta charset="utf-8"><script src="{(STATIC / "page.js").as_uri()}"></script>'
    (tmp_path / "site.html").write_text(f"{script}<body>{html}")
    page.goto((tmp_path / "site.html").as_uri())
    reasons = ["version 2, and this viewer reads version 1", "damaged", "more than", "do not nest"]
    expect(page.locator(".nbt-on-page")).to_contain_text([HOSTILE, HOSTILE, *reasons])
    expect(page.locator(".nbtensor").nth(1).locator(".katex")).to_contain_text("includegraphics")
    expect(page.locator("a, img")).to_have_count(0)

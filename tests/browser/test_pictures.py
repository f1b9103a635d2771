import torch
import torch.nn.functional as F
from playwright.sync_api import expect
from torch import nn

import nbtensor as nt

from .lab import NOTEBOOK


def point_at(picture, down, across):
    box = picture.bounding_box()
    picture.hover(position={"x": box["width"] * across, "y": box["height"] * down})


def statistic(viewer, name, of):
    return viewer.panel.locator(f"tr:has(th:text-is('{name}')) [data-of={of}]")


def test_a_saved_copy_has_an_image_and_channels_and_keeps_the_slice_between_tabs(show):
    torch.manual_seed(0)
    images, conv = torch.rand(2, 3, 10, 10, requires_grad=True), nn.Conv2d(3, 4, 3)
    conv.bias.data[:] = torch.tensor([-9, 1, 2, 3])
    with nt.GradientTape() as tape:
        maps = conv(images).relu()
        maps.square().sum().backward()
    viewer = show(tape)
    viewer.tab("Gradient")
    viewer.card("images").click()
    expect(viewer.panel.get_by_alt_text("Its gradient")).to_be_visible()
    viewer.tab("Value")
    viewer.card("maps").click()
    expect(viewer.card("maps")).to_contain_text("shows [0]")
    expect(viewer.panel.locator("[data-dead=true]")).to_have_count(1)
    viewer.panel.locator(".nbt-heat").nth(2).click()
    viewer.panel.get_by_label("Index of batch").fill("-1")
    viewer.panel.get_by_label("Index of batch").press("Enter")
    expect(statistic(viewer, "max", "slice")).to_have_text(f"{maps[1, 2].max():.3g}")
    viewer.tab("Gradient")
    expect(statistic(viewer, "max", "slice")).to_have_text(f"{2 * maps[1, 2].max():.3g}")
    viewer.panel.get_by_role("button", name="Go to largest").click()
    batch, channel, row, column = map(int, torch.unravel_index(maps.argmax(), maps.shape))
    expect(viewer.panel.locator(".nbt-readout")).to_have_text(
        f"[batch {batch}, channel {channel}, height {row}, width {column}] = {2 * maps.max():.3g}"
    )
    assert viewer.serious_violations() == []


def test_tokens_stay_text_in_a_gradient_and_on_both_sides_of_attention(show):
    torch.manual_seed(0)
    words = ["<u>", *"abcdefg"]
    ids, embed = torch.arange(8)[None], nn.Embedding(8, 8)
    with nt.GradientTape() as tape:
        x = embed(ids)
        q = x.view(1, 8, 2, 4).transpose(1, 2)
        F.scaled_dot_product_attention(q, q, q).square().sum().backward()
    tape.label("ids", tokenizer=words)
    viewer = show(tape)
    viewer.tab("Gradient")
    expect(viewer.card("ids")).to_contain_text("“<u> a b")
    viewer.card("x").dispatch_event("click")
    expect(viewer.panel.locator(".nbt-text span")).to_have_text(words)
    viewer.tab("Attention")
    viewer.panel.get_by_role("button", name="head 1").click()
    expect(viewer.panel.locator(".nbt-readout")).to_have_text("head = 1.")
    expect(viewer.panel.locator(".nbt-labels span")).to_have_text(words * 2)
    point_at(viewer.panel.get_by_alt_text("Heat map"), 2.5 / 8, 0.5 / 8)
    weight = (q @ q.mT / 2).softmax(-1)[0, 1, 2, 0]
    expect(viewer.panel.locator(".nbt-readout")).to_have_text(
        f"[head 1, query 2 “b”, key 0 “<u>”] = {weight:.3g}"
    )
    assert viewer.serious_violations() == []


def test_pointing_at_a_large_picture_of_the_chain_rule_gives_its_number(show):
    x = torch.linspace(0, 1, 400).view(20, 20).requires_grad_()
    with nt.GradientTape() as tape:
        x.sin().sum().backward()
    viewer = show(tape)
    point_at(viewer.panel.get_by_role("img", name="passed on"), 17.5 / 20, 3.5 / 20)
    expect(viewer.panel.locator(".nbt-extent").last).to_have_text(f"[17, 3] = {x.grad[17, 3]:.3g}")


def test_while_the_kernel_is_busy_the_picture_says_which_slice_it_still_is(lab, network):
    network.tab("Value")
    network.card("batch").click()
    expect(statistic(network, "max", "slice")).to_have_text("95")
    lab.page.evaluate(
        f"code => void {NOTEBOOK}.sessionContext.session.kernel.requestExecute({{ code }})",
        "import os, time\nwhile not os.path.exists('resume'): time.sleep(0.05)",
    )
    try:
        network.panel.get_by_role("slider", name="batch").fill("2")
        expect(network.panel).to_contain_text("The picture is still of batch = 0.")
        expect(network.panel.locator(".nbt-statistics")).to_have_css("opacity", "0.3")
    finally:
        (lab.folder / "resume").touch()
    expect(statistic(network, "max", "slice")).to_have_text("287")
    expect(network.panel).not_to_contain_text("still")

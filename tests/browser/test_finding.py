"""Finding weights, modules and lines, and seeing only true numbers on the way."""

from itertools import combinations

import torch
from playwright.sync_api import expect
from torch import nn

import nbtensor as nt

from .test_exploring import MODEL

TRAINING = """
model, x = nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 1)), torch.ones(1, 1)
optimizer, grads = torch.optim.Adam(model.parameters(), lr=0.01), []
with nt.GradientTape() as tape:
    for _ in range(30):
        optimizer.zero_grad()
        loss = (model(x) + 9).square().sum()
        loss.backward()
        grads.append(model[2].bias.grad.item())
        optimizer.step()
tape.show(precision=5)
"""
PASSES = """
w = torch.tensor(1.0, requires_grad=True)
with nt.GradientTape() as tape:
    for turn in range(400):
        (w * (turn + 1)).backward()
tape.show(tab="Gradient")
"""
LIBRARY = """
from transformers import GPT2Config, GPT2Model
model = GPT2Model(GPT2Config(n_layer=4, n_embd=8, n_head=2, vocab_size=9, bos_token_id=0, eos_token_id=0))
model.eval()
ids = torch.tensor([[1, 2, 3]])
with nt.GradientTape() as tape:
    model(ids).last_hidden_state.square().sum().backward()
tape
"""
HOLDS_SEARCHES = """
widget, held = tape.show(), []
send = widget.send
widget.send = lambda reply: (held.append if "hits" in reply["answer"] and not held else send)(reply)
widget
"""


def selected(viewer):
    return viewer.root.locator(".nbt-card[data-selected=true]")


def find(viewer, text):
    field = viewer.root.get_by_role("combobox", name="Search")
    field.fill(text)
    field.press("Enter")


def test_a_weight_has_a_card_with_the_gradient_of_the_turn_that_is_open(lab):
    viewer = lab.run(TRAINING)
    picker = viewer.root.get_by_role("spinbutton", name="loop × 30")
    picker.fill("7")
    picker.press("Enter")
    expect(viewer.card("turns 8–30")).to_be_attached()
    viewer.card("model").locator(".nbt-handle").dispatch_event("click")
    expect(viewer.card("model.2.bias")).to_be_attached()
    lab.wait_until(f"abs(grads[6] - {viewer.numbers('gradient')['model.2.bias']}) < 1e-3")


def test_search_shows_a_librarys_module_folded_and_the_source_goes_up_and_down(lab):
    viewer = lab.run(LIBRARY)
    mark = viewer.root.locator(".nbt-source mark")
    expect(mark).to_have_text("model(ids)")
    find(viewer, "h.3.attn")
    expect(selected(viewer)).to_have_attribute("data-kind", "fold")
    expect(viewer.root.get_by_role("navigation", name="Groups")).to_contain_text("h.3attn")
    viewer.tab("Gradient")
    expect(viewer.panel).to_contain_text("output of attn · batch 1 × token 3 × feature 8")
    expect(mark).to_have_text("self.c_proj(attn_output)")
    viewer.press("Down to the op")
    expect(mark.first).not_to_have_text("self.c_proj(attn_output)")
    viewer.press("Up to your code")
    expect(mark).to_have_text("model(ids)")
    viewer.root.get_by_role("combobox", name="Frame").select_option(index=1)
    expect(mark.first).to_contain_text("block(")
    assert viewer.serious_violations() == []


def test_a_pass_that_is_not_loaded_shows_no_other_passs_numbers(lab):
    viewer = lab.run(PASSES)
    viewer.go_to(20)
    viewer.card("w").click()
    assert viewer.numbers("gradient")["w"] == "not loaded"
    viewer.press("Load it")
    expect(viewer.card("w").locator("[data-role=gradient] .nbt-number")).to_have_text("10")
    viewer.root.get_by_role("combobox", name="Colour by").select_option(label="Gradient size")
    expect(viewer.card("w").locator("[data-kind=figure]")).to_have_text("10")
    viewer.go_to(24)
    expect(viewer.card("w").locator("[data-kind=figure]")).to_have_text("12")


def test_an_enter_that_got_no_answer_does_not_choose_for_the_next_search(lab):
    viewer = lab.run(MODEL.removesuffix("tape\n") + HOLDS_SEARCHES)
    find(viewer, "27.mix")
    lab.wait_until("held")
    field = viewer.root.get_by_role("combobox", name="Search")
    field.fill("n")
    expect(viewer.root.locator(".nbt-hits")).to_contain_text("more")
    lab.page.keyboard.type("orm")
    expect(field).to_have_value("norm")
    expect(selected(viewer)).to_have_count(0)


def test_opening_a_group_from_the_inspector_keeps_the_keyboard(lab):
    viewer = lab.run(MODEL)
    viewer.go_to(100)
    viewer.press("Open the group")
    expect(viewer.root.get_by_role("spinbutton", name="Block × 40")).to_be_attached()
    expect(viewer.root).to_be_focused()
    lab.page.keyboard.press("ArrowRight")
    expect(viewer.caption).to_contain_text("Forward 101 of")


def boxes(viewer, selector):
    return viewer.root.evaluate(
        """async (root, selector) => {
            await Promise.allSettled(root.getAnimations({ subtree: true }).map(a => a.finished));
            return [...root.querySelectorAll(selector)].map(part => part.getBoundingClientRect().toJSON());
        }""",
        selector,
    )


def overlapping(found):
    return [
        (a, b)
        for a, b in combinations(found, 2)
        if a["left"] < b["right"]
        and b["left"] < a["right"]
        and a["top"] < b["bottom"]
        and b["top"] < a["bottom"]
    ]


def test_a_cnn_of_ten_ops_fits_a_notebook(show, page):
    blocks = [(nn.Conv2d(size, 4, 3), nn.ReLU(), nn.MaxPool2d(2)) for size in (1, 4)]
    model = nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(100, 8), nn.ReLU(), nn.Linear(8, 3))
    images, labels = torch.randn(2, 1, 28, 28), torch.tensor([0, 2])
    with nt.GradientTape() as tape:
        nn.functional.cross_entropy(model(images), labels).backward()
    page.set_viewport_size({"width": 920, "height": 1000})
    viewer = show(tape)
    (view,), cards = boxes(viewer, ".nbt-graph"), boxes(viewer, ".nbt-card > .nbt-frame")
    assert len(cards) == 11 + 8 + 2 and not overlapping(cards)
    for card in cards:
        assert view["left"] < card["left"] and card["right"] < view["right"]
        assert view["top"] < card["top"] and card["bottom"] < view["bottom"]


def test_the_labels_of_a_steps_edges_do_not_overlap(show):
    a, b, c, d = (torch.tensor(size / 7, requires_grad=True) for size in range(1, 5))
    with nt.GradientTape() as tape:
        torch.stack([a, b, c, d, a, b]).exp().sum().backward()
    labels = boxes(show(tape), ".nbt-parcel rect, .nbt-sum rect")
    assert len(labels) >= 6 and not overlapping(labels)


def test_a_saved_copy_finds_a_deep_weight_and_colours_by_the_pass_so_far(show):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1, 1), nn.Identity(), nn.ELU()) for _ in range(60)))
    with nt.GradientTape() as tape:
        for scale in (3, 5):
            out = model(torch.ones(1))
            out.backward(torch.full((1,), float(scale)))
    viewer = show(tape)
    find(viewer, "59.0.bias")
    expect(selected(viewer)).to_contain_text("59.0.bias")
    viewer.go_to(tape._read().passes[0].position + 2)
    viewer.root.get_by_role("combobox", name="Colour by").select_option(label="Gradient size")
    expect(viewer.card("out₁").first.locator("[data-kind=figure]")).to_have_text("3")

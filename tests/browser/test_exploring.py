import pytest
from playwright.sync_api import expect

MODEL = """
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 8)
    def forward(self, x):
        return x + self.mix(self.norm(x)).relu()

model = nn.Sequential(nn.Linear(4, 8), *(Block() for _ in range(40)), nn.Linear(8, 2))
batch, labels = torch.randn(6, 4), torch.randint(2, (6,))
with nt.GradientTape() as tape:
    loss = nn.functional.cross_entropy(model(batch), labels)
    loss.backward()
tape
"""
HOLDS_AN_EXPLANATION = """
widget, held = tape.show(tab="Value"), []
send = widget.send
widget.send = lambda reply: (held.append if "parts" in reply["answer"] and not held else send)(reply)
widget
"""
LOOP = """
h, w = torch.tensor(0.0), torch.tensor(1.0, requires_grad=True)
with nt.GradientTape() as tape:
    for _ in range(1000):
        g = h + w
        h = g * 1
    h.backward()
tape
"""


def lit(viewer):
    return set(viewer.root.locator(".nbt-card[data-dim=false] .nbt-title").all_text_contents())


def test_a_small_tape_has_no_bar_and_a_long_loop_opens_at_any_turn(lab, neuron):
    expect(neuron.root.get_by_role("combobox", name="Search")).to_have_count(0)
    viewer = lab.run(LOOP)
    expect(viewer.caption).to_have_text("Backward 2000 of 2000 · add")
    picker = viewer.root.get_by_role("spinbutton", name="loop × 1000")
    picker.fill("437")
    picker.press("Enter")
    expect(viewer.card("turns 438–1000")).to_be_visible()
    assert [viewer.numbers()[name] for name in ("turns 1–436", "g₄₃₇", "turns 438–1000")] == [
        "436",
        "437",
        "1000",
    ]
    assert len(viewer.titles()) < 12


def test_stepping_over_into_and_out_of_groups_in_both_directions(lab):
    viewer = lab.run(MODEL)
    crumbs = viewer.root.get_by_role("navigation")
    viewer.go_to(1)
    viewer.press("Step into")
    expect(crumbs).to_contain_text("Block × 40")
    expect(viewer.caption).to_contain_text("Forward 2 of 163")
    viewer.press("Step out")
    expect(viewer.caption).to_contain_text("Forward 5 of 163 · add")
    viewer.press("Step over")
    expect(viewer.caption).to_contain_text("Forward 161 of 163 · add")
    viewer.press("Back over")
    expect(viewer.caption).to_contain_text("Forward 5 of 163")
    viewer.go_to(163 + 2)
    viewer.root.press("ArrowDown")
    expect(viewer.card("norm")).to_be_visible()
    expect(crumbs).to_contain_text("40")
    viewer.root.press("ArrowUp")
    expect(viewer.caption).to_contain_text("Backward 6 of 163 · layer_norm")
    expect(viewer.card("norm")).to_have_count(0)


def test_search_opens_a_sealed_fold_and_the_highlights_follow_its_edges(lab):
    viewer = lab.run(MODEL)
    viewer.root.press("/")
    lab.page.keyboard.type("27.MIX.weight\n")
    expect(viewer.root.locator(".nbt-card[data-selected=true]")).to_contain_text("mix.weight")
    viewer.press("Downstream")
    assert {"mix.weight", "mix", "loss"} <= lit(viewer)
    assert not {"mix.bias", "norm", "batch", "labels"} & lit(viewer)
    viewer.card("mix").click()
    viewer.press("Upstream")
    assert {"mix.bias", "norm", "batch"} <= lit(viewer)
    assert "loss" not in lit(viewer)
    viewer.root.press("Escape")
    expect(viewer.root.locator("[data-dim=true]")).to_have_count(0)
    viewer.root.get_by_role("navigation").get_by_role("button", name="model", exact=True).click()
    expect(viewer.card("Block × 40")).to_be_visible()


@pytest.mark.parametrize(
    ("by", "card", "text"), [("Gradient size", "loss", "1"), ("Saved bytes", "model.41", "256 B")]
)
def test_cards_are_coloured_with_their_figures_and_a_legend(lab, by, card, text):
    viewer = lab.run(MODEL)
    viewer.root.get_by_role("combobox", name="Colour by").select_option(label=by)
    expect(viewer.card(card).locator("[data-kind=figure]")).to_have_text(text)
    expect(viewer.root.locator(".nbt-legend")).to_contain_text(by)
    viewer.root.get_by_role("combobox", name="Search").fill("norm")
    expect(viewer.root.get_by_role("listbox", name="Matches")).to_contain_text("model.1.norm")
    assert viewer.serious_violations() == []


@pytest.mark.parametrize(
    ("cell", "least"),
    [(LOOP.replace("1000", "11"), 800_000), (MODEL, 50_000), (f"{MODEL.rstrip()}.show(depth=9)", 150_000)],
    ids=["small, with the code", "large", "large and all open"],
)
def test_a_kernels_first_viewer_is_sent_under_a_megabyte(lab, cell, least):
    lab.run("from nbtensor.jupyter.viewer_code import ViewerCode\nViewerCode._shared = None", viewers=0)
    lab.received.clear()
    lab.run(cell)
    assert least < sum(lab.received) < 1_000_000


def test_cards_show_their_device_and_a_transfer_stands_out(lab):
    viewer = lab.run("x = torch.ones(3)\nwith nt.GradientTape() as tape:\n    y = x.to('meta') * 2\ntape")
    assert viewer.root.locator(".nbt-badge").all_text_contents() == ["cpu → meta", "meta", "cpu"]


def test_an_answer_is_shown_if_it_comes_just_as_the_user_returns_to_its_question(lab):
    viewer = lab.run(MODEL.removesuffix("tape\n") + HOLDS_AN_EXPLANATION)
    viewer.go_to(250)
    viewer.tab("Chain rule")
    lab.wait_until("held")
    viewer.tab("Tape")
    # Effects run after the next frame, which on a large graph is long in coming. Here it waits for us.
    viewer.root.get_by_role("tab", name="Chain rule").evaluate(
        """async tab => {
            const { requestAnimationFrame, setTimeout } = window;
            window.held = [];
            window.requestAnimationFrame = window.setTimeout = callback => void held.push(callback);
            tab.click();
            await new Promise(resolve => setTimeout(resolve));
            Object.assign(window, { requestAnimationFrame, setTimeout });
        }"""
    )
    # The reply to this comes after the answer that it sends.
    lab.ask("send(held[0])")
    lab.page.evaluate("held.forEach(callback => callback())")
    expect(viewer.panel.locator(".nbt-account")).to_be_visible()


def test_a_groups_title_and_number_field_stay_in_sight_far_from_its_left_edge(lab):
    viewer = lab.run(MODEL)
    viewer.root.press("/")
    lab.page.keyboard.type("27.mix.weight\n")
    expect(viewer.root.locator("[data-selected=true]")).to_be_in_viewport()
    repeat = viewer.root.locator(".nbt-box", has_text="Block × 40")
    expect(repeat.locator(".nbt-frame")).not_to_be_in_viewport(ratio=1)
    expect(repeat.locator(".nbt-title")).to_be_in_viewport(ratio=1)
    picker = viewer.root.get_by_role("spinbutton", name="Block × 40")
    expect(picker).to_be_in_viewport(ratio=1)
    expect(picker).to_have_value("27")


def test_a_graph_too_small_to_read_names_its_groups_and_zooms_in_on_one(lab):
    viewer = lab.run(MODEL.replace("range(40)", "range(6)").rstrip() + ".show(depth=9, step=15)")
    landmarks = viewer.root.locator(".nbt-landmarks")
    expect(landmarks).to_have_count(0)
    expect(viewer.root.get_by_role("spinbutton", name="Block × 6")).to_have_value("")
    viewer.press("Fit")
    expect(landmarks.locator("[data-around=true]")).to_have_text(["model", "Block × 6", "model.4"])
    expect(landmarks.locator("[aria-current]")).to_have_text("mix")
    assert viewer.serious_violations() == []
    band = landmarks.get_by_title("Zoom to model.2").bounding_box()
    box = viewer.root.locator(".nbt-box:has(.nbt-title:text-is('model.2')) > .nbt-frame").bounding_box()
    assert (band["x"], band["width"]) == pytest.approx((box["x"], box["width"]), abs=4)

    landmarks.get_by_title("Zoom to model.2").click()
    expect(landmarks).to_have_count(0)
    expect(viewer.root.locator(".nbt-box:has(.nbt-title:text-is('model.2'))")).to_be_in_viewport(ratio=1)
    lab.page.keyboard.press("ArrowRight")
    expect(viewer.caption).to_contain_text("Forward 16 of")
    viewer.press("Fit")
    landmarks.locator("[aria-current]").click()
    expect(landmarks).to_have_count(0)
    expect(viewer.root.locator("[data-current=true]")).to_be_in_viewport(ratio=1)

"""Practice mode, mostly in the HTML export, which has no kernel."""

import base64
import math
import shutil

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import nbtensor as nt

from .lab import Viewer

#: Of the tape below, by hand. No value on it has the digits of one of these.
SLOPE = 1 - math.tanh(1.2) ** 2
GRADIENTS = {"y": 7.31, "z": 7.31 * SLOPE, "w": 7.31 * SLOPE * 1.5 + 1.6}
CELL = """
%%tape --quiz
x = torch.tensor(3.0, requires_grad=True)
y = x * x * x + x
y.backward()
"""


@pytest.fixture
def tape():
    x, w, k = torch.tensor(1.5), torch.tensor(0.8, requires_grad=True), torch.tensor(7.31)
    with nt.GradientTape() as tape:
        z = w * x
        y = torch.tanh(z)
        loss = k * y + w**2
        loss.backward()
    return tape


class Quiz:
    def __init__(self, viewer):
        self.viewer, self.keys = viewer, viewer.root.page.keyboard
        self.bar = viewer.root.get_by_role("region", name="Practice")
        self.field = self.bar.get_by_role("textbox")
        self.field.click()

    def say(self, *answers):
        """By keyboard alone, wherever the focus has gone."""
        for answer in answers:
            self.keys.type(answer)
            self.keys.press("Enter")

    def shows(self, *texts):
        for text in texts:
            expect(self.bar).to_contain_text(text)


def test_a_whole_quiz_is_done_by_keyboard(show, tape):
    quiz = Quiz(viewer := show(tape, quiz=True))
    expect(viewer.caption).to_contain_text("Forward 5 of 5")
    quiz.shows("Question 1 of 6", "What is ∂loss/∂loss?")
    quiz.say("1", "1", "1", "no idea")
    quiz.shows("Question 4 of 6", "Type a number")
    quiz.say("7,31", f"{SLOPE:.3f}")
    quiz.shows("∂loss/∂z", "local slope alone")
    assert viewer.root.locator("[data-asked=true]").get_attribute("data-marks") == "op0"
    assert viewer.serious_violations() == []
    quiz.say("", f"7.31 × {1 - 0.834**2:.3f}", "1.6")
    quiz.shows("∂loss/∂w", "one path alone")
    quiz.say("1.60", "8/5")
    quiz.shows("Check")
    quiz.say("2")
    quiz.shows(f"∂loss/∂w = {GRADIENTS['w']:.3g}", "w was used twice")
    quiz.say("")
    quiz.shows("4 of 6 right first time, 1 after a hint, 1 shown.")
    assert viewer.numbers("gradient").items() >= {k: f"{v:.3g}" for k, v in GRADIENTS.items()}.items()
    expect(viewer.root.get_by_role("tab", name="Findings")).to_be_visible()

    quiz.keys.press("Tab")
    quiz.keys.press("Enter")
    quiz.shows("Question 1 of 6")
    expect(quiz.field).to_be_focused()
    assert viewer.numbers("gradient") == {}


def test_nothing_gives_away_a_gradient_that_is_still_to_come(show, tape):
    quiz = Quiz(viewer := show(tape, "#step=99", quiz=True))
    assert viewer.numbers("gradient") == {}
    quiz.say("1", "1", "1", "7.31")
    quiz.shows("∂loss/∂z")
    held, page = viewer.caption.inner_text(), viewer.root.page
    secrets = [f"{GRADIENTS[name]:.3g}" for name in "zw"]

    viewer.press("Go to end")
    viewer.press("Step forward")
    viewer.go_to(len(tape.steps))
    page.evaluate("location.hash = '#step=99'")
    viewer.root.press("End")
    viewer.press("Step back")
    viewer.press("Play")
    expect(viewer.caption).to_have_text(held)
    expect(viewer.root.get_by_role("button", name="Play")).to_be_visible()
    assert viewer.root.get_by_role("slider").input_value() == str(len(tape.steps) - 2)

    tabs = viewer.root.get_by_role("tab").all_inner_texts()
    assert tabs == ["Chain rule", "Value", "Gradient", "Tape"]
    seen = ""
    for card in "y", "z", "w":
        viewer.card(card).click()
        for tab in tabs:
            viewer.tab(tab)
            seen += viewer.root.text_content()
    with page.expect_download() as download:
        viewer.press("Export")
    seen += "".join(part.partition("<")[0] for part in download.value.path().read_text().split(">")[3:])
    assert not any(secret in seen for secret in secrets)
    viewer.press("Show all")
    expect(viewer.caption).to_contain_text("Backward 5 of 5")
    assert all(secret in viewer.root.text_content() for secret in secrets)


def test_an_element_is_asked_for_and_a_missed_time_step_is_named(show):
    w, h = torch.tensor([[0.5, -0.3], [0.8, 0.2]], requires_grad=True), torch.tensor([0.4, -0.6])
    with nt.GradientTape() as tape:
        for _ in range(3):
            h = torch.tanh(h @ w + 0.5)
        loss = h.sum()
        loss.backward()
    *earlier, last = tape.show(quiz=True)._options["quiz"]
    at = tuple(last["element"])
    third, _, first = (part.grad[at].item() for part in tape["w"].contributions)
    quiz = Quiz(viewer := show(tape, quiz=True))
    quiz.say(*(f"{question['answer']:.2g}" for question in earlier))
    quiz.shows(f"What is ∂loss/∂w{list(at)}?", "sent by h₁ @ w")
    expect(quiz.bar.locator("[data-used=true]")).to_have_count(0)
    quiz.say(f"{third + first:.3g}")
    quiz.shows("A path is missing", "h₁ @ w in turn 2 (for h₂)")
    expect(quiz.bar.locator("[data-used=true]")).to_have_count(4)
    assert viewer.serious_violations() == []
    quiz.say(f"{w.grad[at]:.2e}")
    quiz.shows(f"{len(earlier)} of {len(earlier) + 1} right first time, 1 after a hint.")


def test_large_tensors_shapes_are_asked_for_across_folded_groups(show):
    model = nn.Sequential(nn.Linear(4, 5), nn.Sequential(nn.ReLU(), nn.Linear(5, 2)))
    with nt.GradientTape() as tape:
        loss = model(torch.ones(40, 4)).sum()
        loss.backward()
    quiz = Quiz(viewer := show(tape, quiz=True, depth=1))
    assert "Gradient size" not in viewer.root.get_by_label("Colour by").inner_text()
    quiz.say("1", "40x2")
    viewer.card("model.1").locator(".nbt-handle").click()
    viewer.press("Show me")
    quiz.shows("has shape 40 × 5")
    quiz.say("", "(4, 5)")
    quiz.shows("shape of ∂loss/∂model.0.weight", "transposed")
    quiz.say("[5,4]", "40×5")
    quiz.shows("A sum is missing")
    quiz.say("5")
    quiz.shows("2 of 5 right first time")
    assert "Gradient size" in viewer.root.get_by_label("Colour by").inner_text()


def test_a_nan_is_not_announced_and_a_second_pass_has_its_turn(show):
    x = torch.tensor(0.0, requires_grad=True)
    with nt.GradientTape() as tape:
        y = x.sqrt()
        y.backward(retain_graph=True)
        y.backward(torch.tensor(0.0))
    quiz = Quiz(viewer := show(tape, quiz=True))
    tools, graph = viewer.root.locator(".nbt-tools"), viewer.root.locator(".nbt-graph")
    expect(tools).not_to_contain_text("finding")
    quiz.say("1", "∞")
    quiz.shows("pass 2", "given that ∂L/∂y = 0")
    expect(graph).not_to_contain_text("NaN")
    quiz.say("nan")
    quiz.shows("3 of 3 right first time.")
    expect(graph).to_contain_text("NaN")
    expect(tools).to_contain_text("finding")


def test_a_tape_with_no_gradients_says_so(show):
    with nt.GradientTape() as tape:
        torch.ones(2) * 2
    expect(show(tape, quiz=True).root).to_contain_text("no gradient to predict")


def test_a_quiz_runs_in_a_notebook_and_again_with_no_kernel(lab, opened):
    Quiz(viewer := lab.run(CELL)).say("1", "1", "3", "28")
    expect(viewer.root).to_contain_text("4 of 4 right first time.")
    assert len(lab.cells()) == 1

    output, _widget = (output["data"] for output in lab.outputs())
    picture = base64.b64decode(output["text/html"].partition("base64,")[2].partition('"')[0]).decode()
    assert ">30<" in picture and ">28<" not in picture + output["image/svg+xml"]
    assert "30" in output["text/plain"] and "28" not in output["text/plain"]

    lab.save()
    shutil.copy(lab.folder / "notebook.ipynb", lab.folder / "quiz.ipynb")
    quiz = Quiz(Viewer(opened("quiz.ipynb").locator(".nbtensor")))
    quiz.say("1", "1", "3", "1", "2")
    quiz.shows("∂y/∂x = 28", "x was used 4 times")

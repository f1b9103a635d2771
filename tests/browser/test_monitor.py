import re

import pytest
from playwright.sync_api import expect

from .lab import NOTEBOOK

TRAINING = """
import pathlib, time, warnings
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(batch):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""


def test_charts_move_while_the_cell_runs_and_name_the_first_nan(lab, tmp_path):
    seen = tmp_path / "seen"
    lab.run(TRAINING, "pass", viewers=0)
    cell = f"""
with nt.monitor(model) as run, warnings.catch_warnings(action="ignore"):
    for _ in range(6000):
        if pathlib.Path({str(seen)!r}).exists():
            break
        train(torch.randn(16, 4))
        time.sleep(0.01)
    train(torch.full((16, 4), torch.nan))
"""
    lab.page.evaluate(
        f"""cell => {{
            {NOTEBOOK}.model.sharedModel.cells[1].setSource(cell);
            window.jupyterapp.commands.execute("notebook:run-all-cells");
        }}""",
        cell,
    )
    charts = lab.page.locator("img.nbt-charts")
    try:
        for _ in range(3):
            expect(charts).not_to_have_attribute("src", charts.get_attribute("src"), timeout=30_000)
        assert "NaN" not in charts.get_attribute("alt")
    finally:
        seen.touch()
    steps = int(lab.ask("len(run.history['step'])"))
    expect(charts).to_have_attribute("alt", re.compile(f"step {steps - 1}: a gradient became NaN.*layer, 0,"))
    assert charts.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    expect(charts).to_have_count(1)


SPIKE = """
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
with nt.monitor(model, record=["alarms", 5]) as run:
    for step in range(60):
        optimizer.zero_grad()
        x, price = torch.randn(16, 4), torch.randn(16, 1)
        price[11] += 90 * (step == 37)
        loss = nn.functional.mse_loss(model(x), price)
        loss.backward()
        optimizer.step()
"""


def test_three_clicks_lead_from_a_spike_to_its_bad_example(lab):
    lab.run(SPIKE, viewers=0)
    mark = lab.page.get_by_role("button", name="Open step 37")
    expect(mark).to_have_attribute("title", re.compile("step 37: loss .* its recent level"))
    charts = lab.page.locator("img.nbt-charts:visible")
    expect(charts).to_have_count(1)
    box = charts.bounding_box()
    scale = box["width"] / 940
    # Where the picture draws the mark.
    charts.page.mouse.click(box["x"] + scale * (60 + 818 * 37 / 59), box["y"] + scale * 79)
    viewer = lab.viewer(0)
    expected = float(lab.ask("float(run.history['loss'][37])"))
    viewer.card("loss").wait_for()
    assert float(viewer.numbers()["loss"]) == pytest.approx(expected, rel=1e-2)
    assert viewer.root.bounding_box()["y"] - charts.bounding_box()["y"] < 330
    viewer.tab("Why")
    viewer.press("all parameters")
    expect(viewer.panel).to_contain_text("Example 11 gives")

    lab.page.get_by_role("button", name="Open step 5").click()
    expect(lab.page.locator(".widget-label", has_text="step 5")).to_be_visible()
    expect(lab.page.locator(".nbtensor")).to_have_count(1)
    lab.page.get_by_role("button", name="Open step 5").click()
    expect(lab.page.locator(".nbtensor")).to_have_count(0)

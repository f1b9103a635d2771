import re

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
    expect(charts).to_have_attribute("alt", re.compile(f"NaN gradient at step {steps - 1:,}, from layer 0"))
    assert charts.evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    expect(charts).to_have_count(1)

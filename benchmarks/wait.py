"""The wait from Run to picture in a real JupyterLab: `python benchmarks/wait.py`, after building the viewer.

A cell runs one forward and backward pass, either under `%%tape` or followed by a line plot. Each figure is
the median of five runs, over the median wait for the plot. "Cell ends" includes the saved copy.
Before each run, the last tape has been freed and the kernel has answered its viewer's requests.
"""

import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "browser"))

from lab import Lab, open_lab

SETUP = f"""
%load_ext nbtensor
import sys, time, torch, matplotlib.pyplot as plt
from nbtensor.jupyter import widget
sys.path.insert(0, {str(Path(__file__).resolve().parent)!r})
from workloads import *
torch.set_num_threads(1)

def is_idle():
    start = time.process_time()
    time.sleep(0.3)
    return not widget._kept and time.process_time() - start < 0.03
"""
WORKLOADS = ["mlp()", "gpt()", "lstm()", "chain()", "chain(10_000)"]
TAPE = "%%tape\nmodel(x).backward()", ".nbtensor .nbt-card"
PLOT = "model(x).backward()\nplt.plot([0, 1]);", "img"
WATCH = """selector => {
    window.pictureShown = new Promise(done => {
        const look = () => {
            if (document.querySelector(selector)?.checkVisibility()) done(performance.now());
            else requestAnimationFrame(look);
        };
        look();
    });
}"""
SECONDS = """async () => {
    const ended = await window.cellsRun.then(() => performance.now());
    return [await window.pictureShown, ended].map(time => (time - window.cellsStarted) / 1000);
}"""


def seconds(lab: Lab, cell: str, picture: str) -> list[float]:
    """Until the picture is on the page, and until the cell has ended."""
    lab.run("model.zero_grad()", viewers=0)
    lab.wait_until("is_idle()")
    lab.page.evaluate(WATCH, f".jp-OutputArea {picture}")
    lab.start(cell)
    found = lab.page.evaluate(SECONDS)
    lab.finish()
    return found


def main() -> None:
    print("| Workload | Plot | Picture | Cell ends |\n|---|---|---|---|")
    with open_lab() as lab:
        lab.run(SETUP, viewers=0)
        for workload in WORKLOADS:
            lab.run(f"model, x = {workload}", viewers=0)
            runs = [seconds(lab, *TAPE) + seconds(lab, *PLOT) for _ in range(5)]
            shown, ended, plot, _ = map(statistics.median, zip(*runs, strict=True))
            waits = " | ".join(f"{wait:.2f} s, {wait / plot:.1f}×" for wait in (shown, ended))
            print(f"| `{workload}` | {plot:.2f} s | {waits} |", flush=True)


if __name__ == "__main__":
    main()

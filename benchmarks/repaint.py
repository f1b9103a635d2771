"""Times the viewer in a real JupyterLab: `python benchmarks/repaint.py`, after building it.

The first picture is timed from running a cell that records a tape and shows it, to the end of the first
frame with the viewer. "Sent" is all that the kernel sent meanwhile, which in the first row includes the
viewer's code.

A step is timed from its key press until the browser has rendered the frame that shows it. Each key is
pressed as a frame begins, so the figure is the work, without the wait for the screen's next refresh.
"CPU per step" is the CPU time of the page's main thread, which a busy machine disturbs far less.
"""

import statistics
import sys
from pathlib import Path

from playwright.sync_api import CDPSession

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "browser"))

from lab import Lab, open_lab

SETUP = """
import torch, nbtensor as nt
from torch import nn
from time import process_time
from nbtensor.view.scene import build_scene
w = torch.tensor(0.8, requires_grad=True)
mlp = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))
encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 8)

def chain(turns):
    h = w
    for _ in range(turns):
        h = torch.tanh(h * w + 0.1)
    return h
"""
TAPES = {
    "6 scalar ops, first viewer": ("chain(2)", None),
    "6 scalar ops": ("chain(2)", None),
    "MLP": ("mlp(torch.randn(16, 64)).sum()", None),
    "8-layer transformer": ("encoder(torch.randn(2, 32, 128)).sum()", None),
    "8-layer transformer, all open": ("encoder(torch.randn(2, 32, 128)).sum()", 9),
    "3,000-op loop": ("chain(1000)", None),
    "30,000-op loop": ("chain(10000)", None),
    "99,000-op loop, all open": ("chain(33000)", 99),
}
TIME_PICTURE = """() => {
    const start = performance.now();
    const old = document.querySelector(".nbtensor");
    window.firstPicture = new Promise(done => {
        const look = () => {
            const root = document.querySelector(".nbtensor");
            if (!root || root === old) requestAnimationFrame(look);
            else setTimeout(() => done(performance.now() - start));
        };
        look();
    });
}"""
TIME_STEPS = """async root => {
    const frame = () => new Promise(requestAnimationFrame);
    const slider = root.querySelector("[aria-label=Timeline]");
    const times = [];
    let key = "ArrowLeft";
    while (times.length < 120) {
        if (slider.value === "0") key = "ArrowRight";
        if (slider.value === slider.max) key = "ArrowLeft";
        await frame();
        const start = performance.now();
        root.dispatchEvent(new KeyboardEvent("keydown", { key }));
        // A message posted during a frame is delivered once that frame's style, layout and paint are done.
        await new Promise(done => {
            const { port1, port2 } = new MessageChannel();
            port1.onmessage = done;
            port2.postMessage(null);
        });
        times.push(performance.now() - start);
    }
    return times;
}"""


def cpu_milliseconds(devtools: CDPSession) -> float:
    metrics = devtools.send("Performance.getMetrics")["metrics"]
    return next(1000 * metric["value"] for metric in metrics if metric["name"] == "TaskDuration")


def scene_seconds(lab: Lab) -> float:
    """The kernel's CPU time to build the last tape's scene at the default depth."""
    lab.run("start = process_time()\nbuild_scene(tape._recording)\ntook = process_time() - start", viewers=0)
    return float(lab.ask("took"))


def main() -> None:
    steps = "Step, median | 95th percentile | CPU per step"
    print(f"| Tape | Cards on page | Sent | First picture | {steps} | CPU for scene |")
    print("|---|---|---|---|---|---|---|---|")
    with open_lab() as lab:
        devtools = lab.page.context.new_cdp_session(lab.page)
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})
        lab.run(SETUP, viewers=0)
        for name, (code, depth) in TAPES.items():
            lab.received.clear()
            lab.page.evaluate(TIME_PICTURE)
            cell = f"with nt.GradientTape() as tape:\n    loss = {code}\n    loss.backward()\n"
            viewer = lab.run(f"{cell}tape.show(depth={depth})")
            first_picture = lab.page.evaluate("window.firstPicture") / 1000
            kilobytes = sum(lab.received) / 1000
            cards = viewer.root.locator(".nbt-card").count()
            before = cpu_milliseconds(devtools)
            times = viewer.root.evaluate(TIME_STEPS)
            cpu = (cpu_milliseconds(devtools) - before) / len(times)
            figures = statistics.median(times), statistics.quantiles(times, n=20)[-1], cpu
            steps = " | ".join(f"{figure:.0f} ms" for figure in figures)
            picture = f"{cards} | {kilobytes:.0f} kB | {first_picture:.1f} s"
            print(f"| {name} | {picture} | {steps} | {scene_seconds(lab):.2f} s |", flush=True)


if __name__ == "__main__":
    main()

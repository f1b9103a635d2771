"""Times a change of a leaf in a real JupyterLab: `python benchmarks/what_if.py`, after building the viewer.

A change is timed from the pointer's move until the browser has rendered the frame with the new numbers,
so it includes the kernel's replay and the way there and back. The last columns are CPU times,
which a busy machine disturbs far less.
"""

import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "browser"))

from lab import open_lab
from repaint import cpu_milliseconds

SETUP = """
import time, torch, nbtensor as nt
w = torch.tensor(0.8, requires_grad=True)

def show(h, turns):
    with nt.GradientTape() as tape:
        for _ in range(turns):
            h = torch.tanh(h * w + 0.1)
        (h * h).sum().backward()
    return tape.show(depth=9)
"""
TAPES = {
    "8 scalar ops": "show(torch.randn(()), 2)",
    "50 scalar ops": "show(torch.randn(()), 16)",
    "50 ops on 16 × 32 tensors": "show(torch.randn(16, 32), 16)",
}
TIME_DRAG = """async (number, moves) => {
    const root = number.closest(".nbtensor");
    const { x, y, width, height } = number.getBoundingClientRect();
    const stage = root.querySelector(".nbt-stage");
    const point = (type, pixels) => stage.dispatchEvent(new PointerEvent(type, {
        clientX: x + width / 2 + pixels, clientY: y + height / 2, buttons: 1, bubbles: true,
    }));
    const times = [];
    point("pointerdown", 0);
    for (let pixels = 5; times.length < moves; pixels++) {
        const start = performance.now();
        const changed = new Promise(done => new MutationObserver((_, self) => done(self.disconnect()))
            .observe(stage, { subtree: true, childList: true, characterData: true }));
        point("pointermove", pixels);
        await changed;
        await new Promise(requestAnimationFrame);
        await new Promise(done => setTimeout(done));
        times.push(performance.now() - start);
    }
    point("pointerup", 0);
    return times;
}"""
MOVES = 60


def main() -> None:
    print("| Tape | First change | Then, median | 95th percentile | Kernel CPU | Page CPU |")
    print("|---|---|---|---|---|---|")
    with open_lab() as lab:
        devtools = lab.page.context.new_cdp_session(lab.page)
        devtools.send("Performance.enable", {"timeDomain": "threadTicks"})

        def cpu() -> tuple[float, float]:
            return 1000 * float(lab.ask("time.process_time()")), cpu_milliseconds(devtools)

        lab.run(SETUP, viewers=0)
        for name, code in TAPES.items():
            number = lab.run(code).card("w").locator("[data-role=data] .nbt-number").last
            before = cpu()
            first, *times = number.evaluate(TIME_DRAG, MOVES)
            spent = [(end - start) / MOVES for start, end in zip(before, cpu(), strict=True)]
            figures = first, statistics.median(times), statistics.quantiles(times, n=20)[-1], *spent
            print(f"| {name} | {' | '.join(f'{figure:.0f} ms' for figure in figures)} |")


if __name__ == "__main__":
    main()

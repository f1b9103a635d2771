"""Makes docs/viewer.png from a real JupyterLab: `python docs/screenshot.py`, after building the viewer."""

import sys
from pathlib import Path

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests" / "browser"))

from lab import open_lab  # noqa: E402

SETUP = """
%load_ext nbtensor
import torch

x = torch.tensor(1.5)
w = torch.tensor(0.8, requires_grad=True)
b = torch.tensor(-0.4, requires_grad=True)
"""
NEURON = """
%%tape
z = w * x + b
y = torch.tanh(z)
error = (y - 1) ** 2
loss = error + w ** 2
loss.backward()
"""


def main() -> None:
    with open_lab(width=1280, height=1100, scale=2) as lab:
        lab.page.emulate_media(reduced_motion="reduce")
        lab.run(SETUP, viewers=0)
        viewer = lab.run(NEURON)
        viewer.press("Step back", times=2)
        lab.page.mouse.move(0, 0)
        viewer.root.screenshot(path=DOCS / "viewer.png")


if __name__ == "__main__":
    main()

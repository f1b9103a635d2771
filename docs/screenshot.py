"""Makes docs/viewer.png from a real JupyterLab: `python docs/screenshot.py`, after building the viewer."""

import io
import sys
from pathlib import Path

from PIL import Image

DOCS = Path(__file__).parent
sys.path.insert(0, str(DOCS.parent / "tests" / "browser"))

from lab import open_lab  # noqa: E402

SETUP = """
%load_ext nbtensor
import torch
from torch import nn
import torch.nn.functional as F
from sklearn.datasets import load_digits

x = torch.tensor(1.5)
w = torch.tensor(0.8, requires_grad=True)
b = torch.tensor(-0.4, requires_grad=True)

torch.manual_seed(0)
digits = load_digits()
images = torch.tensor(digits.data[:16], dtype=torch.float32) / 16
labels = torch.tensor(digits.target[:16])
hidden = nn.Sequential(nn.Linear(64, 24), nn.ReLU())
head = nn.Linear(24, 10)
"""
NEURON = """
%%tape
z = w * x + b
y = torch.tanh(z)
error = (y - 1) ** 2
loss = error + w ** 2
loss.backward()
"""
NETWORK = """
%%tape
features = hidden(images)
logits = head(features)
loss = F.cross_entropy(logits, labels)
loss.backward()
"""
GAP = 32


def main() -> None:
    pictures = []
    with open_lab(width=1240, height=1100, scale=2) as lab:
        lab.page.emulate_media(reduced_motion="reduce")
        lab.run(SETUP, viewers=0)
        for cell, steps_back in ((NEURON, 2), (NETWORK, 1)):
            viewer = lab.run(cell)
            viewer.press("Step back", times=steps_back)
            viewer.panel.locator(".nbt-waiting").wait_for(state="detached")
            lab.page.mouse.move(0, 0)
            pictures.append(Image.open(io.BytesIO(viewer.root.screenshot())))

    top, bottom = pictures
    sheet = Image.new("RGB", (top.width, top.height + GAP + bottom.height), "white")
    sheet.paste(top, (0, 0))
    sheet.paste(bottom, (0, top.height + GAP))
    sheet.save(DOCS / "viewer.png", optimize=True)


if __name__ == "__main__":
    main()

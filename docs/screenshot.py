"""Makes the manual's pictures in a real JupyterLab: `python docs/screenshot.py`, after a build."""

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


def animate(frames: list[Image.Image], path: Path) -> None:
    """One palette for all frames keeps colours steady, and lets each frame store only what changed."""
    frames = [frame.convert("RGB").resize((frame.width * 3 // 4, frame.height * 3 // 4)) for frame in frames]
    palette = frames[-3].quantize(128, Image.Quantize.FASTOCTREE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    forward = len(rest) // 2
    milliseconds = [900] + [550] * forward + [1500] * (forward - 1) + [3000]
    first.save(path, save_all=True, append_images=rest, duration=milliseconds, loop=0)


def main() -> None:
    with open_lab(width=1280, height=1100, scale=2) as lab:
        lab.page.emulate_media(reduced_motion="reduce")
        lab.run(SETUP, viewers=0)
        viewer = lab.run(NEURON)
        steps = int(viewer.root.get_by_role("slider", name="Timeline").input_value())
        pictures = []
        for step in range(steps + 1):
            viewer.go_to(step)
            lab.page.evaluate("document.activeElement.blur()")
            pictures.append(viewer.root.screenshot())

        viewer = lab.run(NEURON.replace("%%tape", "%%tape --quiz"))
        field = viewer.root.get_by_role("textbox")
        for answer in "1", "1", "1", "-0.672", "-0.672", "0.559":
            field.fill(answer)
            field.press("Enter")
        viewer.root.screenshot(path=DOCS / "quiz.png")
    (DOCS / "viewer.png").write_bytes(pictures[-3])
    animate([Image.open(io.BytesIO(picture)) for picture in pictures], DOCS / "viewer.gif")


if __name__ == "__main__":
    main()

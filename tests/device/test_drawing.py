import pytest
import torch
from torch import nn

import nbtensor as nt
from nbtensor.view.requests import answer
from nbtensor.view.scene import build_scene


def test_images_and_reductions_are_drawn_on_a_device_with_no_float64(device):
    images = torch.rand(2, 3, 90, 90, requires_grad=True)
    with nt.GradientTape() as tape:
        nn.Conv2d(3, 4, 30, stride=20)(images).relu().sum().backward()
    recording, request = tape._read(), {"value": tape[images].index, "of": "gradient", "pass": 0}
    assert any("image" in preview for preview in build_scene(recording)["glances"])
    assert answer(recording, "tensor", request)["image"]["isUnder"]
    found = answer(recording, "tensor", {**request, "layout": ["rows", "columns", "norm", "norm"]})
    assert found["numbers"] == pytest.approx(images.grad.cpu().norm(dim=(2, 3)).flatten().tolist(), rel=1e-4)

import base64
import io
import re
from html import unescape

import numpy as np
import pytest
import torch
from PIL import Image

from nbtensor.api.gradient_check import check_gradients


def pictures(report):
    found = re.findall(r'src="data:image/png;base64,([^"]+)"', report._repr_html_())
    return [np.array(Image.open(io.BytesIO(base64.b64decode(unescape(data))))) for data in found]


def test_the_text_names_the_element_and_both_numbers():
    report = check_gradients(lambda x, bias: x * x.detach() + bias, torch.tensor([0.0, 3.0]), 1.0)
    assert str(report).splitlines() == [
        "Wrong gradient. Autograd gives 3 for ∂output[1]/∂x[1], but finite differences give 6.",
        "  x     shape 2  1 wrong, 3 agree",
        "  bias  scalar   2 agree",
    ]


@pytest.mark.parametrize(
    ("fn", "x", "words"),
    [
        (torch.exp, 0.0, "Gradients agree. They differ most at ∂output/∂input: 1 by autograd, 1 by finite"),
        (
            torch.relu,
            0.0,
            "with a kink. ∂output/∂input is 0 on the left and 1 on the right. Autograd gives 0",
        ),
        (torch.floor, 1.0, "with a jump. output jumps by 1 at input"),
        (torch.detach, 1.0, "Missing gradient. Finite differences give 1 for ∂output/∂input"),
        (torch.log, -1.0, "No gradient to check. output is NaN"),
        (torch.sqrt, 0.0, "output has no finite slope along input, and autograd gives inf"),
        (lambda x: x + 1e17, 1.0, "Cannot tell. Autograd gives 1"),
        (lambda x: x + 3e-4 * x.detach(), 1.0, "gives 1 for ∂output/∂x, but finite differences give 1.0003"),
        (torch.ones_like, 1.0, "The output does not change with input here."),
    ],
)
def test_each_verdict_is_put_in_words(fn, x, words):
    assert words in str(check_gradients(fn, x))


def test_small_jacobians_are_numbers_with_the_fault_marked():
    html = check_gradients(lambda x: x * x.detach(), torch.tensor([0.0, 3.0]))._repr_html_()
    cells = re.findall(r'<td class="(\w*)"[^>]*>([^<]*)</td>', html)
    assert cells == [*[("", "0")] * 3, ("fault", "3"), *[("", "0")] * 3, ("fault", "6")]


def test_one_fault_shows_in_a_heat_map_smaller_than_its_jacobian():
    last = torch.arange(150) == 149
    autograd, differences, faults = pictures(
        check_gradients(lambda x: torch.where(last, x.detach(), x), torch.ones(150))
    )
    assert np.array_equal(differences[..., 3] > 0, np.eye(75, dtype=bool))
    assert autograd.shape == differences.shape
    assert np.argwhere(faults[..., 3]).tolist() == [[74, 74]]


@pytest.mark.parametrize("size", [1, 20])
def test_names_stay_text(size):
    name = '"><script>alert(1)</script>'
    html = check_gradients(lambda x: {name: x[name].detach()}, {name: torch.ones(size)})._repr_html_()
    assert "<script" not in html
    assert name in unescape(html)

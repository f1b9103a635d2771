"""Every release opens `version-1.nbtape`. Never write it again: a new version gets a file of its own.

The program that it recorded is in it, as `example.py`.
"""

import io
from pathlib import Path

import pytest
import torch

import nbtensor as nt


@pytest.fixture(scope="module")
def old():
    return nt.load(Path(__file__).with_name("version-1.nbtape"))


def test_its_numbers_are_plain_torchs(old):
    x, weight = torch.tensor([[0.0, 1.0], [2.0, -1.0]], requires_grad=True), torch.eye(2, requires_grad=True)
    y = torch.linalg.matrix_exp((x @ weight.T).tanh().T)[..., 1:] + (x * x).sqrt()
    y.sum().backward()
    found = old["größe"].data, old["x"].grad, old["model.0.weight"].grad, old["model.0.weight"].next.data
    expected = y.detach(), x.grad, weight.grad, weight.detach() - 0.5 * weight.grad
    torch.testing.assert_close(found, expected, equal_nan=True)
    assert [part.op.name for part in old["x"].contributions] == ["mul", "mul", "linear"]


def test_its_tensors_keep_their_kinds(old):
    assert old["step"].data.dtype == torch.float8_e4m3fn and old["step"].data[0, 0].float().isnan()
    assert old["masked"].data.dtype == torch.bfloat16 and old["masked"].data[1, 1] == -torch.inf
    assert old["turned"].data.tolist() == [[-0.5j] * 2] * 3
    assert old["wide"].data.stride() == (0, 0)
    assert old["sparse"].data.indices().tolist() == [[0, 1], [0, 1]]
    assert old["quantized"].data.int_repr().tolist() == [3, 5]
    assert old["large"].data is None and old["large"].kept.stats.max == 1099


def test_its_ops_keep_their_arguments_and_places(old):
    assert old.ops[4].args[1] == (..., slice(1, None))
    assert (old.ops[1].module, old.ops[1].source.text) == ("model.1", "h = model(x)")
    assert old.ops[11].group.kind == "optimizer"
    assert "cannot be multiplied" in old.ops[-1].error


def test_it_explains_diagnoses_and_exports(old):
    assert old.explain(old["h"].op).terms[0].closed_form
    assert [(finding.kind, finding.source.line) for finding in old.diagnose()] == [("nan-backward", 11)]
    old.export(picture := io.BytesIO(), format="svg")
    assert b">failed<" in picture.getvalue()

import base64
import json
import math

import pytest
import torch

from nbtensor.view.detail import BINS, detail
from nbtensor.view.preview import INFINITE, NAN, ZERO, preview

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.uint16, torch.uint64, torch.float8_e4m3fn]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128]


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def cells(thumbnail):
    codes = torch.tensor(list(base64.b64decode(thumbnail["cells"])))
    return codes.view(thumbnail["rows"], thumbnail["columns"])


@pytest.mark.parametrize("shape", [(), (1,), (5,), (3, 4), (500,), (130, 200), (2, 1, 3, 2, 9, 7)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_rank_becomes_strict_json_with_torchs_statistics(dtype, shape):
    tensor = (random(*shape).abs() * 3).to(dtype)
    shown = json.loads(json.dumps([preview(tensor), detail(tensor)], allow_nan=False))
    expected = tensor.abs().double() if dtype.is_complex else tensor.double()
    finite = shown[1]["statistics"]["finite"]
    assert (finite["min"], finite["max"]) == (expected.min().item(), expected.max().item())
    assert finite["mean"] == pytest.approx(expected.mean().item())
    assert sum(finite["bins"]) == tensor.numel()


def test_small_tensors_carry_their_exact_numbers():
    tensor = random(3, 4)
    assert preview(tensor) == {"rows": 3, "columns": 4, "numbers": tensor.flatten().tolist()}
    assert preview(torch.tensor(1 - 2j).conj())["numbers"] == [[1, 2]]
    assert preview(torch.tensor([2**62 + 1, 7]))["numbers"] == [str(2**62 + 1), 7]
    assert preview(torch.tensor([math.nan, -math.inf]))["numbers"] == ["NaN", "-inf"]


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [(None, "not kept"), (torch.ones(0, 3), "empty"), (torch.ones(3, device="meta"), "no data")],
)
def test_a_tensor_without_elements_says_why(tensor, reason):
    assert preview(tensor) == detail(tensor) == {"missing": reason}


def test_a_thumbnail_keeps_a_lone_spike_a_nan_and_an_infinity():
    tensor = torch.zeros(1000, 1000)
    tensor[0, 1], tensor[999, 999], tensor[0, 999], tensor[999, 0] = -4, 2, math.nan, -math.inf
    thumbnail = preview(tensor)
    codes = cells(thumbnail)
    assert codes[[0, -1, 0, -1], [0, -1, -1, 0]].tolist() == [0, ZERO * 1.5, NAN, INFINITE]
    assert (codes != ZERO).sum() == 4
    assert (thumbnail["nan"], thumbnail["inf"]) == (1, 1)


def test_a_nan_outside_the_thumbnails_slice_is_still_counted():
    tensor = torch.ones(3, 8, 8)
    tensor[2, 5, 5] = math.nan
    assert preview(tensor)["nan"] == 1


def test_a_sum_that_overflows_is_not_a_fault():
    assert "inf" not in preview(torch.full((100,), 60000, dtype=torch.float16))


def test_a_slice_is_the_matrix_at_its_index():
    tensor = random(2, 3, 10, 12)
    assert detail(tensor, layout=[1, 2, "rows", "columns"])["numbers"] == tensor[1, 2].flatten().tolist()
    with pytest.raises(IndexError, match="outside an axis of size 2"):
        detail(tensor, layout=[2, 0, "rows", "columns"])


def test_a_large_matrix_shows_each_blocks_largest_and_zooms_to_exact_elements():
    tensor = random(1001, 333)
    whole = detail(tensor)
    (height, width), columns = whole["block"], whole["columns"]
    for row, column in [(0, 0), (7, 11), (whole["rows"] - 1, columns - 1)]:
        block = tensor[row * height : (row + 1) * height, column * width : (column + 1) * width].flatten()
        assert whole["numbers"][row * columns + column] == block[block.abs().argmax()].item()
    corner = detail(tensor, around=[1000, 0])
    assert corner["origin"] == [1001 - corner["rows"], 0]
    assert corner["numbers"] == tensor[-corner["rows"] :, : corner["columns"]].flatten().tolist()


def test_statistics_and_histogram_are_of_the_finite_elements():
    finite = random(5000).double()
    found = detail(torch.cat([finite, torch.tensor([math.nan, math.inf, -math.inf])]))["statistics"]
    assert (found["count"], found["nan"], found["inf"], found["zeros"]) == (5003, 1, 2, 0)
    assert found["finite"]["std"] == pytest.approx(finite.std().item())
    assert found["finite"]["norm"] == pytest.approx(finite.norm().item())
    assert found["finite"]["bins"] == finite.histc(BINS).tolist()
    assert "finite" not in detail(torch.full((50,), math.nan))["statistics"]


@pytest.mark.parametrize("size", [1e300, 1e-300])
def test_statistics_neither_overflow_nor_vanish(size):
    found = detail(torch.tensor([3 * size, -4 * size], dtype=torch.float64))["statistics"]["finite"]
    assert found["norm"] / size == pytest.approx(5)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "sparsify", [torch.Tensor.to_sparse, lambda dense: dense.to_sparse(1), torch.Tensor.to_sparse_csr]
)
@pytest.mark.parametrize("around", [None, [250, 250]])
def test_a_sparse_tensor_looks_like_its_dense_form(sparsify, around):
    dense = random(300, 400) * (random(400, 300).T > 2)
    sparse, expected = detail(sparsify(dense), around=around), detail(dense, around=around)
    finite, expected_finite = sparse["statistics"].pop("finite"), expected["statistics"].pop("finite")
    assert sparse.pop("sparse") and expected.pop("bars") and expected.pop("labels") == [None, None]
    assert sparse == expected
    assert finite.pop("bins") == expected_finite.pop("bins")
    assert finite == pytest.approx(expected_finite)
    assert preview(sparsify(dense)) == preview(dense)


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_tensor_too_large_to_densify_is_shown():
    huge = torch.sparse_coo_tensor([[0, 1], [5, 10**6 - 1], [5, 0]], [3.0, -7.0], (2, 10**6, 10**6))
    assert cells(preview(huge))[0, 0] == 2 * ZERO
    second = detail(huge, layout=[1, "rows", "columns"])
    assert second["numbers"][-second["columns"]] == -7
    assert second["statistics"]["zeros"] == 2 * 10**12 - 2

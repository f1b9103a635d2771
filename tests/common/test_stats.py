"""Statistics of any tensor, against plain torch on its elements in float64."""

import math

import pytest
import torch

from nbtensor.common.stats import Sketch, count_nonfinite, extremes, histogram, norm, stats

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls some dtypes and layouts beta

NAN, INF = math.nan, math.inf
FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn]
INTEGERS = [torch.int64, torch.int8, torch.uint8, torch.uint16, torch.bool]


def mostly_zero(size, sign=1):
    return sign * (torch.rand(size, size) + 1) * (torch.rand(size, size) < 0.1)


FINITE = {
    **{str(dtype): lambda dtype=dtype: (4 * torch.randn(5, 7)).to(dtype) for dtype in FLOATS},
    **{str(dtype): lambda dtype=dtype: torch.randint(5, (5, 7)).to(dtype) for dtype in INTEGERS},
    "complex": lambda: torch.randn(5, 7, dtype=torch.complex64),
    "conjugated": lambda: torch.randn(5, 7, dtype=torch.complex128).conj(),
    "quantized": lambda: torch.quantize_per_tensor(torch.randn(5, 7), 0.1, 3, torch.qint8),
    "scalar": lambda: torch.tensor(-2.5),
    "zeros": lambda: torch.zeros(3, 4),
    "requires grad": lambda: torch.randn(4, requires_grad=True),
    "strided": lambda: torch.randn(9, 8).T[::2],
    "expanded": lambda: torch.randn(3, 1).expand(2, 3, 50),
    "several pieces": lambda: torch.randn(700, 600),
    "small sparse": lambda: mostly_zero(10).to_sparse(),
    "large sparse": lambda: mostly_zero(300).to_sparse(),
    "large negative CSR": lambda: mostly_zero(300, -1).to_sparse_csr(),
    "sparse rows": lambda: (torch.randn(300, 300) * (torch.rand(300, 1) < 0.1)).to_sparse(1),
    "sparse with nothing stored": lambda: torch.zeros(300, 300).to_sparse(),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[5, 5, 9]], [3.0, -1.0, 4.0], (100_000,)),
    "squares overflow float16": lambda: torch.full((100,), 60_000, dtype=torch.float16),
    "squares overflow float32": lambda: 1e37 * torch.randn(50),
    "squares underflow float32": lambda: 1e-30 * torch.randn(50),
    "subnormal": lambda: 1e-42 * torch.randn(50),
}
NONFINITE = {
    "NaN": lambda: torch.tensor([1, NAN, -3, 0, NAN]),
    "infinities": lambda: torch.tensor([1, INF, -3, -INF], dtype=torch.float16),
    "both": lambda: torch.tensor([INF, NAN, 2, 5]),
    "complex infinity": lambda: torch.tensor([complex(1, INF), 3 + 4j, 1j]),
    "expanded NaN": lambda: torch.tensor([[NAN], [2], [INF]]).expand(3, 40),
    "sparse NaN": lambda: torch.sparse_coo_tensor([[5, 9]], [NAN, 4.0], (100_000,)),
    "in different pieces": lambda: torch.cat(
        [torch.tensor([INF]), torch.randn(300_000), torch.tensor([NAN])]
    ),
}


@pytest.fixture(params=FINITE | NONFINITE)
def tensor(request):
    return (FINITE | NONFINITE)[request.param]()


def in_float64(tensor):
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return (tensor.abs() if tensor.is_complex() else tensor).double().flatten()


def close(expected, rel=1e-9):
    return pytest.approx(expected, rel=rel, abs=0, nan_ok=True)


def test_stats_count_all_elements_and_measure_the_finite_ones(tensor):
    elements = in_float64(tensor)
    finite = elements[elements.isfinite()]
    counts = elements.isnan().sum(), elements.isinf().sum(), (elements == 0).sum()
    numbers = finite.min(), finite.max(), finite.mean(), finite.std(), finite.norm()
    assert stats(tensor) == close([number.item() for number in (*counts, *numbers)])


def test_the_quick_functions_agree_with_torch(tensor):
    elements = in_float64(tensor)
    assert norm(tensor) == close(elements.norm().item(), rel=1e-5)
    assert extremes(tensor) == close((elements.min().item(), elements.max().item()))
    assert count_nonfinite(tensor) == (elements.isnan().sum(), elements.isinf().sum())


def test_a_sketch_gives_what_its_tensor_does(tensor):
    sketch, found = Sketch.of(tensor), stats(tensor)
    assert (sketch.shape, sketch.dtype) == (tensor.shape, tensor.dtype)
    assert stats(sketch) == close(found)
    assert norm(sketch) == close(norm(tensor), rel=1e-5)
    assert extremes(sketch) == (found.min, found.max)
    assert count_nonfinite(sketch) == count_nonfinite(tensor)


def test_a_histogram_counts_each_finite_element(tensor):
    elements, found = in_float64(tensor), stats(tensor)
    counts = histogram(tensor, found, 7)
    assert sum(counts) == elements.isfinite().sum()
    if found.min < found.max:
        assert counts == elements[elements.isfinite()].histc(7, found.min, found.max).tolist()


@pytest.mark.parametrize("scale", [1e300, 1e-300])
def test_squares_may_leave_the_range_of_float64(scale):
    x = torch.randn(50, dtype=torch.float64)
    expected = [scale * number.item() for number in (x.min(), x.max(), x.mean(), x.std(), x.norm())]
    assert stats(scale * x)[3:] == close(expected)
    assert norm(scale * x) == close(expected[-1])


def test_a_norm_too_large_for_a_float_is_still_finite():
    x = torch.full((9,), 1e308, dtype=torch.float64)
    assert norm(x) == norm(Sketch.of(x)) == 1e308


def test_the_norm_of_millions_of_float32_elements_keeps_four_digits():
    x = torch.full((4_000_000,), 0.1)
    assert norm(x) == close(x.double().norm().item(), rel=1e-4)


@pytest.mark.parametrize("mean", [1e9, -1e9])
def test_a_small_spread_around_a_large_mean_is_not_lost(mean):
    x = mean + 1e-3 * torch.randn(1000, dtype=torch.float64)
    assert stats(x).std == close((x - mean).std().item())


def test_an_expanded_tensor_is_measured_without_being_copied():
    x = torch.tensor([3.0, -4.0]).expand(10**12, 2)
    assert (norm(x), extremes(x), stats(x).mean) == (close(5e6), (-4, 3), close(-0.5))


def test_a_tensor_with_no_finite_element_still_has_its_counts():
    found = stats(torch.tensor([NAN, INF, -INF]))
    assert (found.nan, found.inf, found.zeros, found.norm) == (1, 2, 0, 0)


@pytest.mark.parametrize(
    ("kept", "size"), [(None, None), (torch.ones(3, device="meta"), None), (torch.ones(0, 3), 0)]
)
def test_there_is_nothing_to_measure_without_elements(kept, size):
    assert (stats(kept), extremes(kept), count_nonfinite(kept), norm(kept)) == (None, None, (0, 0), size)


def test_a_thumbnail_shows_one_large_element_among_many():
    x = torch.rand(200, 240)
    x[199, 0] = -50
    sketch = Sketch.of(x)
    assert (sketch.block, sketch.thumbnail[-1, 0]) == ((10, 10), -50)

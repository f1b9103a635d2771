"""A loaded tape is the tape that was saved."""

import io
import json
import warnings
import zipfile

import pytest
import safetensors.torch
import torch
from torch import nn

import nbtensor as nt
from nbtensor.view.scene import build_scene


def readings(tape):
    with warnings.catch_warnings(action="ignore"):
        findings = [(f.kind, f.message, f.fix, f.source.line, f.source.text) for f in tape.diagnose()]
    explanations = [tape.explain(step.op, step.pass_index) for step in tape.steps if step.phase == "backward"]
    terms = [[(term.latex, term.text, term.closed_form) for term in found.terms] for found in explanations]
    scenes = [build_scene(tape._read(), depth=depth) for depth in (None, 9)]
    for scene in scenes:  # these say what needs the program
        del scene["changeable"], scene["noReplay"]
        scene["findings"] = scene["findings"]["found"]
    return str(tape), findings, terms, scenes


def test_every_field_survives(any_tape, reloaded, assert_identical):
    assert_identical(any_tape._read(), reloaded(any_tape)._read())


def test_it_prints_explains_diagnoses_and_shows_the_same(any_tape, reloaded):
    assert readings(reloaded(any_tape)) == readings(any_tape)


def test_saving_a_loaded_tape_gives_the_same_manifest_and_tensors(any_tape, saved, reloaded):
    first, second = (zipfile.ZipFile(io.BytesIO(saved(tape))) for tape in (any_tape, reloaded(any_tape)))
    assert first.namelist() == second.namelist()
    assert all(first.read(name) == second.read(name) for name in first.namelist() if name != "viewer.json")


def test_the_comparison_notices_a_lost_field(tape, reloaded, assert_identical):
    loaded = reloaded(tape)
    loaded.ops[2].overridden = True
    with pytest.raises(AssertionError, match=r"Op\.overridden"):
        assert_identical(tape._read(), loaded._read())


def of_bytes(dtype):
    if dtype is torch.bool:
        return torch.rand(2, 3) > 0.5
    return torch.randint(256, (2, 3 * dtype.itemsize), dtype=torch.uint8).view(dtype)


def can_be_copied(dtype):
    with warnings.catch_warnings(action="ignore"):
        try:
            return not str(dtype).startswith("torch.q") and of_bytes(dtype).clone() is not None
        except RuntimeError:
            return False


DTYPES = filter(can_be_copied, sorted({d for d in vars(torch).values() if type(d) is torch.dtype}, key=str))
TENSORS = {str(dtype): lambda dtype=dtype: of_bytes(dtype) for dtype in DTYPES} | {
    "not finite": lambda: torch.tensor([float("nan"), float("inf"), -float("inf"), -0.0]),
    "complex scalar": lambda: torch.tensor(1 + 2j, dtype=torch.complex128),
    "conjugate": lambda: torch.randn(3, dtype=torch.complex128).conj(),
    "negative": lambda: torch.randn(3, dtype=torch.complex64).conj().imag,
    "empty": lambda: torch.zeros(0, 3),
    "empty complex": lambda: torch.zeros(2, 0, dtype=torch.complex128),
    "expanded": lambda: torch.randn(3, 1, 2).permute(2, 1, 0).expand(2, 4, 3),
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "meta": lambda: torch.empty(2, 3, device="meta"),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "coo": lambda: torch.eye(3).to_sparse(),
    "coo uncoalesced": lambda: torch.sparse_coo_tensor([[1, 1, 0]], torch.randn(3, 2), (3, 2)),
    "coo of zeros": lambda: torch.zeros(2, 2).to_sparse(),
    "csr": lambda: torch.eye(3).to_sparse_csr(),
    "csc": lambda: torch.eye(3).to_sparse_csc(),
    "bsr": lambda: torch.randn(4, 4).to_sparse_bsr((2, 2)),
    "bsc": lambda: torch.randn(4, 4).to_sparse_bsc((2, 2)),
    "qint8": lambda: torch.quantize_per_tensor(torch.randn(2, 3), 0.1, 3, torch.qint8),
    "qint32": lambda: torch.quantize_per_tensor(torch.randn(2, 3), 1e-9, 3, torch.qint32),
    "quint8 by channel": lambda: torch.quantize_per_channel(
        torch.randn(2, 3), torch.tensor([0.1, 0.2]), torch.tensor([5, 9]), 0, torch.quint8
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", TENSORS)
def test_a_tensor_survives_bit_for_bit(kind, reloaded, assert_identical):
    x = TENSORS[kind]()
    with nt.GradientTape() as tape:
        x.clone()
    assert (tape["x"].data is None) == (kind in ("meta", "nested"))
    assert_identical(tape._read(), reloaded(tape)._read())


def test_an_expanded_tensor_stays_small(saved, reloaded):
    with nt.GradientTape() as tape:
        vast = torch.ones(1).expand(10**6, 10**6)
    assert len(saved(tape)) < 10_000
    assert reloaded(tape)["vast"].data.shape == vast.shape


def test_a_tensor_that_many_ops_use_is_stored_once(saved):
    weight = torch.randn(100_000)
    with nt.GradientTape() as tape:
        for _ in range(20):
            weight.sum()
    assert len(saved(tape)) < 1.1 * weight.nbytes


def test_a_long_chain_needs_no_recursion(reloaded):
    x = y = torch.tensor(1.0, requires_grad=True)
    with nt.GradientTape() as tape:
        for _ in range(3000):
            y = y * 1.001
        y.backward()
    loaded = reloaded(tape)
    assert len(loaded.steps) == 6000
    assert loaded.values[0].grad == x.grad


def test_a_file_is_a_zip_of_strict_json_and_safetensors(any_tape, saved):
    with zipfile.ZipFile(io.BytesIO(saved(any_tape))) as archive:
        manifest = json.loads(archive.read("manifest.json"), parse_constant=pytest.fail)
        assert (manifest["format"], manifest["version"]) == ("nbtape", 1)
        others = [name for name in archive.namelist()[2:] if name != "extras.json"]
        assert all(safetensors.torch.load(archive.read(name)) for name in others)


def test_saving_and_loading_inside_a_block_record_nothing(reloaded):
    with nt.GradientTape() as tape:
        y = nn.functional.relu(torch.randn(3))
        loaded = reloaded(tape)
    assert [op.name for op in tape.ops] == [op.name for op in loaded.ops] == ["randn", "relu"]
    assert torch.equal(loaded["y"].data, y)


def test_a_tape_from_a_gpu_is_read_without_one(tape, reloaded):
    expected = readings(tape)[:3]
    for value in tape.values:
        value.device = torch.device("cuda", 7)
    loaded = reloaded(tape)
    assert (loaded["loss"].device, loaded["loss"].data.device.type) == (torch.device("cuda:7"), "cpu")
    text, findings, terms, (scene, _) = readings(loaded)
    # A GPU draws its dropout masks in a way that cannot be repeated, which here affects one op in each pass.
    assert (text, findings) == expected[:2] and sum(
        a != b for a, b in zip(terms, expected[2], strict=True)
    ) <= 2
    assert {value["device"] for value in scene["values"].values()} == {"cuda:7"}


def test_what_needs_the_program_says_so(reloaded):
    x, identity = torch.ones(2, requires_grad=True), nt.custom_gradient(lambda x: (x * 1, lambda grad: grad))
    with nt.GradientTape() as tape:
        identity(x).sum().backward()
    loaded, needs = reloaded(tape), "needs the original program"
    with pytest.raises(nt.ReplayError, match=needs):
        loaded.what_if({"x": 2.0})
    with pytest.raises(RuntimeError, match=needs):
        loaded.gradient(x, x)
    with pytest.raises(KeyError, match=needs):
        loaded[x]
    with pytest.warns(UserWarning, match=needs):
        assert not loaded.diagnose()


def test_tensors_load_onto_the_cpu_and_values_keep_their_device(device, reloaded):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with nt.GradientTape() as tape:
        (x * x).sum().backward()
    loaded = reloaded(tape)["x"]
    assert (loaded.device, loaded.data.device.type, loaded.grad.tolist()) == (device, "cpu", [2, 4])

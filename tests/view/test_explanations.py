import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import nbtensor as nt
from nbtensor.view.panels import as_panel
from nbtensor.view.requests import answer


def accounts(tape, **options):
    return json.loads(json.dumps(tape.show(**options)._scene["accounts"], allow_nan=False))


def ask(tape, phase, op, pass_index=None):
    return answer(tape._read(), "account", {"phase": phase, "op": op, "pass": pass_index})


def panels(part):
    return {item["label"]: item for item in part["picture"] if isinstance(item, dict)}


def test_a_small_tape_carries_every_step_with_its_own_pass_and_the_chosen_precision():
    w = torch.tensor(1 / 3, requires_grad=True)
    with nt.GradientTape() as tape:
        y = w.sin()
        for factor in (2, 5):
            (y * factor).backward(retain_graph=True)
    held = accounts(tape, precision=5)
    assert len(held) == len(tape.steps)
    for index, factor in enumerate((2, 5)):
        [part] = held[f"backward{index} 0"]["parts"]
        assert part["numbers"].endswith(f"= {factor * w.cos().item():.5g}")
    assert [formula["numbers"] for formula in held["forward 0"]["ahead"]] == [""]


def test_a_scene_stays_small_and_the_rest_comes_on_request():
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12)))
    with nt.GradientTape() as tape:
        model(torch.randn(32, 32)).sum().backward()
    held = accounts(tape)
    assert 0 < len(held) < len(tape.steps) and len(json.dumps(held)) < 50_000
    assert held["backward0 1"] == ask(tape, "backward", 1, 0)


def test_an_op_with_very_many_arguments_or_elements_is_cut_short():
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        torch.stack([x * n for n in range(40)]).sum().backward()
        torch.ones(10**4, 10**4, device="meta").exp()
    stack = ask(tape, "backward", 40, 0)
    assert (len(stack["parts"]), stack["note"]) == (12, "These are the first 12 of 40 terms.")
    assert "too large" in ask(tape, "forward", -1)["note"]


def test_a_sum_comes_with_its_last_contribution_and_a_tensor_is_saved_once():
    x = torch.tensor(3.0, requires_grad=True)
    with nt.GradientTape() as tape:
        (x * x + x).backward()
    product, total = (ask(tape, "backward", op, 0) for op in (0, 1))
    assert [part["title"] for part in total["parts"]] == ["To x * x", "To x"]
    assert [part["title"] for part in product["parts"]] == ["To x", "To x", "Sum for x"]
    assert product["saved"] == "mul saved 4 bytes for its backward pass: x (scalar)."


def test_displaying_shows_torchs_jacobians_but_runs_no_function_of_the_users():
    calls = []

    @nt.custom_gradient
    def double(x):
        calls.append("forward")
        return x * 2, lambda upstream: calls.append("backward") or upstream * 2

    x = torch.tensor([1.5, 2.5], requires_grad=True)
    with nt.GradientTape() as tape:
        double(x.lgamma()).sum().backward()
    held = accounts(tape)
    tape.show()._reply({"kind": "dependencies", "request": {"op": 1}})
    assert calls == ["forward", "backward"]
    jacobian = panels(held["backward0 0"]["parts"][0])["Jacobian"]["glance"]["numbers"]
    assert jacobian == pytest.approx(x.digamma().diag().flatten().tolist(), rel=1e-2)
    assert "Jacobian" not in panels(held["backward0 1"]["parts"][0])


def test_dependencies_list_the_elements_that_each_result_reads():
    x = torch.randn(1, 5, requires_grad=True)
    with nt.GradientTape() as tape:
        F.avg_pool1d(x, 3, stride=2)
    assert answer(tape._read(), "dependencies", {"op": 0}) == {str(tape["x"].index): [[0, 1, 2], [2, 3, 4]]}


def test_a_tangent_step_is_slope_times_tangent_or_else_a_jacobian_product():
    x, matrix = torch.tensor(0.5), torch.ones(2, 2)
    with nt.ForwardAccumulator(x, 3.0) as accumulator:
        y = x.sin()
        (y * matrix).cumsum(0)
    [sine], [scaled], [running] = (ask(accumulator, "tangent", op)["parts"] for op in range(3))
    assert sine["numbers"] == rf"\local{{{x.cos():.3g}}} \cdot \upstream{{3}} = {3 * x.cos():.3g}"
    assert panels(scaled)["local slope"]["glance"]["numbers"] == [1, 1, 1, 1]
    assert "Jacobian of cumsum" in running["text"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3, 3, device="meta"),
        lambda: torch.ones(0, 3),
        lambda: torch.ones(3, 3, dtype=torch.complex64),
        lambda: torch.ones(3, 3, dtype=torch.bfloat16),
        lambda: torch.full((3, 3), torch.nan),
        lambda: torch.eye(3).to_sparse(),
    ],
)
def test_every_step_of_unusual_tensors_has_an_account(make):
    x = make().requires_grad_()
    with nt.GradientTape() as tape:
        (x * x).sum().abs().backward()
    for step in tape.steps:
        account = ask(tape, step.phase, step.op.index, step.pass_index)
        assert account["parts"] or account["note"]
        json.dumps(account, allow_nan=False)


def test_a_panel_has_every_element_of_a_small_tensor_and_says_what_it_has_of_a_large_one():
    small = as_panel(torch.arange(24.0).view(2, 3, 4), digits=3, crop=False)
    assert "part" not in small and small["glance"] == {"rows": 6, "columns": 4, "numbers": list(range(24))}
    large = torch.zeros(100, 100)
    large[-1, -1] = torch.nan
    for crop, part in ((True, "one corner"), (False, "scaled down")):
        panel = as_panel(large, digits=3, crop=crop)
        assert (panel["part"], panel["glance"]["nan"]) == (part, 1)

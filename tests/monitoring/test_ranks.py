"""Monitors under DDP and FSDP2, in two processes."""

import numpy as np
import pytest
import torch
from torch import nn

SCRIPT = """
import contextlib, copy, sys, warnings, torch, nbtensor as nt
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

folder, rank = sys.argv[1], int(sys.argv[2])
distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
start, results = torch.load(f"{folder}/start.pt", weights_only=False), {}

def train(kind, watch):
    model = copy.deepcopy(start["model"])
    if kind == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (2,))
        fully_shard(model[0], mesh=mesh), fully_shard(model[2], mesh=mesh)
        wrapped = fully_shard(model, mesh=mesh)
    optimizer = torch.optim.Adam(model.parameters())
    with watch(model) as run, warnings.catch_warnings(record=True, action="always") as caught:
        for x, y in zip(start["x"][:, rank], start["y"][:, rank]):
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(wrapped(x), y)
            loss.backward()
            distributed.all_reduce(loss.detach())
            optimizer.step()
    found = {"warnings": [str(warning.message) for warning in caught]}
    if isinstance(run, nt.api.monitor.MonitorRun):
        found["history"] = run.history
        found["alarms"] = [(alarm.step, alarm.kind, alarm.rank, alarm.message) for alarm in run.alarms]
        found["grads"] = {step: tape["0.weight"].grad for step, tape in run.tapes.items()}
    return found

for kind in "ddp", "fsdp":
    results[kind] = train(kind, lambda model: nt.monitor(model, record=["alarms", 3] if rank else "alarms"))
    alone = (lambda model: nt.monitor(model, record="alarms")) if rank else contextlib.nullcontext
    results[kind, "alone"] = train(kind, alone)
torch.save(results, f"{folder}/{rank}.pt")
distributed.destroy_process_group()
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory, run_two_ranks):
    """What each rank's monitors found, and the same training in one process. Rank 1 has the bad examples."""
    folder = tmp_path_factory.mktemp("ranks")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1))
    x, y = torch.randn(18, 2, 32, 4), torch.randn(18, 2, 32, 1)
    y[12, 1, 5], y[16, 1, 2] = 300, torch.nan
    torch.save({"model": model, "x": x, "y": y}, folder / "start.pt")
    run_two_ranks(SCRIPT, folder)

    optimizer, plain = torch.optim.Adam(model.parameters()), {"loss": [], "own": [], "0": [], "2": []}
    for batches in zip(x[:16], y[:16], strict=True):
        optimizer.zero_grad()
        losses = [nn.functional.mse_loss(model(part), target) for part, target in zip(*batches, strict=True)]
        plain["own"].append(
            [torch.autograd.grad(loss, model[0].weight, retain_graph=True)[0] for loss in losses]
        )
        (sum(losses) / 2).backward()
        plain["loss"].append(sum(losses).item() / 2)
        for layer in "02":
            plain[layer].append(
                torch.cat([p.grad.flatten() for p in model[int(layer)].parameters()]).norm().item()
            )
        optimizer.step()
    return [torch.load(folder / f"{rank}.pt", weights_only=False) for rank in "01"], plain


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_each_rank_has_the_whole_norms_the_rank_at_fault_and_its_own_tape(kind, trained):
    results, plain = trained
    for rank, found in enumerate(result[kind] for result in results):
        assert [text for text in found["warnings"] if "became NaN" not in text] == []
        np.testing.assert_allclose(found["history"]["loss"][:16], plain["loss"], rtol=1e-4)
        for layer in "02":
            np.testing.assert_allclose(found["history"]["gradient_norm"][layer][:16], plain[layer], rtol=1e-4)
        assert [alarm[:3] for alarm in found["alarms"]] == [(12, "spike", 1), (16, "nonfinite", 1)]
        assert found["alarms"][0][3].startswith("step 12 on rank 1: loss")
        assert list(found["grads"]) == [3, 12, 16][1 - rank :]
        torch.testing.assert_close(found["grads"][12], plain["own"][12][rank], rtol=1e-4, atol=1e-5)


def test_a_monitor_on_one_rank_alone_hangs_nothing_and_claims_no_norm_that_it_lacks(trained):
    (_, results), plain = trained
    ddp, fsdp = results["ddp", "alone"], results["fsdp", "alone"]
    np.testing.assert_allclose(ddp["history"]["gradient_norm"]["0"][:16], plain["0"], rtol=1e-4)
    assert ddp["alarms"][0][:3] == (12, "spike", 1) and 12 in ddp["grads"]
    assert not any(np.isfinite(norms).any() for norms in fsdp["history"]["gradient_norm"].values())
    assert "Use nt.monitor on every rank" in fsdp["warnings"][0]

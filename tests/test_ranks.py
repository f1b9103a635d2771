"""Under DistributedDataParallel, each rank's tape holds its own gradients."""

import torch
from torch import nn

import nbtensor as nt

SCRIPT = """
import sys, torch, nbtensor as nt
from torch import distributed, nn

folder, rank = sys.argv[1], int(sys.argv[2])
distributed.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
start = torch.load(f"{folder}/start.pt", weights_only=False)
x, grads = start["batches"][rank], {}
for views in False, True:
    model = nn.parallel.DistributedDataParallel(start["model"], gradient_as_bucket_view=views)
    for taped in True, False, True:  # the second pass rebuilds the buckets
        model.zero_grad()
        with nt.GradientTape() if taped else torch.enable_grad() as tape:
            loss = model(x).square().mean()
            loss.backward()
        grads.setdefault(taped, []).append([parameter.grad.clone() for parameter in model.parameters()])
    tape.save(f"{folder}/{rank}-{views}.nbtape")
    del model
with nt.GradientTape() as tape:
    now, later = torch.tensor(rank + 1.0), torch.tensor(rank + 5.0)
    distributed.all_reduce(now)
    distributed.all_reduce(later, async_op=True).wait()
    product = now * later
assert [value.data.item() for value in tape["product"].op.inputs] == [1 + 2, 5 + 6]
torch.save(grads, f"{folder}/{rank}.pt")
distributed.destroy_process_group()
"""


def test_each_rank_records_its_gradients_from_before_the_all_reduce(tmp_path, same, run_two_ranks):
    model, batches = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(2, 5, 4)
    torch.save({"model": model, "batches": batches}, tmp_path / "start.pt")
    run_two_ranks(SCRIPT, tmp_path)

    own = [torch.autograd.grad(model(x).square().mean(), list(model.parameters())) for x in batches]
    for rank in 0, 1:
        grads = torch.load(tmp_path / f"{rank}.pt")
        for at, (name, _) in enumerate(model.named_parameters()):
            torch.testing.assert_close(grads[False][0][at], (own[0][at] + own[1][at]) / 2)
            for taped in grads[True]:
                same(taped[at], grads[False][0][at], f"{name}.grad")
            for views in False, True:
                tape = nt.load(tmp_path / f"{rank}-{views}.nbtape")
                torch.testing.assert_close(tape[f"model.module.{name}"].grad, own[rank][at])

    report = nt.compare(*(nt.load(tmp_path / f"{rank}-False.nbtape") for rank in "01"))
    assert report.first.name == "x"
    assert {d.kind for d in report.differences if d.a.kind == "parameter"} == {"gradient"}
    assert {d.kind for d in report.differences} == {"value", "gradient"}

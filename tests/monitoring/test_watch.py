"""`nbtensor watch` prints a script's alarms, and its tapes outlive a crash."""

import subprocess
import sys

import torch

import nbtensor as nt

SCRIPT = """
import os, sys, torch
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(net.parameters())
os.chdir("..")
for step in range(50):
    optimizer.zero_grad()
    target = torch.randn(32, 1)
    target[5] += 300 * (step in (20, 30, 40))
    torch.nn.functional.mse_loss(net(torch.randn(32, 4)), target).backward()
    optimizer.step()
    if step == 20:
        torch.save(net[0].weight.grad, sys.argv[1])
os._exit(7)
"""


def test_alarms_are_printed_and_their_tapes_are_on_disk_when_the_script_dies(tmp_path, same):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "train-step-3.nbtape").write_text("an earlier run's")
    options = "watch -o kept --step 3 --max-tapes 2 train.py".split()  # noqa: SIM905
    command = [sys.executable, "-m", "nbtensor", *options, tmp_path / "grad.pt"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 7, done.stderr
    alarms = [line.partition(" loss")[0] for line in done.stderr.splitlines() if "recent level" in line]
    assert alarms == [f"nbtensor: step {step}:" for step in (20, 30, 40)]
    names = {path.stem.removeprefix("train-step-") for path in (tmp_path / "kept").iterdir()}
    assert names == {"3", "3-2", "20", "40"}
    assert (tmp_path / "kept" / "train-step-3.nbtape").read_text() == "an earlier run's"
    tape = nt.load(tmp_path / "kept" / "train-step-20.nbtape")
    same(tape["net.0.weight"].grad, torch.load(tmp_path / "grad.pt"))
    assert tape["target"].data.argmax() == 5

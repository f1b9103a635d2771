"""What recording costs, beside torchlens if that is installed: `python benchmarks/overhead.py`.

Each figure is the median time of a recorded forward and backward pass, which keeps every value and gradient
and then drops them, over that of a plain one, on one thread. Every tool has a process of its own for each
workload. "First tape" is one pass as the process's first tape, which has no patterns to use yet.
Since torchlens leaves torch patched, its plain passes are all run before it is imported.
"""

import importlib.util
import statistics
import subprocess
import sys
import time
from functools import partial

import torch
from workloads import WORKLOADS


def plain(model, x):
    model(x).backward()


def seconds(run, model, x):
    model.zero_grad()
    start = time.perf_counter()
    run(model, x)
    return time.perf_counter() - start


def nbtensor(timed):
    import nbtensor as nt

    def record(model, x):
        with nt.GradientTape():
            plain(model, x)

    timed(plain)
    return zip(*[(timed(record), timed(plain)) for _ in range(41)], strict=True)


def torchlens(timed):
    before = [timed(plain) for _ in range(41)]
    import torchlens as tl

    def record(model, x):
        log = tl.trace(model, x, capture=tl.options.CaptureOptions(save_grads=True))
        log.log_backward(log[log.output_layers[0]].out)

    return [timed(record) for _ in range(5)], before


TOOLS = {"nbtensor": nbtensor, "torchlens": torchlens}


def ratios(tool, workload):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, x = WORKLOADS[workload]()
    (first, *later), unrecorded = TOOLS[tool](partial(seconds, model=model, x=x))
    return [recorded / statistics.median(unrecorded) for recorded in (statistics.median(later), first)]


def main():
    for tool in filter(importlib.util.find_spec, TOOLS):
        for workload in WORKLOADS:
            subprocess.run([sys.executable, __file__, tool, workload], check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(*sys.argv[1:], "{:.2f}×, first tape {:.1f}×".format(*ratios(*sys.argv[1:])))
    else:
        main()

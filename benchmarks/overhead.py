"""What a tape costs, beside torchlens if that is installed: `python benchmarks/overhead.py`.

Each figure is the median time to record a forward and backward pass with every value and gradient, read the
tape and drop it, over that of a plain pass, on one thread. Every tool has a process of its own for each
workload. "First tape" is the process's first, which also parses the program's source.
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
        with nt.GradientTape() as tape:
            plain(model, x)
        assert tape.steps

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

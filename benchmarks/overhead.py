"""What recording costs, beside torchlens if that is installed: `python benchmarks/overhead.py`.

Each figure is the median time of a recorded forward and backward pass, which keeps every value and gradient
and then drops them, over that of a plain one, on one thread. Every tool has a process of its own for each
workload. Since torchlens leaves torch patched, its plain passes are all run before it is imported.
"""

import importlib.util
import multiprocessing
import statistics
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

    return zip(*[(timed(record), timed(plain)) for _ in range(41)], strict=True)


def torchlens(timed):
    before = [timed(plain) for _ in range(41)]
    import torchlens as tl

    def record(model, x):
        log = tl.trace(model, x, capture=tl.options.CaptureOptions(save_grads=True))
        log.log_backward(log[log.output_layers[0]].out)

    return [timed(record) for _ in range(4)][1:], before


def ratio(tool, workload):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, x = WORKLOADS[workload]()
    recorded, unrecorded = map(statistics.median, tool(partial(seconds, model=model, x=x)))
    return recorded / unrecorded


def main():
    tools = [tool for tool in (nbtensor, torchlens) if importlib.util.find_spec(tool.__name__)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for tool in tools:
            ratios = (f"{name} {pool.apply(ratio, (tool, name)):.2f}×" for name in WORKLOADS)
            print(f"{tool.__name__}: {', '.join(ratios)}", flush=True)


if __name__ == "__main__":
    main()

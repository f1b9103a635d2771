"""What `nt.monitor` adds to a training step: `python benchmarks/monitor.py [workload ...]`.

Each workload trains with plain SGD, the cheapest update, in short runs that take turns: plain, monitored,
monitored with live charts, and with charts and `record="alarms"`.
The figure is the median, over the rounds, of that round's ratio of CPU times on one thread.
The charts are drawn in full, for a run that already has 2,000 steps, and turned into JSON as a kernel would.
"""

import json
import statistics
import sys
import time
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from IPython.display import DisplayHandle
from workloads import WORKLOADS

import nbtensor as nt
from nbtensor.jupyter import charts

ROUNDS, SECONDS = 15, 1.0


def long_run(model, train, **options):
    """A monitor whose history is as costly to draw as any."""
    with nt.monitor(model, **options) as run:
        train()
        row = run._steps.unfinished()
    for _ in range(2000):
        for numbers in row.numbers.values():
            numbers.update({layer: torch.rand(()).item() for layer in numbers})
        row.step, row.loss = row.step + 1, torch.rand(()).item()
        run._history.append(row)
    return run


def cost(block, train, steps, live=False):
    with mock.patch.object(charts, "live_charts", charts.LiveCharts if live else lambda *_: None), block:
        train()
        train()
        start = time.process_time()
        for _ in range(steps):
            train()
        return (time.process_time() - start) / steps


def measure(build):
    model, x = build()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def train():
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()

    run, recording = long_run(model, train), long_run(model, train, record="alarms")
    timed = partial(cost, train=train, steps=round(SECONDS / cost(nullcontext(), train, 5)))
    rounds = [
        (timed(nullcontext()), timed(run), timed(run, live=True), timed(recording, live=True))
        for _ in range(ROUNDS)
    ]
    added = (statistics.median(times[at] / times[0] for times in rounds) - 1 for at in (1, 2, 3))
    return statistics.median(times[0] for times in rounds), *added


def main():
    torch.set_num_threads(1)
    DisplayHandle.display = DisplayHandle.update = lambda _, bundle, raw: json.dumps(bundle)
    for name in sys.argv[1:] or ["gpt"]:
        plain, monitored, live, recording = measure(WORKLOADS[name])
        added = f"monitored {monitored:+.1%}; with charts {live:+.1%}; recording too {recording:+.1%}"
        print(f"{name}: {1000 * plain:.1f} ms a step; {added}")


if __name__ == "__main__":
    main()

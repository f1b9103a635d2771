"""What a tape adds to a process's peak memory, and how it grows: `python benchmarks/memory.py [case ...]`.

Each case runs in two fresh processes, with a tape and without. "gpt2" needs the transformers package.
"""

import multiprocessing
import resource
import sys
import time
import warnings
from contextlib import nullcontext
from functools import partial

import torch
import workloads

import nbtensor as nt


def one_pass(build):
    model, x = build()
    return lambda: model(x).backward()


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    model, tokens = GPT2LMHeadModel(GPT2Config()), torch.randint(50257, (2, 128))
    return lambda: model(tokens, labels=tokens).loss.backward()


def training(steps=4000):
    """A whole run, put under a tape by mistake."""
    model, x = workloads.mlp()
    optimizer = torch.optim.Adam(model.parameters())

    def run():
        for _ in range(steps):
            optimizer.zero_grad()
            model(x).backward()
            optimizer.step()

    return run


CASES = {
    "chain": partial(one_pass, workloads.chain),
    "chain-10": partial(one_pass, partial(workloads.chain, 10_000)),
    "gpt2": gpt2,
    "training": training,
}


def measure(case, taped):
    """Ops, seconds to run and to read the tape, and the peak in MiB before that reading and after."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    run, marks = CASES[case](), []

    def mark():
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        marks.append((time.process_time(), peak / 2 ** (20 if sys.platform == "darwin" else 10)))

    mark()
    with nt.GradientTape() if taped else nullcontext() as tape:
        run()
    mark()
    ops = len(tape.ops) if taped else 0
    mark()
    return ops, marks[1][0] - marks[0][0], marks[2][0] - marks[1][0], marks[1][1], marks[2][1]


def main():
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for case in sys.argv[1:] or CASES:
            _, plain, _, base, _ = pool.apply(measure, (case, False))
            ops, recording, reading, recorded, read = pool.apply(measure, (case, True))
            print(
                f"{case}: {ops:,} ops; plain {plain:.2f} s, recording {recording:.2f} s, "
                f"first read {reading:.2f} s; "
                f"peak +{recorded - base:.0f} MiB, +{read - base:.0f} MiB once read",
                flush=True,
            )


if __name__ == "__main__":
    main()

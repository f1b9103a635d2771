"""Times every example's share of the gradient, beside `torch.func.vmap(grad)`: `python benchmarks/why.py`.

With `gpt2` as an argument, it asks the pretrained GPT-2 instead, which needs the transformers package.
Times are CPU times on one thread, which a busy machine disturbs far less. It fails past 5 plain steps.
"""

import statistics
import sys
import time
import warnings

import torch
import workloads
from torch.func import functional_call, grad, vmap
from torch.nn import functional as F

import nbtensor as nt

MAX_STEPS = 5


def seconds(run, prepare=tuple, repeats=5):
    times = []
    for _ in range(repeats):
        arguments = prepare()
        start = time.process_time()
        run(*arguments)
        times.append(time.process_time() - start)
    return statistics.median(times)


def measure(batch):
    """The seconds of a plain step, of `why` on a tape that nothing has read yet, and of `vmap(grad)`."""
    network = workloads.gpt()[0].network
    ids, labels = torch.randint(256, (2, batch, 64))
    parameters = {name: parameter.detach() for name, parameter in network.named_parameters()}

    def step():
        network.zero_grad()
        F.cross_entropy(network(ids).flatten(0, 1), labels.flatten()).backward()

    def record():
        with nt.GradientTape() as tape:
            step()
        return (tape,)

    def own_loss(parameters, ids, labels):
        return F.cross_entropy(functional_call(network, parameters, ids[None])[0], labels) / batch

    def by_vmap():
        grads = [g.flatten(1) for g in vmap(grad(own_loss), (None, 0, 0))(parameters, ids, labels).values()]
        dots = sum(g @ g.sum(0) for g in grads)
        return dots / dots.sum().sqrt()

    torch.testing.assert_close(record()[0].why().examples, by_vmap(), rtol=1e-3, atol=1e-6)
    return seconds(step), seconds(lambda tape: tape.why().examples, record), seconds(by_vmap)


def gpt2():
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    tokens = torch.randint(50257, (2, 128))
    step = seconds(lambda: model(tokens, labels=tokens).loss.backward(), repeats=1)
    model.zero_grad()
    with nt.GradientTape() as tape:
        model(tokens, labels=tokens).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    start = time.process_time()
    why = tape.why()
    print(f"{why!r}, with shares {why.examples.tolist()}")
    print(f"why: {time.process_time() - start:.1f} s. A plain step: {step:.1f} s.")


def main():
    print("| Batch | Plain step | `why().examples` | `vmap(grad)` |\n|---|---|---|---|")
    ratios = []
    for batch in 8, 32:
        step, *others = measure(batch)
        cells = [f"{1000 * spent:.0f} ms ({spent / step:.1f} steps)" for spent in others]
        print(f"| {batch} | {1000 * step:.0f} ms | {' | '.join(cells)} |")
        ratios.append(others[0] / step)
    sys.exit(max(ratios) > MAX_STEPS)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "There is a performance drop")  # `vmap` loops over fused attention
    torch.set_num_threads(1)
    torch.manual_seed(0)
    gpt2() if sys.argv[1:] == ["gpt2"] else main()

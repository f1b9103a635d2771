"""Notebooks in which some code runs out of the tape's sight. A line of `#` starts a new cell.

Each is given a leaf `x` and a `tape`, and leaves a tensor in `y`.
"""

PRELUDE = """
import csv, io, json, logging, pickle, queue, threading, torch
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from torch import nn
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
"""

#: Each with words of the error. A replay that reused the recorded outcome would give other numbers.
REFUSED = {
    "formatted text": (
        "as text",
        """
        with tape:
            y = x * (float(f"{x.sum():.2f}") + 1)
        """,
    ),
    "parsed repr": (
        "as text",
        """
        with tape:
            text = repr(x.detach() * 2)
            y = x + torch.tensor(eval(text[7:-1]))
        """,
    ),
    "text before the first op": (
        "x left torch as text",
        """
        with tape:
            first = float(str(x)[8:10])
            y = x * first
        """,
    ),
    "text in a pause": (
        "as text",
        """
        with tape:
            total = x.sum()
            with pause():
                text = "{:.1f}".format(total)
            y = x * float(text)
        """,
    ),
    "a gradient as text": (
        "A gradient left torch as text",
        """
        w = torch.ones((), requires_grad=True)
        with tape:
            (w * x).sum().backward()
            y = w * float(format(w.grad, ".3f"))
        """,
    ),
    "text printed into a buffer": (
        "as text",
        """
        buffer = io.StringIO()
        with tape:
            print(x.sum().detach(), file=buffer)
            y = x * float(buffer.getvalue()[7:-2])
        """,
    ),
    "a number through a file": (
        "Python number",
        """
        with tape:
            with open("scale.json", "w") as out:
                json.dump(x.sum().item() + 1, out)
            with open("scale.json") as file:
                y = x * json.load(file)
        """,
    ),
    "a pickled tensor": (
        "as bytes",
        """
        with tape:
            y = x * pickle.loads(pickle.dumps(x.detach() * 2))
        """,
    ),
    "a saved tensor": (
        "as bytes",
        """
        with tape:
            torch.save(x.detach() * 2, "h.pt")
            y = x * torch.load("h.pt")
        """,
    ),
    "a pool's result": (
        "on another thread",
        """
        with tape, ThreadPoolExecutor(1) as pool:
            h = x.detach() * 2
            y = x * pool.submit(torch.sin, h).result()
        """,
    ),
    "a pool's map over results": (
        "on another thread",
        """
        with tape, ThreadPoolExecutor(1) as pool:
            parts = [x.detach() * k for k in (1, 2)]
            y = torch.stack(list(pool.map(torch.sin, parts)))
        """,
    ),
    "a thread that fills a global": (
        "on another thread",
        """
        results = []
        def work():
            results.append(x.detach().exp())
        #
        with tape:
            thread = threading.Thread(target=work)
            thread.start()
            thread.join()
            y = x * results[0]
        """,
    ),
    "a thread that fills its argument": (
        "on another thread",
        """
        def work(tensor, found):
            found["total"] = float(tensor.sum())
        def total_of(tensor):
            out = {}
            thread = threading.Thread(target=work, args=(tensor, out))
            thread.start()
            thread.join()
            return out["total"]
        #
        with tape:
            y = x * total_of(x.detach() + 1)
        """,
    ),
    "a thread's subclass": (
        "on another thread",
        """
        class Worker(threading.Thread):
            def __init__(self, tensor):
                super().__init__()
                self.tensor = tensor
            def run(self):
                self.result = self.tensor.exp()
        #
        with tape:
            worker = Worker(x.detach())
            worker.start()
            worker.join()
            y = x * worker.result
        """,
    ),
    "a worker with queues": (
        "on another thread",
        """
        asked, answers = queue.Queue(), queue.Queue()
        threading.Thread(target=lambda: answers.put(asked.get() * 2), daemon=True).start()
        #
        with tape:
            asked.put(x.detach())
            y = x * answers.get()
        """,
    ),
    "an op between blocks": (
        "between two blocks",
        """
        with tape:
            h = x * 2
        k = h.sin()
        with tape:
            y = k * x
        """,
    ),
    "a number between blocks, in a cell of its own": (
        "between two blocks",
        """
        with tape:
            h = x * 2
        #
        k = h.sum().item()
        #
        with tape:
            y = k * x
        """,
    ),
    "a state that a loop detaches between blocks": (
        "between two blocks",
        """
        h = torch.ones(3)
        for _ in range(2):
            with tape:
                y = h = h + x
            h = h.detach() / 2
        with tape:
            y = h * 1
        """,
    ),
    "a list that is stacked between blocks": (
        "between two blocks",
        """
        parts = []
        with tape:
            for k in 1, 2:
                parts.append(x * k)
        parts = torch.stack(parts)
        with tape:
            y = parts.sum(0)
        """,
    ),
    "a gradient between blocks": (
        "A gradient may have been read between",
        """
        w = torch.ones(3, requires_grad=True)
        with tape:
            (w * x).sum().backward()
        step = w.grad / 2
        with tape:
            y = w - step
        """,
    ),
    "the caller of a function that holds the block": (
        "between two blocks",
        """
        def step(scale):
            with tape:
                out = x * scale
            return out
        #
        y = step(2)
        y = step(float(y.detach().max()))
        """,
    ),
    "a function that is called between blocks": (
        "between two blocks",
        """
        state = {}
        def measure():
            state["scale"] = h.max().item()
        #
        with tape:
            h = x * 2
        measure()
        with tape:
            y = x * state["scale"]
        """,
    ),
    "a write between blocks": (
        "between two blocks",
        """
        average = torch.zeros(3)
        with tape:
            h = x.detach() * 2
        average.add_(h)
        with tape:
            y = x * average
        """,
    ),
    "a global that a function reads": (
        "Python number",
        """
        def factor():
            return total + 1
        #
        with tape:
            total = x.sum().item()
            y = x * factor()
        """,
    ),
    "a global that a function writes": (
        "Python number",
        """
        def remember(number):
            global total
            total = number + 1
        keep = remember
        #
        with tape:
            keep(x.sum().item())
            y = x * total
        """,
    ),
    "a global that a method reads": (
        "Python number",
        """
        class Schedule:
            def factor(self):
                return seen[-1] + 1
        #
        seen, schedule = [], Schedule()
        #
        with tape:
            seen.append(x.sum().item())
            y = x * schedule.factor()
        """,
    ),
    "a dict that an object holds too": (
        "Python number",
        """
        class Scaled(nn.Module):
            def __init__(self, given):
                super().__init__()
                self.options = given
            def forward(self, x):
                return x * self.options["scale"]
        #
        config = {}
        model = Scaled(config)
        #
        with tape:
            config["scale"] = x.sum().item() + 1
            y = model(x)
        """,
    ),
    "a global that a custom function reads": (
        "Python number",
        """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * scale
        #
        with tape:
            scale = x.sum().item() + 1
            y = Scale.apply(x)
        """,
    ),
    "a global that a custom backward reads": (
        "Python number",
        """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 1
            @staticmethod
            def backward(ctx, grad):
                return grad * scale
        #
        with tape:
            loss = Scale.apply(x).sum()
            scale = loss.item() + 1
            y = torch.autograd.grad(loss, x)[0] * 1
        """,
    ),
    "a global that an overriding rule reads": (
        "Python number",
        """
        def rule(grad):
            return grad * scale
        #
        with tape, nt.override_gradient({"sin": rule}):
            scale = x.sum().item() + 1
            y = torch.autograd.grad(x.sin().sum(), x)[0] * 1
        """,
    ),
    "a global that a custom function writes": (
        "Measure on line .* leaves something",
        """
        class Measure(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                global largest
                largest = x.max().item()
                return x * 2
        #
        with tape:
            y = Measure.apply(x) / largest
        """,
    ),
    "a tensor that a custom backward keeps": (
        "Keep on line .* leaves something",
        """
        class Keep(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2
            @staticmethod
            def backward(ctx, grad):
                Keep.last = grad * 2
                return grad
        #
        with tape:
            Keep.apply(x).square().sum().backward()
            y = x * Keep.last
        """,
    ),
    "a tensor that a checkpoint leaves on its module": (
        "checkpoint on line .* leaves something",
        """
        class Block(nn.Module):
            def forward(self, x):
                self.size = x.abs().sum()
                return x * 2
        block = Block()
        #
        with tape:
            y = checkpoint(block, x, use_reentrant=True) * block.size
        """,
    ),
    "a hook on a node that is in a variable": (
        "hook from line .*clip",
        """
        def clip(sent, given):
            return sent[0].clamp(max=25), None
        def guard(tensor):
            node = tensor.grad_fn
            node.register_hook(clip)
        #
        with tape:
            h = x * 2
            guard(h)
            y = torch.autograd.grad((h * h).sum(), x)[0] * 1
        """,
    ),
    "a hook on a node that keeps a gradient": (
        "keeps its gradient",
        """
        kept = {}
        with tape:
            h = x * 2
            h.grad_fn.register_prehook(lambda grads: kept.update(h=grads[0]))
            (h * h).sum().backward()
            y = kept["h"] * 1
        """,
    ),
    "a hook on an accumulator from before the tape": (
        "may change a gradient",
        """
        w = torch.ones(3, requires_grad=True)
        node = torch.autograd.graph.get_gradient_edge(w).node
        node.register_prehook(lambda grads: (grads[0].clamp(max=4),))
        #
        with tape:
            (w * x).sum().backward()
            y = w.grad * 1
        """,
    ),
    "a hook whose name says that it only saves": (
        "hook on h may change",
        """
        def save_grad(grad):
            return grad.clamp(max=13)
        #
        with tape:
            h = x * 2
            h.register_hook(save_grad)
            y = torch.autograd.grad((h * h).sum(), x)[0] * 1
        """,
    ),
    "a hook whose helper writes in place": (
        "hook on h may change",
        """
        def limit(grad):
            grad.clamp_(max=13)
        def hook(grad):
            limit(grad)
        with tape:
            h = x * 2
            h.register_hook(hook)
            y = torch.autograd.grad((h * h).sum(), x)[0] * 1
        """,
    ),
    "a hook from another cell that writes a global": (
        "keeps its gradient",
        """
        w = torch.ones(3, requires_grad=True)
        def measure(leaf):
            global norm
            norm = leaf.grad.norm().item()
        w.register_post_accumulate_grad_hook(measure)
        #
        with tape:
            (w * x).sum().backward()
            y = w * norm
        """,
    ),
    "a collector from another cell": (
        "keeps its gradient",
        """
        w, grads = torch.ones(3, requires_grad=True), []
        w.register_hook(grads.append)
        #
        with tape:
            (w * x).sum().backward()
            y = w * grads[0]
        """,
    ),
    "a hook that fills what it was given": (
        "keeps its gradient",
        """
        def save(store, name, grad):
            store[name] = grad
        def run():
            grads, h = {}, x * 2
            h.register_hook(partial(save, grads, "h"))
            (h * h).sum().backward()
            return grads["h"] * 1
        with tape:
            y = run()
        """,
    ),
    "a module's hook that keeps a gradient": (
        "keeps its gradient",
        """
        class Cam:
            def __init__(self, layer):
                layer.register_full_backward_hook(self.save)
            def save(self, module, sent, given):
                self.gradient = given[0]
        layer = nn.Tanh()
        cam = Cam(layer)
        #
        with tape:
            layer(x / 9).square().sum().backward()
            y = cam.gradient * 1
        """,
    ),
}

TRAINING = """
model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
#
"""

HEALTHY = {
    "a loop that prints, logs and saves": """
        class Meter:
            def __init__(self):
                self.lines = []
            def note(self, step, loss):
                self.lines.append(f"{step}: {loss:.3f}")
        def report(step, loss):
            logging.getLogger("run").error("step %d: %s", step, loss)
        meter, rows = Meter(), io.StringIO()
        #
        with tape, open("log.txt", "w") as log:
            for step in range(3):
                optimizer.zero_grad()
                y = loss = model(x).square().sum()
                loss.backward()
                optimizer.step()
                print(step, loss, model[0].weight.grad, model, x)
                log.write(f"{loss}\\n")
                csv.writer(rows).writerow([step, str(loss)])
                meter.note(step, loss)
                report(step, loss)
                torch.save(model.state_dict(), f"step{step}.pt")
                torch.save(model[0].weight, "weight.pt")
        """,
    "a loop that enters the tape at each step": """
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        batches = [(torch.randn(2, 3), torch.randn(2, 1)) for _ in range(3)]
        losses, best, correct = [], 1e9, 0
        for data, target in batches:
            data, target = data.view(-1, 3), target.to("cpu")
            noise = torch.zeros(x.size(0)) + torch.zeros_like(x)
            model.train()
            with tape:
                optimizer.zero_grad()
                y = loss = (model(data * x + noise) - target).square().mean()
                loss.backward()
                optimizer.step()
            scheduler.step()
            losses.append(loss.item())
            print(f"{loss:.3f}", model[0].weight.grad.norm())
            model.eval()
            with torch.no_grad():
                correct += (model(data) > 0).sum().item()
            if loss.item() < best:
                best = loss.item()
                torch.save(model.state_dict(), "best.pt")
            if loss.item() < 1e-9:
                break
        """,
    "blocks in cells that pass tensors on": """
        target = x.detach() * 0 + 1
        with tape:
            h = model(x)
        #
        print(h.mean(), h.shape)
        pair, extra = (h, x), torch.randn(1)
        #
        with tape:
            y = pair[0] * extra + target
        #
        x2 = y.detach() * 2
        """,
    "a step function that holds the block": """
        def step(batch):
            with tape:
                optimizer.zero_grad()
                loss = model(batch * x).sum()
                loss.backward()
                optimizer.step()
            return loss
        #
        data, history = torch.randn(4, 3), []
        for start in 0, 2:
            y = step(data[start : start + 2])
            history.append(float(y.detach()))
        """,
    "a loop that loads its batches and saves its model": """
        torch.save(torch.randn(2, 3), "batch.pt")
        with tape:
            for _ in range(2):
                y = model(torch.load("batch.pt") * x)
                torch.save(y.detach(), "last.pt")
        """,
    "threads that load and log": """
        def load(index):
            return torch.full((3,), index + 1.0)
        lines = queue.Queue()
        #
        with tape, ThreadPoolExecutor(1) as pool:
            for index in range(2):
                batch = pool.submit(load, index).result()
                y = model(batch * x)
                pool.submit(print, y)
                lines.put(y.detach())
                writer = threading.Thread(target=torch.save, args=(y, "y.pt"))
                writer.start()
                writer.join()
        """,
    "custom functions that keep things for their backward, count and log": """
        norms, calls = [], 0
        def clip(tensor):
            tensor.clamp_(-9, 9)
            return tensor
        class Reverse(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, alpha):
                global calls
                calls += 1
                ctx.alpha, ctx.largest = alpha, x.abs().max().item()
                ctx.save_for_backward(x)
                return clip(x / ctx.largest)
            @staticmethod
            def backward(ctx, grad):
                norms.append(grad.norm().item())
                Reverse.last = grad
                sent = grad.clone()
                sent[ctx.saved_tensors[0] < 0] = ctx.largest
                return -ctx.alpha * sent, None
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.alpha = 0.5
            def forward(self, x):
                return Reverse.apply(x * self.alpha, self.alpha)
        net = Net()
        #
        with tape:
            for _ in range(2):
                y = torch.autograd.grad(model(clip(net(x) * 1)).sum(), x)[0] * 1
        """,
    "a block that runs both in a checkpoint and outside": """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = nn.Linear(3, 3)
            def forward(self, x):
                x = self.linear(x) * 2
                x += 1
                return x.tanh()
        first, second = Block(), Block()
        #
        with tape:
            second(checkpoint(first, x, use_reentrant=True)).sum().backward()
            y = x.grad * 1
        """,
    "hooks from another cell that only look": """
        grads, norms = {}, []
        def save(name):
            def hook(grad):
                grads[name] = grad
            return hook
        def measure(module, sent, given):
            module.norm = given[0].norm()
            norms.append(module.norm)
        model[2].register_full_backward_hook(measure)
        for name, parameter in model.named_parameters():
            parameter.register_hook(save(name))
            parameter.register_post_accumulate_grad_hook(lambda leaf: print(leaf.grad))
        #
        with tape:
            for _ in range(2):
                h = x * 2
                h.register_hook(save("h"))
                h.grad_fn.register_hook(lambda sent, given: norms.append(sent))
                model(h).square().sum().backward()
                optimizer.step()
            y = model(x)
        print(grads["h"], norms)
        """,
}

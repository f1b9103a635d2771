"""Programs that take something off the tape. Each gets `x` and a `pause`, and returns a tensor."""

import math
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

#: Each with words of the error. A replay that reused the recorded outcome would give other numbers.
REFUSED = {}
HARMLESS = {}


def refused(words):
    return lambda function: REFUSED.setdefault(function.__name__, (function, words))[0]


def harmless(function):
    return HARMLESS.setdefault(function.__name__, function)


def number_of(tensor):
    return float(tensor.detach().sum())


def remember(history, loss):
    history.append(loss.item())


class Meter:
    def __init__(self):
        self.total = 0

    def update(self, number):
        self.total += number

    @property
    def average(self):
        return self.total / 2


class Scaled(nn.Module):
    def forward(self, x, factor):
        return x * factor


@refused("Python number")
def a_number_as_an_argument(x, pause):
    return x / x.sum().item()


@refused("Python number")
def a_number_through_arithmetic(x, pause):
    total = x.sum().item()
    factor = math.tanh(total / 9) + 1
    return x * factor


@refused("Python number")
def a_number_in_the_next_turn(x, pause):
    factor = 1
    for _ in range(2):
        y = x * factor
        factor = y.sum().item() + 1
    return y


@refused("Python number")
def a_number_from_a_function(x, pause):
    return x * (number_of(x) + 1)


@refused("Python number")
def a_number_into_a_module(x, pause):
    return Scaled()(x, factor=x.max().item() + 1)


@refused("Python number")
def a_number_through_a_list_that_a_function_fills(x, pause):
    history = []
    alias = history
    remember(history, x.sum())
    return x + torch.tensor(alias)


@refused("Python number")
def a_number_through_an_object(x, pause):
    meter = Meter()
    meter.update(x.sum().item())
    return x * meter.average


@refused("Python number")
def a_number_through_a_closure(x, pause):
    factor = 1

    def measure():
        nonlocal factor
        factor = x.sum().item() + 1

    measure()
    return x * factor


@refused("Python number")
def a_number_as_a_modules_setting(x, pause):
    layer = nn.LeakyReLU()
    layer.negative_slope = x.sum().item() + 1
    return layer(-x)


@refused("Python number")
def a_number_as_a_learning_rate(x, pause):
    w = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([w], 0.1)
    w.sum().backward()
    for group in optimizer.param_groups:
        group["lr"] = x.sum().item() + 1
    optimizer.step()
    return w * 1


@refused("Python number")
def a_number_given_to_a_scheduler(x, pause):
    w = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([w], 0.1)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    w.sum().backward()
    for loss in x[0].detach(), x[1].detach():
        scheduler.step(loss)
    optimizer.step()
    return w * 1


@refused("Python number")
def a_number_that_picks_a_tensor(x, pause):
    choices = [x.sin(), x.cos(), x.exp()]
    return choices[int(x.argmax())].sum()


@refused("Python number")
def a_number_that_counts_turns(x, pause):
    y = x
    for _ in range(int(x[0])):
        y = y.sin()
    return y


@refused("Python number")
def a_number_that_skips_an_op(x, pause):
    y, first = x.sin(), x[0].item()
    if first > 3:
        y = y.cos()
    return y


@refused("Python number")
def a_number_that_ends_a_loop(x, pause):
    y = x
    for _ in range(3):
        y = y * 2
        if y[0].item() > 9:
            break
    return y


@refused("A gradient")
def a_gradient_as_a_number(x, pause):
    w = torch.ones((), requires_grad=True)
    (w * x).sum().backward()
    return w - 0.5 * w.grad.item()


@refused("as a list")
def a_list_as_a_new_tensor(x, pause):
    return torch.tensor([2 * number for number in x.tolist()]) + x


@refused("as an array")
def an_array_as_a_new_tensor(x, pause):
    return torch.from_numpy(np.square(x.detach().numpy())) + x


@refused("as an array")
def an_array_that_shows_a_later_write(x, pause):
    store = torch.zeros(3)
    array = store.numpy()
    store += x.detach()
    return x * float(array.sum())


@refused("out of the tape's sight")
def a_write_by_numpy(x, pause):
    h = x.detach() * 2
    array = h.numpy()
    array += 1
    return h * x


@refused("as an array")
def a_write_by_numpy_that_did_nothing(x, pause):
    h = x.detach() * 2
    array = h.numpy()
    array[array > 7] = 0
    return h * x


@refused("stop_recording")
def a_result_of_a_pause(x, pause):
    with pause():
        scale = x.exp()
        scale = scale.floor()
    return x * scale


@refused("stop_recording")
def a_write_in_a_pause(x, pause):
    store = torch.ones(3)
    h = x * store
    with pause():
        store.copy_(h)
    return h * store


@refused("stop_recording")
def a_write_in_a_pause_that_did_nothing(x, pause):
    h = x * 2
    with pause():
        h.clamp_(max=7)
    return h * x


@refused("stop_recording")
def a_step_in_a_pause(x, pause):
    w = torch.ones(3, requires_grad=True)
    (w * x).sum().backward()
    with pause():
        torch.optim.SGD([w], 0.1).step()
    return w * 1


@refused("stop_recording")
def a_write_in_a_pause_before_the_first_use(x, pause):
    store = torch.from_numpy(np.ones(3, np.float32))

    def update():
        store.add_(x)

    with pause():
        update()
    return x * store


@refused("Python number")
def a_write_by_numpy_before_the_first_use(x, pause):
    array = np.ones(3, np.float32)
    shared = torch.from_numpy(array)
    array[0] = x.sum().item() + 1
    return x * shared


@refused("Python number")
def a_number_as_a_default(x, pause):
    number = x.sum().item() + 1
    return (lambda factor=number: x * factor)()


@refused("hook from line")
def a_hook_on_a_node_that_would_change_a_gradient(x, pause):
    h = x * 2
    h.grad_fn.register_prehook(lambda grads: (grads[0].clamp(max=13),))
    return torch.autograd.grad((h * h).sum(), x)[0] * 1


@refused("hook from line")
def a_hook_after_accumulation(x, pause):
    def double(leaf):
        leaf.grad.mul_(2)

    w = torch.ones(3, requires_grad=True)
    w.register_post_accumulate_grad_hook(double)
    (w * x).sum().backward()
    return w.grad * 1


@refused("now has shape")
def a_length(x, pause):
    picked = x[x > 1.5]
    return picked.sum() / (len(picked) + 1)


@refused("now has shape")
def a_shape_through_a_variable(x, pause):
    picked = x[x > 1.5].sin()
    (count,) = picked.shape
    return torch.ones(count).sum()


@refused("hook on h")
def a_hook_that_changed_a_gradient(x, pause):
    h = x * 2
    h.register_hook(lambda grad: grad * 2)
    return torch.autograd.grad((h * h).sum(), x)[0] * 1


@refused("hook on h")
def a_hook_that_would_change_a_gradient(x, pause):
    h = x * 2
    h.register_hook(lambda grad: grad.clamp(max=13))
    return torch.autograd.grad((h * h).sum(), x)[0] * 1


@refused("gradient of x")
def a_hook_on_a_node(x, pause):
    h = x * 2
    h.grad_fn.register_hook(lambda grads, _: (grads[0] * 2, None))
    return torch.autograd.grad((h * h).sum(), x)[0] * 1


@refused("hook on h keeps")
def a_hook_whose_gradient_is_used(x, pause):
    h, kept = x * 2, []
    h.register_hook(kept.append)
    (h * h).sum().backward()
    return kept[0] * h


@harmless
def a_training_loop_that_logs(x, pause):
    model, meter, history, log = nn.Linear(3, 1), Meter(), [], SimpleNamespace(best=math.inf)
    optimizer, running, state = torch.optim.Adam(model.parameters(), 0.1), 0.0, {"scale": 2}

    def step():
        optimizer.zero_grad()
        loss = model(x * state["scale"]).square().sum()
        loss.backward()
        optimizer.step()
        return loss, loss.item()

    for turn in range(3):
        loss, number = step()
        last = loss * 0.5
        running += number * x.size(0)
        meter.update(float(loss.detach()))
        remember(history, loss)
        state["loss"], state["norm"] = number, model.weight.grad.norm().item()
        print(turn, f"{running / len(history):.3f}", model.weight.detach().numpy(), model.bias.grad.tolist())
        if number < log.best:
            log.best = number
            print("better", np.mean(history))
        loss = loss.item()
    return last


@harmless
def a_name_that_is_a_tensor_and_then_a_number(x, pause):
    for turn in range(2):
        loss = (x * turn).sum()
        last = loss * 2
        loss = loss.item()
    return last


@harmless
def a_condition_that_keeps_its_answer(x, pause):
    y = x
    for _ in range(3):
        y = y * 2
        if math.isnan(y[0].item()):
            break
        if abs(y[0].item()) < 1e-3:
            break
    return y


@harmless
def a_number_whose_source_is_the_same(x, pause):
    return x * x.new_ones(3).sum().item() * int(x.min() > 0)


@harmless
def a_number_that_comes_back_before_it_leaves(x, pause):
    factor = 2
    y = x * factor
    factor = y.sum().item()
    return y * y


@harmless
def a_pause_that_only_measures(x, pause):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh())
    for _ in range(2):
        y = model(x)
        with pause():
            score = model(x).mean()
            print(score.item())
    return y


@harmless
def a_pause_that_reads_something_else(x, pause):
    other = torch.arange(3.0)
    with pause():
        scale = other.exp()
    return x * scale


@harmless
def a_write_by_numpy_to_something_else(x, pause):
    array, losses = np.ones(3, np.float32), []
    shared = torch.from_numpy(array)
    h = x * shared
    losses.append(h.sum().item())
    array += 4
    return h * shared


@harmless
def a_size_that_is_only_printed_or_is_anothers(x, pause):
    doubled = x * 2
    picked = x[x > 1.5]
    print(len(picked))
    return picked.mean() / len(doubled)


@harmless
def hooks_that_only_look(x, pause):
    h, kept, norms = x * 2, [], {}

    def measure(grad):
        norms["h"] = grad.norm().item()

    h.register_hook(kept.append)
    h.register_hook(measure)
    h.register_hook(lambda grad: print(grad))
    return torch.autograd.grad((h * h).sum(), x)[0] * 1

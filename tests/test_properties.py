"""Seeded random programs, run on a tape and in plain torch."""

import random
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from torch.autograd.graph import get_gradient_edge

import nbtensor as nt

PROGRAMS_PER_TEST = 25
LEAF_SHAPES = [(3, 3), (3,), (3, 1), ()]
# Each makes exactly one op, and keeps small whole numbers whole.
ARITHMETIC = ["a + b", "a - b", "a * b", "a @ b", "-a", "a * 2", "a.sum(0)", "a.clone()", "a.relu()"]
ARITHMETIC += ["torch.stack([a, b])", "torch.maximum(a, b)", "a[[0, 0, 1]]"]
VIEWS = ["a[0]", "a[1:]", "a[..., :2]", "a.t()", "a.view(-1)", "a.unsqueeze(0)", "a.diagonal()", "a[::2]"]
WRITES = ["a.add_(b)", "a.mul_(2)", "a.sub_(1)", "a.copy_(b)", "a.zero_()", "a.neg_()", "a.mul_(b)"]
WRITES += ["a.__setitem__(0, b)", "a.__setitem__(slice(1, None), 3)"]
ROUNDING = ["a.sin()", "a.tanh()", "a / 3", "a * torch.rand_like(a)", "a.softmax(-1)", "a.div_(7)"]
DIALECTS = {
    "arithmetic": (ARITHMETIC, 0),
    "views": (ARITHMETIC + VIEWS, 0),
    "writes": (ARITHMETIC + WRITES, 0),
    "writes through views": (ARITHMETIC + VIEWS + WRITES, 0),
    "detach": (ARITHMETIC + VIEWS + WRITES + ["a.detach()"] * 3, 0),
    "no_grad": (ARITHMETIC + VIEWS + WRITES + ["a.detach()"], 0.15),
}


@dataclass(frozen=True)
class Statement:
    code: str
    a: int
    b: int
    grad_enabled: bool

    def operands(self, pool):
        names = compile(self.code, "<statement>", "eval").co_names
        return [pool[self.a], pool[self.b]] if "b" in names else [pool[self.a]]

    def run(self, pool):
        """Returns the tensor that the statement made or wrote to."""
        with nullcontext() if self.grad_enabled else torch.no_grad():
            result = eval(self.code, {"torch": torch, "a": pool[self.a], "b": pool[self.b]})
        if result is None or result is pool[self.a]:
            return pool[self.a]
        pool.append(result)
        return result


def leaves(seed, whole=True):
    torch.manual_seed(seed)
    numbers = [torch.randint(-3, 4, shape).double() if whole else torch.randn(shape) for shape in LEAF_SHAPES]
    return [tensor.requires_grad_() for tensor in numbers]


def loss_of(pool):
    return sum((tensor * (1 + index % 3)).sum() for index, tensor in enumerate(pool) if index % 4 != 1)


def run(program, pool):
    for statement in program:
        statement.run(pool)
    return loss_of(pool)


def generate(seed, vocabulary, no_grad_share, length=14):
    """A program that plain torch can run and differentiate."""
    rng, program, size = random.Random(seed), [], len(LEAF_SHAPES)
    while len(program) < length:
        a, b = max(rng.randrange(size), rng.randrange(size)), rng.randrange(size)
        statement = Statement(rng.choice(vocabulary), a, b, rng.random() >= no_grad_share)
        pool = leaves(seed)
        try:
            run([*program, statement], pool).backward()
        except (RuntimeError, IndexError):
            continue
        program.append(statement)
        size = len(pool)
    return program


@dataclass
class Snapshot:
    data: torch.Tensor
    edge: object
    grad: torch.Tensor | None = None


def oracle(seed, program):
    """For each statement, the numbers and gradient of its operands and then of its result."""

    def snapshot(tensor):
        differentiable = tensor.grad_fn is not None
        return Snapshot(tensor.detach().clone(), get_gradient_edge(tensor) if differentiable else None)

    pool, rows = leaves(seed), []
    for statement in program:
        rows.append([*map(snapshot, statement.operands(pool)), snapshot(statement.run(pool))])
    wanted = [shot for row in rows for shot in row if shot.edge]
    grads = torch.autograd.grad(loss_of(pool), [shot.edge for shot in wanted], allow_unused=True)
    for shot, grad in zip(wanted, grads, strict=True):
        shot.grad = grad
    return rows


def listing(seed, program):
    return "\n".join([f"seed {seed}", *map(str, program)])


def programs(vocabulary, no_grad_share):
    for seed in range(PROGRAMS_PER_TEST):
        yield seed, generate(seed, vocabulary, no_grad_share)


@pytest.fixture(scope="module", params=DIALECTS)
def taped(request):
    """Each program, with its tape and what the oracle says of it."""
    runs = []
    for seed, program in programs(*DIALECTS[request.param]):
        pool = leaves(seed)
        with nt.GradientTape() as tape:
            run(program, pool).backward()
        runs.append((listing(seed, program), program, tape, oracle(seed, program)))
    return runs


def pairs(program, tape, rows):
    for statement, op, (*operands, result) in zip(program, tape.ops, rows, strict=False):
        yield from ((statement, op, *pair) for pair in zip(op.inputs, operands, strict=False))
        yield statement, op, op.outputs[0], result


def test_each_value_is_what_plain_torch_held_at_that_step(taped, same):
    for text, program, tape, rows in taped:
        for _, op, value, expected in pairs(program, tape, rows):
            same(value.data, expected.data, f"{text}\n{value} of {op}")


def test_each_intermediate_gradient_is_what_autograd_gives_for_it(taped, same):
    for text, program, tape, rows in taped:
        # A write that autograd does not see leaves two values with one gradient between them.
        if any(s.code in WRITES and not op.differentiable for s, op in zip(program, tape.ops, strict=False)):
            continue
        for _, op, value, expected in pairs(program, tape, rows):
            if expected.edge:
                same(value.grad, expected.grad, f"{text}\nthe gradient of {value} of {op}")


def test_contributions_add_up_to_each_gradient(taped, audit):
    for text, _, tape, _ in taped:
        try:
            audit(tape)
        except AssertionError as error:
            error.add_note(text)
            raise


@pytest.mark.parametrize("read_as_it_runs", [False, True])
def test_a_tape_changes_no_bit_of_a_program_that_rounds(read_as_it_runs, same):
    for seed, program in programs(ARITHMETIC + VIEWS + WRITES + ROUNDING * 2 + ["a.detach()"], 0.1):
        plain = leaves(seed, whole=False)
        run(program, plain).backward()
        random_state = torch.get_rng_state()

        pool = leaves(seed, whole=False)
        with nt.GradientTape() as tape:
            for statement in program:
                result = statement.run(pool)
                if read_as_it_runs:
                    assert tape[result].shape == result.shape
            loss_of(pool).backward()

        text = listing(seed, program)
        same(torch.get_rng_state(), random_state, text)
        for tensor, expected in zip(pool, plain, strict=True):
            same(tensor, expected, text)
            assert (tensor._version, tensor.stride()) == (expected._version, expected.stride()), text
        for leaf, expected in zip(pool[: len(LEAF_SHAPES)], plain, strict=False):
            same(leaf.grad, expected.grad, text)
            assert leaf.grad is None or leaf.grad.stride() == expected.grad.stride(), text

"""Which calls are ops, and what an op says about its call."""

import pytest
import torch
import torch.nn.functional as F

import nbtensor as nt


def names(tape):
    return [op.name for op in tape.ops]


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("mul", [lambda x: x * x, lambda x: torch.mul(x, x), lambda x: x.mul(x), lambda x: 2 * x]),
        ("add", [lambda x: x + 1, lambda x: 1 + x, lambda x: torch.add(x, x, alpha=2)]),
        ("sub", [lambda x: x - 1, lambda x: 1 - x]),
        ("div", [lambda x: x / 2, lambda x: 2 / x, lambda x: torch.div(x, x)]),
        ("pow", [lambda x: x**2, lambda x: 2**x, lambda x: x.pow(x)]),
        ("matmul", [lambda x: x @ x, lambda x: torch.matmul(x, x)]),
        ("neg", [lambda x: -x, torch.neg]),
        ("abs", [abs, torch.abs]),
        ("remainder", [lambda x: x % 2, lambda x: 2 % x]),
        ("floor_divide", [lambda x: x // 2, lambda x: 2 // x]),
        ("gt", [lambda x: x > 0, lambda x: x.gt(0)]),
        ("eq", [lambda x: x == 0, lambda x: torch.eq(x, x)]),
        ("relu", [F.relu, torch.relu, torch.nn.ReLU(), torch.ops.aten.relu, torch.ops.aten.relu.default]),
        ("linear", [lambda x: F.linear(x, x)]),
        ("getitem", [lambda x: x[0], lambda x: x[:, [1, 0]]]),
        ("T", [lambda x: x.T]),
        ("mT", [lambda x: x.mT]),
    ],
)
def test_every_spelling_of_an_op_has_one_name(name, calls):
    x = torch.rand(2, 2, requires_grad=True)
    with nt.GradientTape() as tape:
        for call in calls:
            call(x)
    assert names(tape) == [name] * len(calls)


def test_questions_about_a_tensor_are_not_ops():
    x = torch.ones(2, 3, requires_grad=True)
    with nt.GradientTape() as tape:
        answers = x.shape, x.size(0), x.dim(), len(x), x.dtype, x.device, x.numel(), x.stride(), x.is_leaf
        more = x.grad, x.grad_fn, x.is_contiguous(), torch.is_tensor(x), repr(x), f"{x}", hash(x), x.ndim
    assert (answers[0], more[0]) == ((2, 3), None)
    assert tape.ops == []


def test_a_call_that_returns_its_input_unchanged_is_no_op(same):
    x = torch.ones(2, requires_grad=True)
    with nt.GradientTape() as tape:
        y = F.dropout(x.contiguous().float().to("cpu"), training=False)
        y.sum().backward()
    assert names(tape) == ["sum"]
    same(tape[y].grad, [1.0, 1.0])


def test_making_a_tensor_is_an_op_without_inputs():
    with nt.GradientTape() as tape:
        torch.zeros(2), torch.tensor([1.0]), torch.arange(3), torch.randn(2)
    assert names(tape) == ["zeros", "tensor", "arange", "randn"]
    assert all(op.inputs == [] and len(op.outputs) == 1 for op in tape.ops)


def test_arguments_are_kept_in_the_order_written():
    x = torch.ones(2, 2)
    with nt.GradientTape() as tape:
        1 - x, torch.cat([x, x], dim=1), torch.add(input=x, other=x)
    value = tape[x]
    sub, cat, add = tape.ops
    assert sub.args == (1, value)
    assert (cat.args, cat.kwargs, cat.inputs) == (([value, value],), {"dim": 1}, [value, value])
    assert add.inputs == [value, value]
    assert cat.function == "torch.cat"


def test_an_argument_that_changes_later_is_kept_as_it_was():
    x, order, parts = torch.ones(2, 3), [1, 0], [torch.ones(1)]
    with nt.GradientTape() as tape:
        x.permute(order), torch.cat(parts)
        order.reverse()
        parts.append(x)
    assert tape.ops[0].args[1] == [1, 0]
    assert len(tape.ops[1].args[0]) == 1


def test_an_op_knows_which_inputs_can_get_a_gradient():
    x, constant = torch.ones(2, requires_grad=True), torch.ones(2)
    with nt.GradientTape() as tape:
        constant * x, x.detach(), x > 0, torch.zeros_like(x)
        with torch.no_grad():
            x * x
    assert [set(op.differentiable) for op in tape.ops] == [{1}, set(), set(), set(), set()]
    assert [op.grad_enabled for op in tape.ops] == [True, True, True, True, False]


def test_an_op_lists_what_it_saved_for_backward():
    x, w = torch.ones(2, 3, requires_grad=True), torch.ones(3)
    with nt.GradientTape() as tape:
        y = x * w
        z = y.exp()
        z + 1
    mul, exp, add = tape.ops
    assert [saved.value for saved in mul.saved] == [tape[w]]
    assert [(saved.value, saved.shape, saved.nbytes) for saved in exp.saved] == [(tape[z], (2, 3), 24)]
    assert add.saved == ()


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        torch.bernoulli,
        F.dropout,
        F.gumbel_softmax,
        lambda x: F.rrelu(x - 1, training=True),
        lambda x: F.alpha_dropout(x, training=True),
        lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
        lambda x: torch.nn.init.uniform_(x),
        lambda x: torch.nn.init.trunc_normal_(x),
        lambda x: torch.multinomial(x[0], 2),
        lambda x: torch.randperm(9),
    ],
)
def test_a_random_op_keeps_the_state_that_its_generator_had(draw, same):
    x = torch.rand(2, 4, 4)
    before = torch.get_rng_state()
    with nt.GradientTape() as tape:
        draw(x)
    same(next(op.random_state for op in tape.ops if op.random_state is not None), before)


def test_a_random_op_keeps_the_state_of_a_generator_that_it_was_given(same):
    generator = torch.Generator().manual_seed(3)
    before = generator.get_state()
    with nt.GradientTape() as tape:
        torch.randn(3, generator=generator) * 2
    same(tape.ops[0].random_state, before)
    assert tape.ops[1].random_state is None


def test_only_the_branch_that_ran_is_recorded(agrees, device):
    def program():
        x = torch.tensor(1.5, requires_grad=True)
        loss = x
        while loss < 10:
            loss = loss * x if loss.item() > 2 else loss + x
        return locals()

    assert [name for name in names(agrees(program)) if name != "lt"] == ["tensor", "add", *["mul"] * 3]


@pytest.mark.parametrize(
    "outputs",
    [
        lambda x: x.chunk(2),
        lambda x: x.split([1, 3]),
        lambda x: x.unbind(),
        lambda x: tuple(x),
        lambda x: x.max(dim=1),
        lambda x: x.sort(),
        lambda x: torch.var_mean(x, dim=0),
        lambda x: torch.linalg.qr(x),
        lambda x: torch.broadcast_tensors(x, x[0]),
        lambda x: torch.meshgrid(x[0], x[1], indexing="ij"),
        lambda x: torch._foreach_mul([x, x], 2),
    ],
)
def test_each_of_several_outputs_has_its_own_gradient(outputs, agrees, device):
    def program():
        x = torch.randn(4, 3, requires_grad=True)
        first, second, *_ = outputs(x)
        loss = (first * 2).sum() + (second * 3).sum()
        return locals()

    agrees(program)


def test_an_output_that_nothing_used_has_no_gradient():
    x = torch.ones(4, requires_grad=True)
    with nt.GradientTape() as tape:
        used, unused = x.chunk(2)
        used.sum().backward()
    assert tape.ops[0].outputs == [tape[used], tape[unused]]
    assert tape[unused].grad is None


def test_no_grad_and_detach_are_recorded_but_carry_no_gradient(agrees, device):
    def program():
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        with torch.no_grad():
            frozen = x * 3
            with torch.enable_grad():
                thawed = x * 4
        cut = x.detach()
        loss = (frozen * cut * thawed).sum()
        return locals()

    tape = agrees(program)
    assert tape["frozen"].op.inputs == tape["cut"].op.inputs == [tape["x"]]
    assert [part.op for part in tape["x"].contributions] == [tape["thawed"].op]


def test_a_detached_tensor_can_start_a_graph_of_its_own(agrees, device):
    def program():
        x = torch.tensor([1.0, 2.0], requires_grad=True)
        fresh = (x * 2).detach().requires_grad_()
        wrapped = torch.nn.Parameter(x * 3)
        flagged = torch.ones(2)
        flagged.requires_grad = True
        loss = (fresh * wrapped * flagged).sum()
        return locals()

    agrees(program)


def test_inference_mode_is_recorded_with_its_writes(device, same):
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    with nt.GradientTape() as tape, torch.inference_mode():
        y = x * 2
        head = y[:1]
        y += 1
        head.zero_()
        z = y * 10
    assert names(tape) == ["mul", "getitem", "add_", "zero_", "mul"]
    same(tape.ops[0].outputs[0].data, [2.0, 4.0])
    same(tape.ops[3].inputs[0].data, [3.0])
    same(tape[z].op.inputs[0].data, [0.0, 5.0])
    assert tape[z].op.inputs[0].op is tape.ops[3]


def test_tensors_that_die_at_once_are_not_mistaken_for_each_other():
    with nt.GradientTape() as tape:
        for number in range(200):
            torch.tensor(number) + 1
    assert [op.inputs[0].data.item() for op in tape.ops[1::2]] == list(range(200))
    assert all(value.previous is None for value in tape.values)


def test_a_tensor_used_as_an_index_or_a_bound_is_an_input():
    x, index, stop = torch.arange(4.0), torch.tensor([0, 2]), torch.tensor(2)
    with nt.GradientTape() as tape:
        x[index], x[:stop]
    assert [op.inputs for op in tape.ops] == [[tape[x], tape[index]], [tape[x], tape[stop]]]


def test_a_named_tuple_of_tensors_can_be_an_argument(agrees, device):
    def program():
        rnn, x = torch.nn.GRU(2, 3), torch.randn(4, 2, 2, requires_grad=True)
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, [4, 2])
        padded = torch.nn.utils.rnn.pad_packed_sequence(rnn(packed)[0])[0]
        weight = rnn.weight_hh_l0
        loss = padded.sum()
        return locals()

    agrees(program)

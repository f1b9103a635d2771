"""Modules: their paths, their parameters' names, and the groups that their calls make."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

import nbtensor as nt


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Linear(2, 2)
        self.register_buffer("scale", torch.ones(2))

    def forward(self, x):
        return x + self.mlp(x) * self.scale


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def encode(self, x):
        return self.blocks[0](x)


@pytest.fixture
def x():
    return torch.randn(3, 2)


def paths(tape):
    return [op.module for op in tape.ops]


def test_an_op_has_the_path_of_its_innermost_module(x):
    model = Net()
    with nt.GradientTape() as tape:
        model(x).sum()
    inner = [f"model.blocks.{index}{rest}" for index in (0, 1) for rest in (".mlp", "", "")]
    assert paths(tape) == [*inner, ""]


def test_parameters_and_buffers_go_by_their_paths(x):
    model = Net()
    with nt.GradientTape() as tape:
        model(x)
    for kind, named in ("parameter", model.named_parameters()), ("buffer", model.named_buffers()):
        for path, tensor in named:
            assert (tape[tensor].name, tape[tensor].kind) == (f"model.{path}", kind)


def test_the_root_goes_by_the_users_expression_or_else_its_class(x):
    nets, model = {"actor": nn.Tanh()}, Net()
    with nt.GradientTape() as tape:
        nets["actor"](x)
        nn.Tanh()(x)
        model.blocks[1].mlp(x)
    assert [path.replace('"', "'") for path in paths(tape)] == ["nets['actor']", "Tanh", "model.blocks.1.mlp"]


@pytest.mark.parametrize("method", ["forward", "encode"])
def test_a_method_other_than_a_call_still_gives_paths_from_the_root(method, x):
    model = Net()
    with nt.GradientTape() as tape:
        model.forward(x) if method == "forward" else model.encode(x)
    assert paths(tape)[0] == "model.blocks.0.mlp"


def test_a_decorated_method_gives_paths_from_the_users_variable(x):
    def decorated(method):
        return lambda *args, **kwargs: method(*args, **kwargs)

    class Generator(Net):
        @decorated
        def generate(self, x):
            return self(x)

    model = Generator()
    with nt.GradientTape() as tape:
        model.generate(x)
    assert paths(tape)[0] == "model.blocks.0.mlp"


def test_a_parameter_that_is_used_before_its_model_is_called_goes_by_its_path(x):
    model = Net()
    with nt.GradientTape() as tape:
        sum(p.sum() for p in model.parameters()) + model(x)
    assert tape[model.blocks[1].mlp.bias].name == "model.blocks.1.mlp.bias"


def test_a_model_that_is_built_inside_the_block_has_its_paths(agrees, device):
    def program():
        model = Net()
        weight = model.blocks[0].mlp.weight
        loss = model(torch.ones(2)).sum()
        return locals()

    value = agrees(program)["model.blocks.0.mlp.weight"]
    assert (value.name, value.kind) == ("model.blocks.0.mlp.weight", "parameter")


def test_two_layers_that_a_loop_calls_by_one_variable_are_told_apart(x):
    layers = [nn.Linear(2, 2), nn.Linear(2, 2)]
    with nt.GradientTape() as tape:
        for layer in layers:
            x = layer(x)
    assert len(set(paths(tape))) == 2
    assert len({tape[layer.weight].name for layer in layers}) == 2


def test_each_call_of_a_module_is_a_group_inside_its_callers(x):
    model = Block()
    with nt.GradientTape() as tape:
        model(model(x))
    first, second = (op.group for op in tape.ops if op.name == "linear")
    assert (first.kind, first.name, first.type) == ("module", "model.mlp", "Linear")
    assert (first.parent.name, first.parent.parent) == ("model", None)
    assert first is not second
    assert first.parent is not second.parent


def test_a_tied_weight_is_one_value_with_a_contribution_from_each_layer(x):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    with nt.GradientTape() as tape:
        model(x).sum().backward()
    assert [part.op.module for part in tape["model.0.weight"].contributions] == ["model.1", "model.0"]


def test_an_exception_that_is_caught_leaves_the_module(x):
    model = Net()
    with nt.GradientTape() as tape:
        with pytest.raises(RuntimeError):
            model(torch.ones(5))
        y = x * 2
    assert (tape[y].op.module, tape[y].op.group) == ("", None)


def test_lazy_modules_initialise_as_without_a_tape(agrees, device):
    def program():
        model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
        loss = model(torch.randn(4, 2)).pow(3).sum()
        weight, mean = model[0].weight, model[1].running_mean
        return locals()

    assert agrees(program)["model.0.weight"].shape == (3, 2)


def test_a_lazy_module_from_outside_is_initialised_inside(x, same, audit):
    model = nn.LazyLinear(3)
    with nt.GradientTape() as tape:
        model(x).sum().backward()
    same(tape["model.weight"].data, model.weight)
    same(tape["model.weight"].grad, model.weight.grad)
    audit(tape)


@pytest.mark.parametrize(
    "wrap",
    [nn.utils.parametrizations.weight_norm, nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm],
)
def test_a_parametrised_weight_leads_back_to_its_parameters(wrap, agrees, device):
    def program():
        layer = wrap(nn.Linear(2, 2))
        loss = layer(torch.randn(3, 2)).pow(2).sum()
        return {"loss": loss, **dict(layer.named_parameters()), **dict(layer.named_buffers())}

    agrees(program)


def test_functional_call_uses_the_tensors_that_it_is_given(x, same):
    model, weight = nn.Linear(2, 2), torch.randn(2, 2, requires_grad=True)
    with nt.GradientTape() as tape:
        torch.func.functional_call(model, {"weight": weight}, x).sum().backward()
        model(x)
    same(tape[weight].grad, weight.grad)
    assert (tape[model.weight].name, tape[model.weight].grad) == ("model.weight", None)


def test_a_model_whose_output_holds_tensors_in_a_container_returns_it_untouched(x):
    class Output(dict):
        pass

    class Model(nn.Module):
        def forward(self, x):
            self.output = Output(logits=x * 2)
            self.output["self"] = self.output
            return self.output

    model = Model()
    with nt.GradientTape() as tape:
        output = model(x)
    assert output is model.output
    assert tape[output["logits"]].op.module == "model"


def through_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_file])
def test_a_model_can_be_copied_during_and_after_a_block(duplicate, x, same, audit):
    model = Net()
    with nt.GradientTape() as tape:
        model(x).sum().backward()
        twin = duplicate(model)
        y = twin(x)
        y.sum().backward()
    same(y, model(x))
    same(duplicate(model)(x), model(x))
    same(tape["twin.blocks.0.mlp.weight"].grad, model.blocks[0].mlp.weight.grad)
    audit(tape)


def test_loading_a_state_dict_gives_each_parameter_a_new_value(x, same):
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    before = model.weight.detach().clone()
    with nt.GradientTape() as tape:
        model(x)
        model.load_state_dict(other.state_dict())
        model(x)
    same(tape[model.weight].data, other.weight)
    same(tape[model.weight].previous.data, before)


@pytest.fixture
def swapping():
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("inside", [False, True])
def test_a_recorded_model_can_be_converted_by_swapping_its_tensors(inside, x, swapping):
    model = Net()
    with nt.GradientTape() as tape:
        model(x).sum().backward()
        if inside:
            model.double()
    model.double()
    assert model(x.double()).dtype == torch.float64
    assert tape["model.blocks.0.mlp.weight"].dtype == torch.float32


@pytest.mark.skipif(
    not hasattr(torch.overrides, "redispatch_function"), reason="this torch does not allow it"
)
def test_multi_head_attention_opens_into_its_parts(device, agrees):
    def program():
        attention, x = nn.MultiheadAttention(4, 2, dropout=0.5), torch.randn(3, 4, requires_grad=True)
        mixed, weights = attention(x, x, x)
        loss = mixed.sum() + weights.square().sum()
        return locals()

    tape = agrees(program)
    parts = [op for op in tape.ops if op.group and op.group.name == "multi_head_attention_forward"]
    assert {"linear", "bmm", "softmax", "dropout"} <= {op.name for op in parts}
    assert {op.module for op in parts} == {"attention"}
    assert [value.name for value in parts[0].group.outputs] == ["mixed", "weights"]


def test_another_mode_is_still_handed_multi_head_attention_whole():
    seen = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    attention, x = nn.MultiheadAttention(4, 2), torch.randn(3, 4)
    with Spy(), nt.GradientTape() as tape:
        attention(x, x, x)
    assert nn.functional.multi_head_attention_forward in seen
    assert [op.name for op in tape.ops] == ["multi_head_attention_forward"]


def test_a_shared_module_goes_by_its_caller_unless_it_has_parameters():
    squash, stranger, tied = nn.Sequential(nn.Tanh()), nn.ReLU(), nn.Linear(2, 2)

    class Block(nn.Sequential):
        def forward(self, h):
            return stranger(super().forward(h))

    model, x = nn.Sequential(Block(tied, squash), Block(tied, squash)), torch.ones(2)
    with nt.GradientTape() as tape:
        model(x)
    paths = [op.module.removeprefix("model.") for op in tape.ops]
    assert paths == ["0.0", "0.1.0", "0.stranger", "0.0", "1.1.0", "1.stranger"]


def test_a_gradient_goes_through_the_base_of_a_buffer_in_a_replay(same):
    class Adding(nn.Module):
        def forward(self, v):
            self.total.add_(v)

    base, model, v = torch.zeros(1, 2), Adding(), torch.ones(2, requires_grad=True)
    model.register_buffer("total", base[0])
    with nt.GradientTape() as tape:
        model(v)
        (base * base).sum().backward()
    same(tape.what_if({"v": [5.0, 5.0]})["v"].grad, [10, 10])

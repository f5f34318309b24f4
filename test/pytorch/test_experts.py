"""Quantised modules of experts, against a loop over each token's linear layers."""

import copy

import pytest
import torch
from float_layers import assert_close, every_recipe, expected, float_layer, uneven
from torch.nn.functional import silu
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from fp8_iree import ArgumentError
from fp8_iree.torch import compile_ahead, quantize_model
from fp8_iree.torch.nn import expert_block
from fp8_iree.torch.nn.recipes import RECIPES
from fp8_iree.torch.ops import calls

pytestmark = pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")

EXPERTS, WIDTH = 4, 128
#: The third expert gets no token, and the index `EXPERTS` stands for none.
ROUTES = torch.tensor([[3, 0], [1, 3], [0, 1], [3, EXPERTS], [0, 3]])


def float_experts(count=EXPERTS):
    config = MixtralConfig(hidden_size=WIDTH, intermediate_size=WIDTH, num_local_experts=count)
    config._experts_implementation = "eager"
    module = MixtralExperts(config)
    for parameter in module.parameters():
        parameter.data = uneven(*parameter.shape) / 4
    return module


def inputs(device):
    return uneven(len(ROUTES), WIDTH).to(device), ROUTES.to(device), torch.rand(5, 2).to(device)


def by_tokens(module, recipe, x, routes, weights):
    def product(matrix, row):
        layer = float_layer(False, WIDTH, WIDTH)
        layer.weight.data = matrix
        return expected(layer, recipe, row[None])[0]

    result = torch.zeros(x.shape, dtype=torch.float64)
    for token, slot in (routes < len(module.down_proj)).nonzero().tolist():
        expert = routes[token, slot]
        gate, up = (product(half, x[token]) for half in module.gate_up_proj[expert].chunk(2))
        hidden = (silu(gate) * up).bfloat16()
        result[token] += weights[token, slot] * product(module.down_proj[expert], hidden)
    return result


#: With a scale for the tensor, an input's rounding depends on the other tokens.
BY_ROW = [name for name in RECIPES if name not in ("tensor", "nvfp4")]


@pytest.mark.parametrize("recipe", every_recipe("row", among=BY_ROW))
def test_each_token_gets_its_own_experts(device, recipe):
    module, arguments = float_experts(), inputs(device)
    exact = by_tokens(module, RECIPES[recipe], *(each.cpu() for each in arguments))
    quantize_model(module, recipe).to(device).half()
    compile_ahead(module, dtype=torch.bfloat16)
    compiled = calls._compiled.cache_info().misses
    assert_close(module(*arguments), exact, 1e-2)
    assert calls._compiled.cache_info().misses == compiled
    assert module(*(each[:0] for each in arguments)).shape == (0, WIDTH)


def drawn_routes(tokens, count, top):
    """Choices that leave many experts empty, repeat some, and name none at either end."""
    routes = torch.randint(count // 3, (tokens, top)) * 3
    routes[0, 0], routes[-1, -1] = count - 1, count
    return uneven(tokens, WIDTH), routes, torch.rand(tokens, top)


@pytest.mark.parametrize(
    ("target", "recipe"),
    [
        ("sm_90a", "block"),
        ("gfx942", "row"),
        pytest.param("sm_90a", "int4-weights", marks=pytest.mark.extended),
        pytest.param("sm_89", "row", marks=pytest.mark.extended),
    ],
)
def test_the_block_is_a_few_launches_with_many_experts(simulate, target, recipe):
    gpu, module, arguments = simulate(target), float_experts(70), drawn_routes(9, 70, 2)
    exact = by_tokens(module, RECIPES[recipe], *arguments)
    with torch.no_grad():
        assert_close(quantize_model(module, recipe)(*arguments), exact, 1e-2)
    assert len(gpu.layers) == 1 and len(gpu.launched) <= 6 + 2 * target.startswith("gfx")
    assert any("gather" in name for name in gpu.launched) == target.startswith("gfx")


@pytest.mark.hardware
@pytest.mark.parametrize("recipe", ["row", "block", "int4-weights", "mxfp4-fp8"])
def test_the_block_gives_what_its_steps_give_for_any_number_of_tokens(device, recipe):
    module = quantize_model(float_experts(130).to(device), recipe)
    apart = copy.deepcopy(module)
    apart.up.register_forward_hook(lambda *_: None)
    for tokens in (1, 17, 700, 9000):
        arguments = [tensor.to(device) for tensor in drawn_routes(tokens, 130, 8)]
        assert_close(module(*arguments), apart(*arguments), 3e-2)
        assert torch.equal(module(*arguments), module(*arguments))


def test_a_gate_that_the_compiler_lacks_still_takes_effect(device):
    module, arguments = quantize_model(float_experts()).to(device), inputs(device)
    assert expert_block.applies(module)
    module.act_fn = torch.nn.Threshold(1e9, 0)
    assert not expert_block.applies(module) and not module(*arguments).any()


def test_no_value_comes_back_to_the_host():
    """Meta tensors have no values, so any size or branch that depended on one would fail."""
    module = quantize_model(float_experts()).to("meta")
    with torch.no_grad():
        assert module(*inputs("meta")).shape == (len(ROUTES), WIDTH)


def test_torch_compile_takes_the_experts_in_one_graph(device):
    module, arguments = quantize_model(float_experts()).to(device), inputs(device)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), module(*arguments))


def test_the_gradient_is_that_of_the_dequantised_experts(device):
    twin = float_experts().to(device)
    module = quantize_model(copy.deepcopy(twin))
    gate, up, down = (
        torch.stack([matrix.dequantize() for matrix in stack.matrices()]).bfloat16()
        for stack in (module.gate, module.up, module.down)
    )
    twin.gate_up_proj.data, twin.down_proj.data = torch.cat([gate, up], 1), down
    x, routes, weights = inputs(device)
    with torch.enable_grad():
        results = [m(x.requires_grad_(), routes % EXPERTS, weights) for m in (module, twin)]
        gradients = [torch.autograd.grad(result.sum(), x)[0].float() for result in results]
    assert_close(*gradients, 0.05)


def test_a_state_dict_loads_only_under_its_recipe():
    saved, same = (quantize_model(float_experts()) for _ in "12")
    same.load_state_dict(saved.state_dict())
    assert torch.equal(same.up.scale, saved.up.scale)
    with pytest.raises(ArgumentError, match="was saved with the recipe"):
        quantize_model(float_experts(), "fp8-weights").load_state_dict(saved.state_dict())

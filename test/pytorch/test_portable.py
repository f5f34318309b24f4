"""On gfx942, a layer's E4M3FN weights are multiplied as E4M3FNUZ, and stay what they were."""

import pytest
import torch
from float_layers import K, assert_close, expected, float_layer, uneven

from fp8_iree.torch import Linear, explain
from fp8_iree.torch.nn.recipes import RECIPES
from fp8_iree.torch.ops import calls


def bits(layer):
    return layer.weight_codes.view(torch.uint8)


def test_a_layer_runs_the_native_loop_and_notices_writes(simulate):
    gpu, floats, x = simulate("gfx942"), float_layer(bias=False), uneven(3, K)
    floats.weight.data[:, ::3] = -0.0
    layer, exact = Linear.from_float(floats), expected(floats, RECIPES["row"], x)
    saved = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
    assert (bits(layer) == 0x80).any()
    for _ in range(2):
        assert_close(layer(x), exact, 1e-2)
        assert torch.equal(layer.state_dict()["weight"].float(), saved["weight"].float())
        layer.load_state_dict(saved)
    (only,) = gpu.layers
    (matmul,) = calls._compiled(only, "precise").signature.matmuls
    assert [operand.partition("[")[0] for operand in matmul["operands"]] == ["f8E4M3FNUZ"] * 2

    bits(layer)[1, 1] = 0xFF
    assert layer(x).isnan().any(0).nonzero().tolist() == [[1]]


@pytest.mark.extended
def test_a_compiled_layer_runs_the_native_loop(simulate):
    simulate("gfx942")
    floats, x = float_layer(), uneven(3, K)
    floats.weight.data[:, ::3] = -0.0
    layer = Linear.from_float(floats)
    with torch.no_grad():
        (report,) = explain(layer, x)
        assert_close(
            torch.compile(layer, backend="fp8_iree")(x), expected(floats, RECIPES["row"], x), 1e-2
        )
    assert "f8E4M3FNUZ[m,k] x f8E4M3FNUZ[n,k]" in str(report)

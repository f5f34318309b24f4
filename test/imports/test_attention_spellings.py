"""Attention on FP8 operands as PyTorch and ONNX spell it: it is right, and gets a kernel."""

import ml_dtypes
import numpy as np
import pytest
import torch
from frameworks import onnx_model, run_onnx_runtime, to_numpy, usually
from onnx.helper import make_node as node
from torch.nn.functional import scaled_dot_product_attention

import fp8_iree

pytestmark = pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")
TOKENS, SIZE = 70, 64
#: Rounding the probabilities to FP8 gives a relative error of about 0.02.
MOST_ERROR = 0.04


@pytest.fixture(params=usually(["gfx942"], [t for t in fp8_iree.targets() if t != "cpu"]))
def check(request):
    """Compare a program's result with the framework's, and give the bounds that skip tiles."""

    def check(source, inputs, expected):
        for target, device in (("cpu", "cpu"), (request.param, "sim")):
            program = fp8_iree.compile(source, target, device=device)
            error = np.float32(program(*inputs)) - np.float32(expected)
            assert np.linalg.norm(error) < MOST_ERROR * np.linalg.norm(np.float32(expected))
        (record,) = program.signature().attentions
        assert record["kernels"]
        return record["bounds"]

    return check


def causal(queries, keys, values):
    return scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)


def soft_capped(queries, keys, values):
    """Written out, as the eager attention of transformers is."""
    keys, values = (x.repeat_interleave(2, 1) for x in (keys, values))
    scores = torch.tanh(queries @ keys.mT / 8 / 3) * 3
    return scores.softmax(-1, dtype=torch.float32).to(values.dtype) @ values


@pytest.mark.parametrize("attend", usually([causal], [causal, soft_capped]))
def test_pytorch(check, attend):
    class Dequantising(torch.nn.Module):
        def forward(self, *given):
            pairs = zip(given[:3], given[3:], strict=True)
            return attend(*((codes.bfloat16() * scale).transpose(1, 2) for codes, scale in pairs))

    torch.manual_seed(0)
    codes = [torch.randn(1, TOKENS, heads, SIZE).to(torch.float8_e4m3fn) for heads in (4, 2, 2)]
    inputs = *codes, *(torch.tensor(scale).bfloat16() for scale in (0.5, 2, 0.25))
    program, expected = torch.export.export(Dequantising(), inputs), Dequantising()(*inputs)
    bounds = check(program, list(map(to_numpy, inputs)), to_numpy(expected.contiguous()))
    assert ("end" in bounds) == (attend is causal)


FORMS = {
    "causal": ({"is_causal": 1}, False),
    "masked": ({"softcap": 3.0, "scale": 0.1}, True),
}


@pytest.mark.parametrize("form", usually(["causal"], FORMS))
def test_onnx(check, form):
    (attributes, has_mask), rng = FORMS[form], np.random.default_rng(0)
    floats = {
        name: rng.normal(size=(1, heads, TOKENS, SIZE)).astype(np.float32)
        for name, heads in zip("qkv", (4, 2, 2), strict=True)
    }
    weights = {"scale": np.array(0.5, np.float32), "zero": np.zeros((), ml_dtypes.float8_e4m3fn)}
    inputs = floats | ({"mask": rng.random((TOKENS, TOKENS)) < 0.7} if has_mask else {})
    nodes = [node("QuantizeLinear", [name, *weights], [f"{name}8"]) for name in floats]
    nodes += [node("DequantizeLinear", [f"{name}8", *weights], [name.upper()]) for name in floats]
    nodes += [node("Attention", [*"QKV", *["mask"] * has_mask], ["y"], **attributes)]
    model = onnx_model(nodes, inputs, weights, opset=23)
    bounds = check(model.SerializeToString(), inputs.values(), run_onnx_runtime(model, inputs)[0])
    assert ("end" in bounds) == (form == "causal")

"""Whole models of PyTorch, ONNX and Flax: right on the CPU, and with all kernels on each GPU."""

import copy
import importlib.util
import re
from functools import cache
from itertools import product
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import transformers
from flax import linen
from frameworks import onnx_model, run_onnx_runtime, usually
from huggingface_hub import hf_hub_download

import fp8_iree
import fp8_iree.torch

GPUS = [target for target in fp8_iree.targets() if target != "cpu"]


def error(result, expected):
    result, expected = (np.asarray(x, np.float64) for x in (result, expected))
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


def assert_has_kernels(model, target, matmuls, quantisers):
    """Compile a model, and count the right operands and the quantisers that our kernels take."""
    for signature in fp8_iree.compile(model, target).functions.values():
        left = [op.get("left_to_iree") for op in (*signature.matmuls, *signature.quantisers)]
        assert set(left) <= {None, "its operands are not quantised"}
        ours = [op for op in signature.matmuls if op.get("kernels")]
        assert sum(1 + op["paired"] for op in ours) == matmuls
        kernels = (*ours, *signature.quantisers)
        codes = [r for op in kernels for r in op["results"] if re.match(r"(f8.*|i8)\[m,n", r)]
        assert len(codes) == quantisers


@cache
def llama(layers, dtype):
    """A small Llama with FP8 layers, and the same arithmetic in PyTorch's own ops."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 320, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=96, initializer_range=0.1, **sizes, **heads)
    config.use_cache = False
    plain = transformers.LlamaForCausalLM(config).to(dtype).eval().requires_grad_(False)
    model = fp8_iree.torch.quantize_model(copy.deepcopy(plain), "row", skip="lm_head")
    return model, with_plain_fp8(plain)


def with_plain_fp8(model):
    def rounded(x):
        scale = x.float().abs().amax(-1, keepdim=True) / 448
        return (x.float() / scale).to(torch.float8_e4m3fn).float() * scale

    for layer in model.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = lambda x, w=rounded(layer.weight): (rounded(x) @ w.T).to(x.dtype)  # noqa: B008
    return model


@cache
def exported_llama(dtype, is_dynamic):
    shapes = ({1: torch.export.Dim.DYNAMIC},) if is_dynamic else None
    return torch.export.export(llama(2, dtype)[0], (torch.arange(12)[None],), dynamic_shapes=shapes)


@pytest.mark.all_imports
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_llama_agrees_with_pytorch_at_any_length(dtype):
    program, (_, plain) = fp8_iree.compile(exported_llama(dtype, True), "cpu"), llama(2, dtype)
    for length in (1, 21):
        tokens = torch.arange(40, 40 + length)[None]
        # In bf16, a last bit that differs makes some FP8 codes round the other way.
        bound = 1e-4 if dtype is torch.float32 else 0.1
        assert error(program(tokens), plain(tokens).logits.float()) < bound


@pytest.mark.parametrize(
    "case", usually([("gfx942", False)], list(product(GPUS, (False, True)))), ids=str
)
def test_a_llama_gets_all_its_kernels(case):
    target, is_dynamic = case
    assert_has_kernels(exported_llama(torch.bfloat16, is_dynamic), target, matmuls=14, quantisers=8)


def sample(name):
    spec = importlib.util.spec_from_file_location(
        name, Path(__file__).parents[2] / "samples" / name
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_a_decoder_generates_what_pytorch_does_without_a_cache():
    model, plain = llama(3, torch.float32)
    program = fp8_iree.compile(fp8_iree.torch.export_decoder(model, length=20, chunk=8), "cpu")
    logits = []

    def recorded(*arguments, function):
        logits.append(program(*arguments, function=function))
        return logits[-1]

    recorded.signature, prompt = program.signature, list(range(3, 20))
    tokens = prompt + list(sample("generate.py").generate(recorded, prompt, 20))
    expected = plain(torch.tensor([tokens])).logits[0]
    assert len(logits) == 6 and max(map(error, logits, expected[[7, 15, 16, 17, 18, 19]])) < 1e-4
    with pytest.raises(fp8_iree.ArgumentError, match="out of range"):
        program(np.array([1]), 20, 0, function="decode")


def test_a_model_that_takes_no_notice_of_its_cache_is_refused():
    sizes = {"vocab_size": 16, "n_embd": 16, "n_layer": 1, "n_head": 1}
    model = transformers.OpenAIGPTLMHeadModel(transformers.OpenAIGPTConfig(**sizes)).eval()
    forward = model.forward
    model.forward = lambda attention_mask, **named: forward(**named)
    with pytest.raises(fp8_iree.ArgumentError, match="did not use its KV cache"):
        fp8_iree.torch.export_decoder(model, length=8, chunk=4)


def encoder(matmul, opset):
    """A BERT layer of dynamic sizes. `matmul` adds the nodes of each product with a weight."""
    rng, nodes, weights = np.random.default_rng(0), [], {}

    def add(kind, *inputs, results=1, **options):
        arrays = {f"w{len(weights) + n}": x for n, x in enumerate(inputs) if type(x) is not str}
        arrays = {f"{name}_{len(nodes)}": np.asarray(array) for name, array in arrays.items()}
        weights.update(arrays)
        names, outputs = iter(arrays), [f"v{len(nodes)}_{n}" for n in range(results)]
        inputs = [x if type(x) is str else next(names) for x in inputs]
        nodes.append(onnx.helper.make_node(kind, inputs, outputs, **options))
        return outputs[0] if results == 1 else outputs

    def linear(x, k, n):
        weight, bias = rng.standard_normal((k, n), "f") / k**0.5, rng.standard_normal(n, "f")
        return add("Add", matmul(add, x, weight), bias)

    def norm(x):
        axes = {"axes": [-1]} if opset < 18 else {}
        mean = lambda y: add("ReduceMean", y, *([] if axes else [[-1]]), **axes)  # noqa: E731
        centred = add("Sub", x, mean(x))
        return add("Div", centred, add("Sqrt", mean(add("Mul", centred, centred))))

    x = norm(add("Gather", rng.standard_normal((50, 64), "f"), "tokens"))
    heads = add("Concat", add("Shape", "tokens"), [2, 32], axis=0)
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    q, k, v = (add("Transpose", add("Reshape", linear(x, 64, 64), heads), perm=o) for o in orders)
    scores = add("Softmax", add("Mul", add("MatMul", q, k), np.float32(0.1)), axis=3)
    merged = add("Reshape", add("Transpose", add("MatMul", scores, v), perm=orders[0]), [0, 0, 64])
    x = norm(add("Add", linear(merged, 64, 64), x))
    result = add("Add", linear(add("Relu", linear(x, 64, 64)), 64, 64), x)
    inputs, shapes = {"tokens": np.zeros((1, 1), np.int64)}, {"tokens": ["batch", "length"]}
    return onnx_model(nodes, inputs, weights, [result], opset, shapes)


def dynamic_int8(add, x, weight):
    codes, scale, zero = add("DynamicQuantizeLinear", x, results=3)
    sums = add("MatMulInteger", codes, (weight * 100).astype(np.int8), zero)
    return add("Mul", add("Cast", sums, to=1), add("Mul", scale, np.float32(0.01)))


def fp8_qdq(add, x, weight):
    scale, zero = np.float32(2**-5), np.zeros((), ml_dtypes.float8_e4m3fn)
    left = add("DequantizeLinear", add("QuantizeLinear", x, scale, zero), scale, zero)
    return add("MatMul", left, add("DequantizeLinear", (weight / scale).astype(zero.dtype), scale))


ENCODERS = {"int8": (dynamic_int8, 11), "fp8": (fp8_qdq, 21)}


@pytest.mark.parametrize("kind", usually(["int8"], ENCODERS))
def test_an_onnx_encoder_agrees_with_onnx_runtime(kind):
    model = encoder(*ENCODERS[kind])
    program = fp8_iree.compile(model.SerializeToString(), "cpu")
    for shape in (1, 1), (2, 7):
        tokens = np.random.default_rng(0).integers(50, size=shape)
        assert error(program(tokens), run_onnx_runtime(model, {"tokens": tokens})[0]) < 1e-5


@pytest.mark.parametrize(
    "case", usually([("gfx950", "fp8")], list(product(GPUS, ENCODERS))), ids=str
)
def test_an_onnx_encoder_gets_all_its_kernels(case):
    target, kind = case
    model = encoder(*ENCODERS[kind]).SerializeToString()
    assert_has_kernels(model, target, matmuls=6, quantisers=4)


@pytest.mark.all_imports
def test_the_published_minilm_agrees_with_onnx_runtime():
    file = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))
    tokens = np.array([[101, 1037, 10171, 3906, 2054, 2005, 1029, 102, 0]] * 2)
    inputs = {
        "input_ids": tokens,
        "attention_mask": tokens.clip(0, 1),
        "token_type_ids": 0 * tokens,
    }
    result = fp8_iree.compile_and_run(file, *inputs.values(), target="cpu")
    # ONNX Runtime's own results differ by 4% with and without its optimisations.
    assert error(result, run_onnx_runtime(onnx.load(file), inputs)[0]) < 0.05


class FlaxBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        fp8 = {"dot_general_cls": linen.Fp8DirectDotGeneralOp}
        both = {f"{part}_dot_general_cls": linen.Fp8DirectDotGeneralOp for part in ("qkv", "out")}
        mask = linen.make_causal_mask(x[..., 0])
        x += linen.MultiHeadDotProductAttention(4, **both)(linen.LayerNorm()(x), mask=mask)
        return x + linen.Dense(64, **fp8)(linen.gelu(linen.Dense(128, **fp8)(linen.LayerNorm()(x))))


@cache
def flax_block(has_constants):
    """A block's StableHLO, its arguments and its result."""
    x = jax.random.normal(jax.random.key(1), (2, 16, 64))
    variables = FlaxBlock().init(jax.random.key(0), x)
    if has_constants:
        function, arguments = jax.jit(lambda x: FlaxBlock().apply(variables, x)), [x]
    else:
        function, arguments = jax.jit(FlaxBlock().apply, keep_unused=True), [variables, x]
    return function.lower(*arguments).as_text(), jax.tree.leaves(arguments), function(*arguments)


@pytest.mark.parametrize("has_constants", usually([True], [False]))
def test_a_flax_block_agrees_with_jax(has_constants):
    text, arguments, expected = flax_block(has_constants)
    assert error(fp8_iree.compile_and_run(text, *arguments, target="cpu"), expected) < 1e-4


@pytest.mark.parametrize(
    "case", usually([("sm_89", True)], list(product(GPUS, (False, True)))), ids=str
)
def test_a_flax_block_gets_all_its_kernels(case):
    target, has_constants = case
    assert_has_kernels(flax_block(has_constants)[0], target, 6, 4 if has_constants else 12)

"""Llama's layers as the contenders run them: quantised by us or torchao, or as a server would."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from fp8_iree.torch import quantize_model
from fp8_iree.torch.exporting.decoders import cache_keyword

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max
#: The stored scale of every input of a serving layer. Nearly all their values are within 16.
_INPUT_SCALE = 16 / _LARGEST


def float_model(widths: Sequence[int], layers: int, vocabulary: int, device: str) -> Any:
    """A model in bf16 with random weights. `widths` are its width, its MLP's, and its heads."""
    names = "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    sizes = dict(zip(names, widths, strict=True))
    config = LlamaConfig(**sizes, num_hidden_layers=layers, vocab_size=vocabulary)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def quantise(layers: Module, contender: str) -> None:
    """Quantise in place, with one of our recipes or with torchao's row scales."""
    if contender == "torchao":
        from torchao.quantization import Float8DynamicActivationFloat8WeightConfig as Config
        from torchao.quantization import PerRow, quantize_

        quantize_(layers, Config(granularity=PerRow(), set_inductor_config=False))
    elif contender != "bf16":
        quantize_model(layers, contender)


def copy_for(layers: Any, contender: str) -> Any:
    """The float layers as a contender runs them."""
    if contender == "serving":
        return list(map(ServingLayer, layers))
    layers = copy.deepcopy(layers)
    quantise(layers, contender)
    return layers


class _StaticLinear(Module):
    """Some layers of one input as one `torch._scaled_mm`, with a stored scale for each tensor."""

    def __init__(self, *layers: Module) -> None:
        super().__init__()
        weight = torch.cat([layer.weight.detach() for layer in layers]).float()
        scale = weight.abs().max() / _LARGEST
        self.register_buffer("codes", (weight / scale).clamp(-_LARGEST, _LARGEST).to(_FP8))
        self.register_buffer("scale", scale)
        self.register_buffer("input_scale", torch.full_like(scale, _INPUT_SCALE))

    def forward(self, x: Tensor) -> Tensor:
        codes = (x.float() / self.input_scale).clamp(-_LARGEST, _LARGEST).to(_FP8)
        operands = codes.flatten(0, 1), self.codes.T, self.input_scale, self.scale
        return torch._scaled_mm(*operands, out_dtype=x.dtype).unflatten(0, x.shape[:2])


class ServingLayer(Module):
    """A decoder layer with Q, K and V joined, and gate and up, as vLLM lays them out."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.norms = torch.nn.ModuleList([layer.input_layernorm, layer.post_attention_layernorm])
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        self.widths, self.head = [part.out_features for part in projections], attention.head_dim
        self.qkv, self.out = _StaticLinear(*projections), _StaticLinear(attention.o_proj)
        self.gate_up = _StaticLinear(mlp.gate_proj, mlp.up_proj)
        self.down = _StaticLinear(mlp.down_proj)

    def forward(self, x: Tensor, position_embeddings: tuple[Tensor, Tensor]) -> Tensor:
        parts = self.qkv(self.norms[0](x)).split(self.widths, -1)
        q, k, v = (part.unflatten(-1, (-1, self.head)).transpose(1, 2) for part in parts)
        q, k = apply_rotary_pos_emb(q, k, *position_embeddings)
        attended = functional.scaled_dot_product_attention(
            q, k, v, is_causal=x.shape[1] > 1, enable_gqa=True
        )
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.norms[1](x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class _LayerCache:
    """What an attention layer of `transformers` needs of a static KV cache. It starts random."""

    def __init__(self, shape: Sequence[int], position: Tensor) -> None:
        self.position = position
        self.keys, self.values = (
            torch.randn(shape, dtype=torch.bfloat16, device=position.device) for _ in "kv"
        )

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys = self.keys.index_copy_(2, self.position, keys)
        return keys, self.values.index_copy_(2, self.position, values)


class Decoder:
    """A model's step for the last position of its KV cache, which needs no mask."""

    def __init__(self, model: Any, batch: int, length: int) -> None:
        config, self._model = model.config, model
        self._position = torch.tensor([length - 1], device=model.device)
        shape = batch, config.num_key_value_heads, length, config.head_dim
        self._caches = [_LayerCache(shape, self._position) for _ in model.model.layers]

    def step(self, layers: Any, compile: Callable[[Any], Any]) -> Callable[[Tensor], Any]:
        """A function from tokens to logits and the next tokens. The layers share one compile."""
        body, compiled = self._model.model, list(map(compile, layers))
        for layer in layers:
            layer.self_attn.layer_idx = 0  # each has a cache of its own

        keyword = cache_keyword(layers[0])

        def step(tokens: Tensor) -> tuple[Tensor, Tensor]:
            x = body.embed_tokens(tokens)
            rotation = body.rotary_emb(x, self._position[None])
            for layer, cache in zip(compiled, self._caches, strict=True):
                x = layer(x, position_embeddings=rotation, **{keyword: cache})
            logits = self._model.lm_head(body.norm(x))
            return logits, logits.argmax(-1)

        return step

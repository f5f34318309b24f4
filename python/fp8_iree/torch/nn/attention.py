"""FP8 attention and an FP8 KV cache for the models of `transformers`, which this module needs."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from fp8_iree.errors import ArgumentError
from fp8_iree.torch.dtypes import FP8
from fp8_iree.torch.nn.kv_scales import scales_of
from fp8_iree.torch.ops.attention import scaled_dot_product_attention

NAME = "fp8_iree"
_CODES = torch.float8_e4m3fn
#: With fewer queries, quantising a cache of floats would take longer than attending to it.
_FEWEST_QUERIES = 32
#: The arguments with which some models ask for what our kernels do not compute.
_REFUSED = {
    "s_aux": "attention sinks",
    "position_bias": "position biases",
    "block_indices": "a choice of blocks of keys",
}


def use_attention(model: Any) -> Any:
    """Make FP8 attention a model's attention implementation, and give the model."""
    model.set_attn_implementation(NAME)
    if model.config._attn_implementation != NAME:
        raise ArgumentError(f"{type(model).__name__} cannot change its attention implementation")
    return model


class KVCache(DynamicCache):
    """A growing cache that holds E4M3 codes, for a model that has been given to `use_attention`.

    It uses the scales of the model's checkpoint. Without them a scale is 1, so values are cut off
    at 448.
    """

    def __init__(self, model: Any) -> None:
        if model.config._attn_implementation != NAME:
            raise ArgumentError("only FP8 attention reads this cache; call use_attention first")
        if getattr(model.config.get_text_config(), "kv_lora_rank", None):
            raise ArgumentError("this model caches latent vectors, which an FP8 cache cannot hold")
        super().__init__(config=model.config)
        layers = (module for module in model.modules() if hasattr(module, "layer_idx"))
        self._scales = {m.layer_idx: own for m in layers if (own := scales_of(m))[0] is not None}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *rest: Any, **named: Any) -> Any:
        def codes(x: Tensor, scale: Tensor | None) -> Tensor:
            x = x if scale is None else x.float() / scale.view(-1, 1, 1)
            return x.clamp(-(largest := torch.finfo(_CODES).max), largest).to(_CODES)

        both = map(codes, (keys, values), self._scales.get(layer_idx, (None, None)))
        return super().update(*both, layer_idx, *rest, **named)


def _attend(
    module: Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any
) -> tuple[Tensor, None]:
    for name, what in _REFUSED.items():
        if named.get(name) is not None:
            raise ArgumentError(f"FP8 attention does not take {what}")
    softcap, is_causal, count = named.get("softcap"), named.get("is_causal"), query.shape[2]
    if key.dtype not in FP8 and count < _FEWEST_QUERIES and not softcap:
        result, _ = sdpa_attention_forward(module, query, key, value, attention_mask, **named)
        return result, None
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    key_scale, value_scale = scales_of(module) if key.dtype in FP8 else (None, None)
    result = scaled_dot_product_attention(
        *(query, key, value, attention_mask, named.get("dropout", 0.0)),
        is_causal=bool(is_causal and count > 1 and attention_mask is None),
        scale=named.get("scaling"),
        enable_gqa=True,
        softcap=softcap,
        key_scale=key_scale,
        value_scale=value_scale,
    )
    return result.transpose(1, 2).contiguous(), None


def _mask(*positional: Any, **named: Any) -> Tensor | None:
    """The mask that PyTorch's attention would get, or `None` where a causal one will do."""
    # Layers that share keys may drop queries, and a causal mask would then be misaligned.
    if getattr(named.get("config"), "num_kv_shared_layers", 0):
        named["allow_is_causal_skip"] = False
    return sdpa_mask(*positional, **named)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)

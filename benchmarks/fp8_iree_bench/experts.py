"""A mixture of experts with block scales, as the contenders run it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import MixtralConfig
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

from fp8_iree.torch import quantize_model
from fp8_iree_bench.peers import column_major

TOP = 8
_FP8, _BLOCK = torch.float8_e4m3fn, 128

#: Codes, and their scales.
Quantised = tuple[Tensor, Tensor]


@cache
def module(count: int, width: int, hidden: int, device: str) -> Any:
    """Experts of `transformers` with random weights, quantised with the recipe "block"."""
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_local_experts": count}
    torch.manual_seed(0)
    with torch.device(device):
        experts = MixtralExperts(MixtralConfig(**sizes, num_experts_per_tok=TOP)).bfloat16()
    for parameter in experts.requires_grad_(False).parameters():
        parameter.normal_(0, parameter.shape[-1] ** -0.5)
    return quantize_model(experts, "block")


def weights(experts: Any, *roles: str) -> Quantised:
    """The stacks of some projections, joined along N as the peers take them."""
    stacks = [getattr(experts, role) for role in roles]
    codes = torch.cat([stack.codes.view(torch.uint8) for stack in stacks], 1).view(_FP8)
    return codes, torch.cat([stack.scale for stack in stacks], 1)


def routed(tokens: int, count: int, width: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, and for each its choices of different experts, at random, and their weights."""
    torch.manual_seed(tokens)
    shares, choices = torch.rand(tokens, count, device=device).topk(TOP)
    return torch.randn(tokens, width, device=device).bfloat16(), choices, shares.softmax(1)


def quantise(x: Tensor) -> Quantised:
    blocks = x.float().unflatten(1, (-1, _BLOCK))
    scales = blocks.abs().amax(2).clamp(min=1e-30) / 448
    return (blocks / scales[..., None]).to(_FP8).flatten(1), scales


def exact(experts: Any, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
    """The result with dequantised weights and no rounding of the activations."""
    result = torch.zeros_like(x, dtype=torch.float32)
    stacks = (stack.matrices() for stack in (experts.gate, experts.up, experts.down))
    for number, matrices in enumerate(zip(*stacks, strict=True)):
        tokens, slots = (choices == number).nonzero(as_tuple=True)
        if len(tokens):
            (gate, up, down), rows = (m.dequantize() for m in matrices), x[tokens].float()
            hidden = functional.silu(rows @ gate.T) * (rows @ up.T)
            result[tokens] += shares[tokens, slots, None] * (hidden @ down.T)
    return result


def padded_places(choices: Tensor, count: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """DeepGEMM's layout, in which each expert starts at a multiple of 128 of so many rows.

    This gives each choice's row, each row's token, and each row's expert or -1.
    """
    numbers, flat = torch.arange(count, device=choices.device), choices.flatten()
    is_chosen = (numbers[:, None] == flat).int()
    padded = (is_chosen.sum(1) + _BLOCK - 1) // _BLOCK * _BLOCK
    ranks = (is_chosen.cumsum(1) - 1).gather(0, flat[None])[0]
    places = (padded.cumsum(0) - padded)[flat] + ranks
    tokens = torch.arange(len(flat), device=flat.device) // TOP
    of_rows = flat.new_zeros(rows).scatter(0, places, tokens)
    return places, of_rows, flat.new_full((rows,), -1).scatter(0, places, flat).int()


def _gate_and_quantise(pairs: Tensor) -> Quantised:
    gate, up = pairs.float().chunk(2, 1)
    return quantise(functional.silu(gate) * up)


def _compiled(function: object) -> Any:
    return torch.compile(function, fullgraph=True, dynamic=False)


@dataclass(frozen=True)
class Peers:
    """The peers' kernels, with the steps between them under `torch.compile`."""

    up: Quantised
    down: Quantised

    def deep_gemm(self, _: Tensor) -> Callable[..., Tensor]:
        from deep_gemm import m_grouped_fp8_gemm_nt_contiguous as multiply

        count, pair, width = self.up[0].shape

        def spread(x: Tensor, choices: Tensor, rows: int) -> tuple[Any, ...]:
            (codes, scales), (places, tokens, experts) = (
                quantise(x),
                padded_places(choices, count, rows),
            )
            return (
                (codes.view(torch.uint8)[tokens].view(_FP8), column_major(scales[tokens])),
                experts,
                places,
            )

        def between(pairs: Tensor) -> Quantised:
            codes, scales = _gate_and_quantise(pairs)
            return codes, column_major(scales)

        def combine(rows: Tensor, places: Tensor, shares: Tensor) -> Tensor:
            return (rows[places].unflatten(0, (-1, TOP)) * shares[..., None]).sum(1).bfloat16()

        before, middle, after = map(_compiled, (spread, between, combine))

        def call(x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
            most = choices.numel() + min(count, choices.numel()) * (_BLOCK - 1)
            rows = most // _BLOCK * _BLOCK
            a, experts, places = before(x, choices, rows)
            multiply(a, self.up, pairs := x.new_empty(rows, pair), experts)
            multiply(middle(pairs), self.down, results := x.new_empty(rows, width), experts)
            return after(results, places, shares)

        return call

    def humming(self, choices: Tensor) -> Callable[..., Tensor]:
        """Its rows are sorted beforehand, and that is not timed."""
        from humming.layer import HummingLayer
        from humming.testing.data import generate_moe_tensors
        from humming.tune import get_heuristics_config

        def product(codes: Tensor, scales: Tensor, top: int) -> Callable[..., Tensor]:
            count, n, k = codes.shape
            layer = HummingLayer(
                shape_n=n,
                shape_k=k,
                num_experts=count,
                weight_config={"quant_method": "fp8", "weight_block_size": (_BLOCK, _BLOCK)},
                input_config={"dtype": "float8e4m3", "group_size": _BLOCK},
                torch_dtype=torch.bfloat16,
            ).cuda()
            layer.load_from_tensors({"weight": codes, "weight_scale_inv": scales})
            layer.transform()
            tuning = get_heuristics_config(
                layer.humming_config, choices.numel(), gemm_type="indexed"
            )
            *_, rows, experts, total = generate_moe_tensors(
                choices, count, "indexed", tuning["block_shape"][0]
            )
            how = {
                "compute_config": {"gemm_type": "indexed"},
                "tuning_config": tuning,
                "top_k": top,
            }
            routes = {"sorted_ids": rows, "expert_ids": experts, "num_tokens_padded": total}
            return lambda a, scale: layer(a, input_scale=scale, **routes, **how)

        def combine(rows: Tensor, shares: Tensor) -> Tensor:
            return (rows.unflatten(0, (-1, TOP)) * shares[..., None]).sum(1).bfloat16()

        up, down = product(*self.up, TOP), product(*self.down, 1)
        before, middle, after = map(_compiled, (quantise, _gate_and_quantise, combine))
        return lambda x, _, shares: after(down(*middle(up(*before(x)))), shares)

"""A gated MLP block three times over: ours, on `torch._scaled_mm`, and in float64."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from fp8_iree.errors import Error
from fp8_iree.torch import GatedMLP, Linear
from fp8_iree_bench.peers import column_major

_MODEL, _HIDDEN = 4096, 14336
_FP8 = torch.float8_e4m3fn
#: The reference leaves out the FP8 rounding of the hidden values, which is about 2.7%.
_MOST_ERROR = 5e-2


def ours(recipe: str, accumulate: str, device: str) -> GatedMLP:
    def layer(k: int, n: int) -> Linear:
        linear = Linear(k, n, False, device, recipe=recipe, accumulate=accumulate)
        linear.weight_codes = torch.randn(n, k, device=device).to(_FP8)
        linear.weight_scale = (torch.rand_like(linear.weight_scale) + 0.5) * k**-0.5
        return linear

    return GatedMLP(layer(_MODEL, _HIDDEN), layer(_MODEL, _HIDDEN), layer(_HIDDEN, _MODEL))


def _quantised(x: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The codes as rows x blocks x width, and the column-major scales that `_scaled_mm` wants."""
    blocks, largest = x.float().unflatten(1, (-1, width)), torch.finfo(_FP8).max
    scale = (blocks.abs().amax(dim=2, keepdim=True) / largest).clamp(min=1e-30)
    return (blocks / scale).clamp(-largest, largest).to(_FP8), column_major(scale[..., 0])


def _width(layer: Linear) -> int:
    return int(layer.weight.scheme.input_extents[1] or layer.in_features)


def on_scaled_mm(block: GatedMLP) -> dict[str, Callable[[Tensor], Tensor]]:
    """The same weights and recipe, compiled as one function, and as the parts between matmuls.

    Inductor fuses some quantisations better when it does not see the matmul that follows.
    """
    gate, up, down = block.children()

    def first(x: Tensor) -> tuple[Tensor, Tensor]:
        return _quantised(x, _width(gate))

    def second(gated: Tensor, plain: Tensor) -> tuple[Tensor, Tensor]:
        return _quantised(silu(gated) * plain, _width(down))

    def multiply(codes: Tensor, scale: Tensor, layer: Linear) -> Tensor:
        scale = scale if layer.weight.scheme.input_extents[1] else scale.reshape(-1)[:, None]
        operands = codes.flatten(1), layer.weight_codes.T, scale, layer.weight_scale.T
        is_fast = layer.accumulate == "fast"
        return torch._scaled_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=is_fast)

    def joined(first: Any, second: Any) -> Callable[[Tensor], Tensor]:
        def forward(x: Tensor) -> Tensor:
            codes, scale = first(x)
            codes, scale = second(*(multiply(codes, scale, layer) for layer in (gate, up)))
            return multiply(codes, scale, down)

        return forward

    torch.compiler.reset()
    compiled = torch.compile(fullgraph=True, dynamic=False)
    return {
        "torch_whole": compiled(joined(first, second)),
        "torch_parts": joined(compiled(first), compiled(second)),
    }


def check(block: GatedMLP, x: Tensor, results: Mapping[str, Tensor]) -> None:
    def dequantised(codes: Tensor, scale: Tensor) -> Tensor:
        for axis in (0, 1):
            scale = scale.repeat_interleave(codes.shape[axis] // scale.shape[axis], axis)
        return codes.double() * scale

    gate, up, down = (
        dequantised(layer.weight_codes, layer.weight_scale).T for layer in block.children()
    )
    codes, scale = _quantised(x, _width(next(block.children())))
    x = dequantised(codes.flatten(1), scale)
    exact = (silu(x @ gate) * (x @ up)) @ down
    for who, result in results.items():
        error = float(((result - exact).norm(dim=1) / exact.norm(dim=1)).max())
        if not error < _MOST_ERROR:
            raise Error(f"the MLP block '{who}' is wrong: a row's relative error is {error:.1e}")

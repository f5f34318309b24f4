"""A gated MLP block three times over: ours, on `torch._scaled_mm`, and in float64."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import silu

from fp8_iree.errors import Error
from fp8_iree.torch import GatedMLP, Linear

_MODEL, _HIDDEN = 4096, 14336
_FP8 = torch.float8_e4m3fn
#: A rounding of the hidden values moves some of their FP8 codes by one step.
_MOST_ERROR = 3e-2


def ours(recipe: str, accumulate: str, device: str) -> GatedMLP:
    def layer(k: int, n: int) -> Linear:
        linear = Linear(k, n, False, device, recipe=recipe, accumulate=accumulate)
        linear.weight = torch.randn(n, k, device=device).to(_FP8)
        linear.weight_scale = (torch.rand_like(linear.weight_scale) + 0.5) * k**-0.5
        return linear

    return GatedMLP(layer(_MODEL, _HIDDEN), layer(_MODEL, _HIDDEN), layer(_HIDDEN, _MODEL))


def _quantised(x: Tensor, layer: Linear) -> tuple[Tensor, Tensor]:
    blocks = x.float().unflatten(1, (-1, layer.input_extents[1] or layer.in_features))
    largest = torch.finfo(_FP8).max
    scale = (blocks.abs().amax(dim=2, keepdim=True) / largest).clamp(min=1e-30)
    return (blocks / scale).clamp(-largest, largest).to(_FP8).flatten(1), scale[..., 0]


def on_scaled_mm(block: GatedMLP) -> Callable[[Tensor], Tensor]:
    """The same weights and recipe, with all but the three matmuls left for Inductor to fuse."""
    gate, up, down = block.children()

    def quantised(x: Tensor, layer: Linear) -> tuple[Tensor, Tensor]:
        codes, scale = _quantised(x, layer)
        return codes, scale.T.contiguous().T if layer.input_extents[1] else scale

    def multiply(codes: Tensor, scale: Tensor, layer: Linear) -> Tensor:
        options = {"out_dtype": torch.bfloat16, "use_fast_accum": layer.accumulate == "fast"}
        return torch._scaled_mm(codes, layer.weight.T, scale, layer.weight_scale.T, **options)

    def forward(x: Tensor) -> Tensor:
        operand = quantised(x, gate)
        hidden = silu(multiply(*operand, gate)) * multiply(*operand, up)
        return multiply(*quantised(hidden, down), down)

    torch.compiler.reset()
    compiled: Callable[[Tensor], Tensor] = torch.compile(forward, fullgraph=True, dynamic=False)
    return compiled


def check(block: GatedMLP, x: Tensor, results: Mapping[str, Tensor]) -> None:
    def dequantised(codes: Tensor, scale: Tensor) -> Tensor:
        for axis in (0, 1):
            scale = scale.repeat_interleave(codes.shape[axis] // scale.shape[axis], axis)
        return codes.double() * scale

    def multiply(x: Tensor, layer: Linear) -> Tensor:
        return dequantised(*_quantised(x, layer)) @ dequantised(layer.weight, layer.weight_scale).T

    gate, up, down = block.children()
    exact = multiply(silu(multiply(x, gate)) * multiply(x, up), down)
    for who, result in results.items():
        error = float(((result - exact).norm(dim=1) / exact.norm(dim=1)).max())
        if not error < _MOST_ERROR:
            raise Error(f"{who}'s MLP block is wrong: a row's relative error is {error:.1e}")

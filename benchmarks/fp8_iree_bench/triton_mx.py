"""The peer for the MX formats: a plain Triton matmul around `tl.dot_scaled`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import triton
import triton.language as tl

from fp8_iree.measure.timing import torch_on_gpu
from fp8_iree_bench.stored import StoredOperands

_FORMATS = {"f8E4M3FN": "e4m3", "f8E5M2": "e5m2", "f4E2M1FN": "e2m1"}
#: A tile's M, N and K, then its warps and stages.
Tiling = tuple[int, int, int, int, int]
LARGE = ((128, 128, 128, 8, 3), (128, 256, 64, 8, 3), (256, 128, 64, 8, 3), (128, 128, 64, 4, 3))
SMALL = ((16, 64, 256, 4, 4), (16, 32, 256, 4, 4), (16, 32, 512, 4, 3), (16, 16, 512, 2, 4))


@triton.jit  # type: ignore[untyped-decorator]
def _matmul(  # type: ignore[no-untyped-def]
    a,
    b,
    a_scale,
    b_scale,
    out,
    n: tl.constexpr,
    k: tl.constexpr,
    format: tl.constexpr,
    packing: tl.constexpr,
    tile_m: tl.constexpr,
    tile_n: tl.constexpr,
    tile_k: tl.constexpr,
):
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)
    columns = tl.program_id(1) * tile_n + tl.arange(0, tile_n)
    codes, blocks = tl.arange(0, tile_k // packing), tl.arange(0, tile_k // 32)
    a += rows[:, None] * (k // packing) + codes[None, :]
    b += columns[None, :] * (k // packing) + codes[:, None]
    a_scale += rows[:, None] * (k // 32) + blocks[None, :]
    b_scale += columns[:, None] * (k // 32) + blocks[None, :]
    total = tl.zeros((tile_m, tile_n), tl.float32)
    for _ in range(k // tile_k):
        total = tl.dot_scaled(
            tl.load(a), tl.load(a_scale), format, tl.load(b), tl.load(b_scale), format, total
        )
        a += tile_k // packing
        b += tile_k // packing
        a_scale += tile_k // 32
        b_scale += tile_k // 32
    tl.store(out + rows[:, None] * n + columns[None, :], total.to(tl.bfloat16))


def calls(operands: StoredOperands) -> Iterator[Callable[[], Any]]:
    """A call of the Triton kernel for each tiling. The sizes must be whole tiles."""
    layer, torch = operands.layer, torch_on_gpu()
    assert layer.m and layer.n
    out = torch.empty(layer.m, layer.n, dtype=operands.dtype, device="cuda")
    tensors = [
        tensor.view(torch.uint8) if name.endswith("scale") else tensor
        for name, tensor in operands.stored.items()
    ]
    codes = layer.arguments["a"]
    constants = layer.n, layer.k, _FORMATS[codes.element], codes.packing

    def call(tiling: Tiling) -> Any:
        *tile, warps, stages = tiling
        launch = _matmul[out.shape[0] // tile[0], out.shape[1] // tile[1]]
        launch(*tensors, out, *constants, *tile, num_warps=warps, num_stages=stages)
        return out

    return (partial(call, tiling) for tiling in (SMALL if layer.m < 128 else LARGE))

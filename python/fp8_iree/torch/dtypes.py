"""PyTorch's element types under MLIR's names."""

from collections.abc import Callable

import torch

from fp8_iree.errors import ArgumentError
from fp8_iree.runtime.arrays import Array

FP8 = {
    torch.float8_e4m3fn: "f8E4M3FN",
    torch.float8_e5m2: "f8E5M2",
    torch.float8_e4m3fnuz: "f8E4M3FNUZ",
    torch.float8_e5m2fnuz: "f8E5M2FNUZ",
}
FLOATS = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
F32 = {torch.float32: "f32"}
#: One element of PyTorch's FP4 type holds two codes.
FP4 = {torch.float4_e2m1fn_x2: "f4E2M1FN"}
SCALES = F32 | {torch.float8_e8m0fnu: "f8E8M0FNU", torch.float8_e4m3fn: "f8E4M3FN"}

_BY_NAME = {name: dtype for dtype, name in (FP8 | FLOATS | SCALES).items()} | {
    "si8": torch.int8,
    "i32": torch.int32,
    "i64": torch.int64,
    "i1": torch.bool,
}


def dtype_of(element: str) -> torch.dtype:
    """The type that our own tensors store an element in."""
    return _BY_NAME.get(element, torch.uint8)


def element(what: str, dtype: torch.dtype, allowed: dict[torch.dtype, str]) -> str:
    """MLIR's name for the type of the argument called `what`, which must be an allowed one."""
    if dtype not in allowed:
        raise ArgumentError(f"{what} must be {' or '.join(map(str, allowed))}, not {dtype}")
    return allowed[dtype]


def text_of(tensor: torch.Tensor) -> str:
    return f"{tuple(tensor.shape)} of {tensor.dtype}"


def can_load(stored: torch.dtype, wanted: torch.dtype) -> bool:
    """Whether a cast keeps the meaning. Bytes are codes, and integers may be the bits of floats."""
    is_narrow = min(stored.itemsize, wanted.itemsize) == 1
    is_same_kind = stored.is_floating_point == wanted.is_floating_point
    return stored == wanted or (is_same_kind and not is_narrow and not stored.is_complex)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a tensor as integers, which every op and every library takes."""
    return tensor.view(
        {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    )


def converted_as_bits(tensor: torch.Tensor, convert: Callable[..., torch.Tensor]) -> torch.Tensor:
    """Apply a module's conversion, such as `to` or `half`, but let it change only the device."""
    bits = as_bits(tensor)
    moved = convert(bits)
    return (moved if moved.dtype == bits.dtype else bits.to(moved.device)).view(tensor.dtype)


def from_numpy(array: Array) -> torch.Tensor:
    """A copy of an array, aligned as kernels need. `ml_dtypes` names its types as PyTorch does."""
    if not hasattr(torch, array.dtype.name):
        raise ArgumentError(f"PyTorch has no type {array.dtype}")
    bits = torch.from_numpy(array.view(f"i{array.itemsize}")).clone()
    return bits.view(getattr(torch, array.dtype.name))

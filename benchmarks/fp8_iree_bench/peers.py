"""The libraries that are timed beside ours. Each gets its operands in the layout that it wants."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

from fp8_iree.measure.timing import torch_on_gpu
from fp8_iree_bench.operands import Operands

Call = Callable[[], Any]

TORCH = "torch"


def column_major(matrix: Any) -> Any:
    return matrix.T.contiguous().T


def scaled_mm_arguments(operands: Operands) -> tuple[Any, ...]:
    case, a_scale, b_scale = operands.case, operands.a_scale, operands.b_scale
    if case.scales == "row":
        a_scale, b_scale = a_scale[:, None], b_scale[None, :]
    elif case.scales.startswith("block"):
        a_scale = column_major(a_scale)
        b_scale = b_scale.T if case.scales == "block" else b_scale.T.contiguous()
    is_fast = case.accumulate == "fast"
    return operands.a, operands.b.T, a_scale, b_scale, None, None, operands.dtype, is_fast


def _scaled_mm(operands: Operands) -> Call | None:
    return partial(torch_on_gpu()._scaled_mm, *scaled_mm_arguments(operands))


def _deep_gemm(operands: Operands) -> Call | None:
    if operands.case.scales != "block" or not find_spec("deep_gemm"):
        return None
    import deep_gemm

    a = operands.a, deep_gemm.get_mn_major_tma_aligned_tensor(operands.a_scale)
    out = torch_on_gpu().empty(operands.case.shape[:2], dtype=operands.dtype, device="cuda")

    def call() -> Any:
        deep_gemm.fp8_gemm_nt(a, (operands.b, operands.b_scale), out)
        return out

    return call


def _humming(operands: Operands) -> Call | None:
    if operands.case.scales != "block" or not find_spec("humming"):
        return None
    from humming.layer import HummingLayer

    _, n, k = operands.case.shape
    if n % 128:
        raise ValueError("it has no partial blocks of scales")
    layer = HummingLayer(
        shape_n=n,
        shape_k=k,
        weight_config={"quant_method": "fp8", "weight_block_size": (128, 128)},
        input_config={"dtype": "float8e4m3", "group_size": 128},
        torch_dtype=operands.dtype,
    ).cuda()
    layer.load_from_tensors({"weight": operands.b, "weight_scale_inv": operands.b_scale})
    layer.transform()
    return lambda: layer(operands.a, input_scale=operands.a_scale)


_PEERS = {TORCH: _scaled_mm, "deep_gemm": _deep_gemm, "humming": _humming}
NAMES = tuple(_PEERS)


def available(operands: Operands, refused: Callable[[str, str], None]) -> dict[str, Call]:
    """The peers that are installed, and that take this case and get it right."""
    calls = {}
    for name, prepare in _PEERS.items():
        try:
            if call := prepare(operands):
                operands.check_peer(call(), name)
                calls[name] = call
        except Exception as refusal:  # each library refuses in its own way
            refused(name, str(refusal).partition("\n")[0])
    return calls

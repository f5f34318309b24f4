"""The benchmark's measurements of dynamic quantisation, alone and in a matmul's epilogue."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

from compiler_plugin.layers import BLOCKS, Input, Layer, Quantise
from compiler_plugin.spec.tensors import block_along
from fp8_iree import api
from fp8_iree.compiler.layers import layer_source
from fp8_iree.errors import Error
from fp8_iree.measure import timing
from fp8_iree.measure.tables import Row
from fp8_iree.measure.timing import torch_on_gpu
from fp8_iree.runtime.program import Program
from fp8_iree_bench import peers
from fp8_iree_bench.cases import Case, bytes_a_microsecond
from fp8_iree_bench.checking import BoundCall
from fp8_iree_bench.gpu_sections import Section
from fp8_iree_bench.operands import Operands

_LARGEST = 448.0
#: E4M3's rounding error: relative for a normal value, and absolute for a subnormal one.
_HALF_STEP, _HALF_SMALLEST = 2.0**-4, 2.0**-10
#: What a sum near 1 may be off by before it is quantised, with its rounding to bf16.
_TOLERANCE = {"precise": 1e-2, "fast": 1e-1}


def _in_blocks(x: Any, block: str) -> Any:
    """A view of a matrix as blocks down, rows of a block, blocks across and columns of a block."""
    rows, columns = (block_along(BLOCKS[block], a) or n for a, n in zip("mn", x.shape, strict=True))
    return x.reshape(x.shape[0] // rows, rows, x.shape[1] // columns, columns)


def _quantised(x: Any, block: str) -> tuple[Any, Any]:
    """Codes and scales, in PyTorch. Divisors are tensors, or it would use their reciprocals."""
    import torch

    blocks = _in_blocks(x.float(), block)
    amax = blocks.abs().amax(dim=(1, 3), keepdim=True)
    scale = (amax / torch.full_like(amax, _LARGEST)).clamp(min=torch.finfo(torch.float32).tiny)
    codes = (blocks / scale).clamp(-_LARGEST, _LARGEST).to(torch.float8_e4m3fn)
    return codes.reshape(x.shape), scale


def _bound(program: Program, layer: Layer, inputs: Sequence[Any]) -> BoundCall:
    """A call of a quantising layer, which gives the codes and the scales."""
    torch = torch_on_gpu()
    codes, scales = (torch.empty(layer.shape(e), device="cuda") for e in layer.results.values())
    return BoundCall(program, inputs, codes.to(torch.float8_e4m3fn), scales)


@dataclass(frozen=True)
class _Matrix:
    shape: tuple[int, int]
    block: str

    @property
    def layer(self) -> Layer:
        return Layer.of(self.shape, Input("bf16"), Quantise(BLOCKS[self.block]))

    def compile(self, target: str | None) -> Program:
        return api.compile(layer_source(self.layer), target)


@dataclass(frozen=True)
class Quantising(Section):
    """From bf16 to E4M3 and scales, beside PyTorch's plain cast, which moves the same bytes."""

    def trials(self) -> Sequence[tuple[_Matrix]]:
        shapes = (4096, 14336), (16384, 8192), (4096, 4096)
        return [(_Matrix(*fields),) for fields in product(shapes, BLOCKS)]

    def measure(self, *cases: _Matrix) -> Row:
        torch, (case,) = torch_on_gpu(), cases
        x = (
            torch.randn(case.shape, device="cuda") * torch.rand(case.shape[0], 1).cuda()
        ).bfloat16()
        call = _bound(case.compile(self.target), case.layer, [x])
        ours, cast = timing.kernel_microseconds([call, lambda: x.to(torch.float8_e4m3fn)])
        for result, expected in zip(call.afresh(), _quantised(x, case.block), strict=True):
            if not torch.equal(
                *(tensor.flatten().view(torch.uint8) for tensor in (result, expected))
            ):
                raise Error(f"fp8_iree's bits differ from PyTorch's on {case}")
        # No scale of a whole tensor is known until all of it has been read.
        moved = x.nbytes * (1 if BLOCKS[case.block] else 2) + sum(
            tensor.nbytes for tensor in call()
        )
        label = {"shape": "x".join(map(str, case.shape)), "block": case.block}
        return label | {
            "ours": ours,
            "cast": cast,
            "of_bandwidth": moved / ours / bytes_a_microsecond(),
        }


@dataclass(frozen=True)
class _QuantisingLayer:
    case: Case

    @property
    def layer(self) -> Layer:
        return self.case.layer.then(Quantise(BLOCKS["1x128"]))

    def compile(self, target: str | None) -> Program:
        options = {"accumulate": self.case.accumulate, "config": self.case.config}
        return api.compile(layer_source(self.layer), target, **options)


@dataclass(frozen=True)
class QuantisingEpilogue(Section):
    """Row scales, a bias, GELU and then E4M3 in blocks of 1x128, beside `torch.compile`."""

    def trials(self) -> Sequence[tuple[_QuantisingLayer, Case]]:
        cases = [Case((4096, 14336, 4096), form, "tanh") for form in ("row-precise", "row-fast")]
        return [(_QuantisingLayer(case), case) for case in cases]

    def measure(self, *cases: Any) -> Row:
        torch, (fused, case) = torch_on_gpu(), cases
        operands, program = Operands(case), fused.compile(self.target)
        inputs = operands.inputs

        def in_torch(a: Any, b: Any, a_scale: Any, b_scale: Any, bias: Any) -> Any:
            options = {"out_dtype": torch.bfloat16, "use_fast_accum": case.accumulate == "fast"}
            y = torch._scaled_mm(a, b.T, a_scale[:, None], b_scale[None, :], bias, **options)
            return _quantised(torch.nn.functional.gelu(y, approximate="tanh"), "1x128")

        compiled = torch.compile(in_torch, fullgraph=True, dynamic=False)
        call, peer = _bound(program, fused.layer, inputs), partial(compiled, *inputs)
        ours, theirs, plain = timing.kernel_microseconds([call, peer, self._checked(operands)])
        _check(operands, call.afresh(), "fp8_iree")
        _check(operands, peer(), "torch")
        signature = program.signature()
        kernels = len(signature.matmuls) + len(signature.quantisers)
        label: Row = case.label | {"kernels": kernels}
        return label | {"bf16": plain, "ours": ours, peers.TORCH: theirs, "speedup": theirs / ours}


def _check(operands: Operands, results: Any, who: str) -> None:
    codes, scales = results
    exact, codes = (_in_blocks(tensor.double(), "1x128") for tensor in (operands.exact, codes))
    scales = scales.reshape(len(exact), 1, -1, 1)
    slack = _TOLERANCE[operands.case.accumulate] * exact.abs().amax(dim=3, keepdim=True)
    allowed = exact.abs() * _HALF_STEP + scales * _HALF_SMALLEST + slack
    fills_range = (codes.abs().amax(dim=3) == _LARGEST).all()
    if not (fills_range and ((codes * scales - exact).abs() <= allowed).all()):
        raise Error(f"{who}'s quantised result is wrong on {operands.case}")

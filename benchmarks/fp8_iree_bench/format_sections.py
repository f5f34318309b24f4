"""The benchmark's measurements of other layouts, of the MX formats, and of integers."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import product

from compiler_plugin.layers import Cast, Layer, Matmul, Operand
from compiler_plugin.spec.formats import E8M0
from fp8_iree.measure import timing
from fp8_iree.measure.tables import Row
from fp8_iree_bench.cases import Shape
from fp8_iree_bench.gpu_sections import Section
from fp8_iree_bench.peers import Call
from fp8_iree_bench.stored import LayerCase, StoredOperands

SHAPES = ((4096, 4096, 4096), (16, 8192, 8192))


def plain(shape: Shape, format: str, a_layout: str = "m,k", b_layout: str = "n,k") -> Layer:
    a, b = (Operand.parse(f"{format}[{layout}]") for layout in (a_layout, b_layout))
    if format.startswith("f"):
        return Layer.of(shape, Matmul(a, b), Cast("bf16"))
    return Layer.of(shape, Matmul(a, b, element="i32"))


def mx(shape: Shape, format: str) -> Layer:
    a, b = (Operand.parse(f"{format}[{rows},k]", f"{E8M0}[{rows},k/32]") for rows in "mn")
    return Layer.of(shape, Matmul(a, b), Cast("bf16"))


@dataclass(frozen=True)
class Layouts(Section):
    """Each layout beside the K-major one: as the cost model has it, and as a single dispatch."""

    def trials(self) -> Sequence[tuple[LayerCase, ...]]:
        others = list(product(("m,k", "k,m"), ("n,k", "k,n")))[1:]
        pairs = [
            (plain(shape, format), plain(shape, format, *layouts))
            for shape, format, layouts in product(SHAPES, ("f8E4M3FN", "ui8"), others)
        ]
        return [
            (LayerCase(k_major), LayerCase(other), LayerCase(other, repack=False))
            for k_major, other in pairs
        ]

    def measure(self, *cases: LayerCase) -> Row:
        operands = {layer: StoredOperands(layer) for layer in {case.layer for case in cases}}
        calls = [operands[case.layer].checked_call(case.compile(self.target)) for case in cases]
        k_major, ours, single = timing.kernel_microseconds(calls)
        times = {"k_major": k_major, "ours": ours, "one_dispatch": single}
        return cases[1].label | times | {"speed": k_major / ours}


@dataclass(frozen=True)
class Mx(Section):
    """Both operands in an MX format, beside the best of a few tilings of `tl.dot_scaled`."""

    def trials(self) -> Sequence[tuple[LayerCase, ...]]:
        return [(LayerCase(mx(*fields)),) for fields in product(SHAPES, ("f8E4M3FN", "f4E2M1FN"))]

    def measure(self, *cases: LayerCase) -> Row:
        (case,), peers = cases, []
        operands = StoredOperands(case.layer)
        if find_spec("triton"):
            from fp8_iree_bench import triton_mx

            peers = list(triton_mx.calls(operands))
        for call in peers:
            operands.check(call(), "Triton")
        calls: list[Call] = [operands.checked_call(case.compile(self.target)), *peers]
        ours, *others = timing.kernel_microseconds(calls)
        peer = {"triton": min(others), "speedup": min(others) / ours} if others else {}
        return case.label | {"ours": ours} | peer


@dataclass(frozen=True)
class Integers(Section):
    """The exact product of signed bytes, beside `torch._int_mm`."""

    def trials(self) -> Sequence[tuple[LayerCase, ...]]:
        return [(LayerCase(plain((size,) * 3, "si8")),) for size in (2048, 4096, 8192)]

    def measure(self, *cases: LayerCase) -> Row:
        (case,), torch = cases, timing.torch_on_gpu()
        operands = StoredOperands(case.layer)
        a, b = (tensor.view(torch.int8) for tensor in operands.stored.values())
        operands.check(torch._int_mm(a, b.T), "torch")
        calls: list[Call] = [
            operands.checked_call(case.compile(self.target)),
            lambda: torch._int_mm(a, b.T),
        ]
        ours, peer = timing.kernel_microseconds(calls)
        return case.label | {"ours": ours, "torch": peer, "speedup": peer / ours}

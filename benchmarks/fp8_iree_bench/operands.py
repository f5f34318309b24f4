"""Random E4M3 operands and f32 scales on the GPU, for one of the benchmark's cases."""

from typing import Any

from compiler_plugin.layers import SCALE_FORMS
from compiler_plugin.rounding import ceil_div
from compiler_plugin.spec.tensors import Indexing, block_along
from fp8_iree.measure.timing import import_torch, torch_on_gpu
from fp8_iree.runtime.program import Program
from fp8_iree_bench.cases import Case
from fp8_iree_bench.checking import BoundCall, Checker


class Operands(Checker):
    def __init__(
        self, case: Case, uniform: bool = False, device: str = "cuda", seed: int = 0
    ) -> None:
        torch = torch_on_gpu() if device == "cuda" else import_torch()
        dtype = {"bf16": torch.bfloat16, "f32": torch.float32}[case.result]
        super().__init__(case, dtype, case.accumulate)
        self.case = case
        self.sizes = dict(zip("mnk", case.shape, strict=True))
        m, n, k = case.shape
        torch.manual_seed(m + n + k + seed)
        draw = torch.rand if uniform else torch.randn
        self.a, self.b = (draw(rows, k, device=device).to(torch.float8_e4m3fn) for rows in (m, n))
        # Sums come out near 1, where GELU is far from both of its straight parts.
        self.a_scale, self.b_scale = (
            (torch.rand(self._shape(indexing), device=device) + 0.5) * k**-0.25
            for indexing in SCALE_FORMS[case.scales]
        )
        self.bias = [torch.randn(n, device=device).to(self.dtype)] if case.gelu else []

    def _shape(self, indexing: Indexing) -> list[int]:
        return [ceil_div(self.sizes[dim.axis], dim.block) for dim in indexing]

    def dequantised(self, name: str) -> Any:
        lhs, rhs = SCALE_FORMS[self.case.scales]
        sides = {"a": (self.a, self.a_scale, lhs, "m"), "b": (self.b, self.b_scale, rhs, "n")}
        data, scale, indexing, axis = sides[name]
        blocks = [block_along(indexing, along) or self.sizes[along] for along in (axis, "k")]
        scale = scale.double().reshape(ceil_div(self.sizes[axis], blocks[0]), -1)
        spread = scale.repeat_interleave(blocks[0], 0).repeat_interleave(blocks[1], 1)
        return data.double() * spread[: data.shape[0], : data.shape[1]]

    def epilogue(self, sums: Any) -> Any:
        if not self.case.gelu:
            return sums
        form = "tanh" if self.case.gelu == "tanh" else "none"
        return import_torch().nn.functional.gelu(sums + self.bias[0], approximate=form)

    @property
    def inputs(self) -> list[Any]:
        return [self.a, self.b, self.a_scale, self.b_scale, *self.bias]

    def empty_result(self) -> Any:
        return self.a.new_empty(self.case.shape[:2], dtype=self.dtype)

    def bind(self, program: Program) -> BoundCall:
        return BoundCall(program, self.inputs, self.empty_result())

"""Random operands on the GPU, and the float64 result that every timed call is checked against."""

from functools import cached_property
from typing import Any

from compiler_plugin.layers import SCALE_FORMS
from compiler_plugin.planning.problem import Indexing, block_along
from compiler_plugin.rounding import ceil_div
from fp8_iree import arrays
from fp8_iree.bench.cases import Case
from fp8_iree.bench.timing import import_torch, torch_on_gpu
from fp8_iree.errors import Error
from fp8_iree.program import Program

#: The error allowed an element beyond its rounding, relative to the typical size of such a sum.
_TOLERANCE = {"precise": 2e-3, "fast": 1e-1}


class Operands:
    def __init__(
        self, case: Case, uniform: bool = False, device: str = "cuda", seed: int = 0
    ) -> None:
        torch = torch_on_gpu() if device == "cuda" else import_torch()
        self.case = case
        self.sizes = dict(zip("mnk", case.shape, strict=True))
        m, n, k = case.shape
        torch.manual_seed(m + n + k + seed)
        draw = torch.rand if uniform else torch.randn
        self.a, self.b = (draw(rows, k, device=device).to(torch.float8_e4m3fn) for rows in (m, n))
        # Sums come out near 1, where GELU is far from both of its straight parts.
        self.a_scale, self.b_scale = (
            (torch.rand(self._shape(each), device=device) + 0.5) * k**-0.25
            for each in SCALE_FORMS[case.scales]
        )
        self.dtype = {"bf16": torch.bfloat16, "f32": torch.float32}[case.result]
        self.bias = [torch.randn(n, device=device).to(self.dtype)] if case.gelu else []

    def _shape(self, indexing: Indexing) -> list[int]:
        return [ceil_div(self.sizes[dim.axis], dim.block) for dim in indexing]

    def _dequantised(self, data: Any, scale: Any, indexing: Indexing, axis: str) -> Any:
        blocks = [block_along(indexing, each) or self.sizes[each] for each in (axis, "k")]
        scale = scale.double().reshape(ceil_div(self.sizes[axis], blocks[0]), -1)
        spread = scale.repeat_interleave(blocks[0], 0).repeat_interleave(blocks[1], 1)
        return data.double() * spread[: data.shape[0], : data.shape[1]]

    @cached_property
    def _expected(self) -> tuple[Any, Any]:
        """The exact result, and the typical size of each element's sum."""
        lhs, rhs = SCALE_FORMS[self.case.scales]
        a = self._dequantised(self.a, self.a_scale, lhs, "m")
        b = self._dequantised(self.b, self.b_scale, rhs, "n")
        exact = a @ b.T
        if self.case.gelu:
            form = "tanh" if self.case.gelu == "tanh" else "none"
            exact = torch_on_gpu().nn.functional.gelu(exact + self.bias[0], approximate=form)
        return exact, a.norm(dim=1)[:, None] * b.norm(dim=1) / self.sizes["k"] ** 0.5

    @property
    def exact(self) -> Any:
        return self._expected[0]

    def relative_error(self, result: Any) -> float:
        exact, _ = self._expected
        return float((result - exact).norm() / exact.norm())

    def check(self, result: Any, who: str) -> None:
        exact, typical = self._expected
        rounding = exact.abs() * torch_on_gpu().finfo(self.dtype).eps / 2
        right = (result - exact).abs() <= rounding + typical * _TOLERANCE[self.case.accumulate]
        if not right.all():
            first = (~right).nonzero()[0].tolist()
            wrong = f"{int((~right).sum())} elements, first at {first}"
            raise Error(f"{who} is wrong on {self.case} in {wrong}")

    def bind(self, program: Program) -> "BoundCall":
        out = torch_on_gpu().full(
            self.case.shape[:2], float("nan"), dtype=self.dtype, device="cuda"
        )
        return BoundCall(program, [self.a, self.b, self.a_scale, self.b_scale, *self.bias], out)


class BoundCall:
    """Runs a program on tensors that are wrapped once, into storage that starts as NaN."""

    def __init__(self, program: Program, inputs: list[Any], out: Any) -> None:
        self._program, self._result = program, out
        self._inputs = [arrays.to_device(each) for each in inputs]
        self._out = arrays.to_device(out)

    def __call__(self) -> Any:
        self._program(*self._inputs, out=self._out)
        return self._result

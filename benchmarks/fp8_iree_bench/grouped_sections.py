"""The benchmark's measurements of batches, and of groups of rows."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, product
from typing import Any

from fp8_iree.measure import timing
from fp8_iree.measure.tables import Row
from fp8_iree_bench.cases import Case
from fp8_iree_bench.gpu_sections import Section
from fp8_iree_bench.operands import Operands

_PEER = "torch._scaled_grouped_mm"
#: Each group's rows, for N = 4096 and K = 7168.
_GROUPS = {
    "8 x 2048": (2048,) * 8,
    "8 uneven": (5210, 377, 0, 2931, 1500, 64, 4099, 2203),
    "32 x 64": (64,) * 32,
    "32 uneven": (3, 150, 0, 71, 29, 110, 64, 85) * 4,
}


@dataclass(frozen=True)
class GroupedCase:
    rows: tuple[int, ...]
    n: int
    k: int
    form: str
    #: The groups are of one size, and are passed as a batch with no offsets.
    is_batch: bool = False

    @property
    def flops(self) -> int:
        return 2 * sum(self.rows) * self.n * self.k

    def groups(self, device: str) -> list[Operands]:
        cases = [Case((m, self.n, self.k), self.form) for m in self.rows]
        return [Operands(case, device=device, seed=seed) for seed, case in enumerate(cases)]

    def arguments(self, groups: Sequence[Operands]) -> tuple[Any, ...]:
        """The groups' operands, joined as `torch._scaled_grouped_mm` takes them."""
        torch = timing.import_torch()
        join = torch.stack if self.is_batch else torch.cat
        a, a_scale = join([group.a for group in groups]), join([group.a_scale for group in groups])
        b = torch.stack([group.b for group in groups]).transpose(1, 2)
        b_scale = torch.stack([group.b_scale for group in groups])
        ends = torch.tensor([*accumulate(self.rows)], dtype=torch.int32, device=a.device)
        rest = None, None, torch.bfloat16, self.form.endswith("-fast")
        b_scale = b_scale.transpose(1, -1)
        return a, b, a_scale, b_scale, None if self.is_batch else ends, *rest

    def check(self, result: Any, groups: Sequence[Operands], who: str) -> None:
        for part, group in zip(result.flatten(0, -2).split(self.rows), groups, strict=True):
            if len(part):
                group.check(part, who)

    def compile(self, target: str | None) -> None:
        arguments = self.arguments(self.groups("meta"))
        from fp8_iree.torch import compile_ahead, scaled_grouped_mm

        compile_ahead(scaled_grouped_mm, *arguments, target=target)

    def contenders(self) -> dict[str, Callable[[], Any]]:
        """Our call and the peer's, each of which has been run once and checked."""
        from fp8_iree.torch import scaled_grouped_mm

        torch, groups = timing.torch_on_gpu(), self.groups("cuda")
        arguments = self.arguments(groups)
        calls = {"ours": partial(scaled_grouped_mm, *arguments)}
        self.check(calls["ours"](), groups, "fp8_iree")
        peer = partial(torch._scaled_grouped_mm, *arguments)
        try:
            result = peer()
        except (RuntimeError, ValueError) as error:
            reason = str(error).partition("\n")[0]
            print(f"{_PEER} is left out of {self.form}: {reason}", file=sys.stderr)
            return dict(calls)
        self.check(result, groups, _PEER)
        return {**calls, _PEER: peer}


def _timed(case: GroupedCase, calls: dict[str, Callable[[], Any]]) -> Row:
    times = timing.microseconds_by_name(calls)
    speedup = times[_PEER] / times["ours"] if _PEER in times else None
    rate = case.flops / times["ours"] / 1e6
    return {"form": case.form, "TFLOP/s": rate, "speedup": speedup} | times


@dataclass(frozen=True)
class Groups(Section):
    """A mixture of experts' layer, through `scaled_grouped_mm`, beside PyTorch's."""

    def trials(self) -> Sequence[tuple[GroupedCase]]:
        cases = product(("row-fast", "row-precise", "block"), _GROUPS.values())
        return [(GroupedCase(rows, 4096, 7168, form),) for form, rows in cases]

    def measure(self, *cases: GroupedCase) -> Row:
        (case,) = cases
        name = next(name for name, rows in _GROUPS.items() if rows == case.rows)
        return {"groups": name} | _timed(case, case.contenders())


@dataclass(frozen=True)
class Batches(Section):
    """64 matmuls of 512x512x512, beside PyTorch's and beside our one of 32768x512x512."""

    def trials(self) -> Sequence[tuple[GroupedCase, Case]]:
        return [
            (GroupedCase((512,) * 64, 512, 512, form, is_batch=True), Case((32768, 512, 512), form))
            for form in ("row-fast", "row-precise")
        ]

    def measure(self, *cases: Any) -> Row:
        batch, tall = cases
        row = _timed(batch, batch.contenders() | {"one matmul": self._checked(Operands(tall))})
        return row | {"of one matmul": row["one matmul"] / row["ours"]}

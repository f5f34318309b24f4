"""The benchmark's measurements of the PyTorch ops. PyTorch is imported only when they are used."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from fp8_iree.measure.tables import Row
from fp8_iree.measure.timing import import_torch, torch_on_gpu
from fp8_iree_bench import peers
from fp8_iree_bench.cases import Case
from fp8_iree_bench.gpu_sections import Section
from fp8_iree_bench.graphs import captured, in_turns, replay_microseconds
from fp8_iree_bench.operands import Operands


def _host_time(
    function: Callable[..., Any], *arguments: Any, calls: int = 200
) -> tuple[float, Any]:
    """The microseconds that a call takes to return, and the last call's result."""
    torch_on_gpu().cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        result = function(*arguments)
    return (time.perf_counter() - start) / calls * 1e6, result


@dataclass(frozen=True)
class OpCase:
    case: Case

    def compile(self, target: str | None) -> None:
        arguments = peers.scaled_mm_arguments(Operands(self.case, device="meta"))
        from fp8_iree.torch import compile_ahead, scaled_mm

        compile_ahead(scaled_mm, *arguments, target=target)


@dataclass(frozen=True)
class HostTime(Section):
    """The host's time for a call that allocates its result, while the GPU keeps up."""

    def trials(self) -> Sequence[tuple[OpCase]]:
        forms = "tensor-precise", "row-precise", "block"
        return [(OpCase(Case((16, 1024, 1024), form)),) for form in forms]

    def measure(self, *cases: OpCase) -> Row:
        from fp8_iree.torch import scaled_mm

        torch, operands = torch_on_gpu(), Operands(cases[0].case)
        arguments = peers.scaled_mm_arguments(operands)

        def time_one(op: Callable[..., Any]) -> float:
            microseconds, result = _host_time(op, *arguments)
            if op is scaled_mm:
                operands.check(result, "fp8_iree")
            return microseconds

        ours, theirs = in_turns([scaled_mm, torch._scaled_mm], time_one)
        times = {"ours": ours, peers.TORCH: theirs, "ratio": ours / theirs}
        return {"form": operands.case.form} | times


@dataclass(frozen=True)
class _LayerCase:
    recipe: str

    def build(self, device: str) -> tuple[Any, Any]:
        """A float layer, and an input for it."""
        torch = import_torch()
        like = {"device": device, "dtype": torch.bfloat16}
        return torch.nn.Linear(1024, 1024, **like), torch.randn(16, 1024, **like)

    def compile(self, target: str | None) -> None:
        from fp8_iree.torch import compile_ahead, quantize_model

        compile_ahead(quantize_model(self.build("meta")[0], self.recipe), target=target)


@dataclass(frozen=True)
class LayerHostTime(Section):
    """The host's time for a quantised layer: called, through its weight, and as a float layer."""

    def trials(self) -> Sequence[tuple[_LayerCase]]:
        return [(_LayerCase(recipe),) for recipe in ("row", "int4-weights")]

    def measure(self, *cases: _LayerCase) -> Row:
        from fp8_iree.torch import Linear

        torch, (case,) = torch_on_gpu(), cases
        plain, x = case.build("cuda")
        layer = Linear.from_float(plain, case.recipe)
        contenders = {
            "layer": layer,
            "through_weight": lambda x: torch.nn.functional.linear(x, layer.weight, layer.bias),
            "bf16": plain,
        }
        with torch.no_grad():
            times = in_turns([*contenders.values()], lambda call: _host_time(call, x)[0])
        return {"recipe": case.recipe} | dict(zip(contenders, times, strict=True))


@dataclass(frozen=True)
class _MlpCase:
    tokens: int
    recipe: str
    accumulate: str

    def compile(self, target: str | None) -> None:
        torch = import_torch()
        from fp8_iree.torch import compile_ahead
        from fp8_iree_bench import mlp

        block = mlp.ours(self.recipe, self.accumulate, "meta")
        x = torch.empty(self.tokens, block.in_features, dtype=torch.bfloat16, device="meta")
        compile_ahead(block, x, target=target)


@dataclass(frozen=True)
class Mlp(Section):
    """Llama 3 8B's MLP block from bf16 to bf16, in a CUDA graph, beside `torch.compile`'s."""

    def trials(self) -> Sequence[tuple[_MlpCase]]:
        forms = ("row", "fast"), ("row", "precise"), ("block", "precise")
        return [(_MlpCase(tokens, *form),) for form, tokens in product(forms, (16, 4096))]

    def measure(self, *cases: _MlpCase) -> Row:
        from fp8_iree_bench import mlp

        torch, (case,) = torch_on_gpu(), cases
        block = mlp.ours(case.recipe, case.accumulate, "cuda")
        x = torch.randn(case.tokens, block.in_features, device="cuda").bfloat16()
        contenders: dict[str, Any] = {"ours": block, **mlp.on_scaled_mm(block)}
        graphs, results = zip(
            *(captured(function, x) for function in contenders.values()), strict=True
        )

        ours, *theirs = times = in_turns(graphs, replay_microseconds)
        mlp.check(block, x, dict(zip(contenders, results, strict=True)))
        label = {"tokens": case.tokens, "form": f"{case.recipe}-{case.accumulate}"}
        return label | dict(zip(contenders, times, strict=True)) | {"speedup": min(theirs) / ours}

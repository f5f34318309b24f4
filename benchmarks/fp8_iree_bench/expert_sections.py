"""The benchmark's measurements of mixtures of experts. PyTorch is imported when they run."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import Any

from fp8_iree.measure import timing
from fp8_iree.measure.tables import Row
from fp8_iree_bench.checking import checked_error
from fp8_iree_bench.gpu_sections import Section, speedups_over
from fp8_iree_bench.graphs import captured

#: Each model's number of experts, its width, and an expert's width on one of its GPUs.
_MODELS = {"Qwen3-30B": (128, 2048, 768), "DeepSeek-V3, an eighth": (256, 7168, 256)}
_TOKENS = 1, 16, 256, 4096
#: The most relative error of a block against one that rounds no activation. FP8 gives about 0.04.
_MOST_ERROR = 0.07
_PEERS = "deep_gemm", "humming"


@dataclass(frozen=True)
class BlockCase:
    model: str
    tokens: int

    @property
    def label(self) -> Row:
        return {"model": self.model, "tokens": self.tokens}

    def module_and_inputs(self, device: str) -> tuple[Any, ...]:
        timing.import_torch()
        from fp8_iree_bench import experts

        count, width, _ = sizes = _MODELS[self.model]
        return experts.module(*sizes, device), experts.routed(self.tokens, count, width, device)

    def compile(self, target: str | None) -> None:
        from fp8_iree.torch import compile_ahead

        module, inputs = self.module_and_inputs("meta")
        compile_ahead(module, *inputs, target=target)


@dataclass(frozen=True)
class MatmulCase(BlockCase):
    #: The projections that are joined in the weights.
    roles: tuple[str, ...]

    def arguments(self, device: str) -> tuple[Any, ...]:
        """What `scaled_grouped_mm` takes, with the rows sorted by expert."""
        from fp8_iree_bench import experts

        torch, (module, (_, choices, _)) = timing.import_torch(), self.module_and_inputs(device)
        b, b_scale = experts.weights(module, *self.roles)
        a, a_scale = experts.quantise(torch.randn(choices.numel(), b.shape[2], device=device))
        ends = (choices.flatten() <= torch.arange(len(b), device=device)[:, None]).sum(1).int()
        return a, b.mT, a_scale, b_scale.mT, ends

    def compile(self, target: str | None) -> None:
        from fp8_iree.torch import compile_ahead, scaled_grouped_mm

        compile_ahead(scaled_grouped_mm, *self.arguments("meta"), target=target)


@dataclass(frozen=True)
class ExpertMatmuls(Section):
    """One grouped matmul with block scales, beside DeepGEMM on rows that are padded beforehand."""

    def trials(self) -> Sequence[tuple[MatmulCase]]:
        cases = product(_MODELS, (("gate", "up"), ("down",)), _TOKENS)
        return [(MatmulCase(model, tokens, roles),) for model, roles, tokens in cases]

    def measure(self, *cases: MatmulCase) -> Row:
        from fp8_iree.torch import scaled_grouped_mm

        (case,) = cases
        arguments = case.arguments("cuda")
        calls = {"ours": partial(scaled_grouped_mm, *arguments)}
        if find_spec("deep_gemm"):
            calls["deep_gemm"], places = _padded_deep_gemm(*arguments)
            checked_error("ours", calls["ours"](), calls["deep_gemm"]()[places], 5e-3)
        times = timing.microseconds_by_name(calls)
        speedup = times["deep_gemm"] / times["ours"] if "deep_gemm" in times else None
        return case.label | {"matmul": case.roles[-1], "speedup": speedup} | times


def _padded_deep_gemm(a: Any, b: Any, a_scale: Any, b_scale: Any, ends: Any) -> tuple[Any, Any]:
    """DeepGEMM's call, and the row of its result for each row of `a`."""
    import deep_gemm

    from fp8_iree_bench import experts

    torch = timing.torch_on_gpu()
    counts = ends.diff(prepend=ends.new_zeros(1))
    rows = int(((counts + 127) // 128).sum()) * 128
    places, _, groups = experts.padded_places(torch.repeat_interleave(counts.long()), len(b), rows)
    codes, scales = (x.new_zeros(rows, x.shape[1]) for x in (a.view(torch.uint8), a_scale))
    codes[places], scales[places] = a.view(torch.uint8), a_scale
    padded = codes.view(a.dtype), deep_gemm.get_mn_major_tma_aligned_tensor(scales)
    out = a.new_empty(rows, b.shape[2], dtype=torch.bfloat16)

    def call() -> Any:
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(padded, (b.mT, b_scale.mT), out, groups)
        return out

    return call, places


@dataclass(frozen=True)
class ExpertBlocks(Section):
    """A whole block from bf16 to bf16, as a CUDA graph."""

    def trials(self) -> Sequence[tuple[BlockCase]]:
        return [(BlockCase(*fields),) for fields in product(_MODELS, _TOKENS)]

    def measure(self, *cases: BlockCase) -> Row:
        from fp8_iree_bench import experts

        (case,), torch = cases, timing.torch_on_gpu()
        module, (x, *routes) = case.module_and_inputs("cuda")
        peers = experts.Peers(
            experts.weights(module, "gate", "up"), experts.weights(module, "down")
        )
        wanted = experts.exact(module, x, *routes)

        def replay(name: str, block: Callable[..., Any]) -> Callable[[], object]:
            graph, result = captured(lambda x: block(x, *routes), x)
            graph.replay()
            checked_error(name, result, wanted, _MOST_ERROR)
            return lambda: (graph.replay(), block)  # the graph uses the block's tensors

        torch.compiler.reset()
        calls = {"ours": replay("ours", module)}
        for name in filter(find_spec, _PEERS):
            try:
                calls[name] = replay(name, getattr(peers, name)(routes[0]))
            except Exception as refusal:  # each library refuses in its own way
                print(f"{name} is left out of {case}: {refusal!r}", file=sys.stderr)
        times = timing.microseconds_by_name(calls)
        fastest = min((times[name] for name in _PEERS if name in times), default=None)
        return case.label | {"speedup": fastest and fastest / times["ours"]} | times

    def summary(self, rows: Sequence[Row]) -> Iterator[Row]:
        timed = [{"ours": 1, "fastest": row["speedup"]} for row in rows if row["speedup"]]
        if speedups := speedups_over("fastest", timed):
            yield speedups

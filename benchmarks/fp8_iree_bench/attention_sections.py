"""The benchmark's measurements of attention. Tensors are stored as batch, token, head."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from fp8_iree.measure import timing
from fp8_iree.measure.tables import Row
from fp8_iree_bench.cases import bytes_a_microsecond
from fp8_iree_bench.checking import checked_error
from fp8_iree_bench.gpu_sections import Section, speedups_over
from fp8_iree_bench.graphs import captured
from fp8_iree_bench.peers import Call

#: The most relative error against bf16 attention. Rounding to FP8 gives about 0.055.
_MOST_ERROR = 0.1
_error = partial(checked_error, most=_MOST_ERROR)


@dataclass(frozen=True)
class AttentionCase:
    batch: int
    heads: int
    tokens: int
    size: int
    is_causal: bool = False

    @property
    def label(self) -> Row:
        sizes = f"{self.batch}, {self.heads}, {self.tokens}, {self.size}"
        return {"shape": sizes + ", causal" * self.is_causal}

    @property
    def flops(self) -> int:
        return (4 - 2 * self.is_causal) * self.batch * self.heads * self.tokens**2 * self.size

    def operands(self, device: str) -> list[Any]:
        torch, shape = timing.import_torch(), (self.batch, self.tokens, self.heads, self.size)
        torch.manual_seed(0)
        return [torch.randn(shape, device=device).bfloat16().transpose(1, 2) for _ in "qkv"]

    def ours(self, floats: Sequence[Any]) -> dict[str, Call]:
        """Our calls on FP8 operands with a scale each, and on the floats."""
        from fp8_iree.torch import scaled_dot_product_attention

        attend = partial(scaled_dot_product_attention, is_causal=self.is_causal)
        codes, scales = zip(*map(_quantised, floats), strict=True)
        named = dict(zip(("query_scale", "key_scale", "value_scale"), scales, strict=True))
        return {"ours": partial(attend, *codes, **named), "ours_bf16": partial(attend, *floats)}

    def compile(self, target: str | None) -> None:
        for call in self.ours(self.operands("meta")).values():
            _compile(call, target)


def _compile(call: Call, target: str | None) -> None:
    from fp8_iree.torch import compile_ahead

    compile_ahead(lambda _: call(), None, target=target)


def _quantised(x: Any) -> tuple[Any, Any]:
    scale = x.abs().amax().float() / 448
    return (x.float() / scale).to(timing.import_torch().float8_e4m3fn), scale


def _replayed(call: Call) -> tuple[Call, Any]:
    """A call as a CUDA graph, where the host leaves no gap between kernels, and its result."""
    graph, result = captured(lambda _: call(), None)
    graph.replay()
    return graph.replay, result


def _cudnn_bf16(case: AttentionCase, floats: Sequence[Any]) -> Call:
    torch = timing.torch_on_gpu()

    def call() -> Any:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                *floats, is_causal=case.is_causal
            )

    return call


def _cudnn(case: AttentionCase, floats: Sequence[Any], wanted: Any) -> tuple[Call, Call]:
    """cuDNN's FP8 attention, and a function that dequantises its result, which is FP8."""
    import cudnn

    torch, types = timing.torch_on_gpu(), cudnn.data_type
    graph = cudnn.pygraph(
        io_data_type=types.FP8_E4M3,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
    )
    codes, scales = zip(*map(_quantised, floats), strict=True)
    result, result_scale = _quantised(wanted)
    factors = (*scales, scales[0].new_tensor(2**-8), scales[0].new_tensor(2**8), 1 / result_scale)
    numbers = [factor.view(1, 1, 1, 1) for factor in factors]
    inputs = [
        graph.tensor(dim=x.shape, stride=x.stride(), data_type=type)
        for tensors, type in ((codes, types.FP8_E4M3), (numbers, types.FLOAT))
        for x in tensors
    ]
    options = {"attn_scale": case.size**-0.5, "use_causal_mask": case.is_causal}
    output, _, *maxima = graph.sdpa_fp8(*inputs, generate_stats=False, **options)
    written = {
        output: result.zero_(),
        **{maximum: torch.empty_like(numbers[0]) for maximum in maxima},
    }
    for node, x in written.items():
        node.set_output(True).set_dim(x.shape).set_stride(x.stride())
        node.set_data_type(types.FP8_E4M3 if node is output else types.FLOAT)
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")
    given = dict(zip(inputs, (*codes, *numbers), strict=True)) | written
    return partial(graph.execute, given, workspace), lambda: result.float() * result_scale


def _flash(case: AttentionCase, floats: Sequence[Any], wanted: Any) -> tuple[Call, Call]:
    """FlashAttention 3 on FP8 operands, and a function that gives its result."""
    from fa3_fwd_interface import flash_attn_func

    codes, scales = zip(*map(_quantised, floats), strict=True)
    by_head = (scale.expand(case.batch, case.heads).contiguous() for scale in scales)
    named = dict(zip(("q_descale", "k_descale", "v_descale"), by_head, strict=True))
    call = partial(
        flash_attn_func, *(x.transpose(1, 2) for x in codes), causal=case.is_causal, **named
    )
    return call, lambda: call().transpose(1, 2)


#: Each FP8 peer, with the module that it needs.
_PEERS = {"cudnn": ("cudnn", _cudnn), "flash": ("fa3_fwd_interface", _flash)}


@dataclass(frozen=True)
class Attention(Section):
    """Attention from FP8 beside the peers' FP8 kernels, and from bf16 beside cuDNN's bf16 one."""

    def trials(self) -> Sequence[tuple[AttentionCase]]:
        causal = [AttentionCase(1, 32, tokens, 128, True) for tokens in (4096, 16384)]
        others = (1, 24, 4608, 128), (1, 32, 16384, 128), (4, 32, 4096, 64)
        return [(case,) for case in (*causal, *(AttentionCase(*sizes) for sizes in others))]

    def measure(self, *cases: AttentionCase) -> Row:
        (case,) = cases
        floats = case.operands("cuda")
        calls, errors = {"cudnn_bf16": _cudnn_bf16(case, floats)}, {}
        wanted, ours = calls["cudnn_bf16"](), case.ours(floats)
        for name, call in ours.items():
            calls[name], result = _replayed(call)
            errors[f"{name}_error"] = _error(name, result, wanted)
        for name, (module, prepare) in _PEERS.items():
            try:
                if find_spec(module):
                    call, result = prepare(case, floats, wanted)
                    call()
                    errors[f"{name}_error"], calls[name] = _error(name, result(), wanted), call
            except Exception as refusal:  # each library refuses in its own way
                print(f"{name} is left out of {case}: {refusal!r}", file=sys.stderr)
        times = timing.microseconds_by_name(calls)
        return case.label | {"TFLOP/s": case.flops / times["ours"] / 1e6} | times | errors

    def summary(self, rows: Sequence[Row]) -> Iterator[Row]:
        wide = [row for row in rows if ", 128" in row["shape"]]
        for ours, peer, own in (
            ("ours", "cudnn", rows),
            ("ours", "flash", rows),
            ("ours_bf16", "cudnn_bf16", wide),
        ):
            if speedups := speedups_over(peer, own, ours):
                yield speedups


@dataclass(frozen=True)
class DecodingCase:
    """One query for each of 32 heads, over a cache of 8 heads of size 128."""

    batch: int
    keys: int

    def operands(self, device: str) -> list[Any]:
        torch, cache = timing.import_torch(), (self.batch, self.keys, 8, 128)
        torch.manual_seed(0)
        shapes = (self.batch, 1, 32, 128), cache, cache
        return [torch.randn(shape, device=device).bfloat16().transpose(1, 2) for shape in shapes]

    def ours(self, query: Any, *cache: Any) -> Call:
        from fp8_iree.torch import scaled_dot_product_attention

        codes, (key_scale, value_scale) = zip(*map(_quantised, cache), strict=True)
        lengths = query.new_full([self.batch], self.keys, dtype=timing.import_torch().int32)
        named = {"key_scale": key_scale, "value_scale": value_scale, "lengths": lengths}
        return partial(scaled_dot_product_attention, query, *codes, enable_gqa=True, **named)

    def compile(self, target: str | None) -> None:
        _compile(self.ours(*self.operands("meta")), target)


@dataclass(frozen=True)
class Decoding(Section):
    """A bf16 query over an FP8 cache, beside the time to read that cache and PyTorch on bf16."""

    def trials(self) -> Sequence[tuple[DecodingCase]]:
        return [(DecodingCase(*sizes),) for sizes in ((16, 8192), (1, 32768), (64, 1024))]

    def measure(self, *cases: DecodingCase) -> Row:
        (case,), torch = cases, timing.torch_on_gpu()
        floats = case.operands("cuda")
        peer = partial(torch.nn.functional.scaled_dot_product_attention, *floats, enable_gqa=True)
        call = case.ours(*floats)
        ours, result = _replayed(call)
        error, floor = _error("ours", result, peer()), 2 * floats[1].numel() / bytes_a_microsecond()
        times = timing.microseconds_by_name({"ours": ours, "torch_bf16": peer})
        shares = {"floor": floor, "of_floor": floor / times["ours"], "error": error}
        return {"sequences": case.batch, "keys": case.keys} | times | shares

"""Generation with a whole language model as one module, beside the same model in PyTorch."""

import copy
import re
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from fp8_iree import api
from fp8_iree.errors import Error
from fp8_iree.measure import timing
from fp8_iree.measure.tables import Row

#: SmolLM2-135M's configuration. The weights are random, since no time depends on their values.
SMOLLM2 = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
_LENGTH, _PROMPT, _STEPS = 1024, 64, 32

#: The kind of work that a kernel of the module does, by the first pattern that its name matches.
_KINDS = {
    "fp8_matmul": "FP8 matmuls",
    "fp8_quantise": "quantisers",
    f"_{SMOLLM2['vocab_size']}x": "bf16 output layer",
    f"[_x]{_LENGTH}[_x]": "attention and its cache",
    "dispatch": "norms, rotations and the rest",
    "": "copies",
}


def float_model(**changes: Any) -> Any:
    torch = timing.import_torch()
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**SMOLLM2 | changes)).bfloat16().eval()


def quantised(model: Any) -> Any:
    from fp8_iree.torch import quantize_model

    return quantize_model(copy.deepcopy(model), "row", skip="lm_head")


def decode_times(target: str | None) -> Iterator[Row]:
    """Tokens a second at batch 1, with the logits on the host, and then where the time goes."""
    torch = timing.import_torch()
    from fp8_iree.torch import export_decoder
    from fp8_iree.torch.exporting.decoders import Step

    models = {"bf16": float_model()}
    models["FP8"] = quantised(models["bf16"])
    program = api.compile(export_decoder(models["FP8"], _LENGTH, _PROMPT), target)
    device = "cpu" if program.target == "cpu" else "cuda"

    def ours(tokens: Any, *rest: Any) -> Any:
        function = "decode" if len(tokens) == 1 else "prefill"
        return torch.from_numpy(program(tokens, *rest, function=function))

    contenders = {"one module, FP8": ours}
    for name, model in models.items():
        step = Step(model.to(device), _LENGTH)
        contenders[f"PyTorch, {name}"] = partial(_call_on, device, step)
        if device == "cuda":
            contenders[f"PyTorch, {name}, CUDA graphs"] = partial(_replay, step, {})
    tokens = torch.randint(SMOLLM2["vocab_size"], (_PROMPT + _STEPS,))
    with torch.no_grad():
        runs = {name: _generate(step, tokens) for name, step in contenders.items()}

    logits = {name: run[0] for name, run in runs.items()}
    want = logits["PyTorch, FP8"]
    errors = {name: float((got - want).norm() / want.norm()) for name, got in logits.items()}
    # A last bit that differs changes some FP8 codes, which can matter as much as quantising does.
    if not errors["one module, FP8"] < 1.5 * errors["PyTorch, bf16"]:
        steps = (logits["one module, FP8"] - want).norm(dim=1) / want.norm(dim=1)
        raise Error(f"the module's logits are wrong: {errors}; step by step, {steps.tolist()}")
    for name, (_, prefill, decode) in runs.items():
        times = {"tokens_a_second": 1 / decode, "prefill_ms": 1e3 * prefill}
        yield {"run_by": name} | times | {"error_against_fp8": errors[name]}
    if device == "cuda":
        one_step = partial(ours, tokens[:1], torch.tensor(_PROMPT), torch.tensor(0))
        yield from _breakdown(one_step, runs["one module, FP8"][2])


def _generate(step: Callable[..., Any], tokens: Any) -> tuple[Any, float, float]:
    """The logits of a prompt and of each later token, and the seconds of a prefill and a decode."""
    torch = timing.import_torch()
    spans = [(0, _PROMPT)] * 6 + [(start, 1) for start in range(_PROMPT, len(tokens))]
    logits, seconds = [], []
    for start, count in spans:
        arguments = tokens[start : start + count], torch.tensor(start), torch.tensor(count - 1)
        before = time.perf_counter()
        logits.append(step(*arguments))
        seconds.append(time.perf_counter() - before)
    return torch.stack(logits[5:]), statistics.median(seconds[:6]), statistics.median(seconds[6:])


def _call_on(device: str, step: Any, *arguments: Any) -> Any:
    return step(*(argument.to(device) for argument in arguments)).cpu()


def _replay(step: Any, graphs: dict[int, Any], *arguments: Any) -> Any:
    """Call a step through a CUDA graph, of which there is one for each number of tokens."""
    torch, count = timing.torch_on_gpu(), len(arguments[0])
    if count not in graphs:
        inputs = [argument.cuda() for argument in arguments]
        step(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            graphs[count] = graph, inputs, step(*inputs)
    graph, inputs, logits = graphs[count]
    for input, argument in zip(inputs, arguments, strict=True):
        input.copy_(argument)
    graph.replay()
    return logits.cpu()


def _breakdown(step: Callable[[], object], seconds: float) -> Iterator[Row]:
    """The GPU's time in one decode step, by kind of kernel. The rest is the host's, or gaps."""
    profiler = timing.torch_on_gpu().profiler
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_STEPS):
            step()
    launches, busy = Counter[str](), Counter[str]()
    for event in timing.gpu_events(profile):
        kind = next(kind for pattern, kind in _KINDS.items() if re.search(pattern, event["name"]))
        launches[kind] += 1
        busy[kind] += event["dur"]
    for kind, total in busy.most_common():
        yield {"part": kind, "launches": launches[kind] // _STEPS, "microseconds": total / _STEPS}
    yield {"part": "the GPU is idle", "microseconds": 1e6 * seconds - busy.total() / _STEPS}

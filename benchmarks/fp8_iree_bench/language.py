"""A real language model in `transformers`: its loss, its speed on a CPU, and loading it.

These sections fetch the model from the Hugging Face hub.
"""

import copy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from fp8_iree.measure import timing
from fp8_iree.measure.tables import Row
from fp8_iree_bench import decoding

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WINDOWS, _WINDOW = 40, 512
_PROMPT, _NEW_TOKENS, _ROUNDS = 32, 32, 5
_TIMED = ("row", "block", "int8", "int8-weights", "int4-weights", "mxfp4-weights")

#: Prints how many bytes a load adds to the most that the process has had resident.
_LOAD = """
import sys, pathlib, fp8_iree.torch, transformers.quantizers
from transformers import LlamaForCausalLM
def resident(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(field + ":")[2].split()[0])
before = resident("VmRSS")
fp8_iree.torch.from_pretrained(sys.argv[1])
print(resident("VmHWM") - before)
"""


def _model_and_tokens(device: str) -> tuple[Any, Any]:
    """The bf16 model, and windows of the language reference that comes with Python."""
    from transformers import AutoTokenizer

    from fp8_iree.torch import from_pretrained

    text, count = " ".join(" ".join(topics.values()).split()), _WINDOWS * _WINDOW
    tokenizer = AutoTokenizer.from_pretrained(_MODEL)
    tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=count).input_ids
    return from_pretrained(_MODEL, device=device), tokens.view(_WINDOWS, 1, _WINDOW).to(device)


def _quantised(model: Any, recipe: str) -> Any:
    from fp8_iree.torch import quantize_model

    return quantize_model(copy.deepcopy(model), recipe, skip="lm_head")


def losses(target: str | None) -> Iterator[Row]:
    """The mean loss in nats under each recipe, and its increase with that one's standard error."""
    torch = timing.import_torch()
    from fp8_iree.torch.nn.attention import use_attention
    from fp8_iree.torch.nn.recipes import RECIPES

    on_gpu = target != "cpu" and torch.cuda.is_available()
    model, windows = _model_and_tokens("cuda" if on_gpu else "cpu")

    def by_window(model: Any) -> Any:
        with torch.no_grad():
            return torch.stack([model(tokens, labels=tokens).loss for tokens in windows])

    exact = by_window(model)
    yield {"recipe": "bf16", "loss": f"{exact.mean():.3f}"}
    for recipe in ("attention", *RECIPES):
        is_attention = recipe == "attention"
        own = by_window(
            use_attention(copy.deepcopy(model)) if is_attention else _quantised(model, recipe)
        )
        error = (own - exact).std() / _WINDOWS**0.5
        increase = f"{(own - exact).mean():.3f} +- {error:.3f}"
        yield {"recipe": recipe, "loss": f"{own.mean():.3f}", "increase": increase}


def generation_times(_: str | None) -> Iterator[Row]:
    """The CPU time of `generate`, in rounds that each run every model, so that noise hits all."""
    model, windows = _model_and_tokens("cpu")
    models = {"bf16": model} | {recipe: _quantised(model, recipe) for recipe in _TIMED}

    def seconds(model: Any, count: int) -> float:
        start = time.process_time()
        model.generate(windows[0, :, :_PROMPT], min_new_tokens=count, max_new_tokens=count)
        return time.process_time() - start

    for each in models.values():
        seconds(each, 2)
    rounds = [
        {name: (seconds(each, 1), seconds(each, _NEW_TOKENS)) for name, each in models.items()}
        for _ in range(_ROUNDS)
    ]
    for name in models:
        prompt, whole = (statistics.median(times[name][n] for times in rounds) for n in range(2))
        yield {
            "recipe": name,
            "prompt_ms": 1e3 * prompt,
            "token_ms": 1e3 * (whole - prompt) / (_NEW_TOKENS - 1),
            "times_bf16": statistics.median(times[name][1] / times["bf16"][1] for times in rounds),
        }


def loading_memory(_: str | None) -> Iterator[Row]:
    """The host memory that `from_pretrained` takes at its peak, for a random Llama of 0.5B."""
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16}
    model = decoding.float_model(**sizes, num_key_value_heads=8)
    for recipe in ("row", "int4-weights", "mxfp4"):
        with tempfile.TemporaryDirectory() as folder:
            _quantised(model, recipe).save_pretrained(folder)
            size = sum(file.stat().st_size for file in Path(folder).glob("*.safetensors"))
            peak = int(subprocess.check_output([sys.executable, "-c", _LOAD, folder]))
        yield {"recipe": recipe, "file_mb": size / 1e6, "peak_mb": peak / 1e6, "ratio": peak / size}

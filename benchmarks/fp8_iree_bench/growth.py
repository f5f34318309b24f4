"""How time and memory grow with a model: SmolLM2-135M's shape, and ten times its layers."""

import tempfile
from collections.abc import Iterator

from fp8_iree.measure.tables import Row
from fp8_iree_bench.decoding import SMOLLM2
from fp8_iree_bench.processes import seconds_and_mib

_FACTOR = 10

_IMPORTS = """
import torch, fp8_iree, fp8_iree.torch as fp8
from fp8_iree_bench.decoding import float_model
"""
_LOAD = "model = fp8.from_pretrained('saved')"
#: What prepares each step, and the step. The first saves the checkpoint that the others load.
_STEPS = {
    "quantise and save": (
        "model = float_model(num_hidden_layers=layers)",
        "fp8.quantize_model(model, 'row', skip='lm_head').save_pretrained('saved')",
    ),
    "load": ("from transformers import LlamaForCausalLM", _LOAD),
    "generate on the CPU": (
        f"{_LOAD}; prompt = torch.arange(8)[None]; model(prompt)",
        "model.generate(prompt, min_new_tokens=16, max_new_tokens=16)",
    ),
    "export and compile": (
        _LOAD,
        "fp8_iree.compile(fp8.export_decoder(model), target, save_parameters='w.safetensors')",
    ),
}


def growth(target: str | None) -> Iterator[Row]:
    """Each step's seconds and its largest process at both sizes, from an empty cache."""
    layers = int(SMOLLM2["num_hidden_layers"])
    usual, large = (_measure(count, target or "sm_90a") for count in (layers, _FACTOR * layers))
    for step in _STEPS:
        (seconds, mib), (large_seconds, large_mib) = usual[step], large[step]
        times = {"s": seconds, "large_s": large_seconds, "s_ratio": large_seconds / seconds}
        peaks = {"mib": mib, "large_mib": large_mib, "mib_ratio": large_mib / mib}
        yield {"step": step} | times | peaks


def _measure(layers: int, target: str) -> dict[str, tuple[float, int]]:
    common = f"{_IMPORTS}layers, target = {layers}, {target!r}\n"
    with tempfile.TemporaryDirectory() as folder:
        return {
            step: seconds_and_mib(common + setup, statement, folder)
            for step, (setup, statement) in _STEPS.items()
        }

"""Our kernels as PyTorch ops and modules. See docs/torch.md."""

import pkgutil
from typing import Any

from fp8_iree.torch.accuracy.calibration import calibrate
from fp8_iree.torch.accuracy.errors import ErrorReport, error_report
from fp8_iree.torch.backend.explaining import explain
from fp8_iree.torch.checkpoints.loading import load_safetensors
from fp8_iree.torch.checkpoints.pretrained import from_pretrained
from fp8_iree.torch.exporting.decoders import export_decoder
from fp8_iree.torch.nn.ahead import compile_ahead
from fp8_iree.torch.nn.gated import GatedMLP
from fp8_iree.torch.nn.linear import Linear
from fp8_iree.torch.nn.recipes import Recipe
from fp8_iree.torch.nn.report import quantization_report
from fp8_iree.torch.ops.attention import scaled_dot_product_attention
from fp8_iree.torch.ops.grouped import scaled_grouped_mm
from fp8_iree.torch.ops.matmul import scaled_mm
from fp8_iree.torch.quantizing import quantize_model

__all__ = [
    "ErrorReport",
    "GatedMLP",
    "Linear",
    "Recipe",
    "calibrate",
    "compile_ahead",
    "error_report",
    "explain",
    "export_decoder",
    "from_pretrained",
    "load_safetensors",
    "quantization_report",
    "quantize_model",
    "scaled_dot_product_attention",
    "scaled_grouped_mm",
    "scaled_mm",
]

#: The names that need `transformers`, and so are imported only when they are asked for.
_MODULES = {
    "KVCache": "nn.attention",
    "QuantizationConfig": "checkpoints.quantizer",
    "use_attention": "nn.attention",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_MODULES[name]}:{name}")

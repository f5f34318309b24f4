"""Our kernels as PyTorch ops and modules. See docs/torch.md."""

from fp8_iree.torch.ahead import compile_ahead
from fp8_iree.torch.checkpoints import load_safetensors
from fp8_iree.torch.gated import GatedMLP
from fp8_iree.torch.grouped import scaled_grouped_mm
from fp8_iree.torch.linear import Linear
from fp8_iree.torch.matmul import scaled_mm
from fp8_iree.torch.models import quantization_report, quantize_model
from fp8_iree.torch.recipes import Recipe

__all__ = [
    "GatedMLP",
    "Linear",
    "Recipe",
    "compile_ahead",
    "load_safetensors",
    "quantization_report",
    "quantize_model",
    "scaled_grouped_mm",
    "scaled_mm",
]

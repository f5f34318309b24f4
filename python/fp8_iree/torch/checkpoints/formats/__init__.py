"""The ways in which checkpoints store quantised layers, with a file for each."""

from pathlib import Path
from typing import Any

from fp8_iree.errors import well_formed
from fp8_iree.torch.checkpoints import files
from fp8_iree.torch.checkpoints.formats.base import Format, refusal
from fp8_iree.torch.checkpoints.formats.compressed_tensors import OWN_TENSORS, CompressedTensors
from fp8_iree.torch.checkpoints.formats.fbgemm import Fbgemm
from fp8_iree.torch.checkpoints.formats.fine_grained import FineGrained
from fp8_iree.torch.checkpoints.formats.gpt_oss import GptOss
from fp8_iree.torch.checkpoints.formats.modelopt import ModelOpt

_BY_METHOD: dict[str, type[Format]] = {
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fbgemm,
    "fp8": FineGrained,
    "modelopt": ModelOpt,
    "mxfp4": GptOss,
}


def stated_in(folder: Path) -> Format | None:
    """The format that a folder's configuration states. One that we lack is refused by name."""
    file, own_file = folder / "config.json", folder / "hf_quant_config.json"
    fields = (
        _read(file, "quantization_config")
        or _read(file, "compression_config")
        or _read(file, "text_config", "quantization_config")
    )
    method = str(fields.get("quant_method", ""))
    if (not method or method.startswith("modelopt")) and (own := _read(own_file, "quantization")):
        file, fields, method = own_file, own, "modelopt"
    if not fields or fields == OWN_TENSORS:
        return None
    if method not in _BY_METHOD:
        raise refusal(file, f"the quant_method {method!r}")
    with well_formed(file):
        return _BY_METHOD[method](fields, file)


def _read(file: Path, *keys: str) -> dict[str, Any]:
    with files.reading(file):
        fields = files.read_json(file) if file.exists() else {}
        for key in keys:
            fields = fields.get(key) or {}
        return dict(fields)

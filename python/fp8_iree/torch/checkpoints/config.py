"""Reads what a checkpoint's `config.json` or `hf_quant_config.json` says of its quantisation."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8_iree.errors import LoadError
from fp8_iree.quant.quantisation import Block


@dataclass(frozen=True)
class Stated:
    """How a configuration says that one layer's FP8 weights are used."""

    block: Block
    activations: Block | None
    #: The input is quantised with a scale from the checkpoint.
    is_static: bool = False


class Config:
    """A checkpoint's statement of its scheme. One that we cannot follow is refused by name."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "config.json"
        self._fields = (
            self._read("quantization_config")
            or self._read("compression_config")
            or self._read("text_config", "quantization_config")
        )
        self._method = self._fields.get("quant_method")
        if not self._fields:
            self._file = folder / "hf_quant_config.json"
            self._fields = self._read("quantization")
            self._method = "modelopt"
        for feature in ("transform_config", "sparsity_config"):
            details = self._fields.get(feature)
            if details and details.get("format") != "dense":
                raise self._refusal(f"a {feature}")
        if self._fields and self._method not in (
            "compressed-tensors",
            "fp8",
            "fbgemm_fp8",
            "modelopt",
        ):
            raise self._refusal(f"the quant_method {self._method!r}")
        if self._method == "compressed-tensors" and self._fields.get("format") not in _FP8_FORMATS:
            raise self._refusal(f"the format {self._fields['format']!r}")

    def for_layer(self, name: str) -> Stated | None:
        """What is stated for the layer of this name, whose weights are FP8, if anything is."""
        if not self._fields:
            return None
        try:
            return self._stated(name)
        except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
            raise LoadError(f"{self._file} has a missing or malformed field: {error}") from None

    def _stated(self, name: str) -> Stated:
        fields = self._fields
        if self._method == "compressed-tensors":
            return self._from_group(name)
        if self._method == "fbgemm_fp8":
            return Stated("row", "row")
        if self._method == "modelopt":
            if (algorithm := fields.get("quant_algo")) not in _MODELOPT:
                raise self._refusal(f"the quant_algo {algorithm!r}")
            return _MODELOPT[algorithm]
        is_static = fields.get("activation_scheme") == "static"
        if fields.get("weight_block_size") is None:
            return Stated("tensor", "tensor", is_static)
        height, width = fields["weight_block_size"]
        return Stated((height, width), width, is_static)

    def _from_group(self, name: str) -> Stated:
        """compressed-tensors prefers a group that names the layer, then a pattern, then a class."""
        groups = self._fields["config_groups"].values()
        by_target = {target: group for group in groups for target in group["targets"]}
        patterns = [t for t in sorted(by_target) if t.startswith("re:") and re.match(t[3:], name)]
        target = next((t for t in (name, *patterns, "Linear") if t in by_target), None)
        if target is None:
            raise LoadError(f"{name}.weight is FP8, but {self._file} gives it no scheme")
        group = by_target[target]
        inputs = group.get("input_activations")
        if group.get("output_activations"):
            raise self._refusal("output_activations")
        if not inputs:
            return Stated(self._block(group["weights"]), None)
        return Stated(self._block(group["weights"]), self._block(inputs), not inputs.get("dynamic"))

    def _block(self, scheme: dict[str, Any]) -> Block:
        if (scheme["type"], scheme["num_bits"]) != ("float", 8) or scheme.get(
            "actorder"
        ) == "group":
            raise self._refusal(f"the scheme {scheme}")
        match scheme["strategy"]:
            case "tensor":
                return "tensor"
            case "channel" | "token":
                return "row"
            case "group":
                return int(scheme["group_size"])
            case "block":
                height, width = scheme["block_structure"]
                return height, width
        raise self._refusal(f"the strategy {scheme['strategy']!r}")

    def _read(self, *keys: str) -> dict[str, Any]:
        try:
            fields = json.loads(self._file.read_bytes())
            for key in keys:
                fields = fields.get(key) or {}
            return dict(fields)
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise LoadError(f"cannot read {self._file}: {error}") from None

    def _refusal(self, feature: str) -> LoadError:
        return LoadError(f"{self._file} asks for {feature}, which is not implemented")


#: The formats of compressed-tensors in which a layer's weight may be plain FP8 codes, or floats.
_FP8_FORMATS = (None, "dense", "float-quantized", "naive-quantized", "mixed-precision")
_MODELOPT = {
    "FP8": Stated("tensor", "tensor", is_static=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Stated("row", "row"),
    "FP8_PB_WO": Stated((128, 128), None),
}

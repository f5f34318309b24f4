"""What the formats share: a layer's stored tensors, and refusing what is not understood."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8_iree.errors import LoadError
from fp8_iree.torch.checkpoints.files import Tensors
from fp8_iree.torch.nn.recipes import Recipe
from fp8_iree.torch.nn.state import State

#: The names under which some format stores a layer's codes.
_CODES = ("weight", "weight_packed", "weight_blocks")


@dataclass(frozen=True)
class Stated:
    """How a configuration says that one layer is quantised."""

    recipe: Recipe
    #: The input is quantised with a scale from the checkpoint.
    is_static: bool = False


@dataclass(frozen=True)
class StoredLayer:
    """One layer's tensors in a checkpoint. Taking one removes it, so what is left is unused."""

    tensors: Tensors
    name: str
    #: N and K.
    shape: tuple[int, int]
    #: The device to which tensors are read.
    device: torch.device

    def key(self, suffix: str) -> str:
        return f"{self.name}.{suffix}".lstrip(".")

    @property
    def codes_key(self) -> str | None:
        """The key of the layer's codes, unless its weight is floats or is not stored."""
        for suffix in _CODES:
            stored = self.tensors.get(self.key(suffix))
            if stored and (suffix != "weight" or stored.is_bytes):
                return self.key(suffix)
        return None

    def take(self, *suffixes: str) -> Tensor | None:
        """The first tensor that there is of these."""
        key = next(filter(self.tensors.__contains__, map(self.key, suffixes)), None)
        return None if key is None else self.tensors.pop(key).read().to(self.device)

    def need(self, *suffixes: str) -> Tensor:
        if (tensor := self.take(*suffixes)) is None:
            raise LoadError(f"{self.key('weight')} is codes, but has no {' or '.join(suffixes)}")
        return tensor


class Format(ABC):
    """A checkpoint's statement of how it is quantised, and the way to read its layers."""

    #: The fields that the format follows, or that cannot change a result, with spaces between.
    FIELDS = ""

    def __init__(self, fields: dict[str, Any], file: Path) -> None:
        self.fields, self.file = fields, file
        self.check_known(fields, f"quant_method {self.FIELDS}")

    @abstractmethod
    def stated(self, names: Sequence[str]) -> Stated | None:
        """What is stated for the layer that has these names, in the model and in the file."""

    def parts(self, layer: StoredLayer, stated: Stated) -> State:
        """The layer's tensors, as a `QuantizedWeight` names them and packs them."""
        return plain_parts(layer, stated)

    def check_known(self, fields: dict[str, Any], known: str) -> None:
        """Refuse any other field that is set, since it may change what the tensors mean."""
        for name, value in fields.items():
            if value and name not in known.split():
                raise refusal(self.file, f"the field {name!r}")

    def one_of(self, fields: dict[str, Any], name: str, *known: Any) -> Any:
        """A field's value, which defaults to the first of those that are known."""
        if (value := fields.get(name) or known[0]) not in known:
            raise refusal(self.file, f"the {name} {value!r}")
        return value


def plain_parts(layer: StoredLayer, stated: Stated) -> State:
    """The tensors of a layer whose codes are stored as ours are."""
    # Despite its name, `weight_scale_inv` also multiplies the codes.
    parts = {"codes": layer.need("weight"), "scale": layer.need("weight_scale", "weight_scale_inv")}
    if stated.recipe.format == "nvfp4":
        parts["tensor_scale"] = layer.need("weight_scale_2")
    return parts | input_scale(layer, stated, "input_scale", "activation_scale")


def input_scale(layer: StoredLayer, stated: Stated, *suffixes: str) -> State:
    """A static scheme's scale for the input. A dynamic one computes its own, whatever is stored."""
    scale = layer.take(*suffixes)
    if stated.is_static and scale is None:
        raise LoadError(f"{layer.key(suffixes[0])} is missing, and the configuration says static")
    return {"input_scale": scale} if stated.is_static else {}


def refusal(file: Path, feature: str) -> LoadError:
    return LoadError(f"{file} asks for {feature}, which is not implemented")

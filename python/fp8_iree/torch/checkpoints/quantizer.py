"""Lets `transformers` quantise each weight as it loads it. This module needs `transformers`."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.quantizers.quantizers_utils import get_module_from_name, should_convert_module
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp8_iree.errors import LoadError
from fp8_iree.torch.checkpoints import adopting, files
from fp8_iree.torch.checkpoints.saving import Saver
from fp8_iree.torch.nn import experts, fusion, linear, models
from fp8_iree.torch.nn.models import Recipes
from fp8_iree.torch.nn.obstacles import find_obstacles
from fp8_iree.torch.nn.stacks import Stack
from fp8_iree.torch.nn.weights import QuantizedWeight

_METHOD = "fp8_iree"


@register_quantization_config(_METHOD)
class QuantizationConfig(QuantizationConfigMixin):
    """The `quantization_config` with which `transformers`' `from_pretrained` gives our layers.

    Each weight is quantised as it is read, so the float model is never in memory. The arguments
    are `quantize_model`'s. As for any quantizer of `transformers`, the head stays float, and so do
    tied weights.
    """

    def __init__(
        self,
        recipe: Recipes = "row",
        *,
        skip: str | Sequence[str] = (),
        accumulate: str = "precise",
        fuse: bool = False,
    ) -> None:
        self.quant_method = _METHOD
        self.recipe, self.skip, self.accumulate, self.fuse = recipe, skip, accumulate, fuse

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"recipe": str(self.recipe)}


@register_quantizer(_METHOD)
class Quantizer(Saver, ConversionOps):
    """Chooses the layers before the load, and is the step that quantises each one's weight."""

    def _process_model_before_weight_loading(
        self, model: Module, checkpoint_files: Sequence[str] | None = None, **_: Any
    ) -> None:
        config = self.quantization_config
        recipes, skipped = models.choose(model, config.recipe, config.skip)
        left = self.get_modules_to_not_convert(model, None, model._keep_in_fp32_modules)
        obstacles = find_obstacles(model, skipped)
        self._recipes = {
            module: recipes[module]
            for name, module in model.named_modules()
            if module in recipes and module not in obstacles and should_convert_module(name, left)
        }
        self._stacks: dict[Module, dict[str, Stack]] = defaultdict(dict)
        for module, recipe in self._recipes.items():  # so that a bad argument fails at once
            if not experts.is_experts(module):
                linear.scheme_for(module, recipe, config.accumulate)
        for file in map(Path, checkpoint_files or ()):
            if file.suffix == ".safetensors":
                _check_is_float(file)

    def param_needs_quantization(self, model: Module, param_name: str, **_: Any) -> bool:
        module, name = get_module_from_name(model, param_name)
        if module not in self._recipes:
            return False
        return (
            name in experts.projections(module) if experts.is_experts(module) else name == "weight"
        )

    def get_quantize_ops(self) -> Any:
        return self

    def convert(self, input_dict: dict[str, Any], model: Module, **_: Any) -> dict[str, Tensor]:
        results = {}
        for key, given in input_dict.items():
            value = given[0] if isinstance(given, list) else given
            is_ours = self.param_needs_quantization(model, key)
            results[key] = self._quantized(model, key, value) if is_ours else value
        return results

    def _quantized(self, model: Module, key: str, value: Tensor) -> Tensor:
        """What the parameter holds until the load ends. For experts, that is only its shape."""
        module, name = get_module_from_name(model, key)
        recipe, accumulate = self._recipes[module], self.quantization_config.accumulate
        if value.shape != (shape := getattr(module, name).shape):
            raise LoadError(f"{key} is {tuple(value.shape)}, but {tuple(shape)} in the model")
        if experts.is_experts(module):
            self._stacks[module] |= experts.quantize(module, name, value, recipe, accumulate)
            return value.new_zeros(()).expand(shape)
        weight = QuantizedWeight.from_float(linear.scheme_for(module, recipe, accumulate), value)
        return Parameter(weight, requires_grad=False)

    def _process_model_after_weight_loading(self, model: Module, **_: Any) -> Module:
        # A layer that the checkpoint lacks, such as a new classifier, stays float to be trained.
        weights: models.Weights = dict(self._stacks)
        for module in self._recipes:
            if isinstance(weight := getattr(module, "weight", None), QuantizedWeight):
                weights[module] = weight
        models.convert(model, weights)
        del model.hf_quantizer, model.config.quantization_config
        adopting.adopt(model)
        if self.quantization_config.fuse:
            fusion.fuse_mlps(model)
        return model


def _check_is_float(file: Path) -> None:
    """`transformers` passes over a method that it lacks, and would take codes for floats."""
    for key, tensor in files.read(file)[0].items():
        if tensor.is_bytes and key.endswith("weight"):
            raise LoadError(
                f"{file} is quantised already; load it by fp8_iree.torch.from_pretrained"
            )

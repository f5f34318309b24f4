"""What `save_pretrained` writes for a quantised model. This module needs `transformers`."""

import copy
import json
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module
from transformers.core_model_loading import revert_weight_conversion
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fp8_iree.torch.checkpoints.formats import compressed_tensors
from fp8_iree.torch.checkpoints.naming import Naming
from fp8_iree.torch.nn import experts, kv_scales, linear, state
from fp8_iree.torch.nn.state import State
from fp8_iree.torch.nn.weights import QuantizedWeight


class OurDescription(dict[str, Any]):
    """A `quantization_config` that we put in a configuration, which other models may share."""


class Saver(HfQuantizer):
    """The `hf_quantizer` of a model that has our layers, however it came by them."""

    is_trainable = is_compileable = True

    def __init__(self, quantization_config: Any = None, **options: Any) -> None:
        super().__init__(quantization_config or QuantizationConfigMixin("fp8_iree"), **options)

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Module) -> tuple[State, dict[str, str]]:
        """The tensors to save. The model's configuration, which is saved next, describes them."""
        weights, tensors = dict(_weights(model)), model.state_dict() | kv_scales.stored(model)
        if not weights:  # each has been replaced by floats
            vars(model.config).pop("quantization_config", None)
            return tensors, {}
        reasons = ((name, _why_unwritable(weight)) for name, weight in weights.items())
        if unwritable := next(((name, why) for name, why in reasons if why), None):
            warnings.warn(
                "only fp8_iree will load this checkpoint, as compressed-tensors cannot describe "
                f"'{unwritable[0]}': {unwritable[1]}",
                RuntimeWarning,
                stacklevel=3,
            )
            config = compressed_tensors.OWN_TENSORS
        else:
            tensors, config = _compressed(model, weights, tensors)
        for owner in model.modules():
            if hasattr(owner, "hf_quantizer"):
                owner.config.quantization_config = OurDescription(copy.deepcopy(config))
        return tensors, {}


def _weights(model: Module) -> Iterator[tuple[str, QuantizedWeight | None]]:
    """Each quantised matrix, by its layer's name. Experts that have no such layers give `None`."""
    naming = Naming(model, applies=True)
    for name, module in model.named_modules(remove_duplicate=False):
        if (weight := linear.quantized_weight(module)) is not None:
            yield name, weight
        if stacks := experts.stacks_of(module):
            for parameter, roles in experts.projections(module).items():
                layers = naming.expert_layers(name, parameter)
                if len(layers) != len(roles):
                    yield name, None
                for role, layer in zip(roles, layers, strict=False):
                    for number, matrix in enumerate(stacks[role].matrices()):
                        yield f"{name}.{number}.{layer}", matrix


def _why_unwritable(weight: QuantizedWeight | None) -> str | None:
    if weight is None:
        return "this architecture's checkpoints have no linear layer for each expert"
    return compressed_tensors.why_unwritable(weight)


def _compressed(model: Module, weights: dict[str, Any], own: State) -> tuple[State, dict[str, Any]]:
    """Our `own` state dict as compressed-tensors stores it, and its `quantization_config`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    stacks = {f"{name}.{role}" for name, m in modules.items() for role in experts.stacks_of(m)}
    ours = {f"{name}.{key}" for name in weights for key in state.KEYS.values()}
    tensors = {
        key: tensor
        for key, tensor in own.items()
        if not (key in ours or state.is_record(key) or key.rpartition(".")[0] in stacks)
    }
    groups, seen = defaultdict(list), set()
    for name, weight in weights.items():
        group, stored = compressed_tensors.written(weight)
        groups[json.dumps(group)].append(name)
        is_shared = id(weight) in seen  # which `transformers` would refuse to save twice
        tensors |= {f"{name}.{key}": t.clone() if is_shared else t for key, t in stored.items()}
        seen.add(id(weight))

    commonest, *others = sorted(groups, key=lambda group: -len(groups[group]))
    targets = {commonest: ["Linear"]} | {g: _with_stored_names(model, groups[g]) for g in others}
    entries = [json.loads(group) | {"targets": names} for group, names in targets.items()]
    packings = {entry["format"] for entry in entries}
    floats = [name for name, m in modules.items() if name not in weights and _has_matrix(m)]
    return tensors, {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "config_groups": {f"group_{number}": entry for number, entry in enumerate(entries)},
        "ignore": _with_stored_names(model, floats)
        + [f"re:.*{name}\\..*" for name, m in modules.items() if experts.is_float_experts(m)],
        "kv_cache_scheme": _kv_cache_scheme(model),
    }


def _kv_cache_scheme(model: Module) -> dict[str, Any] | None:
    if not (scales := kv_scales.stored(model).values()):
        return None
    strategy = "attn_head" if any(scale.dim() > 1 for scale in scales) else "tensor"
    return {"num_bits": 8, "type": "float", "strategy": strategy, "symmetric": True}


def _has_matrix(module: Module) -> bool:
    """Whether a reader might take the module for a linear layer, as vLLM takes a router."""
    weight = getattr(module, "weight", None)
    is_matrix = isinstance(weight, torch.Tensor) and weight.dim() == 2
    return is_matrix and not isinstance(module, torch.nn.Embedding)


def _with_stored_names(model: Module, names: list[str]) -> list[str]:
    """The layers' names in the model, which `transformers` matches, and in the file, for others."""
    keys = revert_weight_conversion(
        model, {f"{name}.weight_scale": torch.empty(0) for name in names}
    )
    return sorted({*names, *(key.rpartition(".")[0] for key in keys)})

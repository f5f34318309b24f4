"""Loads safetensors checkpoints: our own, and the FP8 ones of vLLM, `transformers` and DeepSeek."""

import os
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch.nn import Module

from fp8_iree.errors import ArgumentError, LoadError
from fp8_iree.torch.checkpoints import fitting, fp8
from fp8_iree.torch.checkpoints.config import Config
from fp8_iree.torch.dtypes import FP8
from fp8_iree.torch.nn import fusion, linear, models
from fp8_iree.torch.nn import state as states
from fp8_iree.torch.nn.recipes import Recipe
from fp8_iree.torch.nn.state import State
from fp8_iree.torch.nn.weights import QuantizedWeight


def load_safetensors(
    model: Module,
    path: str | os.PathLike[str],
    *,
    accumulate: str = "precise",
    fuse: bool = False,
    ignore: str | Sequence[str] = (),
) -> Module:
    """Load a file, or a folder's files, in place. Layers whose weights are codes get quantised.

    `ignore` has shell patterns for tensors that the model has no place for and does not need.
    `accumulate` and `fuse` are `quantize_model`'s. The model may be on the `meta` device, and does
    not need the files afterwards. A checkpoint that does not fit is a `LoadError`, and leaves the
    model as it was.
    """
    path = Path(path)
    state, config = _read(path), Config(path if path.is_dir() else path.parent)
    wanted = model.state_dict(keep_vars=True)
    weights: dict[Module, QuantizedWeight] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        weight = linear.quantized_weight(module)
        if weight is None and linear.is_float_layer(module):
            weight = _weight_for(module, name, state, config, accumulate)
            if weight is not None:
                weight = weights.setdefault(module, weight)
        if weight is not None:
            _take_recipe(weight.scheme.recipe, state, prefix)
            wanted |= {prefix + states.KEYS[key]: part for key, part in weight.parts.items()}
            for key in states.recipe_keys(wanted, prefix):
                del wanted[key]
    loaded = fitting.fitted(state, wanted, path)
    unused = {key: tensor for key, tensor in state.items() if key not in wanted}
    fitting.check_unused(model, unused, [ignore] if isinstance(ignore, str) else ignore, path)

    models.convert(model, weights)
    model.load_state_dict(loaded, assign=any(tensor.is_meta for tensor in wanted.values()))
    if fuse:
        fusion.fuse_gated_mlps(model)
    return model


def _read(path: Path) -> State:
    """Copies of the tensors, which would otherwise be the file's own pages."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise LoadError(f"{path} holds no .safetensors file")
    state: State = {}
    for file in files:
        try:
            shard = safetensors.torch.load_file(file)
        except (OSError, safetensors.SafetensorError) as error:
            raise LoadError(f"cannot read {file}: {error}") from None
        if twice := shard.keys() & state.keys():
            raise LoadError(f"{min(twice)} is in more than one file of {path}")
        state |= {key: tensor.clone() for key, tensor in shard.items()}
    return state


def _recorded_recipe(state: State, prefix: str) -> Recipe | None:
    try:
        return states.recorded_recipe(state, prefix)
    except ArgumentError as error:
        raise LoadError(str(error)) from None


def _take_recipe(recipe: Recipe, state: State, prefix: str) -> None:
    """Remove a layer's record of its recipe from `state`, once it is checked against `recipe`."""
    recorded = _recorded_recipe(state, prefix)
    if recorded and recorded.text != recipe.text:
        raise LoadError(f"{prefix}weight has the recipe {recorded.text}, not {recipe.text}")
    for key in states.recipe_keys(state, prefix):
        del state[key]


def _weight_for(
    layer: Module, name: str, state: State, config: Config, accumulate: str
) -> QuantizedWeight | None:
    """An empty weight for a float layer's tensors, if those are codes."""
    prefix = f"{name}." if name else ""
    recipe, codes = _recorded_recipe(state, prefix), state.get(f"{prefix}weight")
    if recipe is None and (codes is None or codes.dtype not in FP8):
        return None
    if "weight" not in layer._parameters or (recipe is None and linear.is_conv1d(layer)):
        raise LoadError(f"{prefix}weight is codes, which this {type(layer).__name__} cannot load")
    recipe = recipe or fp8.adopt_layer(layer, name, state, config)
    scheme = linear.scheme_for(layer, recipe, accumulate)
    weight = QuantizedWeight.zeros(scheme, layer.weight.dtype, layer.weight.device)
    if recipe.activations and f"{prefix}input_scale" in state:
        weight.input_scale = torch.ones((), dtype=torch.float32, device=weight.device)
    return weight

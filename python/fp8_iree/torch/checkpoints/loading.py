"""Loads safetensors checkpoints: our own, and the FP8 ones of vLLM, `transformers` and DeepSeek."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn import Module

from fp8_iree.errors import ArgumentError, LoadError
from fp8_iree.torch.checkpoints import files, fitting, fp8, meta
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
    """Load a file, an index or a folder in place, and quantise the layers it has codes for.

    `ignore` has shell patterns for tensors that the model has no place for and does not need.
    `accumulate` and `fuse` are `quantize_model`'s. The model may be on the `meta` device, and does
    not need the files afterwards. A checkpoint that does not fit is a `LoadError`, and leaves the
    model as it was.
    """
    path = Path(path)
    (own, beside), config = files.read(path), Config(path if path.is_dir() else path.parent)
    state, wanted = own | beside, model.state_dict(keep_vars=True)
    with torch.inference_mode(False):  # so that a gradient can flow through the layers later
        weights = _new_weights(model, state, config, accumulate)
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        weight = weights.get(module, linear.quantized_weight(module))
        if weight is not None:
            if module not in weights:
                _check_stated(module, name, state, config)
            _take_recipe(weight.scheme.recipe, state, prefix)
            wanted |= {prefix + states.KEYS[key]: part for key, part in weight.parts.items()}
            for key in states.recipe_keys(wanted, prefix):
                del wanted[key]
    loaded = fitting.fitted(state, wanted, path)
    unused = {key: tensor for key, tensor in state.items() if key not in wanted}
    patterns = [ignore] if isinstance(ignore, str) else ignore
    fitting.check_unused(model, unused, beside.keys(), patterns, path)
    buffers = meta.unsaved_buffers(model)

    models.convert(model, weights)
    if any(tensor.is_meta for tensor in wanted.values()):
        meta.assign(model, loaded)
    else:
        model.load_state_dict(loaded)
    for module, values in buffers.items():
        module._buffers.update(values)
    if fuse:
        fusion.fuse_gated_mlps(model)
    return model


def _new_weights(
    model: Module, state: State, config: Config, accumulate: str
) -> dict[Module, QuantizedWeight]:
    """An empty weight for each float layer that has codes in `state`.

    A file holds a shared weight once, so a layer that has no weight there takes that of its twin.
    """
    weights: dict[Module, QuantizedWeight] = {}
    unstored = []
    for name, layer in model.named_modules(remove_duplicate=False):
        if not linear.is_float_layer(layer):
            continue
        if f"{name}.weight".lstrip(".") not in state:
            unstored.append(layer)
        elif (weight := _weight_for(layer, name, state, config, accumulate)) is not None:
            weights.setdefault(layer, torch.nn.Parameter(weight, requires_grad=False))
    twins = {(type(layer), layer.weight): weight for layer, weight in weights.items()}
    shared = {layer: twins.get((type(layer), layer.weight)) for layer in unstored}
    return {layer: weight for layer, weight in shared.items() if weight is not None} | weights


def _check_stated(layer: Module, name: str, state: State, config: Config) -> None:
    """A layer that is quantised already must have the recipe that the configuration states."""
    prefix = f"{name}." if name else ""
    if _is_foreign(state, prefix) and config.for_layer(name):
        stated, own = fp8.adopt_layer(layer, name, state, config), layer.recipe
        if stated.activations and layer.input_scale is not None:
            stated = replace(stated, activations=own.activations)  # the stored scale decides
        if stated.text != own.text:
            raise LoadError(f"{prefix}weight is configured as {stated.text}, not {own.text}")


def _is_foreign(state: State, prefix: str) -> bool:
    """Whether the layer's weight is FP8 codes that record no recipe."""
    codes = state.get(f"{prefix}weight")
    return codes is not None and codes.dtype in FP8 and not states.recipe_keys(state, prefix)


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
    recipe, withheld = _recorded_recipe(state, prefix), models.withheld_scheme(layer)
    if withheld and state[f"{prefix}weight"].itemsize == 1 and not config.for_layer(name):
        recipe = recipe or withheld.recipe
    if recipe is None and not _is_foreign(state, prefix):
        return None
    if reason := linear.why_not_quantizable(layer):
        raise LoadError(f"{prefix}weight is codes, which its layer cannot load: {reason}")
    if recipe is None and linear.is_conv1d(layer):
        raise LoadError(f"{prefix}weight is codes with no recipe, which a Conv1D cannot load")
    recipe = recipe or fp8.adopt_layer(layer, name, state, config)
    scheme = linear.scheme_for(layer, recipe, accumulate)
    weight = QuantizedWeight.zeros(scheme, layer.weight.dtype, layer.weight.device)
    if recipe.activations and f"{prefix}input_scale" in state:
        weight.input_scale = torch.ones((), dtype=torch.float32, device=weight.device)
    return weight

"""Loads FP8 safetensors checkpoints, as vLLM, `transformers` and DeepSeek write them."""

import os
import warnings
from collections import defaultdict
from pathlib import Path

from torch import Tensor
from torch.nn import Module

from compiler_plugin.rounding import ceil_div
from fp8_iree.errors import LoadError
from fp8_iree.torch import models
from fp8_iree.torch.dtypes import FP8, can_load, text_of
from fp8_iree.torch.linear import Linear, float_weight
from fp8_iree.torch.recipes import Recipe

State = dict[str, Tensor]

#: Despite its name, `weight_scale_inv` also multiplies the codes.
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
_INPUT_SCALES = ("input_scale", "activation_scale")
_FORMATS = dict(zip(FP8, ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"), strict=True))
_BLOCK = 128


def load_safetensors(
    model: Module, path: str | os.PathLike[str], *, accumulate: str = "precise", fuse: bool = True
) -> Module:
    """Load a file, or a folder's files, in place. Layers whose weights are FP8 become `Linear`s.

    A checkpoint that does not fit leaves the model as it was.
    """
    state = _read(Path(path))
    modules = dict(model.named_modules(remove_duplicate=False))
    wanted = model.state_dict(keep_vars=True)
    swaps: dict[Module, Module] = {}
    for name, module in modules.items():
        prefix = f"{name}." if name else ""
        codes = state.get(f"{prefix}weight")
        if codes is not None and codes.dtype in FP8 and float_weight(module) is not None:
            swaps[module] = _layer_for(module, state, prefix, accumulate)
    for name, module in modules.items():
        if module in swaps:
            wanted |= swaps[module].state_dict(prefix=f"{name}." if name else "", keep_vars=True)
    loaded = _fitted(state, wanted, path)
    model = models.swap(model, swaps)
    model.load_state_dict(loaded, assign=any(each.is_meta for each in wanted.values()))
    return models.fuse_gated(model) if fuse else model


def _read(path: Path) -> State:
    try:
        import safetensors.torch
    except ImportError:
        raise LoadError(f"reading {path} needs the package safetensors") from None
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
        state |= shard
    return state


def _layer_for(module: Module, state: State, prefix: str, accumulate: str) -> Linear:
    """An empty layer for these tensors, whose scales get its names, shapes and type in `state`."""
    weight, codes = float_weight(module), state[f"{prefix}weight"]
    assert weight is not None
    if weight is not module.weight:
        raise LoadError(f"{prefix}weight is FP8, which a {type(module).__name__} cannot load")
    scale, input_scale = (_take(state, prefix, each) for each in (_WEIGHT_SCALES, _INPUT_SCALES))
    if scale is None:
        raise LoadError(f"{prefix}weight is FP8, but has no {' or '.join(_WEIGHT_SCALES)}")
    n, k = weight.shape
    layer = Linear(
        k,
        n,
        module.bias is not None,
        weight.device,
        weight.dtype,
        recipe=_recipe_for(scale, n, k, _FORMATS[codes.dtype], prefix),
        input_scale=input_scale is not None,
        accumulate=accumulate,
    )
    state[f"{prefix}weight_scale"] = scale.reshape(layer.weight_scale.shape)
    if input_scale is not None:
        state[f"{prefix}input_scale"] = input_scale.squeeze()
    return layer


def _take(state: State, prefix: str, names: tuple[str, ...]) -> Tensor | None:
    """The scale that has one of these names, as f32."""
    key = next((prefix + name for name in names if prefix + name in state), None)
    if key is None:
        return None
    if not state[key].is_floating_point():
        raise LoadError(f"{key} is {state[key].dtype}; store E8M0 scales as torch.float8_e8m0fnu")
    return state.pop(key).float()


def _recipe_for(scale: Tensor, n: int, k: int, format: str, prefix: str) -> Recipe:
    if scale.numel() == 1:
        return Recipe(format, "tensor", activations="tensor")
    if scale.shape in ((n,), (n, 1)):
        return Recipe(format, "row", activations="row")
    for height in (_BLOCK, 1):
        if scale.shape == (ceil_div(n, height), ceil_div(k, _BLOCK)):
            return Recipe(format, (height, _BLOCK), activations=_BLOCK)
    raise LoadError(
        f"the scales of {prefix}weight have shape {tuple(scale.shape)}, which for {n}x{k} weights "
        "is not the tensor, its rows, or 128x128 or 1x128 blocks"
    )


def _fitted(state: State, wanted: State, path: object) -> State:
    """What to load. A file holds tied tensors under only one of their names."""
    ties = defaultdict(list)
    for name, tensor in wanted.items():
        ties[id(tensor)].append(name)
    loaded = {}
    for name, tensor in wanted.items():
        found = next((state[each] for each in (name, *ties[id(tensor)]) if each in state), None)
        if found is None:
            raise LoadError(f"{path} has no tensor {name}")
        if found.shape != tensor.shape or not can_load(found.dtype, tensor.dtype):
            raise LoadError(
                f"{name} is {text_of(found)} in {path}, but {text_of(tensor)} in the model"
            )
        loaded[name] = found.to(tensor.dtype)
    if unused := state.keys() - wanted.keys():
        message = f"the model has no place for {len(unused)} tensors of {path}, such as"
        warnings.warn(f"{message} {min(unused)}", RuntimeWarning, stacklevel=3)
    return loaded

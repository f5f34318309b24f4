"""Loads safetensors checkpoints: our own, and the FP8 ones of vLLM, `transformers` and DeepSeek."""

import math
import os
import re
import warnings
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Module

from compiler_plugin.rounding import ceil_div
from fp8_iree.errors import ArgumentError, LoadError
from fp8_iree.torch import fusion, linear, models
from fp8_iree.torch import state as states
from fp8_iree.torch.checkpoint_config import Config
from fp8_iree.torch.dtypes import FP8, can_load, text_of
from fp8_iree.torch.recipes import Recipe
from fp8_iree.torch.state import State
from fp8_iree.torch.weights import QuantizedWeight

#: Despite its name, `weight_scale_inv` also multiplies the codes.
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
_INPUT_SCALES = ("input_scale", "activation_scale")
_FORMATS = dict(zip(FP8, ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"), strict=True))
_BLOCK = 128
#: Scales for an FP8 attention or KV cache. Without them, attention is only more exact.
_ATTENTION_SCALES = ("k_scale", "v_scale", "kv_scale", "q_scale", "prob_scale")
#: Old checkpoints of `transformers` hold these buffers, which a model computes for itself.
_DERIVED = ("rotary_emb.inv_freq", "position_ids", "attn.masked_bias")


def load_safetensors(
    model: Module,
    path: str | os.PathLike[str],
    *,
    accumulate: str = "precise",
    fuse: bool = False,
    ignore: str | Sequence[str] = (),
) -> Module:
    """Load a file, or a folder's files, in place. Layers whose weights are codes get quantised.

    `ignore` has shell patterns for tensors that the model has no place for and does not need. A
    checkpoint that does not fit leaves the model as it was.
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
    loaded = _fitted(state, wanted, path)
    patterns = [ignore] if isinstance(ignore, str) else ignore
    unused = {k: v for k, v in state.items() if k not in wanted}
    _check_unused(model, {k: v for k, v in unused.items() if not _is_named(k, patterns)}, path)

    models.convert(model, weights)
    model.load_state_dict(loaded, assign=any(tensor.is_meta for tensor in wanted.values()))
    if fuse:
        fusion.fuse_gated_mlps(model)
    return model


def _read(path: Path) -> State:
    """Copies of the tensors, which would otherwise be the file's own pages."""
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
    recipe = recipe or _foreign_recipe(layer, name, state, config)
    scheme = linear.scheme_for(layer, recipe, accumulate)
    weight = QuantizedWeight.zeros(scheme, layer.weight.dtype, layer.weight.device)
    if recipe.activations and f"{prefix}input_scale" in state:
        weight.input_scale = torch.ones((), dtype=torch.float32, device=weight.device)
    return weight


def _foreign_recipe(layer: Module, name: str, state: State, config: Config) -> Recipe:
    """The recipe of FP8 weights that record none. Their scales get our names, shapes and type."""
    prefix, (n, k) = f"{name}." if name else "", layer.weight.shape
    scale, input_scale = (_take(state, prefix, names) for names in (_WEIGHT_SCALES, _INPUT_SCALES))
    if scale is None:
        raise LoadError(f"{prefix}weight is FP8, but has no {' or '.join(_WEIGHT_SCALES)}")
    format, stated = _FORMATS[state[f"{prefix}weight"].dtype], config.for_layer(name)
    if stated is None:
        blocks = (
            ("tensor", "tensor"),
            ("row", "row"),
            ((_BLOCK, _BLOCK), _BLOCK),
            ((1, _BLOCK), _BLOCK),
        )
        recipes = [Recipe(format, *pair) for pair in blocks]
        kinds = "the tensor, its rows, or 128x128 or 1x128 blocks"
    else:
        if stated.is_static and input_scale is None:
            raise LoadError(f"{prefix}input_scale is missing, and the configuration says static")
        recipes = [Recipe(format, stated.block, stated.activations)]
        kinds = f"the block that the configuration states, {stated.block}"
        # The stated scheme decides: a dynamic one computes its own scale.
        input_scale = input_scale if stated.is_static else None
    for recipe in recipes:
        shape = _scale_shape(recipe, n, k)
        is_single = scale.numel() == 1 == math.prod(shape)
        if is_single or shape in (scale.shape, (*scale.shape, 1)):
            state[f"{prefix}weight_scale"] = scale.reshape(shape)
            if input_scale is not None:
                state[f"{prefix}input_scale"] = input_scale.squeeze()
            return recipe
    raise LoadError(
        f"the scales of {prefix}weight have shape {tuple(scale.shape)}, "
        f"which for {n}x{k} weights is not {kinds}"
    )


def _scale_shape(recipe: Recipe, n: int, k: int) -> tuple[int, ...]:
    height, width = recipe.weight_extents
    return (ceil_div(n, height), ceil_div(k, width or k)) if height else ()


def _take(state: State, prefix: str, names: tuple[str, ...]) -> Tensor | None:
    """Remove the scale that has one of these names, and give it as f32."""
    key = next((prefix + name for name in names if prefix + name in state), None)
    if key is None:
        return None
    if not state[key].is_floating_point():
        raise LoadError(f"{key} is {state[key].dtype}; store E8M0 scales as torch.float8_e8m0fnu")
    return state.pop(key).float()


def _fitted(state: State, wanted: State, path: Path) -> State:
    """What to load. A file may hold tied tensors under only one of their names."""
    ties = defaultdict(list)
    for name, tensor in wanted.items():
        ties[id(tensor)].append(name)
    loaded: State = {}
    for names in ties.values():
        tensor, stored = wanted[names[0]], [name for name in names if name in state]
        if not stored:
            raise LoadError(f"{path} has no tensor {names[0]}")
        for name in stored:
            found = state[name]
            if found.shape != tensor.shape or not can_load(found.dtype, tensor.dtype):
                raise LoadError(
                    f"{name} is {text_of(found)} in {path}, but {text_of(tensor)} in the model"
                )
        value, *others = (_converted(name, state[name], tensor.dtype) for name in stored)
        if not all(
            torch.equal(*(t.flatten().view(torch.uint8) for t in (value, o))) for o in others
        ):
            raise LoadError(f"{' and '.join(stored)} differ in {path}, but are tied in the model")
        loaded |= dict.fromkeys(names, value)
    return loaded


def _converted(name: str, stored: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor in the model's type, which may round it and must hold its range."""
    value = stored.to(dtype)
    if value is not stored:
        kept = value.isinf() == stored.isinf() if dtype.is_floating_point else value == stored
        if not kept.all():
            raise LoadError(f"{name} has values that {dtype} cannot hold")
    return value


def _is_named(key: str, patterns: Sequence[str]) -> bool:
    return any(key == pattern or fnmatchcase(key, pattern) for pattern in patterns)


def _check_unused(model: Module, unused: State, path: Path) -> None:
    """A tensor inside one of the model's modules is an error, and a whole other part a warning."""
    strangers = []
    for key, tensor in sorted(unused.items()):
        if _is_needless(model, key, tensor):
            continue
        first, dot, _ = key.partition(".")
        if not dot or first in model._modules or first.isdigit():
            raise LoadError(
                f"the model has no place for {key} of {path}, which may change its result; "
                "if it does not, name it in ignore="
            )
        strangers.append(key)
    if strangers:
        message = f"the model has no place for {len(strangers)} tensors of {path}, such as"
        warnings.warn(f"{message} {strangers[0]}", RuntimeWarning, stacklevel=3)


def _is_needless(model: Module, key: str, tensor: Tensor) -> bool:
    name = key.rpartition(".")[2]
    if name in _ATTENTION_SCALES or key.endswith(_DERIVED):
        return True
    if name.endswith("_zero_point"):
        return not tensor.float().any()
    # A model of `transformers` lists what its checkpoints may hold besides.
    listed = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in listed)

"""The FP8 layers of other programs' checkpoints, which record no recipe of ours."""

import math

from torch import Tensor
from torch.nn import Module

from compiler_plugin.rounding import ceil_div
from fp8_iree.errors import LoadError
from fp8_iree.torch.checkpoints.config import Config
from fp8_iree.torch.dtypes import FP8
from fp8_iree.torch.nn.recipes import Recipe
from fp8_iree.torch.nn.state import State

#: Despite its name, `weight_scale_inv` also multiplies the codes.
_WEIGHT_SCALES = ("weight_scale", "weight_scale_inv")
_INPUT_SCALES = ("input_scale", "activation_scale")
_FORMATS = dict(zip(FP8, ("e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"), strict=True))
_BLOCK = 128


def adopt_layer(layer: Module, name: str, state: State, config: Config) -> Recipe:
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

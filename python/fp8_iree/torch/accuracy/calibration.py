"""`calibrate`, which gives layers stored scales for their inputs."""

import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from fp8_iree.errors import ArgumentError
from fp8_iree.torch.accuracy.batches import run
from fp8_iree.torch.nn import linear, products
from fp8_iree.torch.nn.modes import evaluating
from fp8_iree.torch.nn.stacks import Stack


def calibrate(model: Module, batches: Iterable[Any]) -> Module:
    """Store each layer's scale for its input, from the largest magnitude in `batches`.

    This applies to the layers of a quantised model whose input has one scale for the tensor, as
    with the recipes `"tensor"` and `"nvfp4"`. They then skip a pass over their input, and a token's
    result no longer depends on the rest of its batch. A larger input saturates.

    Args:
        model: A quantised model, which is changed in place and returned.
        batches: Inputs of the model. Each is a tensor, a tuple of arguments or a dictionary.
    """
    weights = {m: weight for m in model.modules() if (weight := _static_weight(m)) is not None}
    if not weights:
        raise ArgumentError("no layer has one scale for its input; quantise with recipe='tensor'")
    largest: dict[Any, Tensor] = {}

    def observe(layer: Module, args: Any, kwargs: Any) -> None:
        if (x := tree_leaves((args, kwargs))[0]).numel():
            amax, weight = x.abs().amax().float(), weights[layer]
            largest[weight] = amax.maximum(largest.get(weight, amax))

    with evaluating(model), ExitStack() as undo:
        for layer, weight in weights.items():
            undo.enter_context(layer.register_forward_pre_hook(observe, with_kwargs=True))
            undo.callback(setattr, weight, "input_scale", weight.input_scale)
            weight.input_scale = None  # or an earlier scale would clip what later layers see
        for batch in batches:
            run(model, batch)

    names = {weights[m]: name for name, m in model.named_modules() if m in weights}
    if broken := [names[weight] for weight, amax in largest.items() if not amax.isfinite()]:
        raise ArgumentError(f"the input of '{broken[0]}' is not finite, so it has no scale")
    if not largest:
        raise ArgumentError("the batches reached none of the quantised layers")
    for weight, amax in largest.items():
        scale = products.scale_for(amax, weight.scheme.recipe.input_format)
        is_stack = isinstance(weight, Stack)
        weight.input_scale = scale.repeat(len(weight.codes)) if is_stack else scale
    if unseen := [name for weight, name in names.items() if weight not in largest]:
        message = f"the batches did not call {len(unseen)} layers, such as '{unseen[0]}'"
        warnings.warn(f"{message}, which are left as they were", RuntimeWarning, stacklevel=2)
    return model


def _static_weight(module: Module) -> Any:
    """The module's weight or stack, if a stored scale would replace one for the whole input."""
    weight = module if isinstance(module, Stack) else linear.quantized_weight(module)
    if weight is None or not (recipe := weight.scheme.recipe).activations:
        return None
    return weight if recipe.scales_whole_input or weight.input_scale is not None else None

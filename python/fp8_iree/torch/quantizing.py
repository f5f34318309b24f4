"""`quantize_model`, which quantises a model's layers in place."""

import logging
import warnings
from collections.abc import Sequence

from torch.nn import Module

from fp8_iree.errors import SlowPathWarning
from fp8_iree.torch.checkpoints import adopting
from fp8_iree.torch.nn import fusion, linear, models
from fp8_iree.torch.nn.models import Recipes
from fp8_iree.torch.nn.obstacles import find_obstacles
from fp8_iree.torch.nn.report import quantization_report, why_left

_log = logging.getLogger("fp8_iree")


def quantize_model(
    model: Module,
    recipe: Recipes = "row",
    *,
    skip: str | Sequence[str] = (),
    accumulate: str = "precise",
    fuse: bool = False,
) -> Module:
    """Quantise the weight of each linear layer in place, and give the model.

    The layers are `torch.nn.Linear` and `transformers`' `Conv1D` and modules of experts. Weights
    are quantised on their own device. A summary is logged to the `fp8_iree` logger.

    Args:
        model: Any module, or one layer.
        recipe: A recipe's name, or a `Recipe`. For recipes by layer, give a dictionary from shell
            patterns to recipes, where the first match decides, or a function of a layer's name and
            the layer. `None`, or no match, leaves a layer as it is.
        skip: Shell patterns for the names of layers, or of modules, to leave as they are. Any
            other layer that is left gives a warning with the reason.
        accumulate: `"precise"`, or `"fast"` to leave sums in the tensor cores.
        fuse: Run each MLP through the `torch.compile` backend, while the rest of the model stays
            eager. An MLP is any module that has one argument and several quantised layers.
    """
    recipes, skipped = models.choose(model, recipe, skip)
    obstacles = find_obstacles(model, skipped)
    free = {layer: own for layer, own in recipes.items() if layer not in obstacles}
    tied = {
        layer: linear.scheme_for(layer, own, accumulate)
        for layer, own in recipes.items()
        if layer not in free and not linear.why_not_quantizable(layer)
    }
    # Nothing changes until every weight is quantised, so an error leaves the model as it was.
    models.convert(model, models.quantized(free, accumulate))
    for layer, scheme in tied.items():
        models.withhold(layer, scheme)
    adopting.adopt(model)
    if fuse:
        fusion.fuse_mlps(model)

    if _log.isEnabledFor(logging.INFO):  # the report walks the whole model again
        _log.info("%s", quantization_report(model))
    unasked = obstacles.keys() - skipped
    if unasked or not (recipes or skipped):
        left = {name: obstacles[m] for name, m in model.named_modules() if m in unasked}
        count = f"{len(free)} layer{'s' * (len(free) != 1)}"
        lines = [f"quantize_model converted {count}", *why_left(left)]
        warnings.warn("; ".join(lines), SlowPathWarning, stacklevel=2)
    return model

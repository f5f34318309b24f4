"""`error_report`, which finds the layers that quantising harms most."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

from fp8_iree.errors import ArgumentError
from fp8_iree.torch.accuracy.batches import run
from fp8_iree.torch.nn import models
from fp8_iree.torch.nn.models import Recipes, Weights
from fp8_iree.torch.nn.modes import evaluating
from fp8_iree.torch.nn.obstacles import find_obstacles

_BAR_WIDTH = 30


@dataclass(frozen=True)
class ErrorReport:
    """What quantising does to a model's output. It prints as a table of the ten worst layers.

    An error is the norm of the output's change, over the norm of the float model's output.
    """

    #: By layer, worst first, the error if only that layer is quantised.
    errors: dict[str, float]
    #: The error if all of them are.
    total: float

    @property
    def shares(self) -> dict[str, float]:
        """Each layer's part of the sum of the squared errors, which is how independent ones add."""
        whole = sum(error**2 for error in self.errors.values()) or 1
        return {name: error**2 / whole for name, error in self.errors.items()}

    def worst(self, count: int) -> list[str]:
        """The names of the layers with the largest errors, such as for `skip`."""
        return list(self.errors)[:count]

    def table(self, count: int | None = None) -> str:
        """The `count` worst layers as text, or else all of them."""
        shares = self.shares
        rows = [
            (name, f"{error:.2%}", f"{shares[name]:.1%}", _bar(shares[name]))
            for name, error in list(self.errors.items())[:count]
        ]
        rows.append((f"all {len(self.errors)} layers", f"{self.total:.2%}", "", ""))
        return tabulate(rows, ("layer", "error", "share", ""), "plain", colalign=_ALIGNMENT)

    def plot(self, path: str | os.PathLike[str], count: int = 20) -> None:
        """Save a bar chart of the `count` worst layers' shares. This needs `matplotlib`."""
        from matplotlib.figure import Figure

        shares, names = self.shares, self.worst(count)
        figure = Figure(figsize=(8, 1 + len(names) / 4), layout="constrained")
        axes = figure.subplots()
        axes.bar_label(axes.barh(names, [100 * shares[name] for name in names]), fmt=" %.1f")
        axes.set(xlabel="Share of the output's squared error, in percent", ylim=(len(names), -1))
        axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(path)

    def __str__(self) -> str:
        return self.table(10)


_ALIGNMENT = ("left", "right", "right", "left")


def _bar(share: float) -> str:
    return "#" * round(_BAR_WIDTH * share) if share > 0 else ""


def error_report(
    model: Module,
    batches: Iterable[Any],
    recipe: Recipes = "row",
    *,
    skip: str | Sequence[str] = (),
    output: Callable[[Any], Tensor] | None = None,
) -> ErrorReport:
    """Quantise one layer at a time, and measure how far the model's output moves.

    The model runs once for each layer and batch, and is left as it was.

    Args:
        model: A model whose layers are still floats.
        batches: Inputs of the model. Each is a tensor, a tuple of arguments or a dictionary.
        recipe: As for `quantize_model`.
        skip: As for `quantize_model`.
        output: Picks the tensor to compare from the model's result. The default is its `logits`,
            or else its first tensor.
    """
    recipes, skipped = models.choose(model, recipe, skip)
    obstacles = find_obstacles(model, skipped)
    weights = models.quantized({m: r for m, r in recipes.items() if m not in obstacles}, "precise")
    if not weights:
        raise ArgumentError("the model has no float layer to quantise; give it before it is")
    names = {module: name for name, module in model.named_modules()}
    trials = [*({layer: weight} for layer, weight in weights.items()), weights]
    squares, norm = torch.zeros(len(trials), dtype=torch.float64), 0.0

    def result(batch: Any) -> Tensor:
        return (output or _main_output)(run(model, batch)).float()

    with evaluating(model):
        for batch in batches:
            exact = result(batch)
            norm += exact.norm().item() ** 2
            for number, trial in enumerate(tqdm(trials, "layers", leave=False, disable=None)):
                with _installed(trial):
                    squares[number] += (result(batch) - exact).norm().item() ** 2
    if not 0 < norm < torch.inf:
        raise ArgumentError("there must be a batch, and the output must be finite and not all zero")
    *errors, total = (squares / norm).sqrt().nan_to_num(torch.inf, torch.inf).tolist()
    by_name = zip(map(names.__getitem__, weights), errors, strict=True)
    return ErrorReport(dict(sorted(by_name, key=lambda entry: -entry[1])), total)


def _main_output(result: Any) -> Tensor:
    leaves = tree_leaves(getattr(result, "logits", result))
    if (tensor := next((leaf for leaf in leaves if isinstance(leaf, Tensor)), None)) is None:
        raise ArgumentError("the model's result has no tensor; pick one with output=")
    return tensor


@contextmanager
def _installed(weights: Weights) -> Iterator[None]:
    """Give layers these weights for a while."""
    before = {layer: (type(layer), dict(vars(layer))) for layer in weights}
    try:
        for layer, weight in weights.items():
            layer._parameters, layer._modules = map(copy.copy, (layer._parameters, layer._modules))
            models.install(layer, weight)
        yield
    finally:
        for layer, (kind, attributes) in before.items():
            layer.__class__, layer.__dict__ = kind, attributes

"""Says which of a model's layers are quantised, and why the others are not."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch.nn import Module

from fp8_iree.torch.nn import fusion, linear, models
from fp8_iree.torch.nn.obstacles import find_obstacles
from fp8_iree.torch.nn.recipes import Recipe
from fp8_iree.torch.nn.stacks import Stack

_SKIPPED = "it was skipped, or loaded as floats"


@dataclass(frozen=True)
class Report:
    """What became of a model's linear layers, by module name."""

    converted: dict[str, Recipe]
    #: Why each of the others still has a float weight.
    left: dict[str, str]
    #: The MLPs whose layers are fused.
    fused: tuple[str, ...]

    def __str__(self) -> str:
        lines = [
            f"quantised {_listed(names)} with {text}"
            for text, names in _grouped((n, r.text) for n, r in self.converted.items()).items()
        ]
        lines += [f"fused {_listed(self.fused)}"] if self.fused else []
        return "\n".join(lines + why_left(self.left)) or "the model has no linear layers"


def quantization_report(model: Module) -> Report:
    """Say which of the model's linear layers are quantised, and why the others are not.

    The report prints as a summary. By module name, its `converted` has each quantised layer's
    recipe, its `left` the reason for each other one, and its `fused` the fused MLPs.
    """
    obstacles, converted, left = find_obstacles(model, set()), {}, {}
    for name, module in model.named_modules():
        if (weight := linear.quantized_weight(module)) is not None:
            converted[name] = weight.scheme.recipe
        elif isinstance(module, Stack):
            converted[name] = module.scheme.recipe
        elif module in obstacles or models.is_float(module):
            left[name] = obstacles.get(module, _SKIPPED)
    fused = tuple(name for name, module in model.named_modules() if fusion.is_fused(module))
    return Report(converted, left, fused)


def _grouped(labels: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """The names that have each label."""
    groups = defaultdict(list)
    for name, label in labels:
        groups[label].append(name)
    return groups


def _listed(names: Sequence[str]) -> str:
    return f"'{names[0]}'" + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def why_left(left: dict[str, str]) -> list[str]:
    return [f"left {_listed(names)} ({why})" for why, names in _grouped(left.items()).items()]

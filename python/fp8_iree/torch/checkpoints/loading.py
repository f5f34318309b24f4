"""Loads safetensors checkpoints, our own and those of other programs, into a model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch.nn import Module

from fp8_iree.errors import ArgumentError, LoadError
from fp8_iree.torch.checkpoints import adopting, files, fitting, formats, layers, meta
from fp8_iree.torch.checkpoints.experts import StoredExperts
from fp8_iree.torch.checkpoints.files import Stored
from fp8_iree.torch.checkpoints.formats.base import StoredLayer
from fp8_iree.torch.checkpoints.naming import Naming
from fp8_iree.torch.nn import experts, fusion, kv_scales, linear, models
from fp8_iree.torch.nn import state as states
from fp8_iree.torch.nn.recipes import Recipe
from fp8_iree.torch.nn.schemes import Scheme
from fp8_iree.torch.nn.stacks import Stack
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
    load(model, Path(path), accumulate, fuse, ignore, torch.device("cpu"))
    return model


def load(
    model: Module,
    path: Path,
    accumulate: str,
    fuse: bool,
    ignore: str | Sequence[str],
    device: torch.device,
) -> None:
    """Read each tensor once, to `device`, and change the model only when all of them fit."""
    with torch.inference_mode(False):  # so that a gradient can flow through the layers later
        checkpoint = _Checkpoint(model, path, accumulate, device)
        weights = checkpoint.new_weights()
        loaded = checkpoint.values(weights, [ignore] if isinstance(ignore, str) else ignore)
        cache_scales = checkpoint.cache_scales()
    buffers = meta.unsaved_buffers(model)

    is_meta = any(tensor.is_meta for tensor in model.state_dict().values())
    models.convert(model, weights)
    if is_meta:
        meta.assign(model, loaded)
    else:
        model.load_state_dict(loaded, strict=False)  # stacks of experts have their values already
    for module, values in buffers.items():
        module._buffers.update({name: value.to(device) for name, value in values.items()})
    kv_scales.keep(model, cache_scales)
    adopting.adopt(model)
    if fuse:
        fusion.fuse_mlps(model)


class _Checkpoint:
    """The tensors that are not loaded yet, under the model's names."""

    def __init__(self, model: Module, path: Path, accumulate: str, device: torch.device) -> None:
        self._model, self._path, self._accumulate, self._device = model, path, accumulate, device
        folder = path if path.is_dir() else path.parent
        self._format = formats.stated_in(folder)
        self._naming = Naming(model, applies=(folder / "config.json").exists())
        own, self._beside = files.read(path)
        self._tensors = self._naming.renamed(own | self._beside)
        self._records = list(filter(states.is_record, self._tensors))
        #: The keys of tensors that were another program's, and are now as we store them.
        self._translated: set[str] = set()

    def new_weights(self) -> models.Weights:
        """An empty weight for each float layer that has codes, and stacks for such experts.

        A file holds a shared weight once, so a layer that has no weight there takes its twin's.
        """
        weights: dict[Module, QuantizedWeight] = {}
        stacks, unstored = {}, []
        for name, module in self._model.named_modules(remove_duplicate=False):
            if experts.is_experts(module):
                stacks[module] = self._stacks(module, name)
            elif linear.quantized_weight(module) is not None:
                self._check_quantized(module, name)
            elif linear.is_float_layer(module):
                if (weight := self._weight(module, name)) is not None:
                    weights.setdefault(module, torch.nn.Parameter(weight, requires_grad=False))
                elif _prefix(name) + "weight" not in self._tensors:
                    unstored.append(module)
        twins = {(type(layer), layer.weight): weight for layer, weight in weights.items()}
        shared = {m: twins[type(m), m.weight] for m in unstored if (type(m), m.weight) in twins}
        return {**shared, **weights, **{module: own for module, own in stacks.items() if own}}

    def values(self, weights: models.Weights, ignore: Sequence[str]) -> State:
        """The state dict to load once the model has `weights`. It must use every tensor."""
        wanted = self._model.state_dict(keep_vars=True)
        wanted = {key: tensor for key, tensor in wanted.items() if not states.is_record(key)}
        for name, module in self._model.named_modules(remove_duplicate=False):
            prefix, weight = _prefix(name), weights.get(module, linear.quantized_weight(module))
            if isinstance(weight, dict):
                replaced = {prefix + own for own in (*experts.projections(module), *weight)}
                gone = [key for key in wanted if {key, key.rpartition(".")[0]} & replaced]
                wanted = {key: tensor for key, tensor in wanted.items() if key not in gone}
            elif weight is not None:
                wanted |= {prefix + states.KEYS[key]: part for key, part in weight.parts.items()}
        self._naming.convert(self._tensors, done=self._translated)
        loaded = fitting.fitted(self._tensors, wanted, self._path, self._device)
        fitting.check_unused(self._model, self._tensors, self._beside, ignore, self._path)
        return loaded

    def cache_scales(self) -> State:
        """The scales for an FP8 KV cache, which `values` leaves."""
        keys = (key for key in self._tensors if key.rpartition(".")[2] in kv_scales.BUFFERS)
        return {key: self._tensors[key].read().to(self._device, copy=True) for key in keys}

    def _weight(self, layer: Module, name: str) -> QuantizedWeight | None:
        """An empty weight for a float layer's tensors, if those are codes."""
        prefix, recipe = _prefix(name), self._take_record(name)
        if not self._stored(layer, name).codes_key:
            return None
        if reason := linear.why_not_quantizable(layer):
            raise LoadError(f"{prefix}weight is codes, which its layer cannot load: {reason}")
        self._naming.check_stored_whole(name)
        if (withheld := models.withheld_scheme(layer)) and not self._format:
            recipe = recipe or withheld.recipe
        scheme = linear.scheme_for(layer, recipe or self._translate(layer, name), self._accumulate)
        weight = QuantizedWeight.zeros(scheme, layer.weight.dtype, layer.weight.device)
        for part, tensor in scheme.optional_parts(weight.device).items():
            if prefix + states.KEYS[part] in self._tensors:
                setattr(weight, part, tensor)
        return weight

    def _check_quantized(self, layer: Module, name: str) -> None:
        """A layer that is quantised already must have any recipe that is recorded or stated."""
        own, key = layer.recipe, _prefix(name) + "weight"
        if recorded := self._take_record(name):
            _check_same(key, recorded, own)
        elif self._format and self._stored(layer, name).codes_key:
            stated = self._translate(layer, name)
            if stated.activations and layer.input_scale is not None:
                stated = replace(stated, activations=own.activations)  # the stored scale decides
            if stated.text != own.text:
                raise LoadError(f"{key} is configured as {stated.text}, not {own.text}")

    def _translate(self, layer: Module, name: str) -> Recipe:
        """Put a layer's tensors as we store them, and give the recipe that they follow."""
        if linear.is_conv1d(layer):
            problem = "is codes with no recipe, which a Conv1D cannot load"
            raise LoadError(f"{_prefix(name)}weight {problem}")
        weight = layers.read(self._stored(layer, name), self._format, self._accumulate)
        for part, tensor in weight.parts.items():
            self._translated.add(key := _prefix(name) + states.KEYS[part])
            self._tensors[key] = Stored.of(key, tensor)
        return weight.scheme.recipe

    def _stored(self, layer: Module, name: str) -> StoredLayer:
        return StoredLayer(self._tensors, name, tuple(layer.weight.shape), self._device)

    def _stacks(self, module: Module, name: str) -> dict[str, Stack]:
        """The stacks of a module of experts, with their values, if the checkpoint has codes."""
        how = self._format, self._accumulate, self._device
        stacks = StoredExperts(module, name, self._tensors, *how).read(self._naming)
        roles = {role: own for own, roles in experts.projections(module).items() for role in roles}
        for role, parameter in roles.items():
            if recipe := self._take_record(f"{name}.{role}"):
                stacks[role] = self._own_stack(f"{name}.{role}.", recipe, module, parameter)
        if stacks and (floats := roles.keys() - stacks.keys()):
            raise LoadError(f"{name} has codes for its {min(stacks)}, but not its {min(floats)}")
        for role, old in experts.stacks_of(module).items():
            if role in stacks:
                _check_same(f"{name}.{role}", stacks[role].scheme.recipe, old.scheme.recipe)
        device = next(iter(module.state_dict().values())).device
        return stacks if device.type == "meta" else {r: s.to(device) for r, s in stacks.items()}

    def _own_stack(self, prefix: str, recipe: Recipe, module: Module, parameter: str) -> Stack:
        """A stack that our own state dict holds."""
        count, n, k = experts.sizes(module, parameter)
        scheme = Scheme.of(recipe, self._accumulate, n, k)
        parts = QuantizedWeight.zeros(scheme, torch.float32, "meta").parts
        parts |= {
            p: t for p, t in scheme.optional_parts("meta").items() if prefix + p in self._tensors
        }
        wanted = {prefix + name: part.expand(count, *part.shape) for name, part in parts.items()}
        loaded = fitting.fitted(self._tensors, wanted, self._path, self._device)
        return Stack(scheme, {key.removeprefix(prefix): part for key, part in loaded.items()})

    def _take_record(self, name: str) -> Recipe | None:
        """The recipe that a layer was saved with, whose record is then no unused tensor."""
        keys = states.recipe_keys(self._records, _prefix(name))
        for key in keys:
            self._tensors.pop(key, None)
        try:
            return states.recorded_recipe(keys, _prefix(name))
        except ArgumentError as error:
            raise LoadError(str(error)) from None


def _prefix(name: str) -> str:
    return f"{name}." if name else ""


def _check_same(key: str, stored: Recipe, own: Recipe) -> None:
    if stored.text != own.text:
        raise LoadError(f"{key} has the recipe {stored.text}, not {own.text}")

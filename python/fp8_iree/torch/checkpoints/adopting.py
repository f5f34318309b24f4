"""Tells the models of `transformers` that they have quantised layers.

This happens when we quantise or load one. It also happens in `save_pretrained`, which is wrapped,
for a model that got its layers in another way.
"""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from fp8_iree.torch.checkpoints.formats.compressed_tensors import OWN_TENSORS
from fp8_iree.torch.checkpoints.naming import is_pretrained
from fp8_iree.torch.nn.linear import QuantizedLayer, quantized_weight
from fp8_iree.torch.nn.stacks import Stack
from fp8_iree.torch.nn.weights import QuantizedWeight


def adopt(module: Module) -> None:
    """Have `save_pretrained` write what can be loaded, and `tie_weights` keep a quantised head."""
    watch_saving()
    for model in reversed(list(filter(is_pretrained, module.modules()))):
        if any(isinstance(m, Stack) or quantized_weight(m) is not None for m in model.modules()):
            from fp8_iree.torch.checkpoints.saving import OurDescription, Saver

            _forget_broken_ties(model)
            model.hf_quantizer = Saver()
            # A model around this one may share the configuration, and saves our own tensors.
            model.config.quantization_config = OurDescription(copy.deepcopy(OWN_TENSORS))


def watch_saving() -> None:
    """Have each model of `transformers` look for quantised layers when it is saved.

    A layer cannot know the models around it, which would save its codes as if they were floats.
    """
    if modeling := sys.modules.get("transformers.modeling_utils"):
        _wrap_saving(modeling.PreTrainedModel)


@cache
def _wrap_saving(base: Any) -> None:
    save = base.save_pretrained

    @wraps(save)
    def save_pretrained(model: Module, *args: Any, **kwargs: Any) -> Any:
        adopt(model)
        with _own_configuration(model):
            return save(model, *args, **kwargs)

    base.save_pretrained = save_pretrained


@contextmanager
def _own_configuration(model: Any) -> Iterator[None]:
    """Give a float model a true configuration for a while, if it shares a quantised model's."""
    from fp8_iree.torch.checkpoints.saving import OurDescription

    shared = model.config
    is_ours = isinstance(getattr(shared, "quantization_config", None), OurDescription)
    if is_ours and not hasattr(model, "hf_quantizer"):
        model.config = copy.deepcopy(shared)
        del model.config.quantization_config
        if model.all_tied_weights_keys:
            model.config.tie_word_embeddings = True
    try:
        yield
    finally:
        model.config = shared


def _on_new_child(parent: Module, name: str, child: Module | None) -> None:
    if isinstance(child, QuantizedLayer):
        watch_saving()


register_module_module_registration_hook(_on_new_child)
# Unpickling registers no child, but it imports a model's class before those of its layers.
watch_saving()


def _forget_broken_ties(model: Module) -> None:
    def is_broken(*names: str) -> bool:
        target, source = map(model.get_parameter_or_buffer, names)
        return target is not source and QuantizedWeight in (type(target), type(source))

    ties = model.get_expanded_tied_weights_keys()
    if broken := {target for target, source in ties.items() if is_broken(target, source)}:
        model._tied_weights_keys = {key: ties[key] for key in ties.keys() - broken}
        model.all_tied_weights_keys = model.get_expanded_tied_weights_keys(all_submodels=True)
        model.config.tie_word_embeddings = bool(model.all_tied_weights_keys)

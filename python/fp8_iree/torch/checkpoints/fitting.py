"""Matches a checkpoint's tensors to a model's, so that each is used or accounted for."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Module

from fp8_iree.errors import LoadError
from fp8_iree.torch.checkpoints.files import Stored, Tensors
from fp8_iree.torch.dtypes import can_load, text_of
from fp8_iree.torch.nn import kv_scales
from fp8_iree.torch.nn.state import State

#: The KV cache's scales are read separately. Those of queries and probabilities are not used.
_ATTENTION_SCALES = (*kv_scales.BUFFERS, "q_scale", "prob_scale")
#: Old checkpoints of `transformers` hold these buffers, which a model computes for itself.
_DERIVED = ("rotary_emb.inv_freq", "position_ids", "attn.masked_bias")


def fitted(state: Tensors, wanted: State, path: Path, device: torch.device) -> State:
    """Take what to load out of `state`. Tied tensors need be there under only one name."""
    ties = defaultdict(list)
    for name, tensor in wanted.items():
        ties[id(tensor)].append(name)
    loaded: State = {}
    for names in ties.values():
        tensor = wanted[names[0]]
        stored = {name: state.pop(name).read() for name in names if name in state}
        if not stored:
            raise LoadError(f"{path} has no tensor {names[0]}")
        for name, found in stored.items():
            if found.shape != tensor.shape or not can_load(found.dtype, tensor.dtype):
                raise LoadError(
                    f"{name} is {text_of(found)} in {path}, but {text_of(tensor)} in the model"
                )
        value, *others = (
            _converted(name, t, tensor.dtype).to(device) for name, t in stored.items()
        )
        if not all(
            torch.equal(*(t.flatten().view(torch.uint8) for t in (value, o))) for o in others
        ):
            raise LoadError(f"{' and '.join(stored)} differ in {path}, but are tied in the model")
        loaded |= dict.fromkeys(names, value)
    return loaded


def _converted(name: str, stored: Tensor, dtype: torch.dtype) -> Tensor:
    """A tensor in the model's type, which may round it and must hold its range."""
    value = stored.to(dtype)
    if dtype != stored.dtype:
        kept = value.isinf() == stored.isinf() if dtype.is_floating_point else value == stored
        if not kept.all():
            raise LoadError(f"{name} has values that {dtype} cannot hold")
    return value


def _is_named(key: str, patterns: Sequence[str]) -> bool:
    return any(key == pattern or fnmatchcase(key, pattern) for pattern in patterns)


def check_unused(
    model: Module, unused: Tensors, beside: Collection[str], ignore: Sequence[str], path: Path
) -> None:
    """A tensor inside one of the model's modules is an error, and a whole other part a warning.

    A bare name belongs to the model itself, unless it is from a file `beside` the checkpoint's own.
    """
    strangers = []
    for key, tensor in sorted(unused.items()):
        if _is_named(key, ignore) or _is_needless(model, key, tensor):
            continue
        first, dot, _ = key.partition(".")
        if not (dot or key in beside) or first in model._modules or first.isdigit():
            raise LoadError(
                f"the model has no place for {key} of {path}, which may change its result; "
                "if it does not, name it in ignore="
            )
        strangers.append(key)
    if strangers:
        message = f"the model has no place for {len(strangers)} tensors of {path}, such as"
        warnings.warn(f"{message} {strangers[0]}", RuntimeWarning, stacklevel=4)


def _is_needless(model: Module, key: str, tensor: Stored) -> bool:
    name = key.rpartition(".")[2]
    if name in _ATTENTION_SCALES or key.endswith(_DERIVED):
        return True
    if name.endswith("_zero_point"):
        return not tensor.read().float().any()
    # A model of `transformers` lists what its checkpoints may hold besides.
    listed = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
    return any(re.search(pattern, key) for pattern in listed)

"""`from_pretrained`: from a folder or a name on the hub to a model of `transformers`."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fp8_iree.errors import ArgumentError, LoadError
from fp8_iree.torch.checkpoints import files, formats, loading

#: A model is built before its tensors are checked, which would take hours for millions of layers.
_MOST_LAYERS = 4096


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    model_class: Any = None,
    dtype: torch.dtype | None = None,
    device: str | torch.device = "cpu",
    revision: str | None = None,
    accumulate: str = "precise",
    fuse: bool = False,
    ignore: str | Sequence[str] = (),
    **overrides: Any,
) -> Any:
    """Load a checkpoint as a model of `transformers`, whose quantised layers run on our kernels.

    Args:
        name: A folder, or a model's name on the Hugging Face hub.
        model_class: A model's class or an auto class. It defaults to the checkpoint's own.
        dtype: The type of the activations and the float weights. It defaults to the checkpoint's.
        device: Where the model is to be. Each tensor goes there as soon as it is read.
        revision: A branch, a tag or a commit on the hub.
        accumulate: As for `quantize_model`.
        fuse: As for `quantize_model`.
        ignore: As for `load_safetensors`.
        overrides: Changes to the model's configuration, such as `attn_implementation="eager"`.
    """
    import transformers

    folder = Path(name) if Path(name).is_dir() else _download(str(name), revision)
    config = _configuration(folder, overrides)
    config.name_or_path = str(name)
    for own in (config, config.get_text_config()):
        vars(own).pop("quantization_config", None)

    stated = next(iter(config.architectures or ()), "")
    if (model_class := model_class or getattr(transformers, stated, None)) is None:
        raise LoadError(f"{folder} names no class of transformers; give one as model_class")
    build = getattr(model_class, "_from_config", None) or model_class.from_config
    dtype = dtype or config.dtype or torch.bfloat16
    try:
        with torch.device("meta"):
            model = build(config, dtype=dtype)
    except (RuntimeError, ArithmeticError) as error:
        raise LoadError(f"cannot build the model that {folder} describes: {error}") from None
    if model.can_generate() and (generation := _generation_configuration(folder)):
        model.generation_config = generation
    _keep_in_f32(model, dtype)
    loading.load(model, folder, accumulate, fuse, ignore, torch.device(device))
    return model.eval()


def _configuration(folder: Path, overrides: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    with files.reading(file := folder / "config.json"):
        fields = files.read_json(file)
        for name, value in (fields | (fields.get("text_config") or {})).items():
            if name.endswith(("layer", "layers")) and type(value) is int and value > _MOST_LAYERS:
                raise LoadError(f"{file} has {name}={value}, over the limit of {_MOST_LAYERS}")
        config, unknown = AutoConfig.from_pretrained(
            folder, trust_remote_code=False, return_unused_kwargs=True, **overrides
        )
    if unknown := unknown.keys() - {"name_or_path", "_from_auto"}:
        raise ArgumentError(
            f"{min(unknown)} is neither an argument nor a field of the configuration"
        )
    return config


def _generation_configuration(folder: Path) -> Any:
    from transformers import GenerationConfig

    if not (file := folder / "generation_config.json").exists():
        return None
    with files.reading(file):
        files.check_json(file)
        return GenerationConfig.from_pretrained(folder)


def _download(name: str, revision: str | None) -> Path:
    """Fetch a model into the hub's cache. A format that we lack is refused before its weights."""
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns="*.json"))
        formats.stated_in(folder)
        index = folder / "model.safetensors.index.json"
        shards = files.shard_names(index) if index.exists() else ["model.safetensors"]
        return Path(snapshot_download(name, revision=folder.name, allow_patterns=shards))
    except (OSError, ValueError) as error:
        raise LoadError(f"{name} is no folder, and the hub did not give it: {error}") from None


def _keep_in_f32(model: Any, dtype: torch.dtype) -> None:
    """Widen the tensors that the model wants in f32 whatever its type, such as a router's bias."""
    patterns = [name.replace("*", ".*") for name in model._get_dtype_plan(dtype)]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(pattern, name) for pattern in patterns):
            tensor.data = tensor.data.float()

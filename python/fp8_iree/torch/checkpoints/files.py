"""Finds a checkpoint's files, and maps their tensors into memory."""

import json
from pathlib import Path

import safetensors.torch

from fp8_iree.errors import LoadError
from fp8_iree.torch.nn.state import State

_INDEX = ".safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"


def read(path: Path) -> tuple[State, State]:
    """The checkpoint's tensors, and those under other names in its folder's other files.

    The tensors are the files' own pages, so whatever keeps one must copy it.
    """
    if not path.is_dir():
        return _tensors(_shards(path) if path.name.endswith(_INDEX) else [path], {}), {}
    # macOS leaves a hidden "._" companion beside each file that it archives.
    files = sorted(path.glob("[!.]*.safetensors"))
    if not files:
        raise LoadError(f"{path} holds no .safetensors file")
    own, indices = files, list(path.glob(f"[!.]*{_INDEX}"))
    if (single := path / "model.safetensors") in files:
        own = [single]
    elif len(indices) == 1:
        own = _shards(indices[0])
    state = _tensors(own, {})
    return state, _tensors([file for file in files if file not in own], state)


def _shards(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        shards = [index.parent / name for name in names]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise LoadError(f"cannot read the weight_map of {index}: {error}") from None
    for name, shard in zip(names, shards, strict=True):
        if Path(name).is_absolute() or ".." in Path(name).parts or not shard.exists():
            raise LoadError(f"{index} lists {name}, which is not in its folder")
    return shards


def _tensors(files: list[Path], known: State) -> State:
    """The files' tensors, but for those whose names `known` has."""
    state: State = {}
    for file in files:
        shard = _load(file)
        if twice := shard.keys() & state.keys():
            raise LoadError(f"{min(twice)} is in more than one file of {file.parent}")
        state |= {key: tensor for key, tensor in shard.items() if key not in known}
    return state


def _load(file: Path) -> State:
    try:
        with file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise LoadError(f"{file} is a Git LFS pointer; `git lfs pull` fetches its tensors")
        return dict(safetensors.torch.load_file(file))
    except (OSError, safetensors.SafetensorError) as error:
        raise LoadError(f"cannot read {file}: {error}") from None

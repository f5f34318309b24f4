"""Finds a checkpoint's files, and lists their tensors. Each is read only when it is needed."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from fp8_iree.errors import Error, LoadError, well_formed

_INDEX = ".safetensors.index.json"
_LFS_POINTER = b"version https://git-lfs"
#: The largest configuration or index. It has room for about a million tensors' names.
_MOST_JSON_BYTES = 128 << 20


@dataclass(frozen=True)
class Stored:
    """A tensor of a checkpoint."""

    #: Its key in the file, which may differ from the model's.
    name: str
    #: Its elements are one byte wide, as codes are.
    is_bytes: bool
    read: Callable[[], Tensor]

    @staticmethod
    def of(name: str, tensor: Tensor) -> "Stored":
        return Stored(name, tensor.itemsize == 1, lambda: tensor)


Tensors = dict[str, Stored]


def read(path: Path) -> tuple[Tensors, Tensors]:
    """The checkpoint's tensors, and those under other names in its folder's other files."""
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


def check_json(file: Path) -> None:
    """Refuse a configuration or an index that is not worth reading."""
    _refuse_pointer(file)
    if file.stat().st_size > _MOST_JSON_BYTES:
        raise LoadError(f"{file} is over the limit of {_MOST_JSON_BYTES >> 20} MiB")


def read_json(file: Path) -> Any:
    with reading(file):
        check_json(file)
        return json.loads(file.read_bytes())


def shard_names(index: Path) -> list[str]:
    with well_formed(index):
        return sorted(map(str, set(read_json(index)["weight_map"].values())))


def _shards(index: Path) -> list[Path]:
    names = shard_names(index)
    shards = [index.parent / name for name in names]
    for name, shard in zip(names, shards, strict=True):
        if Path(name).is_absolute() or ".." in Path(name).parts or not shard.exists():
            raise LoadError(f"{index} lists {name}, which is not in its folder")
    return shards


def _tensors(files: list[Path], known: Tensors) -> Tensors:
    """The files' tensors, but for those whose names `known` has."""
    state: Tensors = {}
    for file in files:
        shard = _list(file)
        if twice := shard.keys() & state.keys():
            raise LoadError(f"{min(twice)} is in more than one file of {file.parent}")
        state |= {key: tensor for key, tensor in shard.items() if key not in known}
    return state


def _list(file: Path) -> Tensors:
    with reading(file):
        _refuse_pointer(file)
        # Mapped pages would stay resident beside the model's copy of them.
        archive = safetensors.safe_open(file, "pt", backend="pread")
        types = {key: archive.get_slice(key).get_dtype() for key in archive.offset_keys()}
    return {
        key: Stored(key, "8" in type, partial(_tensor, file, archive, key))
        for key, type in types.items()
    }


def _tensor(file: Path, archive: Any, key: str) -> Tensor:
    with reading(file):
        tensor = archive.get_tensor(key)
    # A copy has the alignment that our CPU kernels need. They read no stored 16-bit matrix,
    # and a copy of an embedding would raise the peak of memory.
    return tensor if tensor.dim() > 1 and tensor.itemsize == 2 else tensor.clone()


def _refuse_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise LoadError(f"{file} is a Git LFS pointer; `git lfs pull` fetches its content")


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """Blame a file for whatever a library raises about it. Each has exceptions of its own."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        # For bad JSON, `transformers` raises an error that leaves out what is wrong.
        cause = error.__context__ if isinstance(error.__context__, json.JSONDecodeError) else error
        raise LoadError(f"cannot read {file}: {cause}") from None

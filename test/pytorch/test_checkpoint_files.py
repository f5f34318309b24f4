"""A checkpoint's files as people have them: read-only, unfetched, damaged or far too large."""

import json
import os
import resource
import shutil
import struct
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from fp8_iree import LoadError
from fp8_iree.torch import from_pretrained

CLEAN = Path(__file__).with_name("produced") / "ct-w4a16"
INDEX = "model.safetensors.index.json"
DESCRIPTIONS = ["config.json", "generation_config.json", INDEX]


@pytest.fixture
def folder(tmp_path):
    """The checkpoint, as one shard with an index."""
    folder = shutil.copytree(CLEAN, tmp_path / "my model")
    (folder / "model.safetensors").rename(folder / "shard.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": {"any": "shard.safetensors"}}))
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3}')
    return folder


@contextmanager
def one_more_gibibyte():
    """Cap this process's memory, once it has imported all that a load needs."""
    from_pretrained(CLEAN)
    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_a_read_only_folder_loads_and_is_left_alone(folder):
    def changes():  # The superuser could write in spite of the modes.
        return {path: path.stat().st_ctime_ns for path in (folder, *folder.iterdir())}

    for path in changes():
        path.chmod(0o555)
    before, model, clean = changes(), from_pretrained(folder), from_pretrained(CLEAN)
    assert changes() == before and model.generation_config.max_new_tokens == 3
    assert all(map(torch.equal, model.state_dict().values(), clean.state_dict().values()))


@pytest.mark.parametrize("name", DESCRIPTIONS)
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ('{"cut": ', "line 1 column 9"),
        ("[" * 100_000, "recursion"),
    ],
    ids=["pointer", "cut", "deep"],
)
def test_a_damaged_description_is_named_with_the_cause(folder, name, text, cause):
    (folder / name).write_text(text)
    with pytest.raises(LoadError, match=f"{name}.*{cause}"):
        from_pretrained(folder)


@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_a_huge_description_is_refused_unread(folder, name):
    os.truncate(folder / name, 20 << 30)
    with one_more_gibibyte(), pytest.raises(LoadError, match=f"{name} is over the limit of 128"):
        from_pretrained(folder)


def test_a_huge_header_is_refused_unread(folder):
    (folder / "shard.safetensors").write_bytes(struct.pack("<Q", 10**8 + 1))
    os.truncate(folder / "shard.safetensors", 10**8 + 9)
    with one_more_gibibyte(), pytest.raises(LoadError, match="header too large"):
        from_pretrained(folder)


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("num_hidden_layers", 10**9, "over the limit of 4096"),
        ("vocab_size", 2**40, r"embed_tokens.weight is \(16, 64\)"),
        ("intermediate_size", 2**34, r"weight_shape is \[64, 64\]"),
        ("intermediate_size", -1, "negative dimension"),
        ("intermediate_size", "wide", "intermediate_size"),
    ],
)
def test_a_size_that_cannot_be_is_refused(folder, field, value, message):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {field: value}))
    with one_more_gibibyte(), pytest.raises(LoadError, match=message):
        from_pretrained(folder)

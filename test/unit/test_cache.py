"""The compile cache: whole entries or none, and hits that need no compiler."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fp8_iree
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.targets import find_target
from fp8_iree.compiler import cache, tuning_store

SAMPLE = Path(__file__).parents[2] / "samples" / "mlir" / "extend_fnuz.mlir"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8_IREE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "compiled"


def never():
    pytest.fail("the entry should have been in the cache")


def test_an_entry_depends_on_source_and_description():
    keys = [("a", b"x"), ("a", b"y"), ("b", b"x")]
    for number, key in enumerate(keys):
        cache.fetch(*key, lambda number=number: bytes([number]))
    assert [cache.fetch(*key, never) for key in keys] == [b"\0", b"\1", b"\2"]


@pytest.mark.parametrize("damage", [lambda d: d[:-1], lambda d: d[:-1] + b"?", lambda d: b""])
def test_a_damaged_entry_is_replaced(folder, damage):
    cache.fetch("key", b"", lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.fetch("key", b"", lambda: b"second") == b"second"
    assert cache.fetch("key", b"", never) == b"second"


def test_concurrent_writers_never_show_half_an_entry(folder):
    content = bytes(range(256)) * 4096
    cache.fetch("key", b"", lambda: content)
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()

    def write_and_read(_):
        entry.unlink(missing_ok=True)
        assert cache.fetch("key", b"", lambda: content) == content
        try:
            return entry.read_bytes() == whole
        except FileNotFoundError:
            return True

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(write_and_read, range(64)))
    assert set(folder.iterdir()) <= {entry}


def test_a_cache_that_cannot_be_written_only_warns(folder):
    folder.parent.write_text("a file, where the folder should be")
    with pytest.warns(RuntimeWarning, match="FP8_IREE_CACHE moves it"):
        assert cache.fetch("key", b"", lambda: b"result") == b"result"


def test_a_cache_that_cannot_be_searched_does_not_stop_a_gpu_compile(monkeypatch, tmp_path):
    """Too long a name fails as a lack of permission does, and for root too."""
    monkeypatch.setenv("FP8_IREE_CACHE", str(tmp_path / ("x" * 300)))
    with pytest.warns(RuntimeWarning, match="FP8_IREE_CACHE moves it"):
        assert fp8_iree.compile(SAMPLE, "sm_90a").target == "sm_90a"


def store(key, size=968):
    """An entry of 1000 bytes, with its digest. Gives whether it was a miss."""
    missed = []
    cache.fetch(key, b"", lambda: missed.append(key) or bytes(size))
    return bool(missed)


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setenv("FP8_IREE_CACHE_SIZE", "3K")
    for key in "abcade":
        store(key)
        for entry in folder.iterdir():  # as if a minute passed
            os.utime(entry, (0, entry.stat().st_mtime - 60))
    assert [store(key) for key in "adebc"] == [False, False, False, True, True]
    assert len(list(folder.iterdir())) == 3


def test_eviction_spares_all_that_is_not_an_entry(folder, monkeypatch):
    store("old")
    tuned = tuning_store.save(find_target("sm_90a"), "problem", KernelConfig(64, 64, 64, 2), 1.0)
    others = [folder / "notes.txt", folder / ".being_written.partial"]
    for path in (*others, folder / ".abandoned.partial"):
        path.write_text("text")
    for path in (tuned, others[0], folder / ".abandoned.partial"):
        os.utime(path, (0, 0))
    monkeypatch.setenv("FP8_IREE_CACHE_SIZE", "0")
    store("new")
    assert set(folder.iterdir()) == set(others) and tuned.exists()


def test_an_entry_over_the_limit_evicts_nothing(monkeypatch):
    monkeypatch.setenv("FP8_IREE_CACHE_SIZE", "1.5 KiB")
    assert [store("small"), store("huge", 5000), store("small")] == [True, True, False]


def test_a_hit_does_not_list_the_cache(monkeypatch):
    store("key")
    monkeypatch.setattr(Path, "iterdir", lambda _: pytest.fail("the cache was listed"))
    assert not store("key")


def test_a_large_cache_is_seldom_listed_and_keeps_to_its_limit(folder, monkeypatch):
    monkeypatch.setenv("FP8_IREE_CACHE_SIZE", "2000000")
    listings, listed = [], Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listings.append(path) or listed(path))
    for key in range(1000):
        store(key)
    assert len(listings) < 20
    for key in range(1000, 2050):
        store(key)
    assert 1850 < len(list(folder.iterdir())) <= 2000


@pytest.mark.filterwarnings("error")
def test_writers_evict_under_each_other(folder, monkeypatch):
    monkeypatch.setenv("FP8_IREE_CACHE_SIZE", "4K")

    def fetch(number):
        content = bytes([number % 9]) * 968
        return cache.fetch(number % 9, b"", lambda: content) == content

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(fetch, range(500)))
    assert len(list(folder.iterdir())) <= 4


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("FP8_IREE_CACHE_SIZE", "plenty")
    with pytest.raises(fp8_iree.Error, match="FP8_IREE_CACHE_SIZE must be a size"):
        store("key")


WITHOUT_THE_COMPILER = """
import sys
sys.modules["iree.compiler"] = None

from pathlib import Path
import numpy as np
import fp8_iree

sample, saved = map(Path, sys.argv[1:])
codes = np.full(32, 0x48, np.uint8)
print(fp8_iree.compile_and_run(sample, codes, target="cpu")[0], fp8_iree.load(saved)(codes)[0])
try:
    fp8_iree.compile(sample, "cpu", accumulate="fast")
except fp8_iree.CompileError as error:
    print(error)
"""


def test_hits_and_saved_programs_need_no_compiler(tmp_path):
    fp8_iree.compile(SAMPLE, "cpu").save(tmp_path / "saved.vmfb")
    command = [sys.executable, "-c", WITHOUT_THE_COMPILER, SAMPLE, tmp_path / "saved.vmfb"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.stdout.splitlines() == [
        "2.0 2.0",
        "this program is not in the compile cache, and iree-base-compiler is not installed",
    ], finished.stderr

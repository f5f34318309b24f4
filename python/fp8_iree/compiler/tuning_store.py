"""Stores the winners of `fp8-iree tune` for later compiles, in a small JSON file each."""

import contextlib
import hashlib
import json
import warnings
from pathlib import Path

from compiler_plugin import errors
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.targets import Gpu
from fp8_iree import files
from fp8_iree.compiler import cache
from fp8_iree.errors import LoadError, well_formed

FORMAT_VERSION = 1


def _directory(target: Gpu) -> Path:
    return cache.directory() / "tuning" / f"{target.name}-{target.processors}"


def save(target: Gpu, problem: str, config: KernelConfig, microseconds: float) -> Path:
    record = {
        "version": FORMAT_VERSION,
        "problem": problem,
        "config": str(config),
        "microseconds": microseconds,
    }
    path = _directory(target) / f"{hashlib.sha256(problem.encode()).hexdigest()[:24]}.json"
    with contextlib.suppress(OSError):  # the write below reports it
        path.parent.mkdir(parents=True, exist_ok=True)
    files.write_output(path, json.dumps(record, indent=2).encode() + b"\n")
    return path


def load(target: Gpu) -> dict[str, KernelConfig]:
    """Every stored winner for the target, by problem."""
    winners, paths = {}, []
    with contextlib.suppress(OSError):  # a cache that cannot be read has none
        paths = sorted(_directory(target).glob("*.json"))
    for path in paths:
        try:
            with well_formed("it"):
                record = json.loads(path.read_bytes())
                if record["version"] > FORMAT_VERSION:
                    raise LoadError(f"it has format version {record['version']}")
                winners[record["problem"]] = KernelConfig.parse(record["config"])
        except (OSError, LoadError, errors.CompileError) as error:
            warnings.warn(
                f"ignoring the tuning result {path}: {error}", RuntimeWarning, stacklevel=2
            )
    return winners

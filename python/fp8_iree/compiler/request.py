"""Turns what a caller passed into exactly what the compiler needs."""

import functools
import inspect
import json
import os
import re
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from compiler_plugin import extensions, mapped
from compiler_plugin.abi import TARGET
from compiler_plugin.flags import Flags
from compiler_plugin.options import Options
from compiler_plugin.planning.config import KernelConfig
from compiler_plugin.targets import (
    TARGETS,
    Cpu,
    Gpu,
    Target,
    find_target,
    names_another_card,
    notice_for,
)
from fp8_iree.compiler import cache, iree_flags, tuning_store, workers
from fp8_iree.compiler.reading import Mlir, Source, read_source
from fp8_iree.errors import CompileError, DeviceError, SlowPathWarning, from_compiler
from fp8_iree.runtime import compatibility, devices, hardware

#: How far into a program its module's attributes are looked for.
_HEAD_BYTES = 16 << 20


@dataclass(frozen=True)
class Request:
    """A program's source and its resolved options: all that one compile depends on."""

    source: bytes
    #: The file name that MLIR locations give for the source.
    name: str
    options: Options
    #: As in a `Source`.
    save_parameters: Callable[[], None] | None = field(default=None, compare=False, repr=False)

    @staticmethod
    def of(
        mlir: Mlir, target: str | None, device: str | None, options: dict[str, Any]
    ) -> "Request":
        options = dict(options)
        source = read_source(mlir, options.pop("save_parameters", None))
        return Request.for_source(source, target, device, options)

    @staticmethod
    def for_source(
        source: Source, target: str | None, device: str | None, options: dict[str, Any]
    ) -> "Request":
        resolved = resolve_options(target, device, options, source.data, source.name)
        return Request(source.data, source.name, resolved, source.save_parameters)

    def module(self, build: Callable[[], bytes], *variant: object) -> bytes:
        """The module that `build` compiles, from the cache unless a flag asks for other output.

        `variant` has anything besides the request that the module depends on.
        """
        if (inputs := iree_flags.input_digests(self.options.iree_flags)) is None:
            module = bytes(build())
        else:
            module = cache.fetch((self.name, self.options, inputs, *variant), self.source, build)
        if self.save_parameters:
            self.save_parameters()
        return module

    def run(self, function: str, *more: Any) -> Any:
        """Call the compiler's `function(source, name, options, *more)` in a worker process."""
        source: mapped.Data = self.source
        if len(source) >= mapped.LARGE:
            source = mapped.written(lambda file: file.write(self.source), is_named=True)
        return workers.run(function, source, self.name, self.options, *more)


def resolve_options(
    target: str | None,
    device: str | None,
    options: dict[str, Any],
    source: bytes = b"",
    name: str = "<mlir>",
) -> Options:
    """Check the caller's compile options, and fill in the rest.

    The target defaults to the one that the program or IREE's flags name, or else to this machine's.
    """
    known = [*list(inspect.signature(options_for).parameters)[1:], "iree_flags"]
    if unknown := options.keys() - set(known):
        raise CompileError(f"unknown option '{min(unknown)}'; the options are {', '.join(known)}")
    own = {key: value for key, value in options.items() if key != "iree_flags"}
    with from_compiler():
        flags = iree_flags.parse(options.get("iree_flags") or ())
        chosen = _target(target, device) if target else _named_target(source, name, flags)
        if target and isinstance(chosen, Cpu) and flags.only("iree-llvmcpu-target-*"):
            chosen = _named_target(b"", name, flags)  # which knows the CPU's level
        return replace(options_for(chosen or _target(target, device), **own), iree_flags=flags)


def _named_target(source: bytes, name: str, flags: Flags) -> Target | None:
    """The target that a partly lowered program, a program's devices or IREE's flags name."""
    if found := re.search(rf'{re.escape(TARGET)} = "(\w+)"'.encode(), source[:_HEAD_BYTES]):
        return _target(found[1].decode(), None)
    flags = flags.only("iree-hal-*", "iree-cuda-*", "iree-rocm-*", "iree-llvmcpu-*")
    # Only a program that speaks of devices has to be parsed for them.
    source = source if b"hal.device" in source[:_HEAD_BYTES] else b""
    if not source and not flags:
        return None

    def ask() -> bytes:
        target = workers.run("compiler_plugin.driver:named_target", source, name, flags)
        size = target.processors if isinstance(target, Gpu) else target and target.model
        return json.dumps(target and [target.name, size]).encode()

    if not (answer := json.loads(cache.fetch(("target", flags), source, ask))):
        if flags.only("iree-hal-target-*", "iree-cuda-target", "iree-rocm-target"):
            raise CompileError(f"there is no target for the device of {' '.join(flags)}")
        return None
    target, size = find_target(answer[0]), answer[1]
    return replace(target, processors=size) if isinstance(target, Gpu) else Cpu(size)


@functools.cache
def _give_notice(target: str) -> None:
    """Warn of a target's caveat, if any, only once a process, whatever the warning filters."""
    if notice := notice_for(target):
        warnings.warn(notice, stacklevel=5)


def _target(name: str | None, device: str | None) -> Target:
    """The target, sized for the card that will run it if that is in this machine."""
    if name is None:
        gpu = devices.find_gpu(device or devices.default_name())
        return replace(_best_for(gpu), processors=gpu.processors) if gpu else _target("cpu", None)
    _give_notice(name)
    target = find_target(name)
    if isinstance(target, Cpu):
        return replace(target, model=hardware.cpu_models()[-1])
    gpus = [gpu for gpu in hardware.local_gpus() if target.is_made_for(gpu.architecture)]
    if device is not None and not devices.is_simulator(device):
        gpus = [gpu for gpu in gpus if (gpu.driver, gpu.index) == devices.parse_name(device)]
    else:
        gpus = [gpu for gpu in gpus if not names_another_card(name, gpu.name)]
    return replace(target, processors=gpus[0].processors) if gpus else target


def _best_for(gpu: hardware.LocalGpu) -> Gpu:
    target, reason = compatibility.target_of(gpu), compatibility.why_no_own_target(gpu)
    if target is None:
        supported = ", ".join(target.name for target in TARGETS)
        raise DeviceError(f"{reason}; the targets are {supported}")
    if reason:
        warnings.warn(f"{reason}, so it gets {target.name} code", SlowPathWarning, stacklevel=2)
    return target


def options_for(
    target: Target,
    accumulate: str = "precise",
    batch_invariant: bool = False,
    config: str | None = None,
    processors: int | None = None,
    cpu: str | None = None,
    repack: bool = True,
    passes: Iterable[str | type] = (),
    tensor_memory: bool | None = None,
) -> Options:
    """The options for a target, with its tuning results and the installed packages' passes."""
    added = extensions.with_installed([passes] if isinstance(passes, str | type) else passes)
    if accumulate not in ("precise", "fast"):
        raise CompileError(f"accumulate must be 'precise' or 'fast', not {accumulate!r}")
    mode: Any = accumulate
    if isinstance(target, Cpu):
        if config is not None:
            raise CompileError("config pins a GPU kernel, and the target is the CPU")
        if cpu not in (None, "generic", *hardware.X86_LEVELS):
            raise CompileError(f"cpu must be generic or one of {', '.join(hardware.X86_LEVELS)}")
        if cpu:
            target = replace(target, model=cpu)
        return Options(target, mode, bool(batch_invariant), passes=added)

    if processors is None:
        processors = target.processors
    if not isinstance(processors, int) or processors < 1:
        raise CompileError(f"processors must be a positive integer, not {processors!r}")
    target = replace(target, processors=processors)
    if tensor_memory is None:
        tensor_memory = os.environ.get("FP8_IREE_TENSOR_MEMORY") != "0"
    if not tensor_memory:
        target = target.without_tensor_memory
    pinned = None if config is None else KernelConfig.parse(str(config))
    tuned = {} if pinned else tuning_store.load(target)
    return Options(
        target, mode, bool(batch_invariant), pinned, tuned, repack=bool(repack), passes=added
    )

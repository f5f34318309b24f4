"""A compiled module, as a Python callable."""

import os
import warnings
from pathlib import Path
from typing import Any

from iree import runtime

from compiler_plugin.abi import REFLECTION_KEY
from compiler_plugin.targets import Gpu, find_target
from fp8_iree import devices, files, hardware
from fp8_iree.errors import ArgumentError, DeviceError, LoadError, SlowPathWarning, from_compiler
from fp8_iree.invocation import Function, Loaded
from fp8_iree.parameters import Sources, find, provider
from fp8_iree.signature import Signature


class Program:
    """What `compile` and `load` give. It reaches for its device at the first call."""

    def __init__(
        self,
        vmfb: bytes,
        device: str | None = None,
        function: str | None = None,
        parameters: Sources | None = None,
    ) -> None:
        self._vmfb = vmfb
        self._device = device
        self._default = function
        self._module = _open_module(vmfb)
        self._loaded: Loaded | None = None
        self._functions: dict[str | None, Function] = {}
        #: The signature of each public function, by name.
        self.functions = _signatures(self._module)
        if function is not None:
            self.signature(function)
        self._needs = next(iter(self.functions.values())).parameters
        #: The bytes of each parameter. Without any, the program can be saved but not called.
        self._parameters = None if parameters is None else find(self._needs, parameters)

    @property
    def target(self) -> str:
        return next(iter(self.functions.values())).target

    def signature(self, function: str | None = None) -> Signature:
        """The named function's; by default that of the only one, or else of `main`."""
        only = next(iter(self.functions)) if len(self.functions) == 1 else "main"
        name = function or self._default or only
        if name not in self.functions:
            problem = f"there is no function '{name}'" if function else "say which function to call"
            raise ArgumentError(f"{problem}; the module has {', '.join(self.functions)}")
        return self.functions[name]

    def __call__(self, *inputs: Any, out: Any = None, function: str | None = None) -> Any:
        """Run, and give the result or a tuple of them.

        Results are numpy arrays, unless an argument is on the device, in which case they stay
        there. With `out`, an array or a tuple of them, nothing is allocated and `out` is returned.
        """
        if function not in self._functions:
            signature = self.signature(function)
            self._loaded = self._loaded or self._load()
            self._functions[function] = Function(self._loaded, signature)
        return self._functions[function](inputs, out)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a plain .vmfb, for `load` or for any IREE runtime."""
        files.write_output(Path(path), self._vmfb)

    def warn_of_slow_paths(self) -> None:
        for signature in self.functions.values():
            signature.warn_of_slow_paths()

    def _load(self) -> Loaded:
        with from_compiler():
            target = find_target(self.target)
        gpu = devices.find_gpu(
            self._device or (target.driver if isinstance(target, Gpu) else "cpu")
        )
        if not (gpu and target.runs_on(gpu.architecture) if isinstance(target, Gpu) else not gpu):
            actual = f"{gpu.name} ({gpu.architecture})" if gpu else "the CPU"
            raise DeviceError(
                f"the program was compiled for {target.name}, and cannot run on {actual}"
            )
        if gpu and devices.target_of(gpu) != target:
            message = f"{gpu.name} ({gpu.architecture}) is running older code, for {target.name}"
            warnings.warn(message, SlowPathWarning, stacklevel=3)
        level = next(iter(self.functions.values())).cpu
        if level and level not in hardware.cpu_models():
            raise DeviceError(
                f"the program needs a CPU of level {level}; compile it with cpu='generic'"
            )
        return Loaded.on(
            devices.get_device(f"{gpu.driver}:{gpu.index}" if gpu else "cpu"),
            self._module,
            *self._imports(),
        )

    def _imports(self) -> list[runtime.VmModule]:
        return [provider(self._parameters or find(self._needs, ()))] if self._needs else []

    def __repr__(self) -> str:
        return f"<Program for {self.target}: {'; '.join(map(str, self.functions.values()))}>"


def _open_module(vmfb: bytes) -> runtime.VmModule:
    try:
        return runtime.VmModule.copy_buffer(devices.vm_instance(), vmfb)
    except (RuntimeError, ValueError, IndexError) as error:
        raise LoadError(f"not a whole IREE module: {devices.runtime_message(error)}") from None


def _signatures(module: runtime.VmModule) -> dict[str, Signature]:
    tables = {name: module.lookup_function(name).reflection for name in module.function_names}
    records = {
        name: table[REFLECTION_KEY] for name, table in tables.items() if REFLECTION_KEY in table
    }
    if not records:
        raise LoadError("the module has no public function that was compiled by fp8_iree")
    return {name: Signature.parse(name, text) for name, text in records.items()}

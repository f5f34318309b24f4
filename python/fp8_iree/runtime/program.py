"""A compiled module, as a Python callable."""

import os
import threading
import warnings
from pathlib import Path
from typing import Any

from iree import runtime

from compiler_plugin.abi import REFLECTION_KEY
from compiler_plugin.targets import Gpu, Target, find_target
from fp8_iree import files
from fp8_iree.errors import DeviceError, LoadError, SlowPathWarning, from_compiler
from fp8_iree.runtime import compatibility, devices, hardware
from fp8_iree.runtime.arrays import Array
from fp8_iree.runtime.invocation import Function, Loaded
from fp8_iree.runtime.parameters import Sources, find, find_all, provider
from fp8_iree.runtime.signature import Parameter, Signature, choose_function


class Program:
    """A compiled module, as `compile` and `load` give it. Its first call opens the device."""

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
        self._loading = threading.Lock()
        self._functions: dict[str | None, Function] = {}
        #: The signature of each public function, by name.
        self.functions = _signatures(self._module)
        if function is not None:
            self.signature(function)
        self._needs = next(iter(self.functions.values())).parameters
        #: The bytes of each parameter. Without any, the program can be saved but not called.
        self._parameters = None if parameters is None else find(self._needs, parameters)
        self._scopes = next(iter(self.functions.values())).parameter_scopes
        if self._scopes and parameters is not None:
            self._parameters = find_all(self._scopes, parameters)

    @property
    def target(self) -> str:
        return next(iter(self.functions.values())).target

    def signature(self, function: str | None = None) -> Signature:
        """The signature of the named function; by default of the only one, or else of `main`."""
        return choose_function(self.functions, function or self._default)

    def __call__(self, *inputs: Any, out: Any = None, function: str | None = None) -> Any:
        """Run a function, and give its result or a tuple of results.

        Results are numpy arrays, unless an argument is on the device, in which case they stay
        there. With `out`, an array or a tuple of them, the results go there and `out` is returned.
        """
        if function not in self._functions:
            signature = self.signature(function)
            with self._loading:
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
        gpu = self._choose_gpu(target)
        level = next(iter(self.functions.values())).cpu
        if level and level not in hardware.cpu_models():
            raise DeviceError(
                f"the program needs a CPU of level {level}; compile it with cpu='generic'"
            )
        device = devices.get_device(gpu.device if gpu else "cpu")
        return Loaded.on(device, self._module, *self._imports())

    def _choose_gpu(self, target: Target) -> hardware.LocalGpu | None:
        """The card to run on, or `None` for the CPU. Raises unless it runs the target's code."""
        refusal = f"the program was compiled for {target.name}, and cannot run on"
        if not isinstance(target, Gpu):
            if gpu := devices.find_gpu(self._device or "cpu"):
                raise DeviceError(f"{refusal} {gpu}")
            return None
        gpu = None if self._device else compatibility.default_gpu(target)
        gpu = gpu or devices.find_gpu(self._device or target.driver)
        if gpu is None:
            raise DeviceError(f"{refusal} the CPU")
        if reason := compatibility.why_not_on(gpu, target):
            raise DeviceError(f"{refusal} {gpu}: {reason}")
        if compatibility.target_of(gpu) != target:
            message = f"{gpu} is running older code, for {target.name}"
            warnings.warn(message, SlowPathWarning, stacklevel=4)
        compatibility.warn_if_unverified(target.name)
        return gpu

    def _imports(self) -> list[runtime.VmModule]:
        return [provider(self._weights)] if self._needs or self._scopes else []

    @property
    def _weights(self) -> dict[Parameter, Array]:
        """The bytes of each parameter, or an error that names one which was not given."""
        return self._parameters or find(self._needs, ())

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

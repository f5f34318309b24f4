"""A `Program` whose kernels run in the simulator, and whose other ops run on the CPU."""

import hashlib
import math
import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from iree import runtime

from compiler_plugin.targets import Cpu
from fp8_iree import files
from fp8_iree.check.sim import host
from fp8_iree.check.sim.chips import find_chip
from fp8_iree.check.sim.errors import SimulationError
from fp8_iree.check.sim.kernel import Kernel
from fp8_iree.check.sim.statistics import Statistics
from fp8_iree.compiler import cache
from fp8_iree.compiler.request import Request
from fp8_iree.errors import Error, from_compiler
from fp8_iree.runtime import devices, hardware
from fp8_iree.runtime.dtypes import HAL_TYPES, NUMPY_TYPES
from fp8_iree.runtime.invocation import Loaded
from fp8_iree.runtime.parameters import Sources
from fp8_iree.runtime.program import Program

#: The most bytes that the inputs and results of one launch may take together.
MAX_LAUNCH_BYTES = 16 << 20

# Part of the cache key: the compile cache knows of changes to the compiler, but not to `host`.
_HOST_VERSION = hashlib.sha256(Path(host.__file__).read_bytes()).hexdigest()


class SimulatedProgram(Program):
    """A program on the device 'sim'. `for_hardware` builds the real module, which `save` writes."""

    def __init__(
        self,
        request: Request,
        function: str | None,
        for_hardware: Callable[[], bytes],
        parameters: Sources | None = None,
    ) -> None:
        find_chip(request.options.target.name)

        cpu = Cpu(hardware.cpu_models()[-1])

        def build() -> bytes:
            split: host.SplitProgram = request.run("fp8_iree.check.sim.host:split", cpu)
            return split.to_bytes()

        split = host.SplitProgram.from_bytes(request.module(build, _HOST_VERSION, cpu))
        super().__init__(split.vmfb, "sim", function, parameters)
        self._for_hardware = for_hardware
        self._launcher = _Launcher(split, self.target)
        self._calling = threading.Lock()

    @property
    def launches(self) -> list[Statistics]:
        """What each kernel of the last call did, in order."""
        return self._launcher.launches

    def __call__(self, *inputs: Any, out: Any = None, function: str | None = None) -> Any:
        with self._calling:
            self._launcher.launches, self._launcher.failure = [], None
            try:
                return super().__call__(*inputs, out=out, function=function)
            except Error:
                if self._launcher.failure is None:
                    raise
                raise self._launcher.failure from None

    def save(self, path: str | os.PathLike[str]) -> None:
        files.write_output(Path(path), self._for_hardware())

    def _load(self) -> Loaded:
        imports = *self._imports(), self._launcher.module()
        return Loaded.on(devices.get_device("cpu"), self._module, *imports)


class _Launcher:
    """The functions that the CPU program imports."""

    def __init__(self, split: host.SplitProgram, target: str) -> None:
        self._split, self._target = split, target
        self._kernels: dict[str, Kernel] = {}
        self.launches: list[Statistics] = []
        #: The exception that a launch raised. It is kept here since IREE's runtime keeps only its
        #: text.
        self.failure: BaseException | None = None

    def module(self) -> runtime.VmModule:
        interface = runtime.PyModuleInterface(host.IMPORTS, lambda _: self)
        for name, dispatch in self._split.dispatches.items():
            convention = (
                f"0{'I' * dispatch.integers}{'r' * dispatch.inputs}_{'r' * len(dispatch.results)}"
            )
            interface.export(name, convention, partial(_Launcher._call, dispatch=dispatch))
        return interface.create()

    def _call(self, *arguments: Any, dispatch: host.Dispatch) -> Any:
        try:
            results = self._launch(dispatch, arguments)
        except BaseException as error:
            self.failure = error
            raise
        return results[0] if len(results) == 1 else tuple(results)

    def _launch(self, dispatch: host.Dispatch, arguments: tuple[Any, ...]) -> list[Any]:
        device, remaining = devices.get_device("cpu"), iter(arguments)

        def take(count: int) -> tuple[Any, ...]:
            return tuple(next(remaining) for _ in range(count))

        grid, words = take(3), take(dispatch.words)
        types = [(take(rank), NUMPY_TYPES[element]) for element, rank in dispatch.results]
        views = [reference.deref(runtime.HalBufferView) for reference in remaining]
        size = sum(view.byte_length for view in views)
        size += sum(math.prod(shape) * dtype.itemsize for shape, dtype in types)
        if size > MAX_LAUNCH_BYTES:
            raise SimulationError(
                f"this matmul's tensors take {size / 2**20:.1f} MiB, and the simulator's limit is "
                f"{MAX_LAUNCH_BYTES >> 20} MiB"
            )
        inputs = [device.download(view.get_buffer(), view.byte_length) for view in views]
        results = [np.empty(shape, dtype) for shape, dtype in types]
        kernel = self._kernel(dispatch.kernel)
        self.launches.append(kernel.launch(grid, inputs, results, words, dispatch.read_only))
        return [
            runtime.HalBufferView(device.upload(result), result.shape, HAL_TYPES[result.dtype]).ref
            for result in results
        ]

    def _kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            module = self._split.kernels[name]
            with from_compiler():
                lowered = cache.fetch(_HOST_VERSION, module, partial(host.lower_kernel, module))
            self._kernels[name] = Kernel(lowered, self._target)
        return self._kernels[name]

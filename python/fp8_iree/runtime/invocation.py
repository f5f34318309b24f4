"""Calls one function of a module that is loaded on a device."""

import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from iree import runtime

from compiler_plugin.abi import INTO_SUFFIX
from fp8_iree.errors import ArgumentError, DeviceError
from fp8_iree.runtime import arrays
from fp8_iree.runtime.arrays import Array, DeviceArray
from fp8_iree.runtime.devices import Device, device_errors, runtime_message, vm_instance
from fp8_iree.runtime.dtypes import HAL_TYPES, NIBBLES, can_pass
from fp8_iree.runtime.signature import Signature, ValueType

#: How the runtime reports a failed `cf.assert`, such as one on sizes, and an `out` that is short.
_ASSERTION = re.compile(r"<vm>:0: FAILED_PRECONDITION; (?:(.*?:\d+:\d+): )?([^;\n]*)")
_TOO_SMALL = re.compile(r"byte length (\d+) less than expected minimum (\d+)")


@dataclass
class Loaded:
    """A module's code and state on one device. Its calls run one at a time."""

    module: runtime.VmModule
    device: Device
    context: runtime.VmContext
    lock: threading.Lock

    @staticmethod
    def on(device: Device, module: runtime.VmModule, *imports: runtime.VmModule) -> "Loaded":
        device.check_process()
        with device.selected(), device_errors(f"loading the program on {device.name}"):
            hal = runtime.create_hal_module(vm_instance(), device.hal)
            context = runtime.VmContext(vm_instance(), [hal, *imports, module])
        return Loaded(module, device, context, threading.Lock())

    def __del__(self) -> None:
        with self.device.selected():
            del self.context


class Function:
    """A function of a loaded module. A call checks its arguments and moves them to the device."""

    def __init__(self, loaded: Loaded, signature: Signature) -> None:
        self._loaded, self._signature = loaded, signature
        self._allocating = loaded.module.lookup_function(signature.name)
        self._in_place = loaded.module.lookup_function(signature.name + INTO_SUFFIX)
        self._dynamic_results = [
            number
            for number, result in enumerate(signature.results)
            if None in (result.shape or ())
        ]
        self._takes_fences = self._allocating.reflection.get("iree.abi.model") == "coarse-fences"
        # The last array types that passed the checks, so that a repeated call skips them.
        self._accepted: dict[int, tuple[Any, ...]] = {}

    def __call__(self, inputs: Sequence[Any], out: Any) -> Any:
        self._loaded.device.check_process()
        with self._loaded.device.selected():
            return self._call(inputs, out)

    def call_unchecked(self, arguments: runtime.VmVariantList) -> runtime.VmVariantList:
        """Call on IREE's own values, which the caller knows to match the signature.

        The caller has also checked that this process may use the device.
        """
        return self._invoke(self._allocating, arguments, [])

    def _call(self, inputs: Sequence[Any], out: Any) -> Any:
        signature = self._signature
        signature.check_count(len(inputs))
        arguments = runtime.VmVariantList(len(inputs) + len(signature.results))
        passed = []
        for number, (given, type) in enumerate(zip(inputs, signature.arguments, strict=True)):
            if type.shape is None:
                self._push_scalar(arguments, given, type, number)
            else:
                passed.append(array := self._array(given, type, number))
                arguments.push_ref(array._view)

        if out is None:
            results = self._invoke(self._allocating, arguments, passed)
            stay = any(map(_is_on_device, inputs))
            values = [self._result(results, number, stay) for number in range(len(results))]
            if stay:
                values = _unaliased(values, passed)
            return values[0] if len(values) == 1 else tuple(values)
        self._fill(out if isinstance(out, (tuple, list)) else (out,), arguments, passed)
        return out

    def _fill(self, outs: Sequence[Any], arguments: Any, inputs: list[DeviceArray]) -> None:
        signature = self._signature
        if len(outs) != len(signature.results) or self._in_place is None:
            message = f"out needs an array for each result of {signature}, and all must be tensors"
            raise ArgumentError(message, signature.location)
        storage: list[DeviceArray] = []
        to_copy: list[tuple[Array, DeviceArray]] = []
        for number, (given, type) in enumerate(zip(outs, signature.results, strict=True)):
            array = self._array(given, type, ~number)
            if _is_on_device(given):
                overlaps = any(map(array.overlaps, inputs + storage))
            elif (host := _writable_view(given)) is not None:
                overlaps = any(np.shares_memory(host, other) for other, _ in to_copy)
                to_copy.append((host, array))
            else:
                raise self._mismatch(~number, type, "cannot be written to")
            if overlaps:
                raise ArgumentError(f"out {number} shares memory with another array of the call")
            storage.append(array)
            arguments.push_ref(array._buffer)
        results = self._invoke(self._in_place, arguments, inputs + storage)
        for number in self._dynamic_results:
            shape = tuple(results.get_as_object(number, runtime.HalBufferView).shape)
            if shape != storage[number].shape:
                sizes = f"has shape {storage[number].shape}, but the result has {shape}"
                raise ArgumentError(f"out {number} {sizes}", signature.location)
        for host, array in to_copy:
            np.copyto(host, array.to_host().view(host.dtype.newbyteorder("=")))

    def _array(self, given: Any, type: ValueType, number: int) -> DeviceArray:
        """Check argument `number` against `type`, and put it on the device.

        The arrays of `out` are numbered from -1 down.
        """
        device = self._loaded.device
        if isinstance(given, DeviceArray):
            if self._accepted.get(number) == given._kind:
                return given
        elif arrays.is_on_gpu(given):
            given = arrays.to_device(given)
        elif isinstance(given, bool | int | float) and not isinstance(given, np.generic):
            given = self._number(given, type, number)
        else:
            given = arrays.to_numpy(given)
            if given.dtype in NIBBLES and NIBBLES[given.dtype] == type.dtype:
                given = given.astype(type.dtype)  # an ONNX model takes a byte for each
        if not can_pass(given.dtype, type.dtype, type.is_signless):
            raise self._mismatch(number, type, f"has dtype {given.dtype}, not {type.dtype}")
        if not type.admits(given.shape):
            raise self._mismatch(number, type, f"has shape {given.shape}")
        array = arrays.to_device(
            given if given.dtype == type.dtype else given.view(type.dtype), device.name
        )
        self._accepted[number] = array._kind
        return array

    def _number(self, given: Any, type: ValueType, number: int) -> np.ndarray[Any, Any]:
        """Convert a Python or numpy number to an argument's type. Only floats may be rounded."""
        scalar = arrays.to_numpy(given)
        is_number = scalar.dtype in HAL_TYPES and not scalar.shape
        if not is_number or not type.holds(scalar.item()):
            raise self._mismatch(number, type, f"is {given!r}")
        return scalar.astype(type.dtype)

    def _push_scalar(self, arguments: Any, given: Any, type: ValueType, number: int) -> None:
        value = self._number(given, type, number)
        if type.element in ("f32", "f64"):
            arguments.push_float(float(value))
        else:
            arguments.push_int(int(value.view(f"i{value.itemsize}")))

    def _mismatch(self, number: int, type: ValueType, problem: str) -> ArgumentError:
        which = f"argument {number}" if number >= 0 else f"out {~number}"
        signature = self._signature
        return ArgumentError(
            f"{which} of {signature.name} must be {type}, but {problem}", signature.location
        )

    def _invoke(self, function: runtime.VmFunction, arguments: Any, used: list[DeviceArray]) -> Any:
        loaded = self._loaded
        arrays.wait_for_writers(used)
        results = runtime.VmVariantList(len(self._signature.results))
        try:
            with loaded.lock:
                finished = self._add_fences(arguments) if self._takes_fences else None
                loaded.context.invoke(function, arguments, results)
                if finished is not None:
                    finished.wait()
        except (RuntimeError, ValueError, IndexError) as error:
            message = runtime_message(error)
            if found := _TOO_SMALL.search(message):
                sizes = f"it has {found[1]} bytes, and its result needs {found[2]}"
                raise ArgumentError(f"an out is too small: {sizes}") from None
            if found := _ASSERTION.search(str(error)):
                raise ArgumentError(found[2], found[1]) from None
            raise DeviceError(
                f"{self._signature.name} failed on {loaded.device.name}: {message}"
            ) from None
        return results

    def _add_fences(self, arguments: Any) -> Any:
        """Add the fences of `--iree-execution-model=async-external`, and give the one signalled."""
        semaphore = self._loaded.device.hal.create_semaphore(0)
        ready, finished = (runtime.HalFence.create_at(semaphore, value) for value in (0, 1))
        arguments.push_ref(ready)
        arguments.push_ref(finished)
        return finished

    def _result(self, results: Any, number: int, stay_on_device: bool) -> Any:
        type = self._signature.results[number]
        if type.shape is None:
            value = results.get_variant(number)
            if isinstance(value, float):
                return type.dtype.type(value)
            return np.array(value).astype(f"i{type.dtype.itemsize}").view(type.dtype)[()]
        view = results.get_as_object(number, runtime.HalBufferView)
        array = DeviceArray(self._loaded.device, view.get_buffer(), view.shape, type.dtype)
        return array if stay_on_device else array.to_host()


def _is_on_device(array: Any) -> bool:
    return isinstance(array, DeviceArray) or arrays.is_on_gpu(array)


def _writable_view(out: Any) -> Array | None:
    """View a host `out` as a numpy array, or give `None` if it cannot receive a whole result.

    A list would be copied, and a broadcast array has fewer places than elements.
    """
    if not hasattr(out, "__dlpack__"):
        return None
    host = out if isinstance(out, np.ndarray) else arrays.to_numpy(out)
    steps = [step for step, size in zip(host.strides, host.shape, strict=True) if size > 1]
    return host if host.flags.writeable and (all(steps) or host.size == 0) else None


def _unaliased(results: list[Any], arguments: list[DeviceArray]) -> list[Any]:
    """Copy any result for which IREE returned the buffer of an argument or of another result."""
    taken = [argument._buffer.ref for argument in arguments]
    for number, result in enumerate(results):
        if isinstance(result, DeviceArray) and result.nbytes:
            if (buffer := result._buffer.ref) in taken:
                results[number] = result._copy()
            taken.append(buffer)
    return results

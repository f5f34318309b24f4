"""What the stand-ins for CUDA and HIP share: kernels run in the simulator, on CPU tensors."""

import base64
import ctypes
import pkgutil
from contextlib import contextmanager
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import torch

from compiler_plugin import launch_plan
from fp8_iree.check.sim.global_memory import Buffer
from fp8_iree.check.sim.kernel import Kernel
from fp8_iree.compiler import workers
from fp8_iree.compiler.request import Request
from fp8_iree.errors import from_compiler
from fp8_iree.runtime import compatibility
from fp8_iree.runtime.streams import launching
from fp8_iree.torch.backend import compiling
from fp8_iree.torch.ops import calls
from fp8_iree.torch.ops.kept import KeptCalls

#: PyTorch's current stream, and the one that a stand-in creates. Neither fits in 32 bits.
STREAM, SIDE_STREAM = 77 << 32, 78 << 32
#: The capture mode in which a thread may allocate and wait while a graph is being captured.
RELAXED = 2


class SimulatedGpu:
    def __init__(self, target, monkeypatch):
        #: The name of each kernel that has run, and each layer whose kernels were asked for.
        self.launched, self.layers = [], []
        self._target, self._mode, self._graph = target, 0, None
        self._lowered, self._ends, self._kept = {}, {}, []
        describe, data_ptr = launch_plan._code, torch.Tensor.data_ptr
        compiled, driver_for = cache(calls._compiled.__wrapped__), launching.driver_for.__wrapped__

        def for_target(layer, mode, *_):
            self.layers.append(layer)
            return compiled(layer, mode, target, None)

        for_target.cache_info = compiled.cache_info

        def request_for_target(source, _, device, options):
            return Request.of(source, target, None, options)

        def keep_lowered(variant, dumped):
            kernel = describe(variant, dumped)
            code = kernel.get("ptx") or base64.b64decode(kernel["hsaco"])
            self._lowered[code] = variant.parent.get_asm(use_local_scope=True)
            return kernel

        def note_extent(tensor):
            start = data_ptr(tensor)
            self._ends[start] = start + tensor.nbytes
            if self._graph is not None:  # as PyTorch keeps a graph's memory for it
                self._kept.append(tensor)
            return start

        for owner, name, value in [
            (launch_plan, "_code", keep_lowered),
            (workers, "run", _in_this_process),
            (torch.Tensor, "data_ptr", note_extent),
            (torch._C, "_cuda_getCurrentRawStream", lambda _: STREAM),
            (calls, "_compiled", for_target),
            (compiling, "Request", SimpleNamespace(of=request_for_target)),
            (calls, "kept", KeptCalls()),
            (calls, "_specialised", set()),
            (launching, "driver_for", cache(lambda target, _: driver_for(target, 0))),
            (compatibility, "VERIFIED", (target,)),
        ]:
            monkeypatch.setattr(owner, name, value, raising=owner is not torch._C)

    @contextmanager
    def capture(self):
        """Record what is enqueued on the current stream, and give a function that replays it."""
        self._graph = graph = []
        try:
            yield lambda: [work() for work in graph]
        finally:
            self._graph = None

    def _enqueue(self, stream, work):
        assert stream in (STREAM, SIDE_STREAM)
        if stream == STREAM and self._graph is not None:
            self._graph.append(work)
        else:
            work()

    def _exchange_mode(self, mode):
        mode, self._mode = self._mode, mode
        return mode

    def _refuse_in_a_capture(self):
        assert self._graph is None or self._mode == RELAXED, "this would invalidate the capture"

    def _synchronize(self, stream):
        assert stream == SIDE_STREAM, "nothing may wait for the caller's stream"
        self._refuse_in_a_capture()

    def _allocate(self, size):
        self._refuse_in_a_capture()
        self._kept.append(torch.full((size,), 255, dtype=torch.uint8))
        return self._kept[-1].data_ptr()

    def _fill(self, width, address, value, count, stream):
        pattern = (value % 256**width).to_bytes(width, "little")
        self._write(address, pattern * count, width * count, stream)

    def _write(self, address, data, size, stream):
        source = np.frombuffer(data, np.uint8)[:size]
        self._enqueue(stream, partial(np.copyto, self._memory(address)[:size], source))

    def _copy(self, address, source, size, stream):
        self._write(address, self._memory(source), size, stream)

    def _load(self, code):
        return Kernel(self._lowered[code], self._target)

    def _launch(self, kernel, sizes, grid, block, stream, parameters):
        """`sizes` has the bytes of each argument, as the machine code declares them."""
        assert block == kernel._block
        table = (ctypes.c_void_p * len(sizes)).from_address(parameters)
        words, buffers = [], []
        for size, at in zip(sizes, table, strict=True):
            if size == 4:
                words.append(ctypes.c_uint32.from_address(at).value)
            else:
                # A driver is not told which buffers are written.
                data = self._memory(ctypes.c_uint64.from_address(at).value)
                buffers.append(Buffer(f"argument {len(buffers)}", data, written=np.ones_like(data)))

        def run():
            kernel.launch_on(grid, buffers, words)
            self.launched.append(kernel.name)

        self._enqueue(stream, run)

    def _memory(self, address):
        """From there to the end of its tensor."""
        end = self._ends.get(address) or max(e for s, e in self._ends.items() if s <= address < e)
        return np.ctypeslib.as_array((ctypes.c_uint8 * (end - address)).from_address(address))


def _in_this_process(function, *arguments):
    """A worker process would not see the patch that keeps each lowered kernel."""
    with from_compiler():
        return pkgutil.resolve_name(function)(*arguments)

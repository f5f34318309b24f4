"""A call writes only to its `out`, its results are its own, and it sees other libraries' writes."""

import threading

import numpy as np
import pytest
from iree import runtime

import fp8_iree
from fp8_iree.runtime import cuda_driver

PROGRAM = """
!m = tensor<32x32xf32>
util.global private mutable @state = dense<1.0> : !m

func.func @same(%x: !m) -> !m { return %x : !m }
func.func @reshaped(%x: !m) -> tensor<1024xf32> {
  %y = tensor.collapse_shape %x [[0, 1]] : !m into tensor<1024xf32>
  return %y : tensor<1024xf32>
}
func.func @repeated(%x: !m) -> (!m, !m, tensor<16x32xf32>, tensor<16x32xf32>) {
  %y = arith.addf %x, %x : !m
  %top = tensor.extract_slice %y[0, 0] [16, 32] [1, 1] : !m to tensor<16x32xf32>
  %bottom = tensor.extract_slice %x[16, 0] [16, 32] [1, 1] : !m to tensor<16x32xf32>
  return %y, %y, %top, %bottom : !m, !m, tensor<16x32xf32>, tensor<16x32xf32>
}
func.func @constant(%x: !m) -> tensor<2xf32> {
  %y = arith.constant dense<[2.0, 3.0]> : tensor<2xf32>
  return %y : tensor<2xf32>
}
func.func @inserted(%x: !m) -> !m {
  %row = arith.constant dense<-7.0> : tensor<1x32xf32>
  %y = tensor.insert_slice %row into %x[0, 0] [1, 32] [1, 1] : tensor<1x32xf32> into !m
  return %y : !m
}
func.func @accumulated(%x: !m) -> !m {
  %ones = arith.constant dense<1.0> : !m
  %y = linalg.matmul ins(%ones, %ones : !m, !m) outs(%x : !m) -> !m
  return %y : !m
}
func.func @looped(%x: !m) -> !m {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c32 = arith.constant 32 : index
  %row = arith.constant dense<-7.0> : tensor<1x32xf32>
  %y = scf.for %i = %c0 to %c32 step %c1 iter_args(%before = %x) -> !m {
    %after = tensor.insert_slice %row into %before[%i, 0] [1, 32] [1, 1] : tensor<1x32xf32> into !m
    scf.yield %after : !m
  }
  return %y : !m
}
func.func @swap_state(%x: !m) -> (!m, !m) {
  %old = util.global.load @state : !m
  util.global.store %x, @state : !m
  return %old, %x : !m, !m
}
func.func @negated(%x: !m) -> !m {
  %y = arith.negf %x : !m
  return %y : !m
}
"""
X = np.arange(1024, dtype=np.float32).reshape(32, 32)
EXPECTED = {
    "same": [X],
    "reshaped": [X.ravel()],
    "repeated": [2 * X, 2 * X, 2 * X[:16], X[16:]],
    "constant": [np.float32([2, 3])],
    "inserted": [np.where(X < 32, -7, X)],
    "accumulated": [X + 32],
    "looped": [np.full_like(X, -7)],
}

pytestmark = pytest.mark.usually("cpu")


@pytest.fixture
def program(backend):
    return backend.compile(PROGRAM).program


@pytest.fixture
def device(backend):
    return "cpu" if backend.device == "sim" else backend.device


@pytest.fixture
def torch(program, device):
    torch = pytest.importorskip("torch")
    if device != "cpu" and not torch.cuda.is_available():
        pytest.skip("PyTorch finds no GPU")
    return torch


def overwrite(array):
    """Fill an array's memory, as a call does when the array is its `out`."""
    device = array._device
    with device.selected():
        semaphore = device.hal.create_semaphore(0)
        filler = device.upload(np.full(array.shape, 99, np.float32))
        start, done = (runtime.HalFence.create_at(semaphore, step) for step in (0, 1))
        device.hal.queue_copy(filler, array._buffer, start, done)
        done.wait()


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


@pytest.mark.parametrize("function", EXPECTED)
def test_arguments_and_results_are_independent(program, device, function):
    x, expected = fp8_iree.to_device(X, device), EXPECTED[function]
    out = tuple(fp8_iree.empty(want.shape, want.dtype, device) for want in expected)
    program(x, function=function, out=out)
    first, second = (as_tuple(program(x, function=function)) for _ in "ab")
    for result, want in zip(out + first + second, expected * 3, strict=True):
        np.testing.assert_array_equal(result.to_host(), want)
        overwrite(result)
    np.testing.assert_array_equal(x.to_host(), X)


def test_a_programs_state_is_its_own(program, device):
    x = fp8_iree.to_device(X, device)
    for array in (*program(x, function="swap_state"), x):
        overwrite(array)
    np.testing.assert_array_equal(program(-X, function="swap_state")[0], X)


def test_an_out_is_not_an_argument_that_was_lent_to_another_library(program, device, torch):
    x = fp8_iree.to_device(X, device)
    alias = torch.from_dlpack(x)
    if device == "cpu":
        program(x, function="negated", out=alias)
        np.testing.assert_array_equal(alias, -X)
    else:
        with pytest.raises(fp8_iree.ArgumentError, match="shares memory"):
            program(x, function="negated", out=alias)


def test_host_outs_have_room_for_every_element(program, torch):
    same, halves = np.empty_like(X), tuple(np.empty((2, 16, 32), np.float32))
    with pytest.raises(fp8_iree.ArgumentError, match="out 1 shares memory"):
        program(X, function="repeated", out=(same, same.T, *halves))
    with pytest.raises(fp8_iree.ArgumentError, match="cannot be written"):
        program(X, function="same", out=torch.zeros(32).expand(32, 32))


def test_an_export_that_asks_for_a_copy_gets_one(program, device, torch):
    x = fp8_iree.to_device(X, device)
    torch.from_dlpack(x.__dlpack__(copy=True)).zero_()
    np.testing.assert_array_equal(x.to_host(), X)


@pytest.mark.hardware
def test_a_call_waits_for_writes_to_a_wrapped_tensor(program, device, torch):
    tensor = torch.zeros(32, 32, device=device.replace("hip", "cuda"))
    wrapped, busy = fp8_iree.to_device(tensor), torch.ones(4096, 4096, device=tensor.device)
    for value in (1, 2, 3):
        with torch.cuda.stream(torch.cuda.Stream(tensor.device)):
            for _ in range(20):
                busy @ busy
            tensor.fill_(value)
        read = program(wrapped, function="negated").to_host() if value > 1 else -wrapped.to_host()
        np.testing.assert_array_equal(read, np.full_like(X, -value))


@pytest.mark.hardware
def test_a_new_thread_is_left_without_a_context_and_frees_its_arrays(program, device, torch):
    if not device.startswith("cuda"):
        pytest.skip("only CUDA has threads without a context")
    seen, size = [], 1 << 28

    def work():
        seen.append(program(X, function="negated")[0, 1])
        for _ in range(16):
            fp8_iree.empty(size, np.uint8, device)
        seen.append(int(cuda_driver.api().cuCtxGetCurrent()[1]))

    free, _ = torch.cuda.mem_get_info(device)
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert seen == [-1, 0]
    assert free - torch.cuda.mem_get_info(device)[0] < 4 * size

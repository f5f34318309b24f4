"""The CUDA and HIP paths: launch plans in the simulator, and streams and graphs on a GPU."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from operands import assert_equal, product, row_scaled

import fp8_iree
from compiler_plugin.abi import LAUNCH_PLAN_VERSION
from compiler_plugin.layers import Cast, Layer, Matmul
from fp8_iree.compiler.layers import layer_source
from fp8_iree.compiler.plans import compile_plan
from fp8_iree.compiler.request import Request
from fp8_iree.measure import timing
from fp8_iree.runtime import compatibility
from fp8_iree.runtime.streams.plan import Plan
from fp8_iree.selftest import with_torch
from fp8_iree.selftest.families import Subject
from fp8_iree.torch import scaled_mm
from fp8_iree.torch.ops import calls
from fp8_iree.torch.ops.kept import KeptCalls
from fp8_iree.torch.ops.on_stream import OnStream

BF16 = torch.bfloat16

WITHOUT_THE_COMPILER = """
import sys
sys.modules["iree.compiler"] = None
from compiler_plugin.layers import Cast, Layer, Matmul
from fp8_iree.compiler.layers import layer_source
from fp8_iree.compiler.plans import compile_plan
from fp8_iree.compiler.request import Request
source = layer_source(Layer.of((None, 40, 100), Matmul.of("row"), Cast("bf16")))
print(compile_plan(Request.of(source, "sm_89", None, {})).signature.name)
"""


@pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")
def test_a_plan_launches_what_the_module_would(simulate):
    cuda = simulate("sm_89")
    for m in (1, 70):
        arguments = row_scaled("cpu", m, k=100)
        assert_equal(scaled_mm(*arguments, out_dtype=BF16), product(*arguments))
    assert cuda.launched

    source = layer_source(Layer.of((None, 40, 100), Matmul.of("row"), Cast("bf16")))
    plan = compile_plan(Request.of(source, "sm_89", None, {}))
    (matmul,) = plan.signature.matmuls
    assert len(matmul["kernels"]) > 1
    for kernel in matmul["kernels"][:-1]:
        for span in kernel["when"].removeprefix("M is in ").split(" or "):
            for m in (min(max(int(each), 1), 10**6) for each in span.split("..")):
                launch = plan.schedule([(m, 100), (40, 100), (m,), (40,)], [(m, 40)]).commands[-1]
                assert "x".join(map(str, kernel["tile"])) in launch.kernel.entry

    for scales, result, message in [((4,), (5, 40), "does not match"), ((5,), (4, 40), "results")]:
        with pytest.raises(fp8_iree.ArgumentError, match=message):
            plan.schedule([(5, 100), (40, 100), scales, (40,)], [result])
    command = [sys.executable, "-c", WITHOUT_THE_COMPILER]
    assert subprocess.check_output(command, text=True) == "main\n"


def test_a_plan_launches_a_tcgen05_kernel(simulate):
    cuda, arguments = simulate("sm_100a"), row_scaled("cpu", 70, k=256)
    assert_equal(scaled_mm(*arguments, out_dtype=BF16), product(*arguments))
    assert all("tcgen05.mma" in ptx for ptx in cuda._lowered) and cuda.launched


@pytest.mark.parametrize("scheduler", ["dynamic", "streamk"])
def test_a_schedulers_scratch_belongs_to_the_call(scheduler):
    pytest.importorskip("iree.compiler")
    config = f"tile_m=64,tile_n=64,tile_k=128,stages=4,loader=tma,scheduler={scheduler}"
    source = layer_source(Layer.of((128, 128, 512), Matmul.of("row")))
    plan = compile_plan(Request.of(source, "sm_90a", None, {"config": config}))
    schedule = plan.schedule([(128, 512), (128, 512), (128,), (128,)], [(128, 128)])
    first, second = schedule.commands
    assert first.kernel.entry != second.kernel.entry
    assert schedule.scratch_bytes > 0


WITH_GLOBALS = """
util.global private @weights = dense<{weights}> : tensor<128xf32>
util.global private mutable @state = dense<{state}> : tensor<128xf32>
util.global private mutable @last = dense<2.0> : tensor<128xf32>
func.func @main(%x: tensor<128xf32>) -> tensor<128xf32> {{
  %weights = util.global.load @weights : tensor<128xf32>
  %state = util.global.load @state : tensor<128xf32>
  %last = util.global.load @last : tensor<128xf32>
  %constant = arith.constant dense<{constant}> : tensor<128xf32>
  %product = arith.mulf %x, %weights : tensor<128xf32>
  %new = arith.addf %state, %product : tensor<128xf32>
  %shifted = arith.subf %new, %constant : tensor<128xf32>
  %result = arith.mulf %shifted, %last : tensor<128xf32>
  util.global.store %new, @state : tensor<128xf32>
  util.global.store %x, @last : tensor<128xf32>
  return %result : tensor<128xf32>
}}
"""


def check_globals(device, target, call):
    names = "weights", "state", "constant"
    weights, state, constant = values = torch.randint(-9, 9, (3, 128)).float()
    source = WITH_GLOBALS.format(**dict(zip(names, values.tolist(), strict=True)))
    plan, last = compile_plan(Request.of(source, target, None, {})), 2
    for x in torch.randint(-9, 9, (3, 128)).float():
        inputs, state = [x.to(device, copy=True)], state + x * weights
        result = call(lambda: OnStream(inputs, [((128,), x.dtype)], plan)(inputs))  # noqa: B023
        assert_equal(result[0], (state - constant) * last)
        last = x


def test_a_plan_holds_constants_and_globals(simulate):
    simulate("sm_90a")
    check_globals("cpu", "sm_90a", lambda function: function())


def test_a_hip_graph_records_the_launches_and_not_the_setup(simulate):
    hip = simulate("gfx942")

    def in_a_graph(function):
        with hip.capture() as replay:
            results = function()
        assert results[0].isnan().all()
        replay()
        return results

    check_globals("cpu", "gfx942", in_a_graph)
    assert (hip.device, hip._mode) == (1, 0)


def test_on_hip_an_op_can_be_captured_at_its_first_call_and_says_that_it_is_unverified(
    simulate, monkeypatch
):
    hip, arguments = simulate("gfx950"), row_scaled("cpu", 70, k=256)
    monkeypatch.setattr(compatibility, "VERIFIED", ())
    compatibility.warn_if_unverified.cache_clear()
    with pytest.warns(fp8_iree.UnverifiedTargetWarning) as notices, hip.capture() as replay:
        result, _ = (
            scaled_mm(*each, out_dtype=BF16) for each in (arguments, row_scaled("cpu", 1, k=256))
        )
    assert len(notices) == 1 and "'fp8-iree selftest'" in str(notices[0].message)
    assert not hip.launched
    arguments[2].mul_(2)
    replay()
    assert_equal(result, product(*arguments))

    monkeypatch.setattr(hip, "hipModuleLaunchKernel", None)
    with pytest.raises(fp8_iree.DeviceError, match="hipModuleLaunchKernel on hip:0 failed"):
        scaled_mm(*arguments, out_dtype=BF16)
    assert hip.device == 1


def test_the_self_tests_graph_and_times(simulate, monkeypatch):
    hip, subject = simulate("gfx942"), Subject("gfx942", "sim", {})

    @contextmanager
    def record(graph):
        with hip.capture() as graph.replay:
            yield

    def count_launches(calls):
        return {name: len(hip.launched) for name, call in calls.items() if call() is not None}

    monkeypatch.setattr(with_torch, "_device", lambda _: "cpu")
    monkeypatch.setattr(with_torch, "TIMED_SHAPES", [(2, 256, 512)])
    monkeypatch.setattr(timing, "microseconds_by_name", count_launches)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimpleNamespace)
    monkeypatch.setattr(torch.cuda, "graph", record)
    assert with_torch.check_graph(subject) == "scaled_mm"
    before = len(hip.launched)
    (row,) = with_torch.time_matmuls(subject)
    assert row["shape"] == "2x256x512" and row["fp8_iree"] > before

    monkeypatch.setattr(hip, "_enqueue", lambda stream, work: work())  # as on another stream
    with pytest.raises(fp8_iree.Error, match="wrong product"):
        with_torch.check_graph(subject)


def test_on_amd_a_dynamic_dispatch_of_irees_has_one_kernel():
    """IREE would add kernels for special sizes, and a plan would launch one whatever the size."""
    pytest.importorskip("iree.compiler")
    source = """
      func.func @main(%a: tensor<?x4096xf16>, %b: tensor<4096x4096xf16>, %c: tensor<?x4096xf32>)
          -> tensor<?x4096xf32> {
        %sums = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (m, k)>,
            affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]
            ins(%a, %b : tensor<?x4096xf16>, tensor<4096x4096xf16>)
            outs(%c : tensor<?x4096xf32>) -> tensor<?x4096xf32>
        return %sums : tensor<?x4096xf32>
      }"""
    plan = compile_plan(Request.of(source, "gfx942", None, {}))
    assert sum("matmul" in name for name in plan.kernels) == 1


def test_on_hip_the_backend_launches_a_stretch_on_the_stream(simulate):
    arguments = row_scaled("cpu", 48, 32, 256)

    def layer(*arguments):
        return scaled_mm(*arguments, out_dtype=torch.float32).relu()

    hip = simulate("gfx950")
    with torch.no_grad():
        result = torch.compile(layer, backend="fp8_iree", fullgraph=True)(*arguments)
    assert_equal(result, product(*arguments).relu())
    assert len(hip.launched) == 1 and not hip.layers


@pytest.mark.hardware
def test_globals_are_set_up_outside_a_graph_that_is_being_captured(gpu):
    def in_a_graph(function):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = function()
        graph.replay()
        return [result.cpu() for result in results]

    check_globals(gpu, None, in_a_graph)


def test_a_later_format_is_refused():
    with pytest.raises(fp8_iree.LoadError, match=f"format version {LAUNCH_PLAN_VERSION + 1}"):
        Plan(json.dumps({"version": LAUNCH_PLAN_VERSION + 1}).encode())


@pytest.fixture
def gpu(device):
    """Two layers' shapes, the second of which no test runs before it is captured."""
    if device.type == "cpu":
        for n in (1024, 1040):
            scaled_mm(*row_scaled(device, 2, n, 2048), out_dtype=BF16)
        pytest.skip("compiled only")
    return device


@pytest.fixture(params=[None, "dynamic", "streamk"])
def scheduler(request, monkeypatch):
    """Pins every op's kernel to one with this scheduler, or leaves the choice to the cost model."""
    if request.param and torch.version.hip:
        pytest.skip("these schedulers are NVIDIA's")
    if request.param:
        config = f"tile_m=64,tile_n=64,tile_k=128,stages=4,loader=tma,scheduler={request.param}"
        of = Request.of
        monkeypatch.setattr(Request, "of", lambda *given: of(*given[:3], {"config": config}))
        monkeypatch.setattr(calls, "_compiled", cache(calls._compiled.__wrapped__))
        monkeypatch.setattr(calls, "kept", KeptCalls())


@pytest.mark.hardware
def test_a_call_is_ordered_on_its_stream_and_does_not_wait(gpu):
    a, *rest = row_scaled(gpu, 300, 1024, 2048)
    late = torch.zeros_like(a)
    scaled_mm(late, *rest, out_dtype=BF16)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        scaled_mm(late, *rest, out_dtype=BF16)  # so that the allocator has a block for this stream
        torch.cuda._sleep(500_000_000)
        result = scaled_mm(late.copy_(a), *rest, out_dtype=BF16)
        assert not stream.query()
    stream.synchronize()
    assert_equal(result, product(a, *rest))


@pytest.mark.hardware
@pytest.mark.parametrize("m", [16, 1500])
def test_two_streams_at_once_from_two_threads(scheduler, gpu, m):
    cases = [row_scaled(gpu, m, 1024, 2048) for _ in range(2)]
    torch.cuda.synchronize()

    def repeat(arguments):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)  # so that both queues are full when they start
            return torch.stack([scaled_mm(*arguments, out_dtype=BF16) for _ in range(100)]).cpu()

    with ThreadPoolExecutor(2) as pool:
        for results, arguments in zip(pool.map(repeat, cases), cases, strict=True):
            assert (results == product(*arguments).to(BF16)).all()


@pytest.mark.hardware
def test_two_graphs_at_once_with_no_warm_up(scheduler, gpu):
    cases = [row_scaled(gpu, 700, 1040, 2048) for _ in range(2)]
    graphs, results = [torch.cuda.CUDAGraph() for _ in cases], []
    for graph, arguments in zip(graphs, cases, strict=True):
        with torch.cuda.graph(graph):
            results.append([scaled_mm(*arguments, out_dtype=BF16) for _ in range(20)])
        arguments[2].mul_(2)
    torch.cuda.synchronize()
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            graph.replay()
    torch.cuda.synchronize()
    for result, arguments in zip(results, cases, strict=True):
        assert (torch.stack(result).cpu() == product(*arguments).to(BF16)).all()


@pytest.mark.hardware
def test_k_of_zero_and_mixed_devices(device):
    arguments = row_scaled(device, 5, k=0)
    assert_equal(scaled_mm(*arguments, out_dtype=BF16), torch.zeros(5, 40))
    if device.type == "cuda":
        with pytest.raises(fp8_iree.ArgumentError, match="on one device"):
            scaled_mm(*arguments[:3], arguments[3].cpu(), out_dtype=BF16)


@pytest.mark.hardware
@pytest.mark.filterwarnings("ignore::fp8_iree.SlowPathWarning")
@pytest.mark.parametrize("shape", [(8352, 1536, 4096), (7, 35, 99)], ids=str)
def test_buffers_of_exactly_their_size(device, shape):
    """For `compute-sanitizer`, with PyTorch's allocator off."""
    arguments = row_scaled(device, *shape)
    result = scaled_mm(*arguments, out_dtype=BF16)
    a, b, scale_a, scale_b = arguments
    assert_equal(result[-7:], product(a[-7:], b, scale_a[-7:], scale_b))

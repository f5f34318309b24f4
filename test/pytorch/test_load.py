"""Many threads and many replays give the same bits, and take no more memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from float_layers import BF16
from test_backend import Block, quantised, random
from test_experts import drawn_routes, float_experts

import fp8_iree.torch as fp8
from fp8_iree.torch.backend.compiling import backend

pytestmark = pytest.mark.hardware


def fused_block(device):
    model, x = quantised(Block(), device, "block"), random(device, 300)
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)
    return lambda: compiled(x)


def experts(device):
    module = fp8.quantize_model(float_experts(30).to(device))
    arguments = [tensor.to(device) for tensor in drawn_routes(50, 30, 4)]
    return lambda: module(*arguments)


def attention(device):
    x = torch.randn(2, 4, 700, 128, dtype=BF16, device=device)
    return lambda: fp8.scaled_dot_product_attention(x, x, x, is_causal=True)


@pytest.fixture(params=[fused_block, experts, attention])
def call(request, device):
    if device.type != "cuda":
        pytest.skip("it needs streams")
    return torch.no_grad()(request.param(device))


def test_eight_threads_on_their_own_streams(call):
    expected = call().cpu()

    def repeat(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # so that all the queues are full when they start
            return torch.stack([call() for _ in range(20)]).cpu()

    with ThreadPoolExecutor(8) as pool:
        assert all((results == expected).all() for results in pool.map(repeat, range(8)))


def test_a_graph_replayed_ten_thousand_times(call):
    expected = call()
    differs = torch.zeros((), dtype=torch.bool, device=expected.device)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        differs |= (call() != expected).any()
    reserved = torch.cuda.memory_reserved()
    for _ in range(10_000):
        graph.replay()
    assert not differs and torch.cuda.memory_reserved() == reserved

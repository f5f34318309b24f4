"""`scaled_grouped_mm`, against float64."""

import pytest
import torch
from operands import assert_equal, codes, product, scales

from fp8_iree import ArgumentError
from fp8_iree.torch import scaled_grouped_mm

G, M, N, K = 4, 90, 48, 256


def row_scaled(device, *rows):
    b = codes(device, G, N, K).transpose(1, 2)
    return codes(device, *rows, K), b, scales(device, *rows), scales(device, G, N)


def integers(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def exact(a, b, scale_a, scale_b, ends):
    groups = [slice(*each) for each in zip([0, *ends], ends, strict=False)]
    parts = (product(a[r], b[g], scale_a[r, None], scale_b[g]) for g, r in enumerate(groups))
    return torch.cat(list(parts))


def test_offsets(device):
    arguments = row_scaled(device, M)
    for ends in [(0, 17, 17, 90), (1, 70, 71, 80)]:
        result = scaled_grouped_mm(*arguments, integers(device, *ends))
        assert_equal(result[: ends[-1]], exact(*arguments, ends))


@pytest.mark.extended
def test_counts_with_block_scales_and_a_bias(device):
    a, b, _, _ = row_scaled(device, G, M)
    scale_a, scale_b, bias = scales(device, G, M, 2), scales(device, G, 2, 1), scales(device, G, N)
    counts = 5, 0, 90, 66
    result = scaled_grouped_mm(a, b, scale_a, scale_b, bias=bias, counts=integers(device, *counts))
    spread = scale_a.repeat_interleave(128, 2), scale_b.repeat_interleave(128, 1)
    for ours, whole, count in zip(
        result, product(a, b, *spread) + bias.cpu()[:, None], counts, strict=True
    ):
        assert_equal(ours[:count], whole[:count])


@pytest.mark.extended
def test_a_batch_with_tensor_scales(device):
    a, b, _, _ = row_scaled(device, G, M)
    scale_a, scale_b = scales(device, 1), scales(device, G)
    result = scaled_grouped_mm(a, b.contiguous(), scale_a, scale_b, out_dtype=torch.float32)
    assert_equal(result, product(a, b, scale_a, scale_b[:, None, None]))


@pytest.mark.hardware
def test_a_graph_replays_with_other_offsets(device):
    arguments, offsets = row_scaled(device, M), integers(device, 10, 20, 30, 90)
    scaled_grouped_mm(*arguments, offsets)
    if device.type != "cuda":
        pytest.skip("compiled only")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = scaled_grouped_mm(*arguments, offsets)
    for ends in [(0, 0, 89, 90), (33, 34, 90, 90)]:
        offsets.copy_(integers(device, *ends))
        graph.replay()
        assert_equal(result, exact(*arguments, ends))


def test_a_shape_that_fits_columns_and_blocks_is_refused():
    a, b = codes("cpu", 3, 256), codes("cpu", 1, 256, 2)
    with pytest.raises(ArgumentError, match="scale_b could be for columns or for 128x128 blocks"):
        scaled_grouped_mm(a, b, torch.ones(3), torch.ones(1, 2, 1), integers("cpu", 3))


def test_it_traces_with_dynamic_rows():
    arguments = *row_scaled("cpu", M), integers("cpu", 1, 2, 3, M)

    class Experts(torch.nn.Module):
        def forward(self, *arguments):
            return scaled_grouped_mm(*arguments)

    rows = {0: torch.export.Dim("rows")}
    shapes = ((rows, None, rows, None, None),)
    *_, output = torch.export.export(Experts(), arguments, dynamic_shapes=shapes).graph.nodes
    height, width = output.args[0][0].meta["val"].shape
    assert (type(height), width) == (torch.SymInt, N)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"offs": None}, "MxK and GxKxN with offs"),
        ({"offs": torch.zeros(G, dtype=torch.int64)}, "offsets must be .4,. of torch.int32"),
        ({"counts": integers("cpu", 1, 2, 3, 4)}, "cannot both be given"),
        ({"scale_b": torch.ones(G + 1, N)}, "there are 4 groups"),
        ({"scale_b": torch.ones(G, N + 1)}, "each group's scale_b has shape"),
        ({"bias": torch.ones(N)}, "bias must have shape"),
    ],
)
def test_bad_arguments(changes, message):
    given = dict(zip(("input", "mat2", "scale_a", "scale_b"), row_scaled("cpu", M), strict=True))
    with pytest.raises(ArgumentError, match=message):
        scaled_grouped_mm(**given | {"offs": integers("cpu", 1, 2, 3, 4)} | changes)

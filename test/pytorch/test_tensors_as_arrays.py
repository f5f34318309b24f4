"""PyTorch's host tensors, given to the functions that take arrays."""

import pytest
import torch

import fp8_iree


def test_a_view_of_a_parameter():
    weight = torch.nn.Parameter(torch.tensor([[1.0, -2], [4, 7]], dtype=torch.bfloat16)).t()
    assert fp8_iree.to_device(weight, weight.device).to_host().tolist() == [[1, 4], [-2, 7]]
    assert fp8_iree.dequantize(fp8_iree.quantize(weight, "s4")).tolist() == [[1, 4], [-2, 7]]


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.tensor([1 + 2j]).conj().imag, "a negated view"),
        (torch.ones(2, device="meta"), "cannot be read through DLPack"),
        (torch.ones(2).to_sparse(), "cannot be read through DLPack"),
    ],
)
def test_what_dlpack_cannot_describe(tensor, message):
    with pytest.raises(fp8_iree.ArgumentError, match=message):
        fp8_iree.to_device(tensor, "cpu")

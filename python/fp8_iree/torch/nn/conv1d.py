"""The quantised form of `transformers`' `Conv1D`. Only a model that has one imports this."""

from transformers import pytorch_utils

from fp8_iree.torch.nn.linear import QuantizedLayer


class Conv1D(QuantizedLayer, pytorch_utils.Conv1D):
    """A linear layer whose quantised weight shows as K x N. Its codes are stored as N x K."""

    is_transposed = True

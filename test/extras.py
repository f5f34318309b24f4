"""Does the job of one of the package's extras, for `test/install.sh`. Usage: extras.py EXTRA"""

import sys
from pathlib import Path

import numpy as np

import fp8_iree

PRODUCED = Path(__file__).parent / "pytorch" / "produced"


def check_onnx():
    from onnx import parser

    model = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        main (int8[4, 32] x, int8[32, 16] w) => (int32[4, 16] y) { y = MatMulInteger(x, w) }""")
    x, w = np.full((4, 32), 2, np.int8), np.full((32, 16), -3, np.int8)
    assert (fp8_iree.compile_and_run(model.SerializeToString(), x, w) == -192).all()


def float_layers():
    import torch

    torch.manual_seed(0)
    layers = torch.nn.RMSNorm(64), torch.nn.Linear(64, 64)
    return torch.nn.Sequential(*layers).requires_grad_(False), torch.randn(5, 64)


def check_torch():
    import torch

    from fp8_iree.torch import quantize_model

    model, x = float_layers()
    exact = model(x)
    exported = fp8_iree.compile(torch.export.export(quantize_model(model, "row"), (x,)))
    for y in model(x), torch.compile(model, backend="fp8_iree")(x), torch.tensor(exported(x)):
        assert 0 < (y - exact).norm() < 0.1 * exact.norm()


def check_plot():
    from fp8_iree.torch import error_report

    model, x = float_layers()
    error_report(model, [x], "row").plot("errors.svg")
    assert "<svg" in Path("errors.svg").read_text()


def check_transformers():
    import torch

    from fp8_iree.torch import from_pretrained

    model, tokens = from_pretrained(PRODUCED / "ct-w4a16"), torch.arange(24).view(2, 12) * 7 % 16
    logits, theirs = (
        model(tokens).logits.detach().float(),
        np.load(PRODUCED / "ct-w4a16/logits.npy"),
    )
    assert np.linalg.norm(logits.numpy() - theirs) < 0.05 * np.linalg.norm(theirs)
    model.save_pretrained("saved")
    generated = (m.generate(tokens, max_new_tokens=2) for m in (model, from_pretrained("saved")))
    assert torch.equal(*generated)


if __name__ == "__main__":
    globals()[f"check_{sys.argv[1]}"]()

"""`iree-compile $(fp8-iree flags)`: the samples, and what IREE's bindings can look like."""

from pathlib import Path

import numpy as np
import pytest
import stock
from harness import GPUS_ONLY, by_default_on
from programs import E4M3, Function, module_text

from fp8_iree import ArgumentError
from fp8_iree.check import examples

SAMPLES = sorted((Path(__file__).parents[2] / "samples" / "mlir").glob("*.mlir"))
# Stock IREE does not know the fp8 ops.
SAMPLES = [each for each in SAMPLES if '"fp8.' not in each.read_text()]
#: Each dispatch costs a process, so these stand for the rest.
USUAL = {"mlp": ["sm_90a"], "matmul_fnuz": ["cpu", "gfx942"], "mxfp4": ["gfx950"]}
#: IREE dequantises its weights in a dispatch of their own.
WITHOUT_KERNEL = "int4_weights"


def on_matrix_units(launch):
    return any(word in op for op in launch.instructions for word in ("mma", "mfma"))


def usually(path):
    return pytest.param(path, id=path.stem, marks=by_default_on(*USUAL.get(path.stem, ())))


@pytest.mark.parametrize("path", list(map(usually, SAMPLES)))
def test_sample(path, backend):
    module = stock.compile(path.read_text(), backend)
    (signature,) = module.signatures.values()
    if path.stem == WITHOUT_KERNEL and backend.target != "cpu":
        assert any("dequantised into memory" in each for each in module.warnings)
        if backend.device == "sim":
            pytest.skip("the simulator does not know all that IREE's own kernels use")
    elif backend.target != "cpu":
        assert not module.warnings
    if backend.device == "sim" and path.stem == "quantise":
        pytest.skip("its kernel is IREE's own reduction, whose ops the simulator lacks")
    for size in (19, 200):
        module.check(signature.name, examples.arguments(signature, dynamic_size=size))
    if module.simulation:
        matmuls = sum(1 + each["paired"] for each in signature.matmuls)
        assert sum(map(on_matrix_units, module.simulation.launches)) == 2 * matmuls


def rows_of_larger_tensors(f):
    """Both operands are slices of one tensor. Also a scalar that arrives as a constant."""
    both, factor = f.tensor(E4M3, 64, 64), f.argument("f32", role="scale")
    whole = f.tensor("f32", 20, 24)
    sums = f.matmul(f.slice(both, [3, 0], [16, 64]), f.slice(both, [40, 0], [24, 64]))
    old = f.slice(whole, [2, 0], [16, 24])
    new = f.map("m n, m n -> m n", [sums, old], lambda x, y: x * factor + y)
    where = f"{whole.name}[2, 0] [16, 24] [1, 1] : {new.type} into {whole.type}"
    return f.emit(f"tensor.insert_slice {new.name} into {where}", "f32", whole.shape)


def intermediates_in_one_binding(f):
    """Their offsets depend on a dynamic size."""
    x, w = (f.tensor("f32", 16, "K").to(E4M3) for _ in range(2))
    return f.matmul(x, w)


def four_bit_weights(f):
    """IREE hands these over as i4, not as the bytes that hold them."""
    codes, scales = (
        f.expand(f.nibbles("i4", 24, 256), [24], [2, 128]),
        f.scale(24, 2, element="f16"),
    )

    def dequantised(code, scale):
        return code.cast("arith.extsi", "i32").cast("arith.sitofp", "f16") * scale

    w = f.map("n g j, n g -> n g j", [codes, scales], dequantised)
    return f.matmul(f.tensor("f16", 9, 256), f.collapse(w, [24], [2, 128]))


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(rows_of_larger_tensors, marks=[GPUS_ONLY, pytest.mark.usually("gfx942")]),
        pytest.param(four_bit_weights, marks=pytest.mark.usually("sm_89")),
        pytest.param(intermediates_in_one_binding, marks=pytest.mark.targets("sm_90a")),
    ],
)
def test_bindings(build, backend):
    function = Function("main", build)
    module = stock.compile(module_text([function]), backend)
    for size in (5, 144):
        inputs = function.inputs({"K": size}, True, np.random.default_rng(size))
        module.check("main", inputs, exact=True)
    assert not module.warnings
    if module.simulation:
        assert sum(map(on_matrix_units, module.simulation.launches)) == 2


@pytest.mark.targets("sm_89")
def test_dynamic_sizes_choose_the_kernel_and_are_checked(backend):
    def build(f):
        sums = f.matmul(f.tensor(E4M3, "M", 32), f.tensor(E4M3, 2048, 32))
        return f.map("m n, m -> m n", [sums, f.scale("M")], lambda x, scale: x * scale)

    function = Function("main", build)
    module = stock.compile(module_text([function]), backend, "--processors=8", "--no-repack")
    for rows in (1, 0, 128):
        inputs = function.inputs({"M": rows}, True, np.random.default_rng(rows))
        module.check("main", inputs, exact=True)
    if module.simulation:
        assert len({each.kernel for each in module.simulation.launches}) > 1
    with pytest.raises(ArgumentError, match="along M does not match"):
        module.check("main", [*inputs[:2], inputs[2][:-1]])


@pytest.mark.usually("cpu")
def test_a_dispatch_without_a_kernel_is_right_and_is_reported(backend):
    def build(f):
        columns = f.slice(f.tensor(E4M3, 8, 48), [0, 8], [8, 32])
        return f.matmul(columns, f.tensor(E4M3, 8, 32))

    function = Function("main", build)
    module = stock.compile(module_text([function]), backend)
    (warning,) = module.warnings
    assert ("widened" if backend.target == "cpu" else "rows are not next to each other") in warning
    if backend.device != "sim":  # which does not know all that IREE's own kernels use
        module.check("main", function.inputs({}, True, np.random.default_rng(0)), exact=True)


@pytest.mark.usually("sm_90a")
def test_casts_are_exact_also_where_iree_folds_them(backend):
    """IREE's own casts make -480 of the code 0xFF, and 0 of 0.015."""

    def build(f):
        constant = f.emit("arith.constant dense<[0.015, 470.0, 1.3]> : tensor<3xf32>", "f32", (3,))
        codes = f.argument("i8", (256,), range(-128, 128)).cast("tensor.bitcast", E4M3)
        return f.each(constant, lambda x: x.to(E4M3).to("f32") * 2.0), codes.to("f32")

    function = Function("main", build)
    module = stock.compile(module_text([function]), backend)
    module.check("main", function.inputs({}, True, None), exact=True)
    assert not module.simulation or len(module.simulation.launches) == 1

"""Ops that are left to IREE keep subnormal numbers, and take 4-bit tensors of any shape."""

import numpy as np
import pytest
from programs import E2M1, Function, module_text

from fp8_iree.runtime import hardware
from fp8_iree.runtime.dtypes import NUMPY_TYPES

#: IREE's own ops are not simulated, so a simulated target would only repeat the CPU's run.
pytestmark = pytest.mark.usually("cpu")

SQUARES = module_text(
    [
        Function("narrow", lambda f: f.tensor("f32", "N").to("f16")),
        *(
            Function(element, lambda f, element=element: (x := f.tensor(element, "N")) * x)
            for element in ("f16", "bf16", "f32")
        ),
    ]
)


@pytest.mark.parametrize("is_old", [False, True], ids=["this_cpu", "no_f16c"])
def test_subnormal_results(backend, is_old):
    if is_old and (backend.target != "cpu" or "x86-64-v2" not in hardware.cpu_models()):
        pytest.skip("only an x86 CPU can lack F16C")
    program = backend.compile(SQUARES, **{"cpu": "x86-64-v2"} if is_old else {}).program
    halves = np.arange(0x8000, 0x8800, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([halves, ties, -ties, np.nextafter(ties, np.float32(0))])
    np.testing.assert_array_equal(program(values, function="narrow"), values.astype(np.float16))

    for element, exponent in (("f16", -9), ("bf16", -65), ("f32", -70)):
        x = np.ldexp(np.linspace(-2, 2, 101), exponent).astype(NUMPY_TYPES[element])
        assert np.count_nonzero(x * x) > 50
        np.testing.assert_array_equal(program(x, function=element), x * x)


def test_a_subnormal_constant_on_the_cpu(backend):
    if backend.target != "cpu":
        pytest.skip("for a GPU, IREE evaluates constants as it compiles")

    def build(f):
        table = f.emit("arith.constant dense<[1.0e-39, 1.0]> : tensor<2xf32>", "f32", (2,))
        return f.map("a, b -> a b", [table, table], lambda x, y: x + y)

    result = backend.compile(str(Function("main", build))).program()
    table = np.float32([1e-39, 1])
    np.testing.assert_array_equal(result, table[:, None] + table)


def transposed(f, codes):
    return f.map("a b -> b a", [codes], lambda code: code)


def sliced(f, codes):
    return f.slice(codes, (1, 1), (2, 3))


def joined(f, codes):
    odd = f.slice(codes, (0, 0), (3, 3))
    types = f"({odd.type}, {odd.type}) -> tensor<3x6x{odd.element}>"
    return f.emit(f"tensor.concat dim(1) {odd.name}, {odd.name} : {types}", odd.element, (3, 6))


MOVES = {
    transposed: lambda codes: codes.T,
    sliced: lambda codes: codes[1:, 1:],
    joined: lambda codes: np.hstack([codes[:, :3]] * 2),
}


def moving(move, element):
    def build(f):
        moved = move(f, f.nibbles(element, 3, 4))
        flat = f.collapse(moved, moved.shape)
        shape = (flat.shape[0] // 2,)
        text = f"iree_tensor_ext.bitcast {flat.name} : {flat.type} -> tensor<{shape[0]}xi8>"
        return f.emit(text, "i8", shape)

    return Function(f"{move.__name__}_{element}", build)


def packed(codes):
    return (codes.ravel()[::2] | codes.ravel()[1::2] << 4).view(np.int8)


def test_four_bit_rows_of_odd_length(backend):
    functions = {
        (move, element): moving(move, element) for move in MOVES for element in ("i4", E2M1)
    }
    program = backend.compile(module_text(functions.values())).program
    codes = np.arange(3, 15, dtype=np.uint8).reshape(3, 4)
    for (move, _), function in functions.items():
        result = program(packed(codes).reshape(3, 2), function=function.name)
        np.testing.assert_array_equal(result, packed(MOVES[move](codes)))


def test_arithmetic_on_an_odd_number_of_nibbles(backend):
    def build(f):
        table = f.emit("arith.constant dense<[7, -8, 3]> : tensor<3xi4>", "i4", (3,))
        total = f.tensor("i8", 3).cast("arith.trunci", "i4").apply("arith.addi", table)
        return total.cast("arith.extsi", "i8")

    result = backend.compile(str(Function("main", build))).program(np.int8([1, -1, 18]))
    np.testing.assert_array_equal(result, [-8, 7, 5])

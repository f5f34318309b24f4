"""The reference against plain numpy, and its ranges against results that are nearly right."""

import ml_dtypes
import numpy as np
import pytest

import fp8_iree
from fp8_iree.check.reference import Accumulation, Estimate, Reference, compare

FP8 = ml_dtypes.float8_e4m3fn

LAYER = """
!a = tensor<?x?xf8E4M3FN>
!c = tensor<?x?xf32>
func.func @main(%a: !a, %b: !a, %c: !c) -> (!c, tensor<?x?xbf16>, !a) {
  %d = linalg.matmul ins(%a, %b : !a, !a) outs(%c : !c) -> !c
  %e = arith.truncf %d : !c to tensor<?x?xbf16>
  %f = arith.truncf %d : !c to !a
  return %d, %e, %f : !c, tensor<?x?xbf16>, !a
}
"""


def evaluate(source, *inputs, mode=Accumulation.F32):
    return Reference(source.encode())("main", inputs, mode)


def layer(k, mode):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(s).astype(FP8).astype(np.float64) for s in [(32, k), (k, 24)])
    return a, b, evaluate(LAYER, a, b, np.zeros((32, 24)), mode=mode)


@pytest.mark.parametrize("mode", [Accumulation.F32, Accumulation.PRECISE, Accumulation.FAST])
def test_a_dropped_term_or_a_wrong_scale_is_caught(mode):
    a, b, expected = layer(1024, mode)
    np.testing.assert_allclose(expected[0].value, a @ b, rtol=1e-12)
    for type, each in zip((np.float32, ml_dtypes.bfloat16, FP8), expected, strict=True):
        assert compare((a @ b).astype(type), each).passed
        assert not compare((a[:, 1:] @ b[1:]).astype(type), each).passed
        assert not compare((a @ b * 1.03).astype(type), each).passed


def test_a_match_says_when_its_ranges_are_too_wide_to_mean_much():
    a, b, (expected, *_) = layer(1024, Accumulation.PRECISE)
    result = (a @ b).astype(np.float32)
    assert compare(result, expected).summary.endswith(")")
    wide = Estimate.of(result, "f32").widened(np.abs(result) / 4)
    assert compare(result, wide).summary.endswith("could be 25% off and still match")


def test_the_simulator_is_held_to_f32_however_it_is_spelt():
    found = [Accumulation.of("sm_90a", "fast", device) for device in ("sim", "SIM", "cuda")]
    assert found == [Accumulation.F32, Accumulation.F32, Accumulation.FAST]


def test_sums_that_cancel_may_keep_their_rounding_error():
    a, b = np.array([[448, 2**-9, -448]]), np.array([[448], [2**-9], [448]])
    expected, *_ = evaluate(LAYER, a, b, np.zeros((1, 1)))
    assert expected.value == 2**-18
    assert compare(np.float32([[0]]), expected).passed
    assert not compare(np.float32([[1]]), expected).passed


def test_an_uncertain_exponential_stays_positive():
    """A range that held zero would have no bound on a quotient by it, as in SiLU."""
    source = """
    !t = tensor<1x1xf32>
    func.func @main(%a: tensor<1x2xf32>, %b: tensor<2x1xf32>, %c: !t) -> !t {
      %d = linalg.matmul ins(%a, %b : tensor<1x2xf32>, tensor<2x1xf32>) outs(%c : !t) -> !t
      %e = math.exp %d : !t
      return %e : !t
    }"""
    (expected,) = evaluate(source, [[2**24, 64 - 2**24]], [[1], [1]], [[0]])
    assert 0 < expected.low < expected.value / 2**20


@pytest.mark.parametrize("hidden", [5.0, np.nan])
def test_a_masked_term_counts_for_nothing(hidden):
    source = """
    !t = tensor<2x2xf32>
    func.func @main(%a: !t, %b: !t, %seen: tensor<2xi1>, %c: !t) -> !t {
      %d = linalg.generic {
        indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>,
                         affine_map<(m, n, k) -> (k)>, affine_map<(m, n, k) -> (m, n)>],
        iterator_types = ["parallel", "parallel", "reduction"]
      } ins(%a, %b, %seen : !t, !t, tensor<2xi1>) outs(%c : !t) {
      ^bb0(%x: f32, %y: f32, %is_seen: i1, %sum: f32):
        %zero = arith.constant 0.0 : f32
        %product = arith.mulf %x, %y : f32
        %term = arith.select %is_seen, %product, %zero : f32
        %next = arith.addf %sum, %term : f32
        linalg.yield %next : f32
      } -> !t
      return %d : !t
    }"""
    a, b = [[1, 2], [3, 4]], [[1, 10], [hidden, hidden]]
    (expected,) = evaluate(source, a, b, np.array([True, False]), np.zeros((2, 2)))
    assert expected.value.tolist() == [[1, 10], [3, 30]]


def test_exact_sums_allow_no_error():
    expected, *_ = evaluate(LAYER, [[3, 2]], [[1], [2]], [[1]], mode=Accumulation.EXACT)
    assert compare(np.float32([[8]]), expected).passed
    assert not compare(np.nextafter(np.float32([[8]]), 9), expected).passed


def test_nan_matches_only_nan():
    for one, other in [(np.nan, 1), (1, np.nan), (np.inf, 1), (1, np.inf)]:
        assert compare(np.float32([one]), Estimate.of([one], "f32")).passed
        assert not compare(np.float32([other]), Estimate.of([one], "f32")).passed


def test_block_scales():
    source = (
        LAYER.split("func.func")[0]
        + """
    func.func @main(%a: !a, %b: !a, %s: !c, %c: !c) -> !c {
      %d = "fp8.scaled_matmul"(%a, %b, %s) ({ ^bb0(%x: f32): "fp8.yield"(%x) : (f32) -> () }, {}) {
        lhs = {format = f8E4M3FN, map = affine_map<(m, n, k) -> (m, k)>},
        rhs = {format = f8E4M3FN, map = affine_map<(m, n, k) -> (k, n)>,
               scale = affine_map<(m, n, k) -> (n floordiv 2, k floordiv 32)>},
        result_maps = [affine_map<(m, n, k) -> (n, m)>]} : (!a, !a, !c) -> !c
      return %d : !c
    }"""
    )
    rng = np.random.default_rng(0)
    a, b, s = (rng.integers(-3, 4, shape) for shape in [(4, 70), (70, 3), (2, 3)])
    (result,) = evaluate(source, a, b, s, s)
    scales = s.repeat(2, 0).repeat(32, 1)[:3, :70]
    np.testing.assert_array_equal(result.value, (b.T * scales) @ a.T)


def test_calls_loops_and_integers():
    source = """
    func.func private @step(%x: tensor<4xi8>) -> tensor<4xi8> {
      %odd = arith.constant dense<[1, -3, 5, 127]> : tensor<4xi8>
      %sum = arith.addi %x, %odd : tensor<4xi8>
      %third = arith.divui %sum, %odd : tensor<4xi8>
      %mixed = arith.xori %sum, %third : tensor<4xi8>
      return %mixed : tensor<4xi8>
    }
    func.func @main(%x: tensor<4xi8>, %count: index) -> tensor<2xi8> {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %y = scf.for %i = %c0 to %count step %c1 iter_args(%each = %x) -> tensor<4xi8> {
        %next = func.call @step(%each) : (tensor<4xi8>) -> tensor<4xi8>
        scf.yield %next : tensor<4xi8>
      }
      %z = tensor.extract_slice %y[1] [2] [2] : tensor<4xi8> to tensor<2xi8>
      return %z : tensor<2xi8>
    }"""
    x, odd = np.uint8([9, 200, 77, 130]), np.uint8([1, 253, 5, 127])
    (result,) = evaluate(source, x, 3)
    for _ in range(3):
        x = (x + odd) ^ (x + odd) // odd
    assert result.value.tolist() == x.view(np.int8)[1::2].tolist()


def test_an_op_that_it_lacks_is_an_error():
    source = "func.func @main(%x: i32) -> i32 { %y = math.ctlz %x : i32 return %y : i32 }"
    with pytest.raises(fp8_iree.Error, match=r"<mlir>:1:\d+: .* cannot evaluate math.ctlz"):
        evaluate(source, 1)


def test_another_rounding_mode_is_not_taken_for_the_usual_one():
    source = """func.func @main(%x: f32) -> bf16 {
      %y = arith.truncf %x to_nearest_even : f32 to bf16 return %y : bf16 }"""
    assert evaluate(source, 1.007)[0].value == 1 + 2**-7
    with pytest.raises(fp8_iree.Error, match="does not round to nearest"):
        evaluate(source.replace("to_nearest_even", "toward_zero"), 1.007)

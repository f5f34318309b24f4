"""Ops around the matmuls that IREE alone would get wrong: each is right, or is an error."""

import numpy as np
import pytest
from programs import E4M3, Function, product

import fp8_iree
from fp8_iree.runtime.dtypes import NUMPY_TYPES

KEEP_F64 = {"iree_flags": ["--iree-input-demote-f64-to-f32=false"]}


def on_cpu(build, **options):
    return fp8_iree.compile(str(Function("main", build)), "cpu", **options)


def test_too_few_scales_for_a_dynamic_size_are_an_error():
    program = on_cpu(lambda f: f.map("m, m/128 -> m", [f.tensor(E4M3, "M"), f.scale("S")], product))
    codes = np.ones(257, NUMPY_TYPES[E4M3])
    assert program(codes, np.float32([1, 2, 3]))[[127, 128, 256]].tolist() == [1, 2, 3]
    with pytest.raises(fp8_iree.ArgumentError, match="too small for its blocks"):
        program(codes, np.float32([1, 2]))


def test_a_divisor_that_a_select_chooses_is_checked():
    def divided(a, b):
        return a.apply("arith.divsi", a.compare("slt", 100).select(b, a))

    program = on_cpu(lambda f: f.map("m, m -> m", [f.tensor("i32", 2) for _ in "ab"], divided))
    assert program(np.int32([6, 100]), np.int32([3, 0])).tolist() == [2, 1]
    with pytest.raises(fp8_iree.ArgumentError, match="divided by zero"):
        program(np.int32([6, 100]), np.int32([0, 0]))


@pytest.mark.parametrize("index", ["i, i", "0, i"])
def test_an_op_that_writes_part_of_its_result_is_refused(index):
    source = f"""func.func @main(%x: tensor<3x3xf32>) -> tensor<3x3xf32> {{
      %one = arith.constant 1.0 : f32
      %y = linalg.generic {{indexing_maps = [affine_map<(i) -> ({index})>],
          iterator_types = ["parallel"]}} outs(%x : tensor<3x3xf32>) {{
        ^bb0(%old: f32): linalg.yield %one : f32
      }} -> tensor<3x3xf32>
      return %y : tensor<3x3xf32>
    }}"""
    with pytest.raises(fp8_iree.CompileError, match="writes only part of its result"):
        fp8_iree.compile(source, "cpu")


def test_a_gather_from_a_dynamic_table_may_have_two_results():
    source = """!four = tensor<4xf32>
    #same = affine_map<(i) -> (i)>
    func.func @main(%table: tensor<?xf32>, %ids: tensor<4xi32>) -> (!four, !four) {
      %empty = tensor.empty() : !four
      %y:2 = linalg.generic {indexing_maps = [#same, #same, #same], iterator_types = ["parallel"]}
          ins(%ids : tensor<4xi32>) outs(%empty, %empty : !four, !four) {
      ^bb0(%id: i32, %a: f32, %b: f32):
        %i = arith.index_cast %id : i32 to index
        %found = tensor.extract %table[%i] : tensor<?xf32>
        %negated = arith.negf %found : f32
        linalg.yield %found, %negated : f32, f32
      } -> (!four, !four)
      return %y#0, %y#1 : !four, !four
    }"""
    results = fp8_iree.compile(source, "cpu")(np.float32([5, 6]), np.int32([1, 0, 0, 1]))
    assert np.array(results).tolist() == [[6, 5, 5, 6], [-6, -5, -5, -6]]


def test_f64_that_is_kept_is_never_narrowed_on_the_way():
    source = """func.func @main(%x: f64) -> (tensor<1xf64>, tensor<1xi1>) {
      %y = tensor.splat %x : tensor<1xf64>
      %is_infinite = math.isinf %y : tensor<1xf64>
      return %y, %is_infinite : tensor<1xf64>, tensor<1xi1>
    }"""
    program, number = fp8_iree.compile(source, "cpu", **KEEP_F64), np.pi * 1e300
    assert [result.item() for result in program(number)] == [number, False]
    with pytest.raises(fp8_iree.CompileError, match=r"math\.sin cannot be computed in f64"):
        on_cpu(lambda f: f.each(f.tensor("f64", 2), lambda x: x.apply("math.sin")), **KEEP_F64)


def test_a_maximum_of_f64_is_not_narrowed_on_cuda():
    def build(f):
        x, start = f.tensor("f64", 2, 64), f.tensor("f64", 2)
        return f.reduce("m n -> m", [x], lambda a, b: a.apply("arith.maximumf", b), start)

    assert "f32" not in fp8_iree.lower(str(Function("main", build)), "sm_89", **KEEP_F64)

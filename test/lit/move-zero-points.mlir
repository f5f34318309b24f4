// RUN: fp8-opt %s --target sm_90a --normalise --raise --move-zero-points | filecheck %s

!c = tensor<4x2xf32>
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>

// A bf16 does not hold `code - zero`, so the kernel subtracts the nearest code, and no more.
// CHECK-LABEL: @float_zero_point(
// CHECK: %[[PARTS:.*]]:2 = linalg.generic
// CHECK: math.floor
// CHECK: "fp8.scaled_matmul"(%arg0, %{{.*}}) ({
// CHECK: -> tensor<4x1xf32>
// CHECK: "fp8.scaled_matmul"(%arg0, %arg1, %[[PARTS]]#1, %{{.*}}, %[[PARTS]]#0)
// CHECK: "fp8.scale"
// CHECK: arith.subf
// CHECK: zero_format = ui8
func.func @float_zero_point(%a: tensor<4x32xbf16>, %b: tensor<2x32xi8>, %zero: tensor<2xf32>) -> !c {
  %d = "fp8.scaled_matmul"(%a, %b, %zero) ({
  ^bb0(%sum: f32):
    "fp8.yield"(%sum) : (f32) -> ()
  }, {}) {
    lhs = {format = bf16, map = #mk}, result_maps = [#mn],
    rhs = {format = ui8, map = #nk, zero = affine_map<(m, n, k) -> (n)>}
  } : (tensor<4x32xbf16>, tensor<2x32xi8>, tensor<2xf32>) -> !c
  return %d : !c
}

// A zero point that is a code is subtracted exactly, so it stays with its operand.
// CHECK-LABEL: @whole_zero_point(
// CHECK-NEXT: "fp8.scaled_matmul"(%arg0, %arg1, %arg2)
// CHECK-NOT: "fp8.scaled_matmul"
func.func @whole_zero_point(%a: tensor<4x32xbf16>, %b: tensor<2x32xi8>, %zero: tensor<2xi8>) -> !c {
  %d = "fp8.scaled_matmul"(%a, %b, %zero) ({
  ^bb0(%sum: f32):
    "fp8.yield"(%sum) : (f32) -> ()
  }, {}) {
    lhs = {format = bf16, map = #mk}, result_maps = [#mn],
    rhs = {format = ui8, map = #nk, zero = affine_map<(m, n, k) -> (n)>, zero_format = ui8}
  } : (tensor<4x32xbf16>, tensor<2x32xi8>, tensor<2xi8>) -> !c
  return %d : !c
}

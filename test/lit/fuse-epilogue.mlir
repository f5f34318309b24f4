// RUN: fp8-opt %s --normalise --raise --fuse-epilogue | filecheck %s

!a = tensor<4x8xf8E4M3FN>
!b = tensor<8x4xf8E5M2>
!c = tensor<4x4xf32>

// CHECK-LABEL: @chain(
// CHECK: %[[RESULT:.*]] = "fp8.scaled_matmul"(%arg0, %arg1, %arg2)
// CHECK-NEXT: ^bb0(%[[SUM:[^:]*]]: f32, %[[BIAS:[^:]*]]: f32):
// CHECK-NEXT: %[[X:.*]] = arith.subf %[[SUM]], %[[BIAS]]
// CHECK-NEXT: %[[Y:.*]] = math.sin %[[X]]
// CHECK-NEXT: %[[Z:.*]] = arith.truncf %[[Y]] : f32 to f8E4M3FN
// CHECK-NEXT: "fp8.yield"(%[[Z]])
// CHECK: input_maps = [affine_map<(d0, d1, d2) -> (d1)>]
// CHECK-NEXT: return %[[RESULT]]
func.func @chain(%a: !a, %b: !b, %bias: tensor<4xf32>) -> tensor<4x4xf8E4M3FN> {
  %zeros = arith.constant dense<0.0> : !c
  %sums = linalg.matmul ins(%a, %b : !a, !b) outs(%zeros : !c) -> !c
  %biases = linalg.broadcast ins(%bias : tensor<4xf32>) outs(%zeros : !c) dimensions = [0]
  %x = arith.subf %sums, %biases : !c
  %y = math.sin %x : !c
  %z = arith.truncf %y : !c to tensor<4x4xf8E4M3FN>
  return %z : tensor<4x4xf8E4M3FN>
}

// CHECK-LABEL: @second_result_transposed(
// CHECK: %[[RESULTS:.*]]:2 = "fp8.scaled_matmul"(%arg0, %arg1)
// CHECK: result_maps = [affine_map<(d0, d1, d2) -> (d0, d1)>, affine_map<(d0, d1, d2) -> (d1, d0)>]
// CHECK-NEXT: return %[[RESULTS]]#0, %[[RESULTS]]#1
func.func @second_result_transposed(%a: !a, %b: !b) -> (!c, !c) {
  %zeros = arith.constant dense<0.0> : !c
  %sums = linalg.matmul ins(%a, %b : !a, !b) outs(%zeros : !c) -> !c
  %flipped = linalg.transpose ins(%sums : !c) outs(%zeros : !c) permutation = [1, 0]
  return %sums, %flipped : !c, !c
}

// An element here needs two sums, which different threads hold.
// CHECK-LABEL: @read_at_two_places(
// CHECK: "fp8.scaled_matmul"
// CHECK-NOT: arith.addf
// CHECK: "fp8.yield"
// CHECK: linalg.generic
// CHECK: arith.addf
func.func @read_at_two_places(%a: !a, %b: !b) -> !c {
  %zeros = arith.constant dense<0.0> : !c
  %sums = linalg.matmul ins(%a, %b : !a, !b) outs(%zeros : !c) -> !c
  %flipped = linalg.transpose ins(%sums : !c) outs(%zeros : !c) permutation = [1, 0]
  %both = arith.addf %sums, %flipped : !c
  return %both : !c
}

// Scales that are constant along K join the epilogue's own, with the scalars first.
// CHECK-LABEL: @scales(
// CHECK: "fp8.scaled_matmul"(%arg0, %arg1, %arg3, %arg2, %arg4)
// CHECK-NEXT: ^bb0(%[[SUM:[^:]*]]: f32, %[[ALL:[^:]*]]: f32, %[[ROW:[^:]*]]: f32, %[[BY:[^:]*]]: f32):
// CHECK-NEXT: %[[X:.*]] = "fp8.scale"(%[[SUM]], %[[ALL]], %[[ROW]], %[[BY]]) {divisors = 1 : i64}
// CHECK-NEXT: "fp8.yield"(%[[X]])
func.func @scales(%a: !a, %b: !b, %rows: tensor<4xf32>, %all: tensor<f32>, %by: tensor<4xf32>) -> !c {
  %d = "fp8.scaled_matmul"(%a, %b, %rows, %all, %by) ({
  ^bb0(%sum: f32, %divisor: f32):
    %x = "fp8.scale"(%sum, %divisor) {divisors = 1} : (f32, f32) -> f32
    "fp8.yield"(%x) : (f32) -> ()
  }, {}) {
    lhs = {format = f8E4M3FN, map = affine_map<(m, n, k) -> (m, k)>, scale = affine_map<(m, n, k) -> (m)>},
    rhs = {format = f8E5M2, map = affine_map<(m, n, k) -> (k, n)>, scale = affine_map<(m, n, k) -> ()>},
    input_maps = [affine_map<(m, n, k) -> (n)>], result_maps = [affine_map<(m, n, k) -> (m, n)>]
  } : (!a, !b, tensor<4xf32>, tensor<f32>, tensor<4xf32>) -> !c
  return %d : !c
}

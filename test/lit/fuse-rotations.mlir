// RUN: fp8-opt %s --normalise --raise --fuse-epilogue --fuse-rotations | filecheck %s

#a = affine_map<(m, n, k) -> (m, k)>
#b = affine_map<(m, n, k) -> (n, k)>
#c = affine_map<(m, n, k) -> (m, n)>
!x = tensor<8x512xf8E4M3FN>
!w = tensor<256x512xf8E4M3FN>
!sums = tensor<8x256xf32>
!heads = tensor<8x4x64xf32>
!half = tensor<8x4x32xf32>

// Every head takes the same table, which the map says with `mod`.
// CHECK-LABEL: @halves(
// CHECK: "fp8.scaled_matmul"(%arg0, %arg1, %arg2)
// CHECK: %[[HIGH:.*]] = "fp8.half"(%[[SUM:.*]]) {axis = "n", number = 1 : i64, run = 64 : i64}
// CHECK: %[[NEGATED:.*]] = arith.negf %[[HIGH]]
// CHECK: %[[LOW:.*]] = "fp8.half"(%[[SUM]]) {axis = "n", number = 0 : i64, run = 64 : i64}
// CHECK: "fp8.join_halves"(%[[NEGATED]], %[[LOW]])
// CHECK: input_maps = [affine_map<(d0, d1, d2) -> (d0, d1 mod 64)>]
// CHECK-NOT: tensor.concat
// CHECK: return
func.func @halves(%x: !x, %w: !w, %sines: tensor<8x64xf32>) -> !heads {
  %zeros = arith.constant dense<0.0> : !sums
  %sums = linalg.matmul indexing_maps = [#a, #b, #c] ins(%x, %w : !x, !w) outs(%zeros : !sums) -> !sums
  %heads = tensor.expand_shape %sums [[0], [1, 2]] output_shape [8, 4, 64] : !sums into !heads
  %low = tensor.extract_slice %heads[0, 0, 0] [8, 4, 32] [1, 1, 1] : !heads to !half
  %high = tensor.extract_slice %heads[0, 0, 32] [8, 4, 32] [1, 1, 1] : !heads to !half
  %negated = arith.negf %high : !half
  %turned = tensor.concat dim(2) %negated, %low : (!half, !half) -> !heads
  %empty = tensor.empty() : !heads
  %spread = linalg.broadcast ins(%sines : tensor<8x64xf32>) outs(%empty : !heads) dimensions = [1]
  %result = arith.mulf %turned, %spread : !heads
  return %result : !heads
}

// CHECK-LABEL: @with_another_tensor(
// CHECK-NOT: fp8.half
// CHECK: tensor.concat
func.func @with_another_tensor(%x: !x, %w: !w, %other: !half) -> !heads {
  %zeros = arith.constant dense<0.0> : !sums
  %sums = linalg.matmul indexing_maps = [#a, #b, #c] ins(%x, %w : !x, !w) outs(%zeros : !sums) -> !sums
  %heads = tensor.expand_shape %sums [[0], [1, 2]] output_shape [8, 4, 64] : !sums into !heads
  %low = tensor.extract_slice %heads[0, 0, 0] [8, 4, 32] [1, 1, 1] : !heads to !half
  %joined = tensor.concat dim(2) %other, %low : (!half, !half) -> !heads
  return %joined : !heads
}

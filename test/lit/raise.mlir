// RUN: fp8-opt %s --normalise --raise | filecheck %s
// RUN: fp8-opt %s --normalise --raise --accumulate fast | fp8-opt --normalise | filecheck %s --check-prefix FAST

// FAST: accumulate = "fast"

#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>

// CHECK-LABEL: @bytes_into_an_accumulator(
// CHECK-NEXT: "fp8.scaled_matmul"(%arg0, %arg1, %arg2)
// CHECK-NEXT: ^bb0(%[[SUM:[^:]*]]: f32, %[[C:[^:]*]]: f32):
// CHECK-NEXT: %[[TOTAL:.*]] = arith.addf %[[SUM]], %[[C]]
// CHECK-NEXT: "fp8.yield"(%[[TOTAL]])
// CHECK: accumulate = "precise"
// CHECK-SAME: lhs = {format = f8E4M3FNUZ, map = affine_map<(d0, d1, d2) -> (d0, d2)>}
// CHECK-SAME: rhs = {format = f8E5M2, map = affine_map<(d0, d1, d2) -> (d2, d1)>}
func.func @bytes_into_an_accumulator(%a: tensor<4x8xi8>, %b: tensor<8x2xf8E5M2>, %c: tensor<4x2xf32>) -> tensor<4x2xf32> {
  %lhs = tensor.bitcast %a : tensor<4x8xi8> to tensor<4x8xf8E4M3FNUZ>
  %d = linalg.matmul ins(%lhs, %b : tensor<4x8xf8E4M3FNUZ>, tensor<8x2xf8E5M2>) outs(%c : tensor<4x2xf32>) -> tensor<4x2xf32>
  return %d : tensor<4x2xf32>
}

// CHECK-LABEL: @row_scale_moves_across_the_sum(
// CHECK-NEXT: "fp8.scaled_matmul"(%arg0, %arg1, %arg2)
// CHECK-NEXT: ^bb0(%[[SUM:[^:]*]]: f32, %[[SCALE:[^:]*]]: f32):
// CHECK-NEXT: "fp8.scale"(%[[SUM]], %[[SCALE]])
// CHECK: input_maps = [affine_map<(d0, d1, d2) -> (d0)>]
func.func @row_scale_moves_across_the_sum(%a: tensor<4x8xf8E4M3FN>, %b: tensor<2x8xf8E5M2>, %scale: tensor<4xf32>) -> tensor<4x2xf32> {
  %empty = tensor.empty() : tensor<4x8xf32>
  %scales = linalg.broadcast ins(%scale : tensor<4xf32>) outs(%empty : tensor<4x8xf32>) dimensions = [1]
  %wide = arith.extf %a : tensor<4x8xf8E4M3FN> to tensor<4x8xf32>
  %lhs = arith.mulf %wide, %scales : tensor<4x8xf32>
  %zeros = arith.constant dense<0.0> : tensor<4x2xf32>
  %d = linalg.matmul indexing_maps = [#mk, #nk, #mn] ins(%lhs, %b : tensor<4x8xf32>, tensor<2x8xf8E5M2>) outs(%zeros : tensor<4x2xf32>) -> tensor<4x2xf32>
  return %d : tensor<4x2xf32>
}

// CHECK-LABEL: @block_scale_stays_with_its_operand(
// CHECK-NEXT: "fp8.scaled_matmul"(%arg0, %arg1, %arg2)
// CHECK: rhs = {format = f8E5M2, {{.*}} scale = affine_map<(d0, d1, d2) -> (d1 floordiv 128, d2 floordiv 64)>}
func.func @block_scale_stays_with_its_operand(%a: tensor<4x200xf8E4M3FN>, %b: tensor<300x200xf8E5M2>, %scale: tensor<3x4xf32>) -> tensor<4x300xf32> {
  %zeros = arith.constant dense<0.0> : tensor<4x300xf32>
  %d = linalg.generic {indexing_maps = [#mk, #nk, affine_map<(m, n, k) -> (n floordiv 128, k floordiv 64)>, #mn],
                       iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%a, %b, %scale : tensor<4x200xf8E4M3FN>, tensor<300x200xf8E5M2>, tensor<3x4xf32>) outs(%zeros : tensor<4x300xf32>) {
  ^bb0(%x: f8E4M3FN, %y: f8E5M2, %s: f32, %sum: f32):
    %0 = arith.extf %x : f8E4M3FN to f32
    %1 = arith.extf %y : f8E5M2 to f32
    %2 = arith.mulf %0, %1 : f32
    %3 = math.fma %2, %s, %sum : f32
    linalg.yield %3 : f32
  } -> tensor<4x300xf32>
  return %d : tensor<4x300xf32>
}

// CHECK-LABEL: @batch(
// CHECK: "fp8.scaled_matmul"(%arg0, %arg1, %arg2)
// CHECK: lhs = {format = f8E4M3FN, map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d3)>}
// CHECK-SAME: rhs = {format = f8E5M2, map = affine_map<(d0, d1, d2, d3) -> (d0, d3, d2)>}
func.func @batch(%a: tensor<3x4x8xf8E4M3FN>, %b: tensor<3x8x2xf8E5M2>, %c: tensor<3x4x2xf32>) -> tensor<3x4x2xf32> {
  %d = linalg.batch_matmul ins(%a, %b : tensor<3x4x8xf8E4M3FN>, tensor<3x8x2xf8E5M2>) outs(%c : tensor<3x4x2xf32>) -> tensor<3x4x2xf32>
  return %d : tensor<3x4x2xf32>
}

// CHECK-LABEL: @f32(
// CHECK: fp8.left_to_iree = "its operands are not quantised"}
func.func @f32(%a: tensor<4x8xf32>, %b: tensor<8x2xf32>, %c: tensor<4x2xf32>) -> tensor<4x2xf32> {
  %d = linalg.matmul ins(%a, %b : tensor<4x8xf32>, tensor<8x2xf32>) outs(%c : tensor<4x2xf32>) -> tensor<4x2xf32>
  return %d : tensor<4x2xf32>
}

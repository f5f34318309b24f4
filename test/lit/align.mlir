// RUN: fp8-opt %s --normalise --raise --align | filecheck %s

!b = tensor<32x3xf8E5M2>
!c = tensor<4x3xf32>

// CHECK-LABEL: @unaligned(
// CHECK: %[[SLICE:.*]] = tensor.extract_slice
// CHECK: util.optimization_barrier %[[SLICE]]
// CHECK: %[[SUMS:.*]] = "fp8.scaled_matmul"
// CHECK: util.optimization_barrier %[[SUMS]]
// CHECK: tensor.concat
func.func @unaligned(%a: tensor<4x32xf8E4M3FN>, %b: !b, %whole: tensor<5x3xf32>) -> tensor<9x3xf32> {
  %c = tensor.extract_slice %whole[1, 0] [4, 3] [1, 1] : tensor<5x3xf32> to !c
  %d = linalg.matmul ins(%a, %b : tensor<4x32xf8E4M3FN>, !b) outs(%c : !c) -> !c
  %e = tensor.concat dim(0) %whole, %d : (tensor<5x3xf32>, !c) -> tensor<9x3xf32>
  return %e : tensor<9x3xf32>
}

// CHECK-LABEL: @aligned(
// CHECK-NOT: util.optimization_barrier
func.func @aligned(%whole: tensor<9x32xf8E4M3FN>, %row: index, %b: !b, %c: !c) -> tensor<8x3xf32> {
  %a = tensor.extract_slice %whole[%row, 0] [4, 32] [1, 1] : tensor<9x32xf8E4M3FN> to tensor<4x32xf8E4M3FN>
  %d = linalg.matmul ins(%a, %b : tensor<4x32xf8E4M3FN>, !b) outs(%c : !c) -> !c
  %e = tensor.concat dim(0) %c, %d : (!c, !c) -> tensor<8x3xf32>
  return %e : tensor<8x3xf32>
}

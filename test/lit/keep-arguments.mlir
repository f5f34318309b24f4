// RUN: fp8-opt %s --target cpu --keep-arguments | filecheck %s

// CHECK-LABEL: @update(
// CHECK-SAME: %[[CACHE:[a-z0-9]+]]: tensor<8xf32>, %[[ROW:[a-z0-9]+]]: tensor<2xf32>
// CHECK: tensor.insert_slice
// CHECK-NEXT: util.optimization_barrier %[[CACHE]] :
// CHECK-NEXT: util.optimization_barrier %[[ROW]] :
// CHECK-NEXT: return
func.func @update(%cache: tensor<8xf32>, %row: tensor<2xf32>, %at: index) -> tensor<8xf32> {
  %new = tensor.insert_slice %row into %cache[%at] [2] [1] : tensor<2xf32> into tensor<8xf32>
  return %new : tensor<8xf32>
}

// CHECK-LABEL: @only_measured(
// CHECK-NOT: util.optimization_barrier
func.func @only_measured(%x: tensor<?xf32>) -> index {
  %c0 = arith.constant 0 : index
  %size = tensor.dim %x, %c0 : tensor<?xf32>
  return %size : index
}

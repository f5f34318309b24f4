// RUN: fp8-opt %s --check-values | filecheck %s

#rows = affine_map<(i, j) -> (i)>
#whole = affine_map<(i, j) -> (i, j)>

// The verdict has an element for each index, and not for each element that is read.
// CHECK-LABEL: @embedding(
// CHECK: linalg.generic {{.*}} ins(%arg1 : tensor<5xi32>) outs(%{{.+}} : tensor<5xi32>)
// CHECK: %[[VERDICT:.+]] = linalg.generic {{.*}}["reduction"]
// CHECK: %[[RAISED:.+]] = arith.maxsi
// CHECK: %[[ROW:.+]] = arith.minui %[[RAISED]], %c99
// CHECK: tensor.extract %arg0[%[[ROW]],
// CHECK: tensor.extract %[[VERDICT]][]
// CHECK: cf.assert {{.*}}check-values.mlir:{{.*}}: an index is out of range
// CHECK-NEXT: return
func.func @embedding(%table: tensor<100x64xf32>, %ids: tensor<5xi32>) -> tensor<5x64xf32> {
  %empty = tensor.empty() : tensor<5x64xf32>
  %rows = linalg.generic {indexing_maps = [#rows, #whole], iterator_types = ["parallel", "parallel"]}
      ins(%ids : tensor<5xi32>) outs(%empty : tensor<5x64xf32>) {
  ^bb0(%id: i32, %out: f32):
    %row = arith.index_cast %id : i32 to index
    %column = linalg.index 1 : index
    %x = tensor.extract %table[%row, %column] : tensor<100x64xf32>
    linalg.yield %x : f32
  } -> tensor<5x64xf32>
  return %rows : tensor<5x64xf32>
}

// CHECK-LABEL: @nibble_is_in_range(
// CHECK-NOT: cf.assert
// CHECK: return
func.func @nibble_is_in_range(%table: tensor<16xf32>, %byte: i8) -> f32 {
  %four = arith.constant 4 : i8
  %code = arith.shrui %byte, %four : i8
  %index = arith.index_cast %code : i8 to index
  %x = tensor.extract %table[%index] : tensor<16xf32>
  return %x : f32
}

// CHECK-LABEL: @division(
// CHECK: cf.assert {{.*}}an integer is divided by zero
// CHECK: %[[SAFE:.+]] = arith.select %{{.+}}, %c1_i32, %arg1
// CHECK: arith.divsi %arg0, %[[SAFE]]
func.func @division(%a: i32, %b: i32) -> i32 {
  %c = arith.divsi %a, %b : i32
  return %c : i32
}

// RUN: fp8-opt %s --normalise --raise --check-sizes | filecheck %s

// CHECK-LABEL: @matmul(
// CHECK: cf.assert {{.*}}M must be less than 2^31
// CHECK: cf.assert {{.*}}tensor<?x2xf8E5M2> along K does not match
// CHECK: cf.assert {{.*}}tensor<?x2xf32> along M does not match
// CHECK: "fp8.scaled_matmul"
func.func @matmul(%a: tensor<?x8xf8E4M3FN>, %b: tensor<?x2xf8E5M2>, %c: tensor<?x2xf32>) -> tensor<?x2xf32> {
  %d = linalg.matmul ins(%a, %b : tensor<?x8xf8E4M3FN>, tensor<?x2xf8E5M2>) outs(%c : tensor<?x2xf32>) -> tensor<?x2xf32>
  return %d : tensor<?x2xf32>
}

// CHECK-LABEL: @left_to_iree(
// CHECK: cf.assert {{.*}}size 0 of tensor<?xf32> does not match
// CHECK: linalg.generic
func.func @left_to_iree(%a: tensor<?xf32>, %b: tensor<?xf32>) -> tensor<?xf32> {
  %c = arith.addf %a, %b : tensor<?xf32>
  return %c : tensor<?xf32>
}

// CHECK-LABEL: @static(
// CHECK-NOT: cf.assert
func.func @static(%a: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<4xf32> {
  %c = arith.addf %a, %b : tensor<4xf32>
  return %c : tensor<4xf32>
}

// CHECK-LABEL: @by_blocks(
// CHECK: cf.assert {{.*}}size 0 of tensor<?xf32> is too small for its blocks
func.func @by_blocks(%scales: tensor<?xf32>, %x: tensor<300xf32>) -> tensor<300xf32> {
  %y = linalg.generic {iterator_types = ["parallel"],
      indexing_maps = [affine_map<(i) -> (i floordiv 128)>, affine_map<(i) -> (i)>]}
      ins(%scales : tensor<?xf32>) outs(%x : tensor<300xf32>) {
  ^bb0(%scale: f32, %value: f32):
    %scaled = arith.mulf %value, %scale : f32
    linalg.yield %scaled : f32
  } -> tensor<300xf32>
  return %y : tensor<300xf32>
}

// RUN: fp8-opt %s --expand-blocks | filecheck %s

// CHECK-LABEL: @blocks_of_16(
// CHECK: linalg.generic {{.*}} outs({{.*}} : tensor<4x40xf32>)
// CHECK: tensor.extract %arg1
// CHECK: util.optimization_barrier
// CHECK-NOT: floordiv
// CHECK: ins(%arg0, {{.*}} : tensor<4x40xf32>, tensor<4x40xf32>)
func.func @blocks_of_16(%x: tensor<4x40xf32>, %scale: tensor<4x3xf32>, %zeros: tensor<4xf32>) -> tensor<4xf32> {
  %sums = linalg.generic {
      indexing_maps = [affine_map<(m, k) -> (m, k)>, affine_map<(m, k) -> (m, k floordiv 16)>, affine_map<(m, k) -> (m)>],
      iterator_types = ["parallel", "reduction"]}
      ins(%x, %scale : tensor<4x40xf32>, tensor<4x3xf32>) outs(%zeros : tensor<4xf32>) {
  ^bb0(%element: f32, %s: f32, %sum: f32):
    %next = math.fma %element, %s, %sum : f32
    linalg.yield %next : f32
  } -> tensor<4xf32>
  return %sums : tensor<4xf32>
}

// Without clusters, split-K is two dispatches, and the first one's result is the workspace.
// RUN: fp8-opt %s --target gfx942 --select --config tile_m=16,tile_n=32,tile_k=128,stages=2,split_k=4 --tile | filecheck %s

#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>

// Two tiles of 16 x 32 sums, four times over.
// CHECK-LABEL: func.func @long_k
// CHECK: %[[SUMS:.*]] = flow.dispatch {{.*}}(%arg0, %arg1) : {{.*}} -> tensor<4096xi32>
// CHECK: flow.dispatch {{.*}}(%arg0, %arg1, %[[SUMS]]) : {{.*}} -> tensor<8x64xf32>
func.func @long_k(%a: tensor<8x2048xf8E4M3FNUZ>, %b: tensor<64x2048xf8E5M2FNUZ>) -> tensor<8x64xf32> {
  %c = "fp8.scaled_matmul"(%a, %b) ({
  ^bb0(%sum: f32):
    "fp8.yield"(%sum) : (f32) -> ()
  }, {}) {lhs = {format = f8E4M3FNUZ, map = #mk}, rhs = {format = f8E5M2FNUZ, map = #nk}, result_maps = [#mn]}
    : (tensor<8x2048xf8E4M3FNUZ>, tensor<64x2048xf8E5M2FNUZ>) -> tensor<8x64xf32>
  return %c : tensor<8x64xf32>
}

// RUN: not fp8-opt %s --tile 2>&1 | filecheck %s
// RUN: not fp8-opt %s --target cpu --tile 2>&1 | filecheck %s --check-prefix CPU

// CPU: error: --tile is a pass for GPU targets
// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: each of fp8.kernels needs a 'config'
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn], fp8.kernels = [{}]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

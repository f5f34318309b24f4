// A matmul of exactly the shape of gfx942's v_mfma_f32_16x16x32_fp8_fp8, which it becomes.
// docs/targets.md follows it through the stages.
#lhs = affine_map<(m, n, k) -> (m, k)>
#rhs = affine_map<(m, n, k) -> (n, k)>
#out = affine_map<(m, n, k) -> (m, n)>

func.func @main(%a: tensor<16x32xf8E4M3FNUZ>, %b: tensor<16x32xf8E4M3FNUZ>) -> tensor<16x16xf32> {
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<16x16xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<16x16xf32>) -> tensor<16x16xf32>
  %sums = linalg.matmul indexing_maps = [#lhs, #rhs, #out]
      ins(%a, %b : tensor<16x32xf8E4M3FNUZ>, tensor<16x32xf8E4M3FNUZ>)
      outs(%zeros : tensor<16x16xf32>) -> tensor<16x16xf32>
  return %sums : tensor<16x16xf32>
}

// A batch of matmuls, each with a scale of its own, in one kernel.
#a = affine_map<(b, m, n, k) -> (b, m, k)>
#b = affine_map<(b, m, n, k) -> (b, n, k)>
#c = affine_map<(b, m, n, k) -> (b, m, n)>
#all = affine_map<(b, m, n) -> (b, m, n)>
#each = affine_map<(b, m, n) -> (b)>

func.func @main(%a: tensor<4x48x128xf8E4M3FN>, %b: tensor<4x64x128xf8E4M3FN>,
                %scale: tensor<4xf32>) -> tensor<4x48x64xbf16> {
  %zeros = arith.constant dense<0.0> : tensor<4x48x64xf32>
  %sums = linalg.batch_matmul indexing_maps = [#a, #b, #c]
      ins(%a, %b : tensor<4x48x128xf8E4M3FN>, tensor<4x64x128xf8E4M3FN>)
      outs(%zeros : tensor<4x48x64xf32>) -> tensor<4x48x64xf32>
  %empty = tensor.empty() : tensor<4x48x64xbf16>
  %result = linalg.generic {indexing_maps = [#all, #each, #all],
                            iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%sums, %scale : tensor<4x48x64xf32>, tensor<4xf32>) outs(%empty : tensor<4x48x64xbf16>) {
  ^bb0(%sum: f32, %factor: f32, %unused: bf16):
    %scaled = arith.mulf %sum, %factor : f32
    %narrow = arith.truncf %scaled : f32 to bf16
    linalg.yield %narrow : bf16
  } -> tensor<4x48x64xbf16>
  return %result : tensor<4x48x64xbf16>
}

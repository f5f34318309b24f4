// A linear layer for any number of tokens: gelu(x @ w.T * x_scale * w_scale + bias), in one kernel.
#lhs = affine_map<(m, n, k) -> (m, k)>
#rhs = affine_map<(m, n, k) -> (n, k)>
#out = affine_map<(m, n, k) -> (m, n)>
#each = affine_map<(m, n) -> (m, n)>
#row = affine_map<(m, n) -> (m)>
#column = affine_map<(m, n) -> (n)>

func.func @main(%x: tensor<?x512xf8E4M3FN>, %w: tensor<768x512xf8E4M3FN>, %x_scale: tensor<?xf32>,
                %w_scale: tensor<768xf32>, %bias: tensor<768xbf16>) -> tensor<?x768xbf16> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %tokens = tensor.dim %x, %c0 : tensor<?x512xf8E4M3FN>
  %empty = tensor.empty(%tokens) : tensor<?x768xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x768xf32>) -> tensor<?x768xf32>
  %sums = linalg.matmul indexing_maps = [#lhs, #rhs, #out]
      ins(%x, %w : tensor<?x512xf8E4M3FN>, tensor<768x512xf8E4M3FN>)
      outs(%zeros : tensor<?x768xf32>) -> tensor<?x768xf32>

  %linear = linalg.generic {indexing_maps = [#each, #row, #column, #column, #each],
                            iterator_types = ["parallel", "parallel"]}
      ins(%sums, %x_scale, %w_scale, %bias
          : tensor<?x768xf32>, tensor<?xf32>, tensor<768xf32>, tensor<768xbf16>)
      outs(%empty : tensor<?x768xf32>) {
  ^bb0(%sum: f32, %row_scale: f32, %column_scale: f32, %b: bf16, %unused: f32):
    %by_row = arith.mulf %sum, %row_scale : f32
    %scaled = arith.mulf %by_row, %column_scale : f32
    %wide_bias = arith.extf %b : bf16 to f32
    %biased = arith.addf %scaled, %wide_bias : f32
    linalg.yield %biased : f32
  } -> tensor<?x768xf32>

  %storage = tensor.empty(%tokens) : tensor<?x768xbf16>
  %result = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel", "parallel"]}
      ins(%linear : tensor<?x768xf32>) outs(%storage : tensor<?x768xbf16>) {
  ^bb0(%v: f32, %unused: bf16):
    %half = arith.constant 0.5 : f32
    %one = arith.constant 1.0 : f32
    %root_half = arith.constant 0.707106781 : f32
    %argument = arith.mulf %v, %root_half : f32
    %erf = math.erf %argument : f32
    %twice_cdf = arith.addf %erf, %one : f32
    %half_v = arith.mulf %v, %half : f32
    %gelu = arith.mulf %half_v, %twice_cdf : f32
    %narrow = arith.truncf %gelu : f32 to bf16
    linalg.yield %narrow : bf16
  } -> tensor<?x768xbf16>
  return %result : tensor<?x768xbf16>
}

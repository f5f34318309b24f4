// Two layers with per-tensor scales, as two kernels. The first applies ReLU and writes FP8 for the
// second, which adds a residual.
#lhs = affine_map<(m, n, k) -> (m, k)>
#rhs = affine_map<(m, n, k) -> (n, k)>
#out = affine_map<(m, n, k) -> (m, n)>
#each = affine_map<(m, n) -> (m, n)>
#scalar = affine_map<(m, n) -> ()>

func.func @main(%x: tensor<64x256xf8E4M3FN>, %w1: tensor<512x256xf8E4M3FN>, %scale1: tensor<f32>,
                %w2: tensor<256x512xf8E4M3FN>, %scale2: tensor<f32>, %residual: tensor<64x256xf32>)
    -> tensor<64x256xf32> {
  %zeros1 = arith.constant dense<0.0> : tensor<64x512xf32>
  %sums1 = linalg.matmul indexing_maps = [#lhs, #rhs, #out]
      ins(%x, %w1 : tensor<64x256xf8E4M3FN>, tensor<512x256xf8E4M3FN>)
      outs(%zeros1 : tensor<64x512xf32>) -> tensor<64x512xf32>
  %empty1 = tensor.empty() : tensor<64x512xf8E4M3FN>
  %hidden = linalg.generic {indexing_maps = [#each, #scalar, #each], iterator_types = ["parallel", "parallel"]}
      ins(%sums1, %scale1 : tensor<64x512xf32>, tensor<f32>) outs(%empty1 : tensor<64x512xf8E4M3FN>) {
  ^bb0(%sum: f32, %scale: f32, %unused: f8E4M3FN):
    %zero = arith.constant 0.0 : f32
    %largest = arith.constant 448.0 : f32
    %scaled = arith.mulf %sum, %scale : f32
    %relu = arith.maximumf %scaled, %zero : f32
    %saturated = arith.minimumf %relu, %largest : f32
    %narrow = arith.truncf %saturated : f32 to f8E4M3FN
    linalg.yield %narrow : f8E4M3FN
  } -> tensor<64x512xf8E4M3FN>

  %zeros2 = arith.constant dense<0.0> : tensor<64x256xf32>
  %sums2 = linalg.matmul indexing_maps = [#lhs, #rhs, #out]
      ins(%hidden, %w2 : tensor<64x512xf8E4M3FN>, tensor<256x512xf8E4M3FN>)
      outs(%zeros2 : tensor<64x256xf32>) -> tensor<64x256xf32>
  %empty2 = tensor.empty() : tensor<64x256xf32>
  %result = linalg.generic {indexing_maps = [#each, #scalar, #each, #each], iterator_types = ["parallel", "parallel"]}
      ins(%sums2, %scale2, %residual : tensor<64x256xf32>, tensor<f32>, tensor<64x256xf32>)
      outs(%empty2 : tensor<64x256xf32>) {
  ^bb0(%sum: f32, %scale: f32, %skip: f32, %unused: f32):
    %scaled = arith.mulf %sum, %scale : f32
    %total = arith.addf %scaled, %skip : f32
    linalg.yield %total : f32
  } -> tensor<64x256xf32>
  return %result : tensor<64x256xf32>
}

// A layer of four experts. Tokens are sorted by expert, and %offsets has the row at which each
// expert's tokens end. The kernel reads them itself, so they may change from call to call.
func.func @main(%tokens: tensor<96x256xf8E4M3FN>, %weights: tensor<4x128x256xf8E4M3FN>,
                %token_scales: tensor<96x2xf32>, %weight_scales: tensor<4x1x2xf32>,
                %offsets: tensor<4xi32>) -> tensor<96x128xbf16> {
  %result = "fp8.scaled_matmul"(%tokens, %weights, %token_scales, %weight_scales, %offsets) ({
  ^bb0(%sum: f32):
    %narrow = arith.truncf %sum : f32 to bf16
    "fp8.yield"(%narrow) : (bf16) -> ()
  }, {}) {
    groups = "offsets",
    lhs = {format = f8E4M3FN, map = affine_map<(g, m, n, k) -> (m, k)>,
           scale = affine_map<(g, m, n, k) -> (m, k floordiv 128)>},
    rhs = {format = f8E4M3FN, map = affine_map<(g, m, n, k) -> (g, n, k)>,
           scale = affine_map<(g, m, n, k) -> (g, n floordiv 128, k floordiv 128)>},
    result_maps = [affine_map<(g, m, n, k) -> (m, n)>]
  } : (tensor<96x256xf8E4M3FN>, tensor<4x128x256xf8E4M3FN>, tensor<96x2xf32>, tensor<4x1x2xf32>,
       tensor<4xi32>) -> tensor<96x128xbf16>
  return %result : tensor<96x128xbf16>
}

// relu(a @ b.T * a_scale * b_scale), where b is 128x512 with two non-zeros in each four.
// `fp8_iree.compress_2to4(b)` gives its values and metadata.
func.func @main(%a: tensor<64x512xf8E4M3FN>, %values: tensor<128x256xf8E4M3FN>,
                %metadata: tensor<128x64xi8>, %a_scale: tensor<64xf32>, %b_scale: tensor<128xf32>)
    -> tensor<64x128xbf16> {
  %result = "fp8.scaled_matmul"(%a, %values, %a_scale, %b_scale, %metadata) ({
  ^bb0(%sum: f32):
    %zero = arith.constant 0.0 : f32
    %active = arith.maximumf %sum, %zero : f32
    %narrow = arith.truncf %active : f32 to bf16
    "fp8.yield"(%narrow) : (bf16) -> ()
  }, {}) {
    lhs = {format = f8E4M3FN, map = affine_map<(m, n, k) -> (m, k)>,
           scale = affine_map<(m, n, k) -> (m)>},
    rhs = {format = f8E4M3FN, map = affine_map<(m, n, k) -> (n, k floordiv 2)>,
           metadata = affine_map<(m, n, k) -> (n, k floordiv 8)>,
           scale = affine_map<(m, n, k) -> (n)>},
    result_maps = [affine_map<(m, n, k) -> (m, n)>]
  } : (tensor<64x512xf8E4M3FN>, tensor<128x256xf8E4M3FN>, tensor<64xf32>, tensor<128xf32>,
       tensor<128x64xi8>) -> tensor<64x128xbf16>
  return %result : tensor<64x128xbf16>
}

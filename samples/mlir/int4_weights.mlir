// x @ w.T, for unsigned four-bit weights with a scale and a zero point for every 128 of K.
func.func @main(%x: tensor<16x512xf16>, %w_bytes: tensor<128x256xi8>, %scale: tensor<128x4xf16>,
                %zero_bytes: tensor<128x2xi8>) -> tensor<16x128xf32> {
  %codes = iree_tensor_ext.bitcast %w_bytes : tensor<128x256xi8> -> tensor<128x512xi4>
  %zero = iree_tensor_ext.bitcast %zero_bytes : tensor<128x2xi8> -> tensor<128x4xi4>
  %empty = tensor.empty() : tensor<128x512xf16>
  %w = linalg.generic {
      indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n, k floordiv 128)>,
                       affine_map<(n, k) -> (n, k floordiv 128)>, affine_map<(n, k) -> (n, k)>],
      iterator_types = ["parallel", "parallel"]}
      ins(%codes, %zero, %scale : tensor<128x512xi4>, tensor<128x4xi4>, tensor<128x4xf16>)
      outs(%empty : tensor<128x512xf16>) {
  ^bb0(%code: i4, %z: i4, %s: f16, %unused: f16):
    %value = arith.uitofp %code : i4 to f16
    %offset = arith.uitofp %z : i4 to f16
    %centred = arith.subf %value, %offset : f16
    %scaled = arith.mulf %centred, %s : f16
    linalg.yield %scaled : f16
  } -> tensor<128x512xf16>
  %zeros = arith.constant dense<0.0> : tensor<16x128xf32>
  %result = linalg.matmul
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                       affine_map<(m, n, k) -> (m, n)>]
      ins(%x, %w : tensor<16x512xf16>, tensor<128x512xf16>)
      outs(%zeros : tensor<16x128xf32>) -> tensor<16x128xf32>
  return %result : tensor<16x128xf32>
}

// a @ b.T, of MXFP6 with one code a byte by MXFP4 with two.
func.func @main(%a_bytes: tensor<64x256xi8>, %a_scale: tensor<64x8xf8E8M0FNU>,
                %b_bytes: tensor<128x128xi8>, %b_scale: tensor<128x8xf8E8M0FNU>) -> tensor<64x128xf32> {
  %b = iree_tensor_ext.bitcast %b_bytes : tensor<128x128xi8> -> tensor<128x256xf4E2M1FN>
  %zeros = arith.constant dense<0.0> : tensor<64x128xf32>
  %result = linalg.generic {
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (m, k floordiv 32)>,
                       affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (n, k floordiv 32)>,
                       affine_map<(m, n, k) -> (m, n)>],
      iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%a_bytes, %a_scale, %b, %b_scale
          : tensor<64x256xi8>, tensor<64x8xf8E8M0FNU>,
            tensor<128x256xf4E2M1FN>, tensor<128x8xf8E8M0FNU>)
      outs(%zeros : tensor<64x128xf32>) {
  ^bb0(%byte: i8, %s: f8E8M0FNU, %y: f4E2M1FN, %t: f8E8M0FNU, %sum: f32):
    %code = arith.trunci %byte : i8 to i6
    %x = arith.bitcast %code : i6 to f6E3M2FN
    %left = arith.scaling_extf %x, %s : f6E3M2FN, f8E8M0FNU to f32
    %right = arith.scaling_extf %y, %t : f4E2M1FN, f8E8M0FNU to f32
    %product = arith.mulf %left, %right : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<64x128xf32>
  return %result : tensor<64x128xf32>
}

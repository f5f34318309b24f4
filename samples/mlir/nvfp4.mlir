// a @ b.T in NVFP4: two codes to a byte, an E4M3 scale for every 16 of K, and one f32 for all.
func.func @main(%a_bytes: tensor<64x128xi8>, %a_scale: tensor<64x16xf8E4M3FN>,
                %b_bytes: tensor<128x128xi8>, %b_scale: tensor<128x16xf8E4M3FN>,
                %scale: tensor<f32>) -> tensor<64x128xf32> {
  %a = iree_tensor_ext.bitcast %a_bytes : tensor<64x128xi8> -> tensor<64x256xf4E2M1FN>
  %b = iree_tensor_ext.bitcast %b_bytes : tensor<128x128xi8> -> tensor<128x256xf4E2M1FN>
  %zeros = arith.constant dense<0.0> : tensor<64x128xf32>
  %result = linalg.generic {
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (m, k floordiv 16)>,
                       affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (n, k floordiv 16)>,
                       affine_map<(m, n, k) -> ()>, affine_map<(m, n, k) -> (m, n)>],
      iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%a, %a_scale, %b, %b_scale, %scale
          : tensor<64x256xf4E2M1FN>, tensor<64x16xf8E4M3FN>,
            tensor<128x256xf4E2M1FN>, tensor<128x16xf8E4M3FN>, tensor<f32>)
      outs(%zeros : tensor<64x128xf32>) {
  ^bb0(%x: f4E2M1FN, %s: f8E4M3FN, %y: f4E2M1FN, %t: f8E4M3FN, %overall: f32, %sum: f32):
    %left = arith.scaling_extf %x, %s : f4E2M1FN, f8E4M3FN to f32
    %right = arith.scaling_extf %y, %t : f4E2M1FN, f8E4M3FN to f32
    %product = arith.mulf %left, %right : f32
    %scaled = arith.mulf %product, %overall : f32
    %next = arith.addf %sum, %scaled : f32
    linalg.yield %next : f32
  } -> tensor<64x128xf32>
  return %result : tensor<64x128xf32>
}

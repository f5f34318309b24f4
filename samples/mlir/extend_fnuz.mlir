// 32 bytes read as FP8 and extended to f32. Casts are exact anywhere in a program, on every target.
#same = affine_map<(i) -> (i)>

func.func @main(%bytes: tensor<32xi8>) -> tensor<32xf32> {
  %narrow = tensor.bitcast %bytes : tensor<32xi8> to tensor<32xf8E4M3FNUZ>
  %empty = tensor.empty() : tensor<32xf32>
  %wide = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel"]}
      ins(%narrow : tensor<32xf8E4M3FNUZ>) outs(%empty : tensor<32xf32>) {
  ^bb0(%x: f8E4M3FNUZ, %unused: f32):
    %y = arith.extf %x : f8E4M3FNUZ to f32
    linalg.yield %y : f32
  } -> tensor<32xf32>
  return %wide : tensor<32xf32>
}

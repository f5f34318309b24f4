// c + a @ b, where the bytes of a and b are FP8 in the format that AMD's MI300 multiplies.
func.func @main(%a: tensor<32x32xi8>, %b: tensor<32x32xi8>, %c: tensor<32x32xf32>) -> tensor<32x32xf32> {
  %lhs = tensor.bitcast %a : tensor<32x32xi8> to tensor<32x32xf8E4M3FNUZ>
  %rhs = tensor.bitcast %b : tensor<32x32xi8> to tensor<32x32xf8E4M3FNUZ>
  %sum = linalg.matmul ins(%lhs, %rhs : tensor<32x32xf8E4M3FNUZ>, tensor<32x32xf8E4M3FNUZ>)
                       outs(%c : tensor<32x32xf32>) -> tensor<32x32xf32>
  return %sum : tensor<32x32xf32>
}

// SiLU(x W1) * (x W3), with a scale for each row of x and of the weights. Both matmuls are one kernel.
#lhs = affine_map<(m, n, k) -> (m, k)>
#rhs = affine_map<(m, n, k) -> (n, k)>
#out = affine_map<(m, n, k) -> (m, n)>
#each = affine_map<(m, n) -> (m, n)>
#row = affine_map<(m, n) -> (m)>
#column = affine_map<(m, n) -> (n)>

!input = tensor<64x256xf8E4M3FN>
!weight = tensor<192x256xf8E4M3FN>
!sums = tensor<64x192xf32>

func.func @main(%x: !input, %x_scale: tensor<64xf32>, %w1: !weight, %w1_scale: tensor<192xf32>,
                %w3: !weight, %w3_scale: tensor<192xf32>) -> tensor<64x192xbf16> {
  %zeros = arith.constant dense<0.0> : !sums
  %gates = linalg.matmul indexing_maps = [#lhs, #rhs, #out]
      ins(%x, %w1 : !input, !weight) outs(%zeros : !sums) -> !sums
  %ups = linalg.matmul indexing_maps = [#lhs, #rhs, #out]
      ins(%x, %w3 : !input, !weight) outs(%zeros : !sums) -> !sums
  %empty = tensor.empty() : tensor<64x192xbf16>
  %result = linalg.generic {indexing_maps = [#each, #each, #row, #column, #column, #each], iterator_types = ["parallel", "parallel"]}
      ins(%gates, %ups, %x_scale, %w1_scale, %w3_scale : !sums, !sums, tensor<64xf32>, tensor<192xf32>, tensor<192xf32>)
      outs(%empty : tensor<64x192xbf16>) {
  ^bb0(%gate_sum: f32, %up_sum: f32, %s: f32, %s1: f32, %s3: f32, %unused: bf16):
    %one = arith.constant 1.0 : f32
    %gate_scale = arith.mulf %s, %s1 : f32
    %gate = arith.mulf %gate_sum, %gate_scale : f32
    %up_scale = arith.mulf %s, %s3 : f32
    %up = arith.mulf %up_sum, %up_scale : f32
    %negated = arith.negf %gate : f32
    %exp = math.exp %negated : f32
    %denominator = arith.addf %exp, %one : f32
    %silu = arith.divf %gate, %denominator : f32
    %product = arith.mulf %silu, %up : f32
    %narrow = arith.truncf %product : f32 to bf16
    linalg.yield %narrow : bf16
  } -> tensor<64x192xbf16>
  return %result : tensor<64x192xbf16>
}

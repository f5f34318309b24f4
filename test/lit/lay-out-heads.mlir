// RUN: fp8-opt %s --normalise --raise-attention --lay-out-heads | filecheck %s
// RUN: fp8-opt %s --normalise --raise-attention --lay-out-heads --saturate --tile --vectorize | filecheck %s --check-prefix=TILE

#q = affine_map<(m, d, n, e) -> (m, d)>
#k = affine_map<(m, d, n, e) -> (n, d)>
#v = affine_map<(m, d, n, e) -> (n, e)>
#transposed = affine_map<(m, d, n, e) -> (e, n)>
#scale = affine_map<(m, d, n, e) -> ()>
#out = affine_map<(m, d, n, e) -> (m, e)>
!codes = tensor<300x64xf8E4M3FN>
!narrow = tensor<300x48xf8E4M3FN>
!by_feature = tensor<64x300xf8E4M3FN>
!result = tensor<300x64xf32>

// Both matmuls of the kernel are contractions, with the exponentials between them.
// TILE: vector.contract
// TILE: math.exp2
// TILE: vector.contract
// TILE-LABEL: func.func @as_stored(
// TILE-NEXT: flow.dispatch @fp8_attention{{.*}}(%arg0, %arg1, %arg2)

// CHECK-LABEL: @as_stored(
// CHECK-NEXT: "fp8.attention"(%arg0, %arg1, %arg2)
func.func @as_stored(%q: !codes, %k: !codes, %v: !codes) -> !result {
  %scale = arith.constant 0.125 : f32
  %empty = tensor.empty() : !result
  %y = iree_linalg_ext.attention <indexing_maps = [#q, #k, #v, #scale, #out]>
      ins(%q, %k, %v, %scale : !codes, !codes, !codes, f32) outs(%empty : !result) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !result
  return %y : !result
}

// CHECK-LABEL: @padded_and_transposed(
// CHECK: "fp8.attention"
// CHECK: : (tensor<300x64xf8E4M3FN>, tensor<300x64xf8E4M3FN>, tensor<300x64xf8E4M3FN>) ->
func.func @padded_and_transposed(%q: !narrow, %k: !narrow, %v: !by_feature) -> !result {
  %scale = arith.constant 0.125 : f32
  %empty = tensor.empty() : !result
  %y = iree_linalg_ext.attention <indexing_maps = [#q, #k, #transposed, #scale, #out]>
      ins(%q, %k, %v, %scale : !narrow, !narrow, !by_feature, f32) outs(%empty : !result) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !result
  return %y : !result
}

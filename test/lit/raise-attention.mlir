// RUN: fp8-opt %s --normalise --raise-attention | filecheck %s
// RUN: fp8-opt %s --target cpu --normalise --raise-attention --lower-to-linalg | filecheck %s --check-prefix=CPU

#q = affine_map<(m, d, n, e) -> (m, d)>
#k = affine_map<(m, d, n, e) -> (n, d)>
#v = affine_map<(m, d, n, e) -> (n, e)>
#scale = affine_map<(m, d, n, e) -> ()>
#out = affine_map<(m, d, n, e) -> (m, e)>
#same = affine_map<(m, n) -> (m, n)>
!codes = tensor<128x64xf8E4M3FN>
!wide = tensor<128x64xf32>
!scores = tensor<128x128xf32>

// CPU-NOT: fp8.attention
// CPU: math.exp
// CPU-NOT: fp8.attention

// CHECK-LABEL: @irees_op(
// CHECK: "fp8.attention"(%arg0, %arg1, %arg2)
// CHECK-NEXT: ^bb0(%[[PRODUCT:.*]]: f32, %[[AVERAGE:.*]]: f32):
// CHECK: %[[SCORE:.*]] = arith.mulf %[[PRODUCT]],
// CHECK: "fp8.yield"(%{{.*}}, %{{.*}}, %[[SCORE]], %{{.*}}, %[[AVERAGE]])
func.func @irees_op(%q: !codes, %k: !codes, %v: !codes) -> !wide {
  %scale = arith.constant 0.125 : f32
  %empty = tensor.empty() : !wide
  %y = iree_linalg_ext.attention <indexing_maps = [#q, #k, #v, #scale, #out]>
      ins(%q, %k, %v, %scale : !codes, !codes, !codes, f32) outs(%empty : !wide) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !wide
  return %y : !wide
}

// The causal mask becomes the end of a query's keys, so the score has no select left.
// CHECK-LABEL: @written_out(
// CHECK-NOT: linalg.
// CHECK: "fp8.attention"(%arg0, %arg1, %arg2)
// CHECK-NEXT: ^bb0(%[[PRODUCT:.*]]: f32, %{{.*}}: f32):
// CHECK: "fp8.index"() {axis = "m"}
// CHECK: %[[END:.*]] = arith.minsi
// CHECK: "fp8.yield"(%{{.*}}, %[[END]], %[[PRODUCT]],
// CHECK-NOT: linalg.
// CHECK: return
func.func @written_out(%q: !codes, %k: !codes, %v: !codes) -> !wide {
  %masked = arith.constant 0xFF800000 : f32
  %no_scores = arith.constant dense<0.0> : !scores
  %no_sums = arith.constant dense<0.0> : !wide
  %products = linalg.matmul indexing_maps = [
      affine_map<(m, n, d) -> (m, d)>, affine_map<(m, n, d) -> (n, d)>, affine_map<(m, n, d) -> (m, n)>]
      ins(%q, %k : !codes, !codes) outs(%no_scores : !scores) -> !scores
  %scores = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
      ins(%products : !scores) outs(%no_scores : !scores) {
  ^bb0(%product: f32, %_: f32):
    %m = linalg.index 0 : index
    %n = linalg.index 1 : index
    %sees = arith.cmpi sle, %n, %m : index
    %score = arith.select %sees, %product, %masked : f32
    linalg.yield %score : f32
  } -> !scores
  %weights = linalg.softmax dimension(1) ins(%scores : !scores) outs(%no_scores : !scores) -> !scores
  %values = arith.extf %v : !codes to !wide
  %y = linalg.matmul ins(%weights, %values : !scores, !wide) outs(%no_sums : !wide) -> !wide
  return %y : !wide
}

// CHECK-LABEL: @not_fp8(
// CHECK-NOT: fp8.attention
// CHECK: iree_linalg_ext.attention
func.func @not_fp8(%q: !wide, %k: !wide, %v: !wide) -> !wide {
  %scale = arith.constant 0.125 : f32
  %empty = tensor.empty() : !wide
  %y = iree_linalg_ext.attention <indexing_maps = [#q, #k, #v, #scale, #out]>
      ins(%q, %k, %v, %scale : !wide, !wide, !wide, f32) outs(%empty : !wide) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !wide
  return %y : !wide
}

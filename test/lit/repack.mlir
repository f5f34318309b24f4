// RUN: fp8-opt %s --target sm_90a --normalise --raise --repack | filecheck %s

!c = tensor<4x2xf32>
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>

// CHECK-LABEL: @as_it_is(
// CHECK-NEXT: "fp8.scaled_matmul"(%arg0, %arg1, %arg2)
// CHECK-NOT: notes
func.func @as_it_is(%a: tensor<4x32xf8E4M3FN>, %b: tensor<2x32xf8E5M2>, %c: !c) -> !c {
  %d = linalg.matmul indexing_maps = [#mk, #nk, #mn] ins(%a, %b : tensor<4x32xf8E4M3FN>, tensor<2x32xf8E5M2>) outs(%c : !c) -> !c
  return %d : !c
}

// CHECK-LABEL: @n_major(
// CHECK: notes = ["rhs is not K-major{{.*}}rhs = {format = f8E5M2, map = affine_map<(d0, d1, d2) -> (d1, d2)>}
func.func @n_major(%a: tensor<4x32xf8E4M3FN>, %b: tensor<32x2xf8E5M2>, %c: !c) -> !c {
  %d = linalg.matmul ins(%a, %b : tensor<4x32xf8E4M3FN>, tensor<32x2xf8E5M2>) outs(%c : !c) -> !c
  return %d : !c
}

// CHECK-LABEL: @foreign_type(
// CHECK: lhs = {format = f16{{.*}}notes = ["sm_90a has no f8E4M3FNUZ x f8E5M2
func.func @foreign_type(%a: tensor<4x32xf8E4M3FNUZ>, %b: tensor<2x32xf8E5M2>, %c: !c) -> !c {
  %d = linalg.matmul indexing_maps = [#mk, #nk, #mn] ins(%a, %b : tensor<4x32xf8E4M3FNUZ>, tensor<2x32xf8E5M2>) outs(%c : !c) -> !c
  return %d : !c
}

// CHECK-LABEL: @odd_k(
// CHECK: notes = ["K is not a multiple of 16{{.*}} : (tensor<4x112xf8E4M3FN>, tensor<2x112xf8E5M2>,
func.func @odd_k(%a: tensor<4x100xf8E4M3FN>, %b: tensor<2x100xf8E5M2>, %c: !c) -> !c {
  %d = linalg.matmul indexing_maps = [#mk, #nk, #mn] ins(%a, %b : tensor<4x100xf8E4M3FN>, tensor<2x100xf8E5M2>) outs(%c : !c) -> !c
  return %d : !c
}

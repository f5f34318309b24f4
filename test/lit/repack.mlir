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

// A kernel transposes, widens and realigns these for itself.
// CHECK-LABEL: @n_major_foreign_and_odd(
// CHECK-NEXT: "fp8.scaled_matmul"(%arg0, %arg1, %arg2)
// CHECK-NOT: notes
func.func @n_major_foreign_and_odd(%a: tensor<4x33xf8E4M3FNUZ>, %b: tensor<33x2xf8E5M2>, %c: !c) -> !c {
  %d = linalg.matmul ins(%a, %b : tensor<4x33xf8E4M3FNUZ>, tensor<33x2xf8E5M2>) outs(%c : !c) -> !c
  return %d : !c
}

util.global private @weights = dense<1.0> : tensor<32x2xf8E5M2>

// CHECK-LABEL: @constant(
// CHECK: linalg.generic
// CHECK: "fp8.scaled_matmul"
// CHECK-NOT: notes
// CHECK: rhs = {format = f8E5M2, map = affine_map<(d0, d1, d2) -> (d1, d2)>}
func.func @constant(%a: tensor<4x32xf8E4M3FN>, %c: !c) -> !c {
  %b = util.global.load @weights : tensor<32x2xf8E5M2>
  %d = linalg.matmul ins(%a, %b : tensor<4x32xf8E4M3FN>, tensor<32x2xf8E5M2>) outs(%c : !c) -> !c
  return %d : !c
}

// Every tile would transpose the same rows again.
// CHECK-LABEL: @large(
// CHECK: %[[ROWS:.*]] = "fp8.repack"(%arg1) {map = affine_map<(d0, d1) -> (d1, d0)>} : (tensor<4096x2048xf8E5M2>) -> tensor<2048x4096xf8E5M2>
// CHECK: "fp8.scaled_matmul"(%arg0, %[[ROWS]], %arg2)
// CHECK: notes = ["rhs is transposed first
func.func @large(%a: tensor<8192x4096xf8E4M3FN>, %b: tensor<4096x2048xf8E5M2>, %c: tensor<8192x2048xf32>) -> tensor<8192x2048xf32> {
  %d = linalg.matmul ins(%a, %b : tensor<8192x4096xf8E4M3FN>, tensor<4096x2048xf8E5M2>) outs(%c : tensor<8192x2048xf32>) -> tensor<8192x2048xf32>
  return %d : tensor<8192x2048xf32>
}

// CHECK-LABEL: @large_and_odd(
// CHECK-COUNT-2: "fp8.repack"{{.*}} -> tensor<4096x4112xf8E5M2>
// CHECK: notes = ["lhs is padded to K = 4112 first{{.*}}"rhs is padded
func.func @large_and_odd(%a: tensor<4096x4099xf8E5M2>, %b: tensor<4096x4099xf8E5M2>, %c: tensor<4096x4096xf32>) -> tensor<4096x4096xf32> {
  %d = linalg.matmul indexing_maps = [#mk, #nk, #mn] ins(%a, %b : tensor<4096x4099xf8E5M2>, tensor<4096x4099xf8E5M2>) outs(%c : tensor<4096x4096xf32>) -> tensor<4096x4096xf32>
  return %d : tensor<4096x4096xf32>
}

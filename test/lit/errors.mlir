// RUN: not fp8-opt %s --split-input-file --expand-narrow --normalise --raise --check-sizes --describe --tile --lower-casts 2>&1 | filecheck %s
// RUN: not fp8-opt %s --target sm_1 2>&1 | filecheck %s --check-prefix TARGET
// RUN: not fp8-opt %s --config tile_m=64 2>&1 | filecheck %s --check-prefix CONFIG

// TARGET: error: unknown target 'sm_1'; the supported targets are cpu,
// CONFIG: error: config: tile_n, tile_k, stages must be given

func.func @syntax() {
  // CHECK: errors.mlir:[[# @LINE + 1]]:10: use of undeclared SSA value name
  return %missing : f32
}

// -----

func.func @unknown_op() {
  // CHECK: errors.mlir:[[# @LINE + 1]]:3: unknown operation 'other.op'
  "other.op"() : () -> ()
  return
}

// -----

func.func @stray_index() -> index {
  // CHECK: errors.mlir:[[# @LINE + 1]]:8: fp8.index belongs in the epilogue of fp8.scaled_matmul
  %m = "fp8.index"() {axis = "m"} : () -> index
  return %m : index
}

// -----

// CHECK: errors.mlir:[[# @LINE + 1]]:1: IREE does not compute in f64; use f32
func.func @f64(%x: tensor<4xf64>) -> tensor<4xf64> {
  return %x : tensor<4xf64>
}

// -----

// CHECK: a public function takes ranked tensors, not memref<3xf32>
func.func @buffer(%x: memref<3xf32>) {
  return
}

// -----

// CHECK: no public function in its outermost module
module @first {
  func.func @main() {
    return
  }
}
module @second {
}

// -----

// CHECK: the program has no public function
func.func private @hidden() {
  return
}

// -----

func.func @rounding_mode_of_a_wide_cast(%x: f32) -> bf16 {
  // CHECK: errors.mlir:[[# @LINE + 1]]:8: arith.truncf can only round to nearest, ties to even
  %y = arith.truncf %x upward : f32 to bf16
  return %y : bf16
}

// -----

func.func @rounding_mode(%x: f32) -> f8E5M2 {
  // CHECK: errors.mlir:[[# @LINE + 1]]:8: arith.truncf can only round to nearest, ties to even
  %y = arith.truncf %x toward_zero : f32 to f8E5M2
  return %y : f8E5M2
}

// -----

!a = tensor<2147483648x16xf8E5M2>
!c = tensor<2147483648x16xf32>
func.func @too_many_rows(%a: !a, %b: tensor<16x16xf8E5M2>, %c: !c) -> !c {
  // CHECK: errors.mlir:[[# @LINE + 1]]:8: M must be less than 2^31
  %d = linalg.matmul ins(%a, %b : !a, tensor<16x16xf8E5M2>) outs(%c : !c) -> !c
  return %d : !c
}

// -----

!a = tensor<16x16xf8E5M2>
!c = tensor<16x16xf32>
func.func @not_selected(%a: !a, %b: !a, %c: !c) -> !c {
  // CHECK: errors.mlir:[[# @LINE + 1]]:8: no kernel has been selected for this matmul
  %d = linalg.matmul ins(%a, %b : !a, !a) outs(%c : !c) -> !c
  return %d : !c
}

// -----

func.func @scaling_towards_zero(%x: f32, %scale: f8E8M0FNU) -> f4E2M1FN {
  // CHECK: errors.mlir:[[# @LINE + 1]]:8: arith.scaling_truncf can only round to nearest
  %y = arith.scaling_truncf %x, %scale toward_zero : f32, f8E8M0FNU to f4E2M1FN
  return %y : f4E2M1FN
}

// -----

#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
!t = tensor<4x4xf32>
func.func @too_many_tensors(%a: tensor<4x64xi8>) -> !t {
  // CHECK: errors.mlir:[[# @LINE + 1]]:11: a kernel takes at most 16 tensors, not 17
  %r:15 = "fp8.scaled_matmul"(%a, %a) ({
  ^bb0(%x: f32):
    "fp8.yield"(%x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x, %x)
        : (f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32, f32) -> ()
  }, {}) {lhs = {format = si8, map = #mk}, rhs = {format = si8, map = #nk},
          result_maps = [#mn, #mn, #mn, #mn, #mn, #mn, #mn, #mn, #mn, #mn, #mn, #mn, #mn, #mn, #mn]}
      : (tensor<4x64xi8>, tensor<4x64xi8>) -> (!t, !t, !t, !t, !t, !t, !t, !t, !t, !t, !t, !t, !t, !t, !t)
  return %r#0 : !t
}

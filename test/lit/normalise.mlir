// RUN: fp8-opt %s --normalise | filecheck %s

// CHECK-NOT: @double
func.func private @double(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = arith.addf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @call(
// CHECK: linalg.generic
// CHECK: arith.addf {{.*}} : f32
func.func @call(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = call @double(%x) : (tensor<4xf32>) -> tensor<4xf32>
  return %y : tensor<4xf32>
}

// CHECK-LABEL: @named_op(
// CHECK: linalg.generic {{.*}}"reduction"
// CHECK: arith.extf {{.*}} : f8E4M3FN to f32
// CHECK: arith.extf {{.*}} : f8E5M2 to f32
func.func @named_op(%a: tensor<4x8xf8E4M3FN>, %b: tensor<8x2xf8E5M2>, %c: tensor<4x2xf32>) -> tensor<4x2xf32> {
  %d = linalg.matmul ins(%a, %b : tensor<4x8xf8E4M3FN>, tensor<8x2xf8E5M2>) outs(%c : tensor<4x2xf32>) -> tensor<4x2xf32>
  return %d : tensor<4x2xf32>
}

// CHECK-LABEL: @empty_sum(
// CHECK-NEXT: return %arg2
func.func @empty_sum(%a: tensor<4x0xf8E4M3FN>, %b: tensor<0x2xf8E5M2>, %c: tensor<4x2xf32>) -> tensor<4x2xf32> {
  %d = linalg.matmul ins(%a, %b : tensor<4x0xf8E4M3FN>, tensor<0x2xf8E5M2>) outs(%c : tensor<4x2xf32>) -> tensor<4x2xf32>
  return %d : tensor<4x2xf32>
}

// CHECK-LABEL: @narrowed_f64_constant(
// CHECK-NEXT: arith.constant {{.*}} : f32
// CHECK-NEXT: return
func.func @narrowed_f64_constant() -> f32 {
  %wide = arith.constant 0.1 : f64
  %narrow = arith.truncf %wide : f64 to f32
  return %narrow : f32
}

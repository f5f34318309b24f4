// RUN: fp8-opt %s --expand-narrow | filecheck %s

// CHECK-LABEL: @scaling_extf(
// CHECK-DAG: %[[X:.*]] = arith.extf %arg0 : f4E2M1FN to f32
// CHECK-DAG: %[[S:.*]] = arith.extf %arg1 : f8E8M0FNU to f32
// CHECK: %[[PRODUCT:.*]] = arith.mulf %[[X]], %[[S]]
// CHECK: arith.truncf %[[PRODUCT]] : f32 to bf16
func.func @scaling_extf(%x: f4E2M1FN, %scale: f8E8M0FNU) -> bf16 {
  %y = arith.scaling_extf %x, %scale : f4E2M1FN, f8E8M0FNU to bf16
  return %y : bf16
}

// CHECK-LABEL: @a_wide_scale_gives_its_exponent(
// CHECK: arith.bitcast %arg1 : f32 to i32
// CHECK: arith.bitcast {{.*}} : i8 to f8E8M0FNU
// CHECK: %[[QUOTIENT:.*]] = arith.divf
// CHECK: arith.truncf %[[QUOTIENT]] : f32 to f6E3M2FN
func.func @a_wide_scale_gives_its_exponent(%x: f32, %scale: f32) -> f6E3M2FN {
  %y = arith.scaling_truncf %x, %scale : f32, f32 to f6E3M2FN
  return %y : f6E3M2FN
}

// CHECK-LABEL: @unpack(
// CHECK: ins(%arg0 : tensor<3x4xi8>) outs({{.*}} : tensor<3x4x2xi8>)
// CHECK: arith.shrui
// CHECK: arith.bitcast {{.*}} : i4 to f4E2M1FN
// CHECK-NOT: iree_tensor_ext
func.func @unpack(%bytes: tensor<3x4xi8>) -> tensor<3x8xf4E2M1FN> {
  %codes = iree_tensor_ext.bitcast %bytes : tensor<3x4xi8> -> tensor<3x8xf4E2M1FN>
  return %codes : tensor<3x8xf4E2M1FN>
}

// CHECK-LABEL: @pack(
// CHECK-COUNT-2: tensor.extract %arg0
// CHECK: arith.ori
// CHECK-NOT: iree_tensor_ext
func.func @pack(%codes: tensor<3x8xf4E2M1FN>) -> tensor<3x4xi8> {
  %bytes = iree_tensor_ext.bitcast %codes : tensor<3x8xf4E2M1FN> -> tensor<3x4xi8>
  return %bytes : tensor<3x4xi8>
}

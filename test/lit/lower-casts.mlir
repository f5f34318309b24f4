// RUN: fp8-opt %s --lower-casts | filecheck %s

// CHECK-LABEL: @extend(
// CHECK: arith.bitcast %arg0 : f8E4M3FNUZ to i8
// CHECK-NOT: f8E4M3FNUZ
// CHECK: arith.truncf {{.*}} : f32 to f16
func.func @extend(%x: f8E4M3FNUZ) -> f16 {
  %y = arith.extf %x : f8E4M3FNUZ to f16
  return %y : f16
}

// CHECK-LABEL: @truncate(
// CHECK-NOT: arith.truncf
// CHECK: arith.bitcast {{.*}} : vector<4xi8> to vector<4xf8E5M2>
func.func @truncate(%x: vector<4xf32>) -> vector<4xf8E5M2> {
  %y = arith.truncf %x : vector<4xf32> to vector<4xf8E5M2>
  return %y : vector<4xf8E5M2>
}

// CHECK-LABEL: @arithmetic(
// CHECK: arith.divf {{.*}} : f32
// CHECK: arith.bitcast {{.*}} : i8 to f8E4M3FN
func.func @arithmetic(%x: f8E4M3FN, %y: f8E4M3FN) -> f8E4M3FN {
  %z = arith.divf %x, %y : f8E4M3FN
  return %z : f8E4M3FN
}

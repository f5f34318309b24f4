// RUN: fp8-opt %s --expand-math | filecheck %s

// CHECK-LABEL: @clamp(
// CHECK: %[[RAISED:.+]] = arith.maximumf %arg0, %arg1 : bf16
// CHECK: arith.minimumf %[[RAISED]], %arg2 : bf16
func.func @clamp(%x: bf16, %low: bf16, %high: bf16) -> bf16 {
  %y = math.clampf %x to [%low, %high] : bf16
  return %y : bf16
}

// CHECK-LABEL: @is_infinite(
// CHECK: %[[SIZE:.+]] = math.absf %arg0
// CHECK: %[[INFINITY:.+]] = arith.constant 0x7F800000
// CHECK: arith.cmpf oeq, %[[SIZE]], %[[INFINITY]]
func.func @is_infinite(%x: f32) -> i1 {
  %y = math.isinf %x : f32
  return %y : i1
}

// CHECK-LABEL: @log10(
// CHECK: %[[NATURAL:.+]] = math.log %{{.+}} : f32
// CHECK: %[[FACTOR:.+]] = arith.constant 0.434294
// CHECK: %[[WIDE:.+]] = arith.mulf %[[NATURAL]], %[[FACTOR]]
// CHECK: arith.truncf %[[WIDE]] : f32 to f16
func.func @log10(%x: f16) -> f16 {
  %y = math.log10 %x : f16
  return %y : f16
}

// CHECK-LABEL: @power_of_a_negative_base(
// CHECK: %[[SIZE:.+]] = math.absf %arg0
// CHECK: math.powf %[[SIZE]], %arg1
// CHECK: arith.negf
func.func @power_of_a_negative_base(%x: f32, %y: f32) -> f32 {
  %z = math.powf %x, %y : f32
  return %z : f32
}

// CHECK-LABEL: @large_angle(
// CHECK: arith.muli %{{.+}} : i64
// CHECK: %[[SMALL:.+]] = arith.select %{{.+}}, %{{.+}}, %arg0 : f32
// CHECK: math.sin %[[SMALL]]
func.func @large_angle(%x: f32) -> f32 {
  %y = math.sin %x : f32
  return %y : f32
}

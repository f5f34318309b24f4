// RUN: fp8-opt %s --target sm_90a --keep-nans | filecheck %s
// RUN: fp8-opt %s --target gfx942 --keep-nans | filecheck %s --check-prefix AMD

// AMD-NOT: arith.cmpf

// CHECK-LABEL: @elementwise(
// CHECK: %[[IS_NAN:.+]] = arith.cmpf uno, %arg0, %arg1
// CHECK: %[[LEAST:.+]] = arith.minimumf %arg0, %arg1
// CHECK: arith.select %[[IS_NAN]], %{{.+}}, %[[LEAST]]
func.func @elementwise(%x: f32, %y: f32) -> f32 {
  %z = arith.minimumf %x, %y : f32
  return %z : f32
}

// CHECK-LABEL: @reduction(
// CHECK: %[[KEYS:.+]] = linalg.generic {{.*}} outs(%{{.+}} : tensor<4xi32>)
// CHECK: %[[NAN_KEY:.+]] = arith.constant 2147483647
// CHECK: %[[KEY:.+]] = arith.select %{{.+}}, %[[NAN_KEY]],
// CHECK: arith.maxsi %[[KEY]], %out
// CHECK: %[[RESULT:.+]] = linalg.generic {{.*}} ins(%[[KEYS]], %arg1 :
// CHECK: return %[[RESULT]] : tensor<4xf16>
func.func @reduction(%x: tensor<4x64xf16>, %start: tensor<4xf16>) -> tensor<4xf16> {
  %top = linalg.generic {
      indexing_maps = [affine_map<(m, n) -> (m, n)>, affine_map<(m, n) -> (m)>],
      iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<4x64xf16>) outs(%start : tensor<4xf16>) {
  ^bb0(%each: f16, %running: f16):
    %larger = arith.maximumf %each, %running : f16
    linalg.yield %larger : f16
  } -> tensor<4xf16>
  return %top : tensor<4xf16>
}

// RUN: fp8-opt %s --fuse-gathers | filecheck %s
// RUN: fp8-opt %s --fuse-gathers --select --tile | filecheck %s --check-prefix=TILE
// RUN: fp8-opt %s --target gfx950 --fuse-gathers | filecheck %s --check-prefix=APART
// RUN: fp8-opt %s --target cpu --lower-to-linalg | filecheck %s --check-prefix=CPU

!x = tensor<4x512xf8E4M3FN>
!rows = tensor<8x512xf8E4M3FN>
!w = tensor<32x256x512xf8E4M3FN>

// CHECK: %[[ROUTE:.*]]:3 = "fp8.route"(%arg2)
// CHECK-NOT: fp8.gather
// CHECK: "fp8.scaled_matmul"(%arg0, %arg1, %[[ROUTE]]#0, %[[ROUTE]]#1)
// CHECK: gathered

// TILE-LABEL: func.func @experts(
// TILE-NEXT: flow.dispatch @fp8_route
// TILE-NEXT: flow.dispatch @fp8_grouped
// TILE-NEXT: flow.dispatch @fp8_combine
// TILE-NEXT: return

// This chip's loads go straight to shared memory, a run of rows at a time.
// APART: "fp8.gather"(%arg0

// CPU-NOT: "fp8.
// CPU: tensor.extract %arg0
// CPU-NOT: "fp8.
func.func @experts(%x: !x, %w: !w, %choices: tensor<4x2xi32>, %weights: tensor<4x2xf32>) -> tensor<4x256xf32> {
  %ends, %tokens, %places = "fp8.route"(%choices) : (tensor<4x2xi32>) -> (tensor<32xi32>, tensor<8xi32>, tensor<4x2xi32>)
  %rows = "fp8.gather"(%x, %tokens) : (!x, tensor<8xi32>) -> !rows
  %y = "fp8.scaled_matmul"(%rows, %w, %ends) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {}) {
    lhs = {format = f8E4M3FN, map = affine_map<(g, m, n, k) -> (m, k)>},
    rhs = {format = f8E4M3FN, map = affine_map<(g, m, n, k) -> (g, n, k)>},
    groups = "offsets", result_maps = [affine_map<(g, m, n, k) -> (m, n)>]
  } : (!rows, !w, tensor<32xi32>) -> tensor<8x256xf32>
  %combined = "fp8.combine"(%y, %places, %weights) : (tensor<8x256xf32>, tensor<4x2xi32>, tensor<4x2xf32>) -> tensor<4x256xf32>
  return %combined : tensor<4x256xf32>
}

// RUN: fp8-opt %s --target sm_90a --streamline | filecheck %s

// x * 0.5 * (1 + tanh(0.8 * (x + 0.05 * x^3))) is x / (1 + exp2(x * (a + b * x^2))).
// CHECK-LABEL: @tanh_gelu
// CHECK: ^bb0(%[[X:.+]]: f32):
// CHECK: %[[SQUARE:.+]] = arith.mulf %[[X]], %[[X]]
// CHECK: %[[SLOPE:.+]] = math.fma %[[SQUARE]],
// CHECK: %[[POWER:.+]] = arith.mulf %[[X]], %[[SLOPE]]
// CHECK: %[[EXP:.+]] = math.exp2 %[[POWER]] fastmath<afn>
// CHECK: %[[SUM:.+]] = arith.addf %[[EXP]],
// CHECK: %[[SIGMOID:.+]] = arith.divf %{{.+}}, %[[SUM]] fastmath<afn>
// CHECK: %[[GELU:.+]] = arith.mulf %[[SIGMOID]], %[[X]]
// CHECK: "fp8.yield"(%[[GELU]])
func.func @tanh_gelu(%a: tensor<8x32xf8E4M3FN>, %b: tensor<16x32xf8E4M3FN>) -> tensor<8x16xf32> {
  %0 = "fp8.scaled_matmul"(%a, %b) ({
  ^bb0(%x: f32):
    %one = arith.constant 1.0 : f32
    %half = arith.constant 0.5 : f32
    %three = arith.constant 3.0 : f32
    %c1 = arith.constant 0.8 : f32
    %c3 = arith.constant 0.05 : f32
    %cube = math.powf %x, %three : f32
    %term = arith.mulf %cube, %c3 : f32
    %cubic = arith.addf %x, %term : f32
    %inner = arith.mulf %cubic, %c1 : f32
    %tanh = math.tanh %inner : f32
    %twice = arith.addf %tanh, %one : f32
    %halved = arith.mulf %x, %half : f32
    %gelu = arith.mulf %halved, %twice : f32
    "fp8.yield"(%gelu) : (f32) -> ()
  }, {}) {
    lhs = {format = f8E4M3FN, map = affine_map<(m, n, k) -> (m, k)>},
    rhs = {format = f8E4M3FN, map = affine_map<(m, n, k) -> (n, k)>},
    result_maps = [affine_map<(m, n, k) -> (m, n)>]
  } : (tensor<8x32xf8E4M3FN>, tensor<16x32xf8E4M3FN>) -> tensor<8x16xf32>
  return %0 : tensor<8x16xf32>
}

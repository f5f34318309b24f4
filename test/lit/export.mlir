// RUN: fp8-opt %s --target sm_90a --export | filecheck %s

// CHECK: hal.device.targets = [#hal.device.target<"cuda"{{.*}}arch = "sm_90a"

// Outside the branches, the alias would make IREE allocate the result and copy it.
// CHECK-LABEL: @choose$into(
// CHECK-SAME: %[[STORAGE:[a-z0-9]+]]: !hal.buffer)
// CHECK: scf.if
// CHECK: hal.tensor.alias {{.*}} to %[[STORAGE]]
// CHECK: else
// CHECK: hal.tensor.alias {{.*}} to %[[STORAGE]]
// CHECK-LABEL: @choose(
// CHECK-NOT: hal.tensor.alias
func.func @choose(%which: i1, %x: tensor<4xf32>) -> tensor<4xf32> {
  %y = scf.if %which -> tensor<4xf32> {
    %negated = arith.negf %x : tensor<4xf32>
    scf.yield %negated : tensor<4xf32>
  } else {
    %doubled = arith.addf %x, %x : tensor<4xf32>
    scf.yield %doubled : tensor<4xf32>
  }
  return %y : tensor<4xf32>
}

// CHECK-NOT: @scalar$into
func.func @scalar(%x: f32) -> f32 {
  return %x : f32
}

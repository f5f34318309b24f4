// RUN: fp8-opt %s --store-as-bytes | filecheck %s

// CHECK: util.global private mutable @state = dense<[1, -2]> : tensor<2xi8>
util.global private mutable @state = dense<[0.001953125, -448.0]> : tensor<2xf8E4M3FN>

// CHECK-LABEL: @exchange(
// CHECK-SAME: tensor<2xi8> {iree.abi.encoding = tensor<2xf8E4M3FN>}) -> (tensor<2xi8> {iree.abi.encoding = tensor<2xf8E4M3FN>})
// CHECK: util.global.load @state : tensor<2xi8>
// CHECK: util.global.store %arg0, @state : tensor<2xi8>
func.func @exchange(%new: tensor<2xf8E4M3FN>) -> tensor<2xf8E4M3FN> {
  %old = util.global.load @state : tensor<2xf8E4M3FN>
  util.global.store %new, @state : tensor<2xf8E4M3FN>
  return %old : tensor<2xf8E4M3FN>
}

// CHECK-LABEL: @constants(
// CHECK-DAG: arith.constant 60 : i8
// CHECK-DAG: arith.constant dense<-128> : tensor<3xi8>
// CHECK-DAG: arith.constant dense_resource<{{.*}}> : tensor<4xi8>
func.func @constants() -> (f8E5M2, tensor<3xf8E4M3FNUZ>, tensor<4xf8E5M2>) {
  %one = arith.constant 1.0 : f8E5M2
  %nans = arith.constant dense<0x80> : tensor<3xf8E4M3FNUZ>
  %weights = arith.constant dense_resource<weights> : tensor<4xf8E5M2>
  return %one, %nans, %weights : f8E5M2, tensor<3xf8E4M3FNUZ>, tensor<4xf8E5M2>
}

// The runtime has no name for this type.
// CHECK-LABEL: @b11(%arg0: tensor<2xi8>) -> tensor<2xi8> {
// CHECK-NEXT: return %arg0
func.func @b11(%x: tensor<2xf8E4M3B11FNUZ>) -> tensor<2xi8> {
  %bytes = tensor.bitcast %x : tensor<2xf8E4M3B11FNUZ> to tensor<2xi8>
  return %bytes : tensor<2xi8>
}

// An argument stays packed until an op computes on it, and a result is packed as one row.
// CHECK-LABEL: @nibbles(%arg0: tensor<2x6xi4>) -> tensor<2x3xi4>
// CHECK: flow.tensor.bitcast %arg0 : tensor<2x6xi4> -> tensor<6xi8>
// CHECK: tensor.extract_slice {{.*}} : tensor<2x6xi8> to tensor<2x3xi8>
// CHECK: flow.tensor.bitcast {{.*}} : tensor<3xi8> -> tensor<2x3xi4>
func.func @nibbles(%codes: tensor<2x6xi4>) -> tensor<2x3xi4> {
  %odd = tensor.extract_slice %codes[0, 1] [2, 3] [1, 1] : tensor<2x6xi4> to tensor<2x3xi4>
  return %odd : tensor<2x3xi4>
}

{-# dialect_resources: { builtin: { weights: "0x0400000001020304" } } #-}

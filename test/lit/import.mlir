// RUN: fp8-opt %s --split-input-file --import | filecheck %s

!a = !torch.vtensor<[4,256],f8E4M3FN>
!b = !torch.vtensor<[256,128],f8E5M2>
!s = !torch.vtensor<[4,2],f32>
!t = !torch.vtensor<[2,1],f32>
!result = !torch.vtensor<[4,128],bf16>

// CHECK-LABEL: @scaled_mm(
// CHECK-SAME: %[[A:\w+]]: tensor<4x256xf8E4M3FN>, %[[B:\w+]]: tensor<256x128xf8E5M2>, %[[S:\w+]]: tensor<4x2xf32>, %[[T:\w+]]: tensor<2x1xf32>) -> tensor<4x128xbf16>
// CHECK: linalg.generic
// CHECK-SAME: (d0, d2 floordiv 128)
// CHECK-SAME: (d2 floordiv 128, d1 floordiv 128)
// CHECK-SAME: ins(%[[A]], %[[S]], %[[B]], %[[T]] :
// CHECK-SAME: fp8.fast_accumulation
// CHECK: arith.truncf %{{.*}} : f32 to bf16
func.func @scaled_mm(%a: !a, %b: !b, %s: !s, %t: !t) -> !result {
  %none = torch.constant.none
  %dtype = torch.constant.int 15
  %fast = torch.constant.bool true
  %0 = torch.aten._scaled_mm %a, %b, %s, %t, %none, %none, %dtype, %fast
    : !a, !b, !s, !t, !torch.none, !torch.none, !torch.int, !torch.bool -> !result
  return %0 : !result
}

// -----

!e5m2 = !torch.vtensor<[8],f8E5M2>
!e4m3 = !torch.vtensor<[8],f8E4M3FN>

// CHECK-LABEL: @pytorch_saturates(
// CHECK: %[[WIDE:\w+]] = arith.extf %{{.*}} : f8E5M2 to f32
// CHECK: %[[LOW:\w+]] = arith.constant -4.480000e+02
// CHECK: %[[ABOVE:\w+]] = arith.maximumf %[[WIDE]], %[[LOW]]
// CHECK: %[[HIGH:\w+]] = arith.constant 4.480000e+02
// CHECK: %[[WITHIN:\w+]] = arith.minimumf %[[ABOVE]], %[[HIGH]]
// CHECK: arith.truncf %[[WITHIN]] : f32 to f8E4M3FN
func.func @pytorch_saturates(%x: !e5m2) -> !e4m3 {
  %none = torch.constant.none
  %dtype = torch.constant.int 24
  %false = torch.constant.bool false
  %0 = torch.aten.to.dtype %x, %dtype, %false, %false, %none
    : !e5m2, !torch.int, !torch.bool, !torch.bool, !torch.none -> !e4m3
  return %0 : !e4m3
}

// -----

!rows = !torch.vtensor<[?,8],f32>
!batches = !torch.vtensor<[?,?,8],f32>

// CHECK-LABEL: @dynamic_view(
// CHECK-NOT: tensor.reshape %{{.*}}(
// CHECK: flow.tensor.reshape
func.func @dynamic_view(%x: !rows, %like: !batches) -> !batches {
  %0 = torch.constant.int 0
  %1 = torch.constant.int 1
  %8 = torch.constant.int 8
  %b = torch.aten.size.int %like, %0 : !batches, !torch.int -> !torch.int
  %s = torch.aten.size.int %like, %1 : !batches, !torch.int -> !torch.int
  %sizes = torch.prim.ListConstruct %b, %s, %8 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
  %view = torch.aten.view %x, %sizes : !rows, !torch.list<int> -> !batches
  return %view : !batches
}

// -----

// CHECK-LABEL: @dot_rounds_once(
// CHECK: linalg.matmul {{.*}} -> tensor<4x8xf32>
// CHECK: arith.truncf %{{.*}} : f32 to f8E4M3FN
func.func @dot_rounds_once(%a: tensor<4x16xf8E4M3FN>, %b: tensor<16x8xf8E4M3FN>) -> tensor<4x8xf8E4M3FN> {
  %0 = stablehlo.dot_general %a, %b, contracting_dims = [1] x [0]
    : (tensor<4x16xf8E4M3FN>, tensor<16x8xf8E4M3FN>) -> tensor<4x8xf8E4M3FN>
  return %0 : tensor<4x8xf8E4M3FN>
}

// -----

// CHECK-LABEL: func.func @linalg_is_untouched(
// CHECK-NEXT: arith.truncf %arg0
func.func @linalg_is_untouched(%x: tensor<8xf32>) -> tensor<8xf8E4M3FN> {
  %0 = arith.truncf %x : tensor<8xf32> to tensor<8xf8E4M3FN>
  return %0 : tensor<8xf8E4M3FN>
}

// -----

!bytes = !torch.vtensor<[8],ui8>

// CHECK-LABEL: @unsigned_is_widened(
// CHECK-SAME: -> tensor<8xui8>
// CHECK-SAME: fp8.declared_elements = ["ui8", "ui8", "ui8"]
// CHECK-COUNT-2: arith.extui %{{.*}} : i8 to i32
// CHECK: arith.trunci %{{.*}} : i32 to i8
func.func @unsigned_is_widened(%a: !bytes, %b: !bytes) -> !bytes
    attributes {torch.onnx_meta.opset_version = 21 : si64} {
  %0 = torch.operator "onnx.Max"(%a, %b) : (!bytes, !bytes) -> !bytes
  return %0 : !bytes
}

// RUN: not fp8-opt %s --split-input-file --import 2>&1 | filecheck %s

func.func @scale_shapes(%a: !torch.vtensor<[4,256],f8E4M3FN>, %b: !torch.vtensor<[256,8],f8E4M3FN>, %s: !torch.vtensor<[4,3],f32>, %t: !torch.vtensor<[1,8],f32>) -> !torch.vtensor<[4,8],f32> {
  %none = torch.constant.none
  %fast = torch.constant.bool false
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: tensor<4x3xf32> and tensor<1x8xf32> are not tensor, row, 1x128 or 128x128 scales
  %0 = torch.operator "torch.aten._scaled_mm"(%a, %b, %s, %t, %none, %none, %none, %fast)
    : (!torch.vtensor<[4,256],f8E4M3FN>, !torch.vtensor<[256,8],f8E4M3FN>, !torch.vtensor<[4,3],f32>, !torch.vtensor<[1,8],f32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[4,8],f32>
  return %0 : !torch.vtensor<[4,8],f32>
}

// -----

func.func @scale_type(%a: !torch.vtensor<[4,256],f8E4M3FN>, %b: !torch.vtensor<[256,8],f8E4M3FN>, %s: !torch.vtensor<[],f16>, %t: !torch.vtensor<[],f32>) -> !torch.vtensor<[4,8],f32> {
  %none = torch.constant.none
  %fast = torch.constant.bool false
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: the scales of a scaled_mm must be f32
  %0 = torch.operator "torch.aten._scaled_mm"(%a, %b, %s, %t, %none, %none, %none, %fast)
    : (!torch.vtensor<[4,256],f8E4M3FN>, !torch.vtensor<[256,8],f8E4M3FN>, !torch.vtensor<[],f16>, !torch.vtensor<[],f32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[4,8],f32>
  return %0 : !torch.vtensor<[4,8],f32>
}

// -----

func.func @not_fp8(%a: !torch.vtensor<[4,256],f16>, %b: !torch.vtensor<[256,8],f8E4M3FN>, %s: !torch.vtensor<[],f32>, %t: !torch.vtensor<[],f32>) -> !torch.vtensor<[4,8],f32> {
  %none = torch.constant.none
  %fast = torch.constant.bool false
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: a scaled_mm takes FP8 or FP4 matrices
  %0 = torch.operator "torch.aten._scaled_mm"(%a, %b, %s, %t, %none, %none, %none, %fast)
    : (!torch.vtensor<[4,256],f16>, !torch.vtensor<[256,8],f8E4M3FN>, !torch.vtensor<[],f32>, !torch.vtensor<[],f32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[4,8],f32>
  return %0 : !torch.vtensor<[4,8],f32>
}

// -----

func.func @bias_size(%a: !torch.vtensor<[4,256],f8E4M3FN>, %b: !torch.vtensor<[256,8],f8E4M3FN>, %s: !torch.vtensor<[],f32>, %t: !torch.vtensor<[],f32>, %bias: !torch.vtensor<[7],f32>) -> !torch.vtensor<[4,8],f32> {
  %none = torch.constant.none
  %fast = torch.constant.bool false
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: bias must be [8], not [7]
  %0 = torch.operator "torch.aten._scaled_mm"(%a, %b, %s, %t, %bias, %none, %none, %fast)
    : (!torch.vtensor<[4,256],f8E4M3FN>, !torch.vtensor<[256,8],f8E4M3FN>, !torch.vtensor<[],f32>, !torch.vtensor<[],f32>, !torch.vtensor<[7],f32>, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[4,8],f32>
  return %0 : !torch.vtensor<[4,8],f32>
}

// -----

func.func @too_few(%a: !torch.vtensor<[4,256],f8E4M3FN>, %b: !torch.vtensor<[256,8],f8E4M3FN>) -> !torch.vtensor<[4,8],f32> {
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: aten._scaled_mm takes 8 arguments
  %0 = torch.operator "torch.aten._scaled_mm"(%a, %b)
    : (!torch.vtensor<[4,256],f8E4M3FN>, !torch.vtensor<[256,8],f8E4M3FN>) -> !torch.vtensor<[4,8],f32>
  return %0 : !torch.vtensor<[4,8],f32>
}

// -----

func.func @recipe(%a: !torch.vtensor<[4,256],f8E4M3FN>, %b: !torch.vtensor<[256,8],f8E4M3FN>, %s: !torch.vtensor<[],f32>) -> !torch.vtensor<[4,8],f32> {
  %none = torch.constant.none
  %fast = torch.constant.bool false
  %r = torch.constant.int 9
  %w = torch.constant.int 0
  %scales = torch.prim.ListConstruct %s : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %recipes = torch.prim.ListConstruct %r : (!torch.int) -> !torch.list<int>
  %swizzles = torch.prim.ListConstruct %w : (!torch.int) -> !torch.list<int>
  %empty = torch.prim.ListConstruct : () -> !torch.list<int>
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: scale_a must be one tensor, row, 1x16, 1x32, 1x128 or 128x128 scale
  %0 = torch.operator "torch.aten._scaled_mm_v2"(%a, %b, %scales, %recipes, %swizzles, %scales, %recipes, %swizzles, %none, %none, %empty, %fast)
    : (!torch.vtensor<[4,256],f8E4M3FN>, !torch.vtensor<[256,8],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[4,8],f32>
  return %0 : !torch.vtensor<[4,8],f32>
}

// -----

func.func @swizzle(%a: !torch.vtensor<[4,256],f8E4M3FN>, %b: !torch.vtensor<[256,8],f8E4M3FN>, %s: !torch.vtensor<[],f32>) -> !torch.vtensor<[4,8],f32> {
  %none = torch.constant.none
  %fast = torch.constant.bool false
  %r = torch.constant.int 0
  %w = torch.constant.int 1
  %scales = torch.prim.ListConstruct %s : (!torch.vtensor<[],f32>) -> !torch.list<vtensor>
  %recipes = torch.prim.ListConstruct %r : (!torch.int) -> !torch.list<int>
  %swizzles = torch.prim.ListConstruct %w : (!torch.int) -> !torch.list<int>
  %empty = torch.prim.ListConstruct : () -> !torch.list<int>
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: scale_a is swizzled
  %0 = torch.operator "torch.aten._scaled_mm_v2"(%a, %b, %scales, %recipes, %swizzles, %scales, %recipes, %swizzles, %none, %none, %empty, %fast)
    : (!torch.vtensor<[4,256],f8E4M3FN>, !torch.vtensor<[256,8],f8E4M3FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.none, !torch.list<int>, !torch.bool) -> !torch.vtensor<[4,8],f32>
  return %0 : !torch.vtensor<[4,8],f32>
}

// -----

func.func @block_count(%x: !torch.vtensor<[4,256],f8E4M3FN>, %s: !torch.vtensor<[4,3],f32>) -> !torch.vtensor<[4,256],f32> attributes {torch.onnx_meta.opset_version = 21 : si64} {
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: the scale must be [4, 2], not [4, 3]
  %0 = torch.operator "onnx.DequantizeLinear"(%x, %s) {torch.onnx.block_size = 128 : si64}
    : (!torch.vtensor<[4,256],f8E4M3FN>, !torch.vtensor<[4,3],f32>) -> !torch.vtensor<[4,256],f32>
  return %0 : !torch.vtensor<[4,256],f32>
}

// -----

func.func @axis(%x: !torch.vtensor<[4,256],f8E4M3FN>, %s: !torch.vtensor<[4],f32>) -> !torch.vtensor<[4,256],f32> attributes {torch.onnx_meta.opset_version = 21 : si64} {
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: axis 2 with block_size 0 does not fit
  %0 = torch.operator "onnx.DequantizeLinear"(%x, %s) {torch.onnx.axis = 2 : si64}
    : (!torch.vtensor<[4,256],f8E4M3FN>, !torch.vtensor<[4],f32>) -> !torch.vtensor<[4,256],f32>
  return %0 : !torch.vtensor<[4,256],f32>
}

// -----

func.func @long_codes(%x: !torch.vtensor<[4,256],si64>, %s: !torch.vtensor<[],f32>) -> !torch.vtensor<[4,256],f32> attributes {torch.onnx_meta.opset_version = 21 : si64} {
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: onnx.DequantizeLinear takes FP8, FP4 and integers of 4 to 32 bits, not i64
  %0 = torch.operator "onnx.DequantizeLinear"(%x, %s)
    : (!torch.vtensor<[4,256],si64>, !torch.vtensor<[],f32>) -> !torch.vtensor<[4,256],f32>
  return %0 : !torch.vtensor<[4,256],f32>
}

// -----

func.func @unranked(%x: !torch.vtensor<*,f8E4M3FN>, %s: !torch.vtensor<[],f32>) -> !torch.vtensor<[4,256],f32> attributes {torch.onnx_meta.opset_version = 21 : si64} {
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: onnx.DequantizeLinear needs tensors of known rank
  %0 = torch.operator "onnx.DequantizeLinear"(%x, %s)
    : (!torch.vtensor<*,f8E4M3FN>, !torch.vtensor<[],f32>) -> !torch.vtensor<[4,256],f32>
  return %0 : !torch.vtensor<[4,256],f32>
}

// -----

func.func @unknown(%x: !torch.vtensor<[4,256],f32>) -> !torch.vtensor<[4,256],f32> {
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: IREE cannot import custom.op
  %0 = torch.operator "torch.custom.op"(%x)
    : (!torch.vtensor<[4,256],f32>) -> !torch.vtensor<[4,256],f32>
  return %0 : !torch.vtensor<[4,256],f32>
}

// -----

func.func @swizzled_size(%a: !torch.vtensor<[4,256],f8E4M3FN>, %b: !torch.vtensor<[256,8],f8E4M3FN>, %s: !torch.vtensor<[32],f8E8M0FNU>) -> !torch.vtensor<[4,8],f32> {
  %none = torch.constant.none
  %fast = torch.constant.bool false
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: swizzled scale_a must be [1024], not [32]
  %0 = torch.operator "torch.aten._scaled_mm"(%a, %b, %s, %s, %none, %none, %none, %fast)
    : (!torch.vtensor<[4,256],f8E4M3FN>, !torch.vtensor<[256,8],f8E4M3FN>, !torch.vtensor<[32],f8E8M0FNU>, !torch.vtensor<[32],f8E8M0FNU>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[4,8],f32>
  return %0 : !torch.vtensor<[4,8],f32>
}

// -----

!x = !torch.vtensor<[4],ui64>

func.func @needs_a_wider_type(%x: !x) -> !x attributes {torch.onnx_meta.opset_version = 21 : si64} {
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: onnx.PRelu is not supported for uint64
  %0 = torch.operator "onnx.PRelu"(%x, %x) : (!x, !x) -> !x
  return %0 : !x
}

// -----

func.func @no_scales(%a: tensor<4x32xf8E4M3FN>, %b: tensor<8x32xf8E4M3FN>) -> tensor<4x8xf32> {
  // CHECK: errors-import.mlir:[[# @LINE + 1]]:8: __op$block_scaled_dot takes two operands and their scales
  %0 = stablehlo.custom_call @__op$block_scaled_dot(%a, %b) : (tensor<4x32xf8E4M3FN>, tensor<8x32xf8E4M3FN>) -> tensor<4x8xf32>
  return %0 : tensor<4x8xf32>
}

// -----

// CHECK: error: {{.*}}: self must be M x K, not
func.func @f(%a: !torch.vtensor<[2,8,16],f8E4M3FN>, %b: !torch.vtensor<[2,16,4],f8E4M3FN>, %s: !torch.vtensor<[8],f32>, %t: !torch.vtensor<[2,4],f32>, %offs: !torch.vtensor<[2],si32>) {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %r = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %s, %t, %offs, %none, %none, %none, %false)
    : (!torch.vtensor<[2,8,16],f8E4M3FN>, !torch.vtensor<[2,16,4],f8E4M3FN>, !torch.vtensor<[8],f32>, !torch.vtensor<[2,4],f32>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[8,4],bf16>
  return
}

// -----

// CHECK: error: {{.*}}: self must be FP8, not
func.func @f(%a: !torch.vtensor<[8,16],bf16>, %b: !torch.vtensor<[2,16,4],f8E4M3FN>, %s: !torch.vtensor<[8],f32>, %t: !torch.vtensor<[2,4],f32>, %offs: !torch.vtensor<[2],si32>) {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %r = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %s, %t, %offs, %none, %none, %none, %false)
    : (!torch.vtensor<[8,16],bf16>, !torch.vtensor<[2,16,4],f8E4M3FN>, !torch.vtensor<[8],f32>, !torch.vtensor<[2,4],f32>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[8,4],bf16>
  return
}

// -----

// CHECK: error: {{.*}}: scale_a must be f32, with one scale a row
func.func @f(%a: !torch.vtensor<[8,16],f8E4M3FN>, %b: !torch.vtensor<[2,16,4],f8E4M3FN>, %s: !torch.vtensor<[8,1],f8E8M0FNU>, %t: !torch.vtensor<[2,4],f32>, %offs: !torch.vtensor<[2],si32>) {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %r = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %s, %t, %offs, %none, %none, %none, %false)
    : (!torch.vtensor<[8,16],f8E4M3FN>, !torch.vtensor<[2,16,4],f8E4M3FN>, !torch.vtensor<[8,1],f8E8M0FNU>, !torch.vtensor<[2,4],f32>, !torch.vtensor<[2],si32>, !torch.none, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[8,4],bf16>
  return
}

// -----

// CHECK: error: {{.*}}: as in PyTorch, a scaled_grouped_mm takes no bias
func.func @f(%a: !torch.vtensor<[8,16],f8E4M3FN>, %b: !torch.vtensor<[2,16,4],f8E4M3FN>, %s: !torch.vtensor<[8],f32>, %t: !torch.vtensor<[2,4],f32>, %offs: !torch.vtensor<[2],si32>) {
  %none = torch.constant.none
  %false = torch.constant.bool false
  %r = torch.operator "torch.aten._scaled_grouped_mm"(%a, %b, %s, %t, %offs, %t, %none, %none, %false)
    : (!torch.vtensor<[8,16],f8E4M3FN>, !torch.vtensor<[2,16,4],f8E4M3FN>, !torch.vtensor<[8],f32>, !torch.vtensor<[2,4],f32>, !torch.vtensor<[2],si32>, !torch.vtensor<[2,4],f32>, !torch.none, !torch.none, !torch.bool) -> !torch.vtensor<[8,4],bf16>
  return
}

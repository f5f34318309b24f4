// RUN: fp8-opt %s --normalise --raise-quantisation | filecheck %s
// RUN: fp8-opt %s --normalise --raise-quantisation --saturate | filecheck %s --check-prefix=SATURATE

#each = affine_map<(m, n) -> (m, n)>
#row = affine_map<(m, n) -> (m)>
!wide = tensor<4x64xf32>
!codes = tensor<4x64xf8E4M3FN>

// CHECK-LABEL: @rows(
// CHECK: %[[RESULTS:.*]]:2 = "fp8.quantise"(%arg0)
// CHECK-NEXT: ^bb0(%[[X:[^:]*]]: f32):
// CHECK: %[[SIZE:.*]] = math.absf %[[X]]
// CHECK-NEXT: %[[AMAX:.*]] = "fp8.block_max"(%[[SIZE]]) {m = 1 : i64, of = "arith.maximumf"}
// CHECK-NEXT: arith.divf %[[X]], %[[AMAX]]
// CHECK: result_maps = [affine_map<(d0, d1) -> (d0)>, affine_map<(d0, d1) -> (d0, d1)>]
// CHECK-NEXT: return %[[RESULTS]]#1, %[[RESULTS]]#0

// This clamp turns a NaN into -448, which the saturating cast alone would not.
// SATURATE-LABEL: @rows(
// SATURATE: math.fma
// SATURATE: %[[NUMBER:.*]] = arith.maxnumf
// SATURATE-NEXT: "fp8.saturate"(%[[NUMBER]]) : (f32) -> f8E4M3FN
func.func @rows(%x: !wide) -> (!codes, tensor<4xf32>) {
  %start = arith.constant dense<0xFF800000> : tensor<4xf32>
  %sizes = math.absf %x : !wide
  %amax = linalg.reduce {arith.maximumf} ins(%sizes : !wide) outs(%start : tensor<4xf32>) dimensions = [1]
  %spread = linalg.broadcast ins(%amax : tensor<4xf32>) outs(%x : !wide) dimensions = [1]
  %low = arith.constant dense<-448.0> : !wide
  %high = arith.constant dense<448.0> : !wide
  %scaled = arith.divf %x, %spread : !wide
  %above = arith.maxnumf %scaled, %low : !wide
  %within = arith.minnumf %above, %high : !wide
  %codes = arith.truncf %within : !wide to !codes
  return %codes, %amax : !codes, tensor<4xf32>
}

// CHECK-LABEL: @narrower_clamp(
// CHECK: "fp8.quantise"(%arg0)
// SATURATE-LABEL: @narrower_clamp(
// SATURATE-NOT: fp8.saturate
// SATURATE: arith.truncf
func.func @narrower_clamp(%x: !wide) -> !codes {
  %low = arith.constant dense<-240.0> : !wide
  %high = arith.constant dense<448.0> : !wide
  %above = arith.maximumf %x, %low : !wide
  %within = arith.minimumf %above, %high : !wide
  %codes = arith.truncf %within : !wide to !codes
  return %codes : !codes
}

// CHECK-LABEL: @columns(
// CHECK-NOT: "fp8.quantise"
// CHECK: fp8.quantiser_left_to_iree = "its blocks are not rows
func.func @columns(%x: !wide, %start: tensor<64xf32>) -> tensor<64xf32> {
  %sizes = math.absf %x : !wide
  %amax = linalg.reduce {arith.maximumf} ins(%sizes : !wide) outs(%start : tensor<64xf32>) dimensions = [0]
  return %amax : tensor<64xf32>
}

// CHECK-LABEL: @transposed_codes(
// CHECK: "fp8.block_max"
// CHECK: fp8.quantiser_left_to_iree = "the cast is not laid out like the maximum's input"
func.func @transposed_codes(%x: !wide, %start: tensor<4xf32>) -> tensor<64x4xf8E4M3FN> {
  %sizes = math.absf %x : !wide
  %amax = linalg.reduce {arith.maximumf} ins(%sizes : !wide) outs(%start : tensor<4xf32>) dimensions = [1]
  %empty = tensor.empty() : tensor<64x4xf8E4M3FN>
  %codes = linalg.generic {indexing_maps = [#each, #row, affine_map<(m, n) -> (n, m)>], iterator_types = ["parallel", "parallel"]}
      ins(%x, %amax : !wide, tensor<4xf32>) outs(%empty : tensor<64x4xf8E4M3FN>) {
  ^bb0(%value: f32, %scale: f32, %unused: f8E4M3FN):
    %scaled = arith.divf %value, %scale : f32
    %code = arith.truncf %scaled : f32 to f8E4M3FN
    linalg.yield %code : f8E4M3FN
  } -> tensor<64x4xf8E4M3FN>
  return %codes : tensor<64x4xf8E4M3FN>
}

// Padding with ones would change the maximum, so the kernel must read the padded tensor.
// CHECK-LABEL: @padded_with_ones(
// CHECK: %[[PADDED:.*]] = tensor.pad
// CHECK: "fp8.quantise"(%[[PADDED]], %arg1)
func.func @padded_with_ones(%x: tensor<4x60xf32>, %start: tensor<4xf32>) -> tensor<4xf32> {
  %one = arith.constant 1.0 : f32
  %padded = tensor.pad %x low[0, 0] high[0, 4] {
  ^bb0(%m: index, %n: index):
    tensor.yield %one : f32
  } : tensor<4x60xf32> to !wide
  %sizes = math.absf %padded : !wide
  %amax = linalg.reduce {arith.maximumf} ins(%sizes : !wide) outs(%start : tensor<4xf32>) dimensions = [1]
  return %amax : tensor<4xf32>
}

// CHECK-LABEL: @start_of_a_softmax(
// CHECK-NOT: fp8.quantise
func.func @start_of_a_softmax(%x: !wide, %start: tensor<4xf32>) -> !wide {
  %top = linalg.reduce {arith.maximumf} ins(%x : !wide) outs(%start : tensor<4xf32>) dimensions = [1]
  %spread = linalg.broadcast ins(%top : tensor<4xf32>) outs(%x : !wide) dimensions = [1]
  %shifted = arith.subf %x, %spread : !wide
  return %shifted : !wide
}

// CHECK-LABEL: @constant_weights(
// CHECK-NOT: fp8.quantise
func.func @constant_weights() -> tensor<2xf8E4M3FN> {
  %x = arith.constant dense<[1.0, -3.0]> : tensor<2xf32>
  %start = arith.constant dense<0.0> : tensor<f32>
  %sizes = math.absf %x : tensor<2xf32>
  %amax = linalg.reduce {arith.maximumf} ins(%sizes : tensor<2xf32>) outs(%start : tensor<f32>) dimensions = [0]
  %spread = linalg.broadcast ins(%amax : tensor<f32>) outs(%x : tensor<2xf32>) dimensions = [0]
  %scaled = arith.divf %x, %spread : tensor<2xf32>
  %codes = arith.truncf %scaled : tensor<2xf32> to tensor<2xf8E4M3FN>
  return %codes : tensor<2xf8E4M3FN>
}

// RUN: fp8-opt %s --normalise --raise --split-halves --raise-quantisation --fuse-epilogue --merge | filecheck %s

#lhs = affine_map<(m, n, k) -> (m, k)>
#rhs = affine_map<(m, n, k) -> (n, k)>
#out = affine_map<(m, n, k) -> (m, n)>
!x = tensor<8x64xf8E4M3FN>
!w = tensor<32x64xf8E5M2>
!both = tensor<8x32xf32>
!half = tensor<8x16xf32>

// CHECK-LABEL: @halves(
// CHECK-DAG: %[[LEFT:.*]] = tensor.extract_slice %arg1[0, 0] [16, 64]
// CHECK-DAG: %[[RIGHT:.*]] = tensor.extract_slice %arg1[16, 0] [16, 64]
// CHECK: %[[RESULT:.*]] = "fp8.scaled_matmul"(%arg0, %[[LEFT]], %[[RIGHT]])
// CHECK-NEXT: ^bb0(%[[FIRST:[^:]*]]: f32, %[[SECOND:[^:]*]]: f32):
// CHECK-NEXT: arith.subf %[[SECOND]], %[[FIRST]]
// CHECK: rhs = [{format = {{.*}}}, {format = {{.*}}}]
// CHECK-NEXT: return %[[RESULT]]
func.func @halves(%x: !x, %w: !w) -> !half {
  %zeros = arith.constant dense<0.0> : !both
  %sums = linalg.matmul indexing_maps = [#lhs, #rhs, #out] ins(%x, %w : !x, !w) outs(%zeros : !both) -> !both
  %left = tensor.extract_slice %sums[0, 0] [8, 16] [1, 1] : !both to !half
  %right = tensor.extract_slice %sums[0, 16] [8, 16] [1, 1] : !both to !half
  %result = arith.subf %right, %left : !half
  return %result : !half
}

// CHECK-LABEL: @overlapping_slices(
// CHECK: "fp8.scaled_matmul"(%arg0, %arg1)
// CHECK-NOT: rhs = [
func.func @overlapping_slices(%x: !x, %w: !w) -> !half {
  %zeros = arith.constant dense<0.0> : !both
  %sums = linalg.matmul indexing_maps = [#lhs, #rhs, #out] ins(%x, %w : !x, !w) outs(%zeros : !both) -> !both
  %left = tensor.extract_slice %sums[0, 0] [8, 16] [1, 1] : !both to !half
  %right = tensor.extract_slice %sums[0, 8] [8, 16] [1, 1] : !both to !half
  %result = arith.subf %right, %left : !half
  return %result : !half
}

// CHECK-LABEL: @amax(
// CHECK: %[[RESULTS:.*]]:2 = "fp8.scaled_matmul"(%arg0, %arg1)
// CHECK: "fp8.block_max"(%{{.*}}) {of = "arith.maximumf"}
// CHECK: result_maps = [affine_map<(d0, d1, d2) -> (d0, d1)>, affine_map<(d0, d1, d2) -> ()>]
// CHECK-NEXT: return %[[RESULTS]]#0, %[[RESULTS]]#1
func.func @amax(%x: !x, %w: !w) -> (!both, tensor<f32>) {
  %zeros = arith.constant dense<0.0> : !both
  %zero = arith.constant dense<0.0> : tensor<f32>
  %sums = linalg.matmul indexing_maps = [#lhs, #rhs, #out] ins(%x, %w : !x, !w) outs(%zeros : !both) -> !both
  %sizes = math.absf %sums : !both
  %amax = linalg.reduce {arith.maximumf} ins(%sizes : !both) outs(%zero : tensor<f32>) dimensions = [0, 1]
  return %sums, %amax : !both, tensor<f32>
}

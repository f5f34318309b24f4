// RUN: fp8-opt --specialise %s | filecheck %s

// CHECK: util.global private @bias = dense<[1.000000e+00, 2.000000e+00]> : tensor<2xbf16>
util.global private @bias = dense_resource<bias> : tensor<2xbf16>
util.global private @weight = #flow.parameter.named<"model"::"w"> : tensor<8x4xf32>

// CHECK-LABEL: @main
// CHECK: %[[W:.*]] = util.global.load @weight
// CHECK: %[[ZEROS:.*]] = linalg.fill
// CHECK: linalg.generic
// CHECK-SAME: ins(%arg0, %[[W]] : tensor<4xf32>, tensor<8x4xf32>) outs(%[[ZEROS]]
// CHECK-NOT: linalg.generic
util.func public @main(%x: tensor<4xf32>) -> tensor<8xf32> {
  %w = util.global.load @weight : tensor<8x4xf32>
  %copy = tensor.empty() : tensor<4x8xf32>
  %wt = linalg.generic {indexing_maps = [affine_map<(k, n) -> (n, k)>, affine_map<(k, n) -> (k, n)>],
                        iterator_types = ["parallel", "parallel"]}
      ins(%w : tensor<8x4xf32>) outs(%copy : tensor<4x8xf32>) {
  ^bb0(%in: f32, %out: f32):
    linalg.yield %in : f32
  } -> tensor<4x8xf32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty() : tensor<8xf32>
  %zeros = linalg.generic {indexing_maps = [affine_map<(n) -> (n)>], iterator_types = ["parallel"]}
      outs(%empty : tensor<8xf32>) {
  ^bb0(%out: f32):
    linalg.yield %zero : f32
  } -> tensor<8xf32>
  %y = linalg.generic {
      indexing_maps = [affine_map<(n, k) -> (k)>, affine_map<(n, k) -> (k, n)>, affine_map<(n, k) -> (n)>],
      iterator_types = ["parallel", "reduction"]}
      ins(%x, %wt : tensor<4xf32>, tensor<4x8xf32>) outs(%zeros : tensor<8xf32>) {
  ^bb0(%a: f32, %b: f32, %sum: f32):
    %product = arith.mulf %a, %b : f32
    %next = arith.addf %sum, %product : f32
    linalg.yield %next : f32
  } -> tensor<8xf32>
  util.return %y : tensor<8xf32>
}

// CHECK-LABEL: @start_is_also_a_result
// CHECK: %[[START:.*]] = linalg.generic
// CHECK: %[[APART:.*]] = iree_tensor_ext.compute_barrier.end %[[START]]
// CHECK: %[[SUMS:.*]] = linalg.generic {{.*}} outs(%[[APART]]
// CHECK: return %[[SUMS]], %[[START]]
util.func public @start_is_also_a_result(%x: tensor<64x576xf32>, %b: tensor<64xf32>)
    -> (tensor<64xf32>, tensor<64xf32>) {
  %empty = tensor.empty() : tensor<64xf32>
  %start = linalg.generic {indexing_maps = [affine_map<(m) -> (m)>, affine_map<(m) -> (m)>],
                           iterator_types = ["parallel"]}
      ins(%b : tensor<64xf32>) outs(%empty : tensor<64xf32>) {
  ^bb0(%in: f32, %out: f32):
    %square = arith.mulf %in, %in : f32
    linalg.yield %square : f32
  } -> tensor<64xf32>
  %sums = linalg.generic {indexing_maps = [affine_map<(m, k) -> (m, k)>, affine_map<(m, k) -> (m)>],
                          iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<64x576xf32>) outs(%start : tensor<64xf32>) {
  ^bb0(%in: f32, %sum: f32):
    %next = arith.addf %in, %sum : f32
    linalg.yield %next : f32
  } -> tensor<64xf32>
  util.return %sums, %start : tensor<64xf32>, tensor<64xf32>
}

// CHECK-LABEL: @scales_of_a_weight
// CHECK: %[[SCALES:.*]] = flow.tensor.reshape %{{.*}} : tensor<8x1xf32> -> tensor<8xf32>
// CHECK: %[[GIVEN:.*]] = tensor.collapse_shape %arg0
// CHECK: "fp8.quantise"(%[[SCALES]], %[[GIVEN]])
util.global private @scales = #flow.parameter.named<"model"::"s"> : tensor<8x1xf32>
util.func public @scales_of_a_weight(%x: tensor<8x1xf32>) -> tensor<8x1xf32> {
  %column = util.global.load @scales : tensor<8x1xf32>
  %scales = tensor.collapse_shape %column [[0, 1]] : tensor<8x1xf32> into tensor<8xf32>
  %given = tensor.collapse_shape %x [[0, 1]] : tensor<8x1xf32> into tensor<8xf32>
  %y = "fp8.quantise"(%scales, %given) ({
  ^bb0(%scale: f32, %value: f32):
    %scaled = arith.divf %value, %scale : f32
    "fp8.yield"(%scaled) : (f32) -> ()
  }, {}) {input_maps = [affine_map<(m, n) -> (m)>, affine_map<(m, n) -> (m)>],
          result_maps = [affine_map<(m, n) -> (m, n)>]}
      : (tensor<8xf32>, tensor<8xf32>) -> tensor<8x1xf32>
  util.return %y : tensor<8x1xf32>
}

// CHECK: util.func private @layer
// CHECK-NOT: inlining_policy
util.func private @layer(%x: f32) -> f32
    attributes {fp8.shared_layer, inlining_policy = #util.inline.never} {
  util.return %x : f32
}

{-# dialect_resources: { builtin: { bias: "0x02000000803F0040" } } #-}

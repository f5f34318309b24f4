// RUN: not fp8-opt %s --split-input-file --normalise 2>&1 | filecheck %s

// CHECK: error: {{.*}}: fp8.scaled_matmul: a sparse rhs's map must give (n, k floordiv 2)
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#metadata = affine_map<(m, n, k) -> (n, k floordiv 8)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x32xf8E5M2>, %e: tensor<2x8xi8>) {
  %r = "fp8.scaled_matmul"(%a, %b, %e) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk},
     rhs = {format = f8E5M2, map = #nk, metadata = #metadata},
     result_maps = [affine_map<(m, n, k) -> (m, n)>]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x32xf8E5M2>, tensor<2x8xi8>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}: fp8.scaled_matmul: a sparse rhs's metadata must give (n, k floordiv 8)
#mk = affine_map<(m, n, k) -> (m, k)>
#values = affine_map<(m, n, k) -> (n, k floordiv 2)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x32xf8E5M2>, %e: tensor<2x8xi8>) {
  %r = "fp8.scaled_matmul"(%a, %b, %e) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk},
     rhs = {format = f8E5M2, map = #values, metadata = #values},
     result_maps = [affine_map<(m, n, k) -> (m, n)>]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x32xf8E5M2>, tensor<2x8xi8>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}: fp8.scaled_matmul: a sparse rhs holds f8E4M3FN, {{.*}}, si8, ui8
#mk = affine_map<(m, n, k) -> (m, k)>
#values = affine_map<(m, n, k) -> (n, k floordiv 2)>
#metadata = affine_map<(m, n, k) -> (n, k floordiv 8)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x32xf16>, %e: tensor<2x8xi8>) {
  %r = "fp8.scaled_matmul"(%a, %b, %e) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk},
     rhs = {format = f16, map = #values, metadata = #metadata},
     result_maps = [affine_map<(m, n, k) -> (m, n)>]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x32xf16>, tensor<2x8xi8>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}: fp8.scaled_matmul: rhs's metadata must hold one of i8, not i32
#mk = affine_map<(m, n, k) -> (m, k)>
#values = affine_map<(m, n, k) -> (n, k floordiv 2)>
#metadata = affine_map<(m, n, k) -> (n, k floordiv 8)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x32xf8E5M2>, %e: tensor<2x8xi32>) {
  %r = "fp8.scaled_matmul"(%a, %b, %e) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk},
     rhs = {format = f8E5M2, map = #values, metadata = #metadata},
     result_maps = [affine_map<(m, n, k) -> (m, n)>]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x32xf8E5M2>, tensor<2x8xi32>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}: fp8.scaled_matmul: tensor<2x4xi8> does not fit K = 64
#mk = affine_map<(m, n, k) -> (m, k)>
#values = affine_map<(m, n, k) -> (n, k floordiv 2)>
#metadata = affine_map<(m, n, k) -> (n, k floordiv 8)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x32xf8E5M2>, %e: tensor<2x4xi8>) {
  %r = "fp8.scaled_matmul"(%a, %b, %e) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk},
     rhs = {format = f8E5M2, map = #values, metadata = #metadata},
     result_maps = [affine_map<(m, n, k) -> (m, n)>]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x32xf8E5M2>, tensor<2x4xi8>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}: fp8.scaled_matmul: with a sparse operand, K must be a multiple of 32
#mk = affine_map<(m, n, k) -> (m, k)>
#values = affine_map<(m, n, k) -> (n, k floordiv 2)>
#metadata = affine_map<(m, n, k) -> (n, k floordiv 8)>
func.func @f(%a: tensor<4x48xf8E4M3FN>, %b: tensor<2x24xf8E5M2>, %e: tensor<2x6xi8>) {
  %r = "fp8.scaled_matmul"(%a, %b, %e) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk},
     rhs = {format = f8E5M2, map = #values, metadata = #metadata},
     result_maps = [affine_map<(m, n, k) -> (m, n)>]}
    : (tensor<4x48xf8E4M3FN>, tensor<2x24xf8E5M2>, tensor<2x6xi8>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}: fp8.scaled_matmul: a sparse rhs has no zero point
#mk = affine_map<(m, n, k) -> (m, k)>
#values = affine_map<(m, n, k) -> (n, k floordiv 2)>
#metadata = affine_map<(m, n, k) -> (n, k floordiv 8)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x32xf8E5M2>, %z: tensor<2xf32>, %e: tensor<2x8xi8>) {
  %r = "fp8.scaled_matmul"(%a, %b, %z, %e) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk},
     rhs = {format = f8E5M2, map = #values, metadata = #metadata, zero = affine_map<(m, n, k) -> (n)>},
     result_maps = [affine_map<(m, n, k) -> (m, n)>]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x32xf8E5M2>, tensor<2xf32>, tensor<2x8xi8>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}: fp8.scaled_matmul: only one operand may be sparse
#values = affine_map<(m, n, k) -> (n, k floordiv 2)>
#metadata = affine_map<(m, n, k) -> (n, k floordiv 8)>
func.func @f(%a: tensor<4x32xf8E4M3FN>, %b: tensor<2x32xf8E5M2>, %d: tensor<4x8xi8>, %e: tensor<2x8xi8>) {
  %r = "fp8.scaled_matmul"(%a, %b, %d, %e) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = affine_map<(m, n, k) -> (m, k floordiv 2)>,
            metadata = affine_map<(m, n, k) -> (m, k floordiv 8)>},
     rhs = {format = f8E5M2, map = #values, metadata = #metadata},
     result_maps = [affine_map<(m, n, k) -> (m, n)>]}
    : (tensor<4x32xf8E4M3FN>, tensor<2x32xf8E5M2>, tensor<4x8xi8>, tensor<2x8xi8>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}: fp8.scaled_matmul: a sparse operand's map and metadata must both use g, or neither
func.func @f(%a: tensor<3x4x64xf8E4M3FN>, %b: tensor<3x2x32xf8E5M2>, %e: tensor<2x8xi8>) {
  %r = "fp8.scaled_matmul"(%a, %b, %e) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = affine_map<(g, m, n, k) -> (g, m, k)>},
     rhs = {format = f8E5M2, map = affine_map<(g, m, n, k) -> (g, n, k floordiv 2)>,
            metadata = affine_map<(g, m, n, k) -> (n, k floordiv 8)>},
     result_maps = [affine_map<(g, m, n, k) -> (g, m, n)>]}
    : (tensor<3x4x64xf8E4M3FN>, tensor<3x2x32xf8E5M2>, tensor<2x8xi8>) -> tensor<3x4x2xf32>
  return
}

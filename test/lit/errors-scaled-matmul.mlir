// RUN: not fp8-opt %s --split-input-file --normalise 2>&1 | filecheck %s

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: 'lhs' must be a dictionary with a format and a map
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: 'result_maps' must be an array
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = #mn}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: its attributes describe 2 operands, not 3
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>, %c: f32) {
  %r = "fp8.scaled_matmul"(%a, %b, %c) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>, f32) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: lhs.format must be one of
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f32, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: lhs holds f8E4M3FN, which cannot be read as f8E5M2
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E5M2, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: lhs.map must be an affine map from (m, n, k)
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = 1}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: lhs.map may only use m and k, once each
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #nk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: a result map must use all of m and n
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [affine_map<(m, n, k) -> (m)>]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: lhs.scale may only use an axis, or an axis floordiv a block size
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>, %c: tensor<2xf32>) {
  %r = "fp8.scaled_matmul"(%a, %b, %c) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk, scale = affine_map<(m, n, k) -> (k mod 2)>}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>, tensor<2xf32>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: lhs's scale must hold one of f32, f16, bf16, f8E4M3FN, f8E8M0FNU, i64, not i16
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>, %c: tensor<4xi16>) {
  %r = "fp8.scaled_matmul"(%a, %b, %c) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk, scale = affine_map<(m, n, k) -> (m)>}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>, tensor<4xi16>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: lhs's scale block along K must be a multiple of 16
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>, %c: tensor<4xf32>) {
  %r = "fp8.scaled_matmul"(%a, %b, %c) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk, scale = affine_map<(m, n, k) -> (k floordiv 8)>}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>, tensor<4xf32>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: tensor<4x1xf32> does not have its map's rank
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>, %c: tensor<4x1xf32>) {
  %r = "fp8.scaled_matmul"(%a, %b, %c) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk, scale = affine_map<(m, n, k) -> (m)>}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>, tensor<4x1xf32>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: tensor<2x32xf8E5M2> does not fit K = 64
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x32xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x32xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: it takes an epilogue region, and then an empty one
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () })
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: its epilogue must take (f32)
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32, %more: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: its epilogue must end in fp8.yield
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "other.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: its epilogue may not use vector.broadcast
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): %v = vector.broadcast %sum : f32 to vector<2xf32> "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: its epilogue may only use its own arguments, and constants
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>, %c: f32) {
  %r = "fp8.scaled_matmul"(%a, %b, %c) ({ ^bb0(%sum: f32, %x: f32): "fp8.yield"(%c) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn], input_maps = [affine_map<(m, n, k) -> ()>]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>, f32) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: fp8.index takes axis = "m" or "n"
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): %i = "fp8.index"() {axis = "k"} : () -> index "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: it needs as many result maps and yielded values as results
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn, #mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: its result must be tensor<4x2xf32>, not tensor<4x2xf16>
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf16>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: 'accumulate' must be
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xf8E4M3FN>, %b: tensor<2x64xf8E5M2>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = f8E4M3FN, map = #mk}, rhs = {format = f8E5M2, map = #nk}, result_maps = [#mn], accumulate = "sloppy"}
    : (tensor<4x64xf8E4M3FN>, tensor<2x64xf8E5M2>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: tensor<4x64xi8> does not fit K = 64
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xi8>, %b: tensor<2x64xi8>) {
  %r = "fp8.scaled_matmul"(%a, %b) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = ui4, map = #mk}, rhs = {format = si8, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xi8>, tensor<2x64xi8>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: lhs's zero must hold one of {{.*}}, not i8; lhs.zero_format names
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xi8>, %b: tensor<2x64xi8>, %c: tensor<4xi8>) {
  %r = "fp8.scaled_matmul"(%a, %b, %c) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = si8, map = #mk, zero = affine_map<(m, n, k) -> (m)>}, rhs = {format = si8, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xi8>, tensor<2x64xi8>, tensor<4xi8>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: a sum in i32 needs integer operands, no scales
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xi8>, %b: tensor<2x64xi8>, %c: tensor<4xf32>) {
  %r = "fp8.scaled_matmul"(%a, %b, %c) ({ ^bb0(%sum: i32): "fp8.yield"(%sum) : (i32) -> () }, {})
    {lhs = {format = si8, map = #mk, scale = affine_map<(m, n, k) -> (m)>}, rhs = {format = si8, map = #nk}, result_maps = [#mn]}
    : (tensor<4x64xi8>, tensor<2x64xi8>, tensor<4xf32>) -> tensor<4x2xi32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: several right operands are internal
#mk = affine_map<(m, n, k) -> (m, k)>
#nk = affine_map<(m, n, k) -> (n, k)>
#mn = affine_map<(m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xi8>, %b: tensor<2x64xi8>) {
  %r = "fp8.scaled_matmul"(%a, %b, %b) ({ ^bb0(%x: f32, %y: f32): "fp8.yield"(%y) : (f32) -> () }, {})
    {lhs = {format = si8, map = #mk}, rhs = [{format = si8, map = #nk}, {format = si8, map = #nk}], result_maps = [#mn]}
    : (tensor<4x64xi8>, tensor<2x64xi8>, tensor<2x64xi8>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: 'groups' must be "offsets" or "counts"
#a = affine_map<(g, m, n, k) -> (m, k)>
#b = affine_map<(g, m, n, k) -> (g, n, k)>
#c = affine_map<(g, m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xi8>, %b: tensor<3x2x64xi8>, %bounds: tensor<3xi32>) {
  %r = "fp8.scaled_matmul"(%a, %b, %bounds) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = si8, map = #a}, rhs = {format = si8, map = #b}, groups = "sizes", result_maps = [#c]}
    : (tensor<4x64xi8>, tensor<3x2x64xi8>, tensor<3xi32>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: its offsets must be i32
#a = affine_map<(g, m, n, k) -> (m, k)>
#b = affine_map<(g, m, n, k) -> (g, n, k)>
#c = affine_map<(g, m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xi8>, %b: tensor<3x2x64xi8>, %bounds: tensor<3xi64>) {
  %r = "fp8.scaled_matmul"(%a, %b, %bounds) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = si8, map = #a}, rhs = {format = si8, map = #b}, groups = "offsets", result_maps = [#c]}
    : (tensor<4x64xi8>, tensor<3x2x64xi8>, tensor<3xi64>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: tensor<5xi32> does not fit G = 3
#a = affine_map<(g, m, n, k) -> (m, k)>
#b = affine_map<(g, m, n, k) -> (g, n, k)>
#c = affine_map<(g, m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xi8>, %b: tensor<3x2x64xi8>, %bounds: tensor<5xi32>) {
  %r = "fp8.scaled_matmul"(%a, %b, %bounds) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = si8, map = #a}, rhs = {format = si8, map = #b}, groups = "offsets", result_maps = [#c]}
    : (tensor<4x64xi8>, tensor<3x2x64xi8>, tensor<5xi32>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: rhs.map may only use g for its first dimension
#a = affine_map<(g, m, n, k) -> (m, k)>
#b = affine_map<(g, m, n, k) -> (n, g, k)>
#c = affine_map<(g, m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xi8>, %b: tensor<2x3x64xi8>, %bounds: tensor<3xi32>) {
  %r = "fp8.scaled_matmul"(%a, %b, %bounds) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = si8, map = #a}, rhs = {format = si8, map = #b}, groups = "offsets", result_maps = [#c]}
    : (tensor<4x64xi8>, tensor<2x3x64xi8>, tensor<3xi32>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: rhs.map may not divide g
#a = affine_map<(g, m, n, k) -> (m, k)>
#b = affine_map<(g, m, n, k) -> (g floordiv 2, n, k)>
#c = affine_map<(g, m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xi8>, %b: tensor<3x2x64xi8>, %bounds: tensor<3xi32>) {
  %r = "fp8.scaled_matmul"(%a, %b, %bounds) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = si8, map = #a}, rhs = {format = si8, map = #b}, groups = "offsets", result_maps = [#c]}
    : (tensor<4x64xi8>, tensor<3x2x64xi8>, tensor<3xi32>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: with offsets, m settles the group, so no map may use both
#a = affine_map<(g, m, n, k) -> (g, m, k)>
#b = affine_map<(g, m, n, k) -> (g, n, k)>
#c = affine_map<(g, m, n, k) -> (m, n)>
func.func @f(%a: tensor<3x4x64xi8>, %b: tensor<3x2x64xi8>, %bounds: tensor<3xi32>) {
  %r = "fp8.scaled_matmul"(%a, %b, %bounds) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = si8, map = #a}, rhs = {format = si8, map = #b}, groups = "offsets", result_maps = [#c]}
    : (tensor<3x4x64xi8>, tensor<3x2x64xi8>, tensor<3xi32>) -> tensor<4x2xf32>
  return
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scaled_matmul: a result map must use g
#a = affine_map<(g, m, n, k) -> (m, k)>
#b = affine_map<(g, m, n, k) -> (g, n, k)>
#c = affine_map<(g, m, n, k) -> (m, n)>
func.func @f(%a: tensor<4x64xi8>, %b: tensor<3x2x64xi8>, %bounds: tensor<3xi32>) {
  %r = "fp8.scaled_matmul"(%a, %b, %bounds) ({ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }, {})
    {lhs = {format = si8, map = #a}, rhs = {format = si8, map = #b}, groups = "counts", result_maps = [#c]}
    : (tensor<4x64xi8>, tensor<3x2x64xi8>, tensor<3xi32>) -> tensor<4x2xf32>
  return
}

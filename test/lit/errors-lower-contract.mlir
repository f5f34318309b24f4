// RUN: not fp8-opt %s --split-input-file --target sm_90a --lower-contract 2>&1 | filecheck %s

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: sm_90a has no matrix instruction for 64x8x32 of f8E4M3FNUZ by f8E4M3FNUZ
!atom = vector<4xf32>
#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}
func.func @type(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> !atom {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<64x32xf8E4M3FNUZ>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<8x32xf8E4M3FNUZ>
  %c = arith.constant dense<0.0> : vector<64x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<64x32xf8E4M3FNUZ>, vector<8x32xf8E4M3FNUZ> into vector<64x8xf32>
  %r:1 = "fp8.split"(%d) : (vector<64x8xf32>) -> (!atom)
  return %r#0 : !atom
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: sm_90a has no matrix instruction for 64x8x16 of f8E5M2 by f8E5M2
!atom = vector<4xf32>
#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}
func.func @shape(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> !atom {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<64x16xf8E5M2>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<8x16xf8E5M2>
  %c = arith.constant dense<0.0> : vector<64x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<64x16xf8E5M2>, vector<8x16xf8E5M2> into vector<64x8xf32>
  %r:1 = "fp8.split"(%d) : (vector<64x8xf32>) -> (!atom)
  return %r#0 : !atom
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: a tile contraction must start from zeros or from fp8.join
!atom = vector<4xf32>
#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}
func.func @ones(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> !atom {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<64x32xf8E5M2>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<8x32xf8E5M2>
  %c = arith.constant dense<1.0> : vector<64x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<64x32xf8E5M2>, vector<8x32xf8E5M2> into vector<64x8xf32>
  %r:1 = "fp8.split"(%d) : (vector<64x8xf32>) -> (!atom)
  return %r#0 : !atom
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.shared_tile takes a pointer and 'row_bytes'
!atom = vector<4xf32>
#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}
func.func @f(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> !atom {
  %lhs = "fp8.shared_tile"(%a) : (!llvm.ptr<3>) -> vector<64x32xf8E5M2>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<8x32xf8E5M2>
  %c = arith.constant dense<0.0> : vector<64x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<64x32xf8E5M2>, vector<8x32xf8E5M2> into vector<64x8xf32>
  %r:1 = "fp8.split"(%d) : (vector<64x8xf32>) -> (!atom)
  return %r#0 : !atom
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: a tile contraction's operands must come from fp8.shared_tile
!atom = vector<4xf32>
#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}
func.func @f(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> !atom {
  %lhs = "other.tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<64x32xf8E5M2>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<8x32xf8E5M2>
  %c = arith.constant dense<0.0> : vector<64x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<64x32xf8E5M2>, vector<8x32xf8E5M2> into vector<64x8xf32>
  %r:1 = "fp8.split"(%d) : (vector<64x8xf32>) -> (!atom)
  return %r#0 : !atom
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: a tile contraction's result must go to one fp8.split
!atom = vector<4xf32>
#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}
func.func @f(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> !atom {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<64x32xf8E5M2>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<8x32xf8E5M2>
  %c = arith.constant dense<0.0> : vector<64x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<64x32xf8E5M2>, vector<8x32xf8E5M2> into vector<64x8xf32>
  %r:1 = "other.split"(%d) : (vector<64x8xf32>) -> (!atom)
  return %r#0 : !atom
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: a tile's scales must come from fp8.scale_tile
#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}
!scales = vector<16x32xf8E8M0FNU>
func.func @f(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> vector<4xf32> {
  %codes = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf8E5M2>
  %s = "fp8.scale_tile"(%b) {block = 32, word_bytes = 64} : (!llvm.ptr<3>) -> !scales
  %t = arith.constant dense<2.0> : !scales
  %lhs = arith.scaling_extf %codes, %s : vector<16x32xf8E5M2>, !scales to vector<16x32xf32>
  %rhs = arith.scaling_extf %codes, %t : vector<16x32xf8E5M2>, !scales to vector<16x32xf32>
  %c = arith.constant dense<0.0> : vector<16x16xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<16x32xf32>, vector<16x32xf32> into vector<16x16xf32>
  %r = "fp8.split"(%d) : (vector<16x16xf32>) -> vector<4xf32>
  return %r : vector<4xf32>
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: fp8.scale_tile takes a pointer, 'block' and 'word_bytes'
#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}
!scales = vector<16x32xf8E8M0FNU>
func.func @f(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> vector<4xf32> {
  %codes = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf8E5M2>
  %s = "fp8.scale_tile"(%b) {block = 32, word_bytes = 64} : (!llvm.ptr<3>) -> !scales
  %t = "fp8.scale_tile"(%b) {block = 32} : (!llvm.ptr<3>) -> !scales
  %lhs = arith.scaling_extf %codes, %s : vector<16x32xf8E5M2>, !scales to vector<16x32xf32>
  %rhs = arith.scaling_extf %codes, %t : vector<16x32xf8E5M2>, !scales to vector<16x32xf32>
  %c = arith.constant dense<0.0> : vector<16x16xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<16x32xf32>, vector<16x32xf32> into vector<16x16xf32>
  %r = "fp8.split"(%d) : (vector<16x16xf32>) -> vector<4xf32>
  return %r : vector<4xf32>
}

// -----

// CHECK: error: {{.*}}.mlir:{{[0-9]+}}:{{[0-9]+}}: a tile contraction's scales must have one type and one block
#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}
!scales = vector<16x32xf8E8M0FNU>
func.func @f(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> vector<4xf32> {
  %codes = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf8E5M2>
  %s = "fp8.scale_tile"(%b) {block = 32, word_bytes = 64} : (!llvm.ptr<3>) -> !scales
  %t = "fp8.scale_tile"(%b) {block = 16, word_bytes = 64} : (!llvm.ptr<3>) -> !scales
  %lhs = arith.scaling_extf %codes, %s : vector<16x32xf8E5M2>, !scales to vector<16x32xf32>
  %rhs = arith.scaling_extf %codes, %t : vector<16x32xf8E5M2>, !scales to vector<16x32xf32>
  %c = arith.constant dense<0.0> : vector<16x16xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<16x32xf32>, vector<16x32xf32> into vector<16x16xf32>
  %r = "fp8.split"(%d) : (vector<16x16xf32>) -> vector<4xf32>
  return %r : vector<4xf32>
}

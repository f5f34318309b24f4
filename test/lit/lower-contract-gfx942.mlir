// RUN: fp8-opt %s --target gfx942 --lower-contract | filecheck %s

#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}

// One 16-byte read of each operand feeds two instructions. B goes first, to transpose the result.
// CHECK-LABEL: @two_steps_of_k(
// CHECK-SAME: %[[A:[^:]*]]: !llvm.ptr<3>, %[[B:[^:]*]]: !llvm.ptr<3>, %[[C:[^:]*]]: vector<4xf32>
// CHECK: %[[A_AT:.*]] = llvm.getelementptr %[[A]][%[[OFFSET:.*]]]
// CHECK: llvm.load %[[A_AT]] {{.*}} -> vector<4xi32>
// CHECK-COUNT-2: vector.bitcast {{.*}} to vector<8xf8E4M3FNUZ>
// CHECK: llvm.getelementptr %[[B]][%[[OFFSET]]]
// CHECK: %[[B0:.*]] = vector.bitcast {{.*}} to vector<8xf8E5M2FNUZ>
// CHECK: %[[B1:.*]] = vector.bitcast {{.*}} to vector<8xf8E5M2FNUZ>
// CHECK: %[[FIRST:.*]] = amdgpu.mfma 16x16x32 %[[B0]] * %{{.*}} + %[[C]]
// CHECK: %[[SECOND:.*]] = amdgpu.mfma 16x16x32 %[[B1]] * %{{.*}} + %[[FIRST]]
// CHECK: return %[[SECOND]]
func.func @two_steps_of_k(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<4xf32>) -> (vector<4xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<16x64xf8E4M3FNUZ>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<16x64xf8E5M2FNUZ>
  %x = arith.extf %lhs : vector<16x64xf8E4M3FNUZ> to vector<16x64xf32>
  %y = arith.extf %rhs : vector<16x64xf8E5M2FNUZ> to vector<16x64xf32>
  %c = "fp8.join"(%c0) : (vector<4xf32>) -> vector<16x16xf32>
  %d = vector.contract #matmul %x, %y, %c : vector<16x64xf32>, vector<16x64xf32> into vector<16x16xf32>
  %r = "fp8.split"(%d) : (vector<16x16xf32>) -> (vector<4xf32>)
  return %r : vector<4xf32>
}

// CHECK-LABEL: @two_atoms_from_zeros(
// CHECK: %[[ZERO:.*]] = arith.constant dense<0.000000e+00> : vector<4xf32>
// CHECK-COUNT-2: amdgpu.mfma 16x16x16 {{.*}} + %[[ZERO]] : vector<4xbf16>, vector<4xbf16>
// CHECK-NOT: amdgpu.mfma
func.func @two_atoms_from_zeros(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> (vector<4xf32>, vector<4xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<32x16xbf16>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x16xbf16>
  %c = arith.constant dense<0.0> : vector<32x16xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<32x16xbf16>, vector<16x16xbf16> into vector<32x16xf32>
  %r:2 = "fp8.split"(%d) : (vector<32x16xf32>) -> (vector<4xf32>, vector<4xf32>)
  return %r#0, %r#1 : vector<4xf32>, vector<4xf32>
}

// CHECK-LABEL: @fp8_fp8_16x16x32(
// CHECK: amdgpu.mfma 16x16x32 {{.*}} : vector<8xf8E4M3FNUZ>, vector<8xf8E4M3FNUZ>, vector<4xf32>
// CHECK-NOT: amdgpu.mfma
func.func @fp8_fp8_16x16x32(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<4xf32>) -> (vector<4xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf8E4M3FNUZ>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf8E4M3FNUZ>
  %c = "fp8.join"(%c0) : (vector<4xf32>) -> vector<16x16xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<16x32xf8E4M3FNUZ>, vector<16x32xf8E4M3FNUZ> into vector<16x16xf32>
  %r = "fp8.split"(%d) : (vector<16x16xf32>) -> (vector<4xf32>)
  return %r : vector<4xf32>
}

// CHECK-LABEL: @fp8_bf8_16x16x32(
// CHECK: amdgpu.mfma 16x16x32 {{.*}} : vector<8xf8E5M2FNUZ>, vector<8xf8E4M3FNUZ>, vector<4xf32>
// CHECK-NOT: amdgpu.mfma
func.func @fp8_bf8_16x16x32(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<4xf32>) -> (vector<4xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf8E4M3FNUZ>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf8E5M2FNUZ>
  %x = arith.extf %lhs : vector<16x32xf8E4M3FNUZ> to vector<16x32xf32>
  %y = arith.extf %rhs : vector<16x32xf8E5M2FNUZ> to vector<16x32xf32>
  %c = "fp8.join"(%c0) : (vector<4xf32>) -> vector<16x16xf32>
  %d = vector.contract #matmul %x, %y, %c : vector<16x32xf32>, vector<16x32xf32> into vector<16x16xf32>
  %r = "fp8.split"(%d) : (vector<16x16xf32>) -> (vector<4xf32>)
  return %r : vector<4xf32>
}

// CHECK-LABEL: @bf8_fp8_16x16x32(
// CHECK: amdgpu.mfma 16x16x32 {{.*}} : vector<8xf8E4M3FNUZ>, vector<8xf8E5M2FNUZ>, vector<4xf32>
// CHECK-NOT: amdgpu.mfma
func.func @bf8_fp8_16x16x32(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<4xf32>) -> (vector<4xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf8E5M2FNUZ>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf8E4M3FNUZ>
  %x = arith.extf %lhs : vector<16x32xf8E5M2FNUZ> to vector<16x32xf32>
  %y = arith.extf %rhs : vector<16x32xf8E4M3FNUZ> to vector<16x32xf32>
  %c = "fp8.join"(%c0) : (vector<4xf32>) -> vector<16x16xf32>
  %d = vector.contract #matmul %x, %y, %c : vector<16x32xf32>, vector<16x32xf32> into vector<16x16xf32>
  %r = "fp8.split"(%d) : (vector<16x16xf32>) -> (vector<4xf32>)
  return %r : vector<4xf32>
}

// CHECK-LABEL: @bf8_bf8_16x16x32(
// CHECK: amdgpu.mfma 16x16x32 {{.*}} : vector<8xf8E5M2FNUZ>, vector<8xf8E5M2FNUZ>, vector<4xf32>
// CHECK-NOT: amdgpu.mfma
func.func @bf8_bf8_16x16x32(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<4xf32>) -> (vector<4xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf8E5M2FNUZ>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf8E5M2FNUZ>
  %c = "fp8.join"(%c0) : (vector<4xf32>) -> vector<16x16xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<16x32xf8E5M2FNUZ>, vector<16x32xf8E5M2FNUZ> into vector<16x16xf32>
  %r = "fp8.split"(%d) : (vector<16x16xf32>) -> (vector<4xf32>)
  return %r : vector<4xf32>
}

// CHECK-LABEL: @fp8_fp8_32x32x16(
// CHECK: amdgpu.mfma 32x32x16 {{.*}} : vector<8xf8E4M3FNUZ>, vector<8xf8E4M3FNUZ>, vector<16xf32>
// CHECK-NOT: amdgpu.mfma
func.func @fp8_fp8_32x32x16(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<16xf32>) -> (vector<16xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 16} : (!llvm.ptr<3>) -> vector<32x16xf8E4M3FNUZ>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 16} : (!llvm.ptr<3>) -> vector<32x16xf8E4M3FNUZ>
  %c = "fp8.join"(%c0) : (vector<16xf32>) -> vector<32x32xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<32x16xf8E4M3FNUZ>, vector<32x16xf8E4M3FNUZ> into vector<32x32xf32>
  %r = "fp8.split"(%d) : (vector<32x32xf32>) -> (vector<16xf32>)
  return %r : vector<16xf32>
}

// CHECK-LABEL: @fp8_bf8_32x32x16(
// CHECK: amdgpu.mfma 32x32x16 {{.*}} : vector<8xf8E5M2FNUZ>, vector<8xf8E4M3FNUZ>, vector<16xf32>
// CHECK-NOT: amdgpu.mfma
func.func @fp8_bf8_32x32x16(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<16xf32>) -> (vector<16xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 16} : (!llvm.ptr<3>) -> vector<32x16xf8E4M3FNUZ>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 16} : (!llvm.ptr<3>) -> vector<32x16xf8E5M2FNUZ>
  %x = arith.extf %lhs : vector<32x16xf8E4M3FNUZ> to vector<32x16xf32>
  %y = arith.extf %rhs : vector<32x16xf8E5M2FNUZ> to vector<32x16xf32>
  %c = "fp8.join"(%c0) : (vector<16xf32>) -> vector<32x32xf32>
  %d = vector.contract #matmul %x, %y, %c : vector<32x16xf32>, vector<32x16xf32> into vector<32x32xf32>
  %r = "fp8.split"(%d) : (vector<32x32xf32>) -> (vector<16xf32>)
  return %r : vector<16xf32>
}

// CHECK-LABEL: @bf8_fp8_32x32x16(
// CHECK: amdgpu.mfma 32x32x16 {{.*}} : vector<8xf8E4M3FNUZ>, vector<8xf8E5M2FNUZ>, vector<16xf32>
// CHECK-NOT: amdgpu.mfma
func.func @bf8_fp8_32x32x16(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<16xf32>) -> (vector<16xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 16} : (!llvm.ptr<3>) -> vector<32x16xf8E5M2FNUZ>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 16} : (!llvm.ptr<3>) -> vector<32x16xf8E4M3FNUZ>
  %x = arith.extf %lhs : vector<32x16xf8E5M2FNUZ> to vector<32x16xf32>
  %y = arith.extf %rhs : vector<32x16xf8E4M3FNUZ> to vector<32x16xf32>
  %c = "fp8.join"(%c0) : (vector<16xf32>) -> vector<32x32xf32>
  %d = vector.contract #matmul %x, %y, %c : vector<32x16xf32>, vector<32x16xf32> into vector<32x32xf32>
  %r = "fp8.split"(%d) : (vector<32x32xf32>) -> (vector<16xf32>)
  return %r : vector<16xf32>
}

// CHECK-LABEL: @bf8_bf8_32x32x16(
// CHECK: amdgpu.mfma 32x32x16 {{.*}} : vector<8xf8E5M2FNUZ>, vector<8xf8E5M2FNUZ>, vector<16xf32>
// CHECK-NOT: amdgpu.mfma
func.func @bf8_bf8_32x32x16(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<16xf32>) -> (vector<16xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 16} : (!llvm.ptr<3>) -> vector<32x16xf8E5M2FNUZ>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 16} : (!llvm.ptr<3>) -> vector<32x16xf8E5M2FNUZ>
  %c = "fp8.join"(%c0) : (vector<16xf32>) -> vector<32x32xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<32x16xf8E5M2FNUZ>, vector<32x16xf8E5M2FNUZ> into vector<32x32xf32>
  %r = "fp8.split"(%d) : (vector<32x32xf32>) -> (vector<16xf32>)
  return %r : vector<16xf32>
}

// MFMA takes only signed bytes, so a second one, by ones, makes up for A's flipped top bits.
// CHECK-LABEL: @unsigned_by_signed(
// CHECK-DAG: %[[ONES:.*]] = arith.constant dense<1> : vector<8xi8>
// CHECK-DAG: %[[EXCESS:.*]] = arith.constant dense<128> : vector<4xi32>
// CHECK: %[[SUMS:.*]] = amdgpu.mfma 16x16x32 %[[B:[^ ]*]] *
// CHECK: %[[TOTALS:.*]] = amdgpu.mfma 16x16x32 %[[B]] * %[[ONES]]
// CHECK: %[[LACKING:.*]] = arith.muli %[[TOTALS]], %[[EXCESS]]
// CHECK: arith.addi %[[SUMS]], %[[LACKING]]
func.func @unsigned_by_signed(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> (vector<4xi32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xi8>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xi8>
  %x = arith.extui %lhs : vector<16x32xi8> to vector<16x32xi32>
  %y = arith.extsi %rhs : vector<16x32xi8> to vector<16x32xi32>
  %c = arith.constant dense<0> : vector<16x16xi32>
  %d = vector.contract #matmul %x, %y, %c : vector<16x32xi32>, vector<16x32xi32> into vector<16x16xi32>
  %r = "fp8.split"(%d) : (vector<16x16xi32>) -> vector<4xi32>
  return %r : vector<4xi32>
}

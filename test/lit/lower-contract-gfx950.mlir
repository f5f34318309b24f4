// RUN: fp8-opt %s --target gfx950 --lower-contract | filecheck %s
// RUN: not fp8-opt %s --target gfx942 --lower-contract 2>&1 | filecheck %s --check-prefix FOREIGN

// FOREIGN: error: {{.*}} gfx942 has no matrix instruction for 32x32x32 of f8E4M3FN by f8E4M3FN

#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}

// A scale block of 32 is too short for the instructions of K = 64 and 128.
// CHECK-LABEL: @short_k(
// CHECK-COUNT-2: amdgpu.mfma 32x32x16
// CHECK-NOT: amdgpu.mfma
func.func @short_k(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<16xf32>) -> (vector<16xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 128, bank_bytes = 256} : (!llvm.ptr<3>) -> vector<32x32xf8E4M3FN>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 128, bank_bytes = 256} : (!llvm.ptr<3>) -> vector<32x32xf8E4M3FN>
  %c = "fp8.join"(%c0) : (vector<16xf32>) -> vector<32x32xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<32x32xf8E4M3FN>, vector<32x32xf8E4M3FN> into vector<32x32xf32>
  %r = "fp8.split"(%d) : (vector<32x32xf32>) -> (vector<16xf32>)
  return %r : vector<16xf32>
}

// CHECK-LABEL: @fp8_fp8_16x16x128(
// CHECK: amdgpu.mfma 16x16x128 {{.*}} : vector<32xf8E4M3FN>, vector<32xf8E4M3FN>, vector<4xf32>
// CHECK-NOT: amdgpu.mfma
func.func @fp8_fp8_16x16x128(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<4xf32>) -> (vector<4xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 128} : (!llvm.ptr<3>) -> vector<16x128xf8E4M3FN>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 128} : (!llvm.ptr<3>) -> vector<16x128xf8E4M3FN>
  %c = "fp8.join"(%c0) : (vector<4xf32>) -> vector<16x16xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<16x128xf8E4M3FN>, vector<16x128xf8E4M3FN> into vector<16x16xf32>
  %r = "fp8.split"(%d) : (vector<16x16xf32>) -> (vector<4xf32>)
  return %r : vector<4xf32>
}

// CHECK-LABEL: @fp8_bf8_16x16x128(
// CHECK: amdgpu.mfma 16x16x128 {{.*}} : vector<32xf8E5M2>, vector<32xf8E4M3FN>, vector<4xf32>
// CHECK-NOT: amdgpu.mfma
func.func @fp8_bf8_16x16x128(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<4xf32>) -> (vector<4xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 128} : (!llvm.ptr<3>) -> vector<16x128xf8E4M3FN>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 128} : (!llvm.ptr<3>) -> vector<16x128xf8E5M2>
  %x = arith.extf %lhs : vector<16x128xf8E4M3FN> to vector<16x128xf32>
  %y = arith.extf %rhs : vector<16x128xf8E5M2> to vector<16x128xf32>
  %c = "fp8.join"(%c0) : (vector<4xf32>) -> vector<16x16xf32>
  %d = vector.contract #matmul %x, %y, %c : vector<16x128xf32>, vector<16x128xf32> into vector<16x16xf32>
  %r = "fp8.split"(%d) : (vector<16x16xf32>) -> (vector<4xf32>)
  return %r : vector<4xf32>
}

// CHECK-LABEL: @bf8_fp8_16x16x128(
// CHECK: amdgpu.mfma 16x16x128 {{.*}} : vector<32xf8E4M3FN>, vector<32xf8E5M2>, vector<4xf32>
// CHECK-NOT: amdgpu.mfma
func.func @bf8_fp8_16x16x128(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<4xf32>) -> (vector<4xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 128} : (!llvm.ptr<3>) -> vector<16x128xf8E5M2>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 128} : (!llvm.ptr<3>) -> vector<16x128xf8E4M3FN>
  %x = arith.extf %lhs : vector<16x128xf8E5M2> to vector<16x128xf32>
  %y = arith.extf %rhs : vector<16x128xf8E4M3FN> to vector<16x128xf32>
  %c = "fp8.join"(%c0) : (vector<4xf32>) -> vector<16x16xf32>
  %d = vector.contract #matmul %x, %y, %c : vector<16x128xf32>, vector<16x128xf32> into vector<16x16xf32>
  %r = "fp8.split"(%d) : (vector<16x16xf32>) -> (vector<4xf32>)
  return %r : vector<4xf32>
}

// CHECK-LABEL: @bf8_bf8_16x16x128(
// CHECK: amdgpu.mfma 16x16x128 {{.*}} : vector<32xf8E5M2>, vector<32xf8E5M2>, vector<4xf32>
// CHECK-NOT: amdgpu.mfma
func.func @bf8_bf8_16x16x128(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<4xf32>) -> (vector<4xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 128} : (!llvm.ptr<3>) -> vector<16x128xf8E5M2>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 128} : (!llvm.ptr<3>) -> vector<16x128xf8E5M2>
  %c = "fp8.join"(%c0) : (vector<4xf32>) -> vector<16x16xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<16x128xf8E5M2>, vector<16x128xf8E5M2> into vector<16x16xf32>
  %r = "fp8.split"(%d) : (vector<16x16xf32>) -> (vector<4xf32>)
  return %r : vector<4xf32>
}

// CHECK-LABEL: @fp8_fp8_32x32x64(
// CHECK: amdgpu.mfma 32x32x64 {{.*}} : vector<32xf8E4M3FN>, vector<32xf8E4M3FN>, vector<16xf32>
// CHECK-NOT: amdgpu.mfma
func.func @fp8_fp8_32x32x64(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<16xf32>) -> (vector<16xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<32x64xf8E4M3FN>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<32x64xf8E4M3FN>
  %c = "fp8.join"(%c0) : (vector<16xf32>) -> vector<32x32xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<32x64xf8E4M3FN>, vector<32x64xf8E4M3FN> into vector<32x32xf32>
  %r = "fp8.split"(%d) : (vector<32x32xf32>) -> (vector<16xf32>)
  return %r : vector<16xf32>
}

// CHECK-LABEL: @fp8_bf8_32x32x64(
// CHECK: amdgpu.mfma 32x32x64 {{.*}} : vector<32xf8E5M2>, vector<32xf8E4M3FN>, vector<16xf32>
// CHECK-NOT: amdgpu.mfma
func.func @fp8_bf8_32x32x64(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<16xf32>) -> (vector<16xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<32x64xf8E4M3FN>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<32x64xf8E5M2>
  %x = arith.extf %lhs : vector<32x64xf8E4M3FN> to vector<32x64xf32>
  %y = arith.extf %rhs : vector<32x64xf8E5M2> to vector<32x64xf32>
  %c = "fp8.join"(%c0) : (vector<16xf32>) -> vector<32x32xf32>
  %d = vector.contract #matmul %x, %y, %c : vector<32x64xf32>, vector<32x64xf32> into vector<32x32xf32>
  %r = "fp8.split"(%d) : (vector<32x32xf32>) -> (vector<16xf32>)
  return %r : vector<16xf32>
}

// CHECK-LABEL: @bf8_fp8_32x32x64(
// CHECK: amdgpu.mfma 32x32x64 {{.*}} : vector<32xf8E4M3FN>, vector<32xf8E5M2>, vector<16xf32>
// CHECK-NOT: amdgpu.mfma
func.func @bf8_fp8_32x32x64(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<16xf32>) -> (vector<16xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<32x64xf8E5M2>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<32x64xf8E4M3FN>
  %x = arith.extf %lhs : vector<32x64xf8E5M2> to vector<32x64xf32>
  %y = arith.extf %rhs : vector<32x64xf8E4M3FN> to vector<32x64xf32>
  %c = "fp8.join"(%c0) : (vector<16xf32>) -> vector<32x32xf32>
  %d = vector.contract #matmul %x, %y, %c : vector<32x64xf32>, vector<32x64xf32> into vector<32x32xf32>
  %r = "fp8.split"(%d) : (vector<32x32xf32>) -> (vector<16xf32>)
  return %r : vector<16xf32>
}

// CHECK-LABEL: @bf8_bf8_32x32x64(
// CHECK: amdgpu.mfma 32x32x64 {{.*}} : vector<32xf8E5M2>, vector<32xf8E5M2>, vector<16xf32>
// CHECK-NOT: amdgpu.mfma
func.func @bf8_bf8_32x32x64(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: vector<16xf32>) -> (vector<16xf32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<32x64xf8E5M2>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<32x64xf8E5M2>
  %c = "fp8.join"(%c0) : (vector<16xf32>) -> vector<32x32xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<32x64xf8E5M2>, vector<32x64xf8E5M2> into vector<32x32xf32>
  %r = "fp8.split"(%d) : (vector<32x32xf32>) -> (vector<16xf32>)
  return %r : vector<16xf32>
}

// RUN: fp8-opt %s --target sm_90a --lower-contract | filecheck %s

!atom = vector<4xf32>
#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}

// CHECK-LABEL: @one_instruction(
// CHECK: nvvm.wgmma.fence.aligned
// CHECK: nvvm.wgmma.mma_async {{.*}}<m = 64, n = 8, k = 32>, D[<f32>, <one>], A[<e5m2>{{.*}}B[<e5m2>
// CHECK-NEXT: nvvm.wgmma.commit.group
func.func @one_instruction(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %c0: !atom) -> !atom {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<64x32xf8E5M2>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<8x32xf8E5M2>
  %c = "fp8.join"(%c0) : (!atom) -> vector<64x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<64x32xf8E5M2>, vector<8x32xf8E5M2> into vector<64x8xf32>
  %r:1 = "fp8.split"(%d) : (vector<64x8xf32>) -> (!atom)
  return %r#0 : !atom
}

// Only the first step overwrites the sums.
// CHECK-LABEL: @mixed_types_from_zero(
// CHECK: %[[FIRST:.*]] = nvvm.wgmma.mma_async {{.*}}<m = 64, n = 24, k = 32>, D[<f32>, <zero>], A[<e5m2>{{.*}}B[<e4m3>
// CHECK: nvvm.wgmma.mma_async {{.*}}%[[FIRST]], <m = 64, n = 24, k = 32>, D[<f32>, <one>]
// CHECK-NEXT: nvvm.wgmma.commit.group
func.func @mixed_types_from_zero(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> !atom {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<64x64xf8E5M2>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<24x64xf8E4M3FN>
  %c = arith.constant dense<0.0> : vector<64x24xf32>
  %x = arith.extf %lhs : vector<64x64xf8E5M2> to vector<64x64xf32>
  %y = arith.extf %rhs : vector<24x64xf8E4M3FN> to vector<24x64xf32>
  %d = vector.contract #matmul %x, %y, %c : vector<64x64xf32>, vector<24x64xf32> into vector<64x24xf32>
  %r:3 = "fp8.split"(%d) : (vector<64x24xf32>) -> (!atom, !atom, !atom)
  return %r#0 : !atom
}

// CHECK-LABEL: @two_slabs_of_bf16(
// CHECK-COUNT-4: nvvm.wgmma.mma_async {{.*}}<m = 64, n = 16, k = 16>{{.*}}A[<bf16>{{.*}}B[<bf16>
// CHECK-NEXT: nvvm.wgmma.commit.group
func.func @two_slabs_of_bf16(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> !atom {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<128x32xbf16>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<16x32xbf16>
  %c = arith.constant dense<0.0> : vector<128x16xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<128x32xbf16>, vector<16x32xbf16> into vector<128x16xf32>
  %r:4 = "fp8.split"(%d) : (vector<128x16xf32>) -> (!atom, !atom, !atom, !atom)
  return %r#0 : !atom
}

// CHECK-LABEL: @signed_by_unsigned(
// CHECK: nvvm.wgmma.mma_async {{.*}}<m = 64, n = 8, k = 32>, D[<s32>, <zero>], A[<s8>{{.*}}B[<u8>
func.func @signed_by_unsigned(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>) -> (vector<4xi32>) {
  %lhs = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<64x32xi8>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<8x32xi8>
  %x = arith.extsi %lhs : vector<64x32xi8> to vector<64x32xi32>
  %y = arith.extui %rhs : vector<8x32xi8> to vector<8x32xi32>
  %c = arith.constant dense<0> : vector<64x8xi32>
  %d = vector.contract #matmul %x, %y, %c : vector<64x32xi32>, vector<8x32xi32> into vector<64x8xi32>
  %r = "fp8.split"(%d) : (vector<64x8xi32>) -> vector<4xi32>
  return %r : vector<4xi32>
}

// A left operand in registers has no op.
// CHECK-LABEL: @left_operand_in_registers(
// CHECK: nvvm.wgmma.fence.aligned
// CHECK-COUNT-2: llvm.inline_asm {{.*}}wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {$0, $1, $2, $3}, {$8, $9, $10, $11}, $12
// CHECK: nvvm.wgmma.commit.group
func.func @left_operand_in_registers(%x: vector<4xi32>, %y: vector<4xi32>, %b: !llvm.ptr<3>) -> !atom {
  %lhs = "fp8.join"(%x, %y) : (vector<4xi32>, vector<4xi32>) -> vector<64x32xf16>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<8x32xf16>
  %c = arith.constant dense<0.0> : vector<64x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<64x32xf16>, vector<8x32xf16> into vector<64x8xf32>
  %r = "fp8.split"(%d) : (vector<64x8xf32>) -> !atom
  return %r : !atom
}

// An offset of whole chunks is added to the converted address, unless the tile saves registers.
// CHECK-LABEL: @descriptors_of_an_offset(
// CHECK-SAME: %[[BASE:.*]]: !llvm.ptr<3>
// CHECK: %[[MOVED:.*]] = llvm.getelementptr %[[BASE]][4096]
// CHECK: llvm.ptrtoint %[[BASE]]
// CHECK: arith.addi {{.*}}%c256_i32
// CHECK: llvm.ptrtoint %[[MOVED]]
// CHECK-NOT: arith.addi
func.func @descriptors_of_an_offset(%base: !llvm.ptr<3>) -> !atom {
  %moved = llvm.getelementptr %base[4096] : (!llvm.ptr<3>) -> !llvm.ptr<3>, i8
  %lhs = "fp8.shared_tile"(%moved) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<64x32xf8E5M2>
  %rhs = "fp8.shared_tile"(%moved) {row_bytes = 32, saves_registers} : (!llvm.ptr<3>) -> vector<8x32xf8E5M2>
  %c = arith.constant dense<0.0> : vector<64x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<64x32xf8E5M2>, vector<8x32xf8E5M2> into vector<64x8xf32>
  %r = "fp8.split"(%d) : (vector<64x8xf32>) -> !atom
  return %r : !atom
}

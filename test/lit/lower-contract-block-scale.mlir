// RUN: fp8-opt %s --target sm_120a --lower-contract | filecheck %s
// RUN: not fp8-opt %s --target sm_89 --lower-contract 2>&1 | filecheck %s --check-prefix ADA

// ADA: sm_89 has no matrix instruction for {{.*}}, with an f8E8M0FNU scale for every 32

#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}

// CHECK-LABEL: @mxfp8(
// CHECK: nvvm.mma.block_scale {{.*}}k = 32>, multiplicand_a_ptx_type = e4m3, multiplicand_b_ptx_type = e5m2, scale_vec_size = x1, block_scale_format = ue8m0, kind = mxf8f6f4 
// CHECK-NOT: block_scale
func.func @mxfp8(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %as: !llvm.ptr<3>, %bs: !llvm.ptr<3>) -> (vector<4xf32>) {
  %a_codes = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf8E4M3FN>
  %a_scales = "fp8.scale_tile"(%as) {block = 32, word_bytes = 64} : (!llvm.ptr<3>) -> vector<16x32xf8E8M0FNU>
  %lhs = arith.scaling_extf %a_codes, %a_scales : vector<16x32xf8E4M3FN>, vector<16x32xf8E8M0FNU> to vector<16x32xf32>
  %b_codes = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<8x32xf8E5M2>
  %b_scales = "fp8.scale_tile"(%bs) {block = 32, word_bytes = 32} : (!llvm.ptr<3>) -> vector<8x32xf8E8M0FNU>
  %rhs = arith.scaling_extf %b_codes, %b_scales : vector<8x32xf8E5M2>, vector<8x32xf8E8M0FNU> to vector<8x32xf32>
  %c = arith.constant dense<0.0> : vector<16x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<16x32xf32>, vector<8x32xf32> into vector<16x8xf32>
  %r:1 = "fp8.split"(%d) : (vector<16x8xf32>) -> (vector<4xf32>)
  return %r#0 : vector<4xf32>
}

// Six-bit codes lose their spare bits, and four-bit ones get a byte each.
// CHECK-LABEL: @mxfp6_by_mxfp4(
// CHECK-DAG: arith.andi {{.*}}, %c1061109567_i32
// CHECK-DAG: llvm.load {{.*}} -> i16
// CHECK: nvvm.mma.block_scale {{.*}}k = 32>, multiplicand_a_ptx_type = e3m2, multiplicand_b_ptx_type = e2m1, scale_vec_size = x1, block_scale_format = ue8m0, kind = mxf8f6f4 
// CHECK-NOT: block_scale
func.func @mxfp6_by_mxfp4(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %as: !llvm.ptr<3>, %bs: !llvm.ptr<3>) -> (vector<4xf32>) {
  %a_codes = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x32xf6E3M2FN>
  %a_scales = "fp8.scale_tile"(%as) {block = 32, word_bytes = 64} : (!llvm.ptr<3>) -> vector<16x32xf8E8M0FNU>
  %lhs = arith.scaling_extf %a_codes, %a_scales : vector<16x32xf6E3M2FN>, vector<16x32xf8E8M0FNU> to vector<16x32xf32>
  %b_codes = "fp8.shared_tile"(%b) {row_bytes = 16} : (!llvm.ptr<3>) -> vector<8x32xf4E2M1FN>
  %b_scales = "fp8.scale_tile"(%bs) {block = 32, word_bytes = 32} : (!llvm.ptr<3>) -> vector<8x32xf8E8M0FNU>
  %rhs = arith.scaling_extf %b_codes, %b_scales : vector<8x32xf4E2M1FN>, vector<8x32xf8E8M0FNU> to vector<8x32xf32>
  %c = arith.constant dense<0.0> : vector<16x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<16x32xf32>, vector<8x32xf32> into vector<16x8xf32>
  %r:1 = "fp8.split"(%d) : (vector<16x8xf32>) -> (vector<4xf32>)
  return %r#0 : vector<4xf32>
}

// CHECK-LABEL: @mxfp4(
// CHECK: nvvm.mma.block_scale {{.*}}k = 64>, multiplicand_a_ptx_type = e2m1, multiplicand_b_ptx_type = e2m1, scale_vec_size = x2, block_scale_format = ue8m0, kind = mxf4 
// CHECK-NOT: block_scale
func.func @mxfp4(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %as: !llvm.ptr<3>, %bs: !llvm.ptr<3>) -> (vector<4xf32>) {
  %a_codes = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x64xf4E2M1FN>
  %a_scales = "fp8.scale_tile"(%as) {block = 32, word_bytes = 64} : (!llvm.ptr<3>) -> vector<16x64xf8E8M0FNU>
  %lhs = arith.scaling_extf %a_codes, %a_scales : vector<16x64xf4E2M1FN>, vector<16x64xf8E8M0FNU> to vector<16x64xf32>
  %b_codes = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<8x64xf4E2M1FN>
  %b_scales = "fp8.scale_tile"(%bs) {block = 32, word_bytes = 32} : (!llvm.ptr<3>) -> vector<8x64xf8E8M0FNU>
  %rhs = arith.scaling_extf %b_codes, %b_scales : vector<8x64xf4E2M1FN>, vector<8x64xf8E8M0FNU> to vector<8x64xf32>
  %c = arith.constant dense<0.0> : vector<16x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<16x64xf32>, vector<8x64xf32> into vector<16x8xf32>
  %r:1 = "fp8.split"(%d) : (vector<16x8xf32>) -> (vector<4xf32>)
  return %r#0 : vector<4xf32>
}

// Where a scale is negative, its codes are negated instead.
// CHECK-LABEL: @nvfp4(
// CHECK: %[[NEGATIVE:.*]] = nvvm.vote.sync any
// CHECK: scf.if %[[NEGATIVE]]
// CHECK: arith.xori {{.*}} : i32
// CHECK: nvvm.mma.block_scale
// CHECK: else
// CHECK: nvvm.mma.block_scale {{.*}}k = 64>, multiplicand_a_ptx_type = e2m1, multiplicand_b_ptx_type = e2m1, scale_vec_size = x4, block_scale_format = ue4m3, kind = mxf4nvf4 
func.func @nvfp4(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %as: !llvm.ptr<3>, %bs: !llvm.ptr<3>) -> (vector<4xf32>) {
  %a_codes = "fp8.shared_tile"(%a) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<16x64xf4E2M1FN>
  %a_scales = "fp8.scale_tile"(%as) {block = 16, word_bytes = 64} : (!llvm.ptr<3>) -> vector<16x64xf8E4M3FN>
  %lhs = arith.scaling_extf %a_codes, %a_scales : vector<16x64xf4E2M1FN>, vector<16x64xf8E4M3FN> to vector<16x64xf32>
  %b_codes = "fp8.shared_tile"(%b) {row_bytes = 32} : (!llvm.ptr<3>) -> vector<8x64xf4E2M1FN>
  %b_scales = "fp8.scale_tile"(%bs) {block = 16, word_bytes = 32} : (!llvm.ptr<3>) -> vector<8x64xf8E4M3FN>
  %rhs = arith.scaling_extf %b_codes, %b_scales : vector<8x64xf4E2M1FN>, vector<8x64xf8E4M3FN> to vector<8x64xf32>
  %c = arith.constant dense<0.0> : vector<16x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<16x64xf32>, vector<8x64xf32> into vector<16x8xf32>
  %r:1 = "fp8.split"(%d) : (vector<16x8xf32>) -> (vector<4xf32>)
  return %r#0 : vector<4xf32>
}

// One register of scales for each operand serves all eight instructions.
// CHECK-LABEL: @selectors(
// CHECK: %[[SA:.*]] = llvm.load {{.*}} -> i32
// CHECK: %[[SB:.*]] = llvm.load {{.*}} -> i32
// CHECK: scaleA[%[[SA]], %c0_i16, %c0_i16] scaleB[%[[SB]], %c0_i16, %c0_i16]
// CHECK: scaleA[%[[SA]], %c0_i16, %c0_i16] scaleB[%[[SB]], %c0_i16, %c1_i16]
// CHECK: scaleA[%[[SA]], %c0_i16, %c1_i16] scaleB[%[[SB]], %c0_i16, %c0_i16]
// CHECK: scaleA[%[[SA]], %c0_i16, %c1_i16] scaleB[%[[SB]], %c0_i16, %c1_i16]
// CHECK: scaleA[%[[SA]], %c2_i16, %c0_i16] scaleB[%[[SB]], %c2_i16, %c0_i16]
// CHECK: scaleA[%[[SA]], %c2_i16, %c0_i16] scaleB[%[[SB]], %c2_i16, %c1_i16]
// CHECK: scaleA[%[[SA]], %c2_i16, %c1_i16] scaleB[%[[SB]], %c2_i16, %c0_i16]
// CHECK: scaleA[%[[SA]], %c2_i16, %c1_i16] scaleB[%[[SB]], %c2_i16, %c1_i16]
func.func @selectors(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %as: !llvm.ptr<3>, %bs: !llvm.ptr<3>) -> (vector<4xf32>, vector<4xf32>, vector<4xf32>, vector<4xf32>) {
  %a_codes = "fp8.shared_tile"(%a) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<32x128xf4E2M1FN>
  %a_scales = "fp8.scale_tile"(%as) {block = 32, word_bytes = 128} : (!llvm.ptr<3>) -> vector<32x128xf8E8M0FNU>
  %lhs = arith.scaling_extf %a_codes, %a_scales : vector<32x128xf4E2M1FN>, vector<32x128xf8E8M0FNU> to vector<32x128xf32>
  %b_codes = "fp8.shared_tile"(%b) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<16x128xf4E2M1FN>
  %b_scales = "fp8.scale_tile"(%bs) {block = 32, word_bytes = 64} : (!llvm.ptr<3>) -> vector<16x128xf8E8M0FNU>
  %rhs = arith.scaling_extf %b_codes, %b_scales : vector<16x128xf4E2M1FN>, vector<16x128xf8E8M0FNU> to vector<16x128xf32>
  %c = arith.constant dense<0.0> : vector<32x16xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<32x128xf32>, vector<16x128xf32> into vector<32x16xf32>
  %r:4 = "fp8.split"(%d) : (vector<32x16xf32>) -> (vector<4xf32>, vector<4xf32>, vector<4xf32>, vector<4xf32>)
  return %r#0, %r#1, %r#2, %r#3 : vector<4xf32>, vector<4xf32>, vector<4xf32>, vector<4xf32>
}

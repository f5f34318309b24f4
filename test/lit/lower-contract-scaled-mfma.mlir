// RUN: fp8-opt %s --target gfx950 --lower-contract | filecheck %s
// RUN: not fp8-opt %s --target sm_89 --lower-contract 2>&1 | filecheck %s --check-prefix ADA

// ADA: sm_89 has no matrix instruction for {{.*}}, with an f8E8M0FNU scale for every 32

#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}

// A lane's bytes are two runs of 16, and its nibbles one run of 32. B goes first.
// CHECK-LABEL: @mxfp8_by_mxfp4(
// CHECK-COUNT-3: llvm.load {{.*}} -> vector<4xi32>
// CHECK: amdgpu.scaled_mfma 16x16x128 {{.*}} : vector<4xf8E8M0FNU>, vector<32xf4E2M1FN>, vector<4xf8E8M0FNU>, vector<32xf8E5M2>, vector<4xf32>
// CHECK-NOT: mfma
func.func @mxfp8_by_mxfp4(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %as: !llvm.ptr<3>, %bs: !llvm.ptr<3>) -> (vector<4xf32>) {
  %a_codes = "fp8.shared_tile"(%a) {row_bytes = 128} : (!llvm.ptr<3>) -> vector<16x128xf8E5M2>
  %a_scales = "fp8.scale_tile"(%as) {block = 32, word_bytes = 64} : (!llvm.ptr<3>) -> vector<16x128xf8E8M0FNU>
  %lhs = arith.scaling_extf %a_codes, %a_scales : vector<16x128xf8E5M2>, vector<16x128xf8E8M0FNU> to vector<16x128xf32>
  %b_codes = "fp8.shared_tile"(%b) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<16x128xf4E2M1FN>
  %b_scales = "fp8.scale_tile"(%bs) {block = 32, word_bytes = 64} : (!llvm.ptr<3>) -> vector<16x128xf8E8M0FNU>
  %rhs = arith.scaling_extf %b_codes, %b_scales : vector<16x128xf4E2M1FN>, vector<16x128xf8E8M0FNU> to vector<16x128xf32>
  %c = arith.constant dense<0.0> : vector<16x16xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<16x128xf32>, vector<16x128xf32> into vector<16x16xf32>
  %r:1 = "fp8.split"(%d) : (vector<16x16xf32>) -> (vector<4xf32>)
  return %r#0 : vector<4xf32>
}

// A word of scales serves two instructions.
// CHECK-LABEL: @square(
// CHECK: amdgpu.scaled_mfma 32x32x64 (%[[SB:[0-9]+]][0] * {{.*}}) * (%[[SA:[0-9]+]][0] * 
// CHECK: amdgpu.scaled_mfma 32x32x64 (%[[SB]][2] * {{.*}}) * (%[[SA]][2] * 
// CHECK-NOT: mfma
func.func @square(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %as: !llvm.ptr<3>, %bs: !llvm.ptr<3>) -> (vector<16xf32>) {
  %a_codes = "fp8.shared_tile"(%a) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<32x128xf4E2M1FN>
  %a_scales = "fp8.scale_tile"(%as) {block = 32, word_bytes = 128} : (!llvm.ptr<3>) -> vector<32x128xf8E8M0FNU>
  %lhs = arith.scaling_extf %a_codes, %a_scales : vector<32x128xf4E2M1FN>, vector<32x128xf8E8M0FNU> to vector<32x128xf32>
  %b_codes = "fp8.shared_tile"(%b) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<32x128xf4E2M1FN>
  %b_scales = "fp8.scale_tile"(%bs) {block = 32, word_bytes = 128} : (!llvm.ptr<3>) -> vector<32x128xf8E8M0FNU>
  %rhs = arith.scaling_extf %b_codes, %b_scales : vector<32x128xf4E2M1FN>, vector<32x128xf8E8M0FNU> to vector<32x128xf32>
  %c = arith.constant dense<0.0> : vector<32x32xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<32x128xf32>, vector<32x128xf32> into vector<32x32xf32>
  %r:1 = "fp8.split"(%d) : (vector<32x32xf32>) -> (vector<16xf32>)
  return %r#0 : vector<16xf32>
}

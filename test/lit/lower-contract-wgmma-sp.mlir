// RUN: fp8-opt %s --target sm_90a --lower-contract | filecheck %s --check-prefix WGMMA
// RUN: not fp8-opt %s --target sm_89 --lower-contract 2>&1 | filecheck %s --check-prefix NONE

!atom = vector<4xf32>
#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}

// Each step takes its own word of metadata.
// WGMMA-LABEL: @two_steps(
// WGMMA: %[[FIRST:.*]] = llvm.inline_asm has_side_effects "", "=r,0" %arg2
// WGMMA: %[[SECOND:.*]] = llvm.inline_asm has_side_effects "", "=r,0" %arg3
// WGMMA: nvvm.wgmma.fence.aligned
// WGMMA: wgmma.mma_async.sp.sync.aligned.m64n8k64.f32.e5m2.e5m2 {{.*}}%[[FIRST]],
// WGMMA: wgmma.mma_async.sp.sync.aligned.m64n8k64.f32.e5m2.e5m2 {{.*}}%[[SECOND]],
// WGMMA: nvvm.wgmma.commit.group
// NONE: error: {{.*}}sm_89 has no matrix instruction for 64x8x128 of sparse f8E5M2 by f8E5M2
func.func @two_steps(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %e0: i32, %e1: i32) -> !atom {
  %lhs = "fp8.sparse_tile"(%a, %e0, %e1) {row_bytes = 64} : (!llvm.ptr<3>, i32, i32) -> vector<64x128xf8E5M2>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 128} : (!llvm.ptr<3>) -> vector<8x128xf8E5M2>
  %c = arith.constant dense<0.0> : vector<64x8xf32>
  %d = vector.contract #matmul %lhs, %rhs, %c : vector<64x128xf8E5M2>, vector<8x128xf8E5M2> into vector<64x8xf32>
  %r = "fp8.split"(%d) : (vector<64x8xf32>) -> !atom
  return %r : !atom
}

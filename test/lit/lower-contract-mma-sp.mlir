// RUN: fp8-opt %s --target sm_80 --lower-contract | filecheck %s

#matmul = {
  indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>,
                   affine_map<(m, n, k) -> (m, n)>],
  iterator_types = ["parallel", "parallel", "reduction"]
}

// Each 16 rows take their own word of metadata.
// CHECK-LABEL: @signed_by_unsigned(
// CHECK: nvvm.mma.sp.sync {{.*}}sparseMetadata[%arg2]{{.*}}m = 16, n = 8, k = 64
// CHECK: nvvm.mma.sp.sync {{.*}}sparseMetadata[%arg3]{{.*}}s8{{.*}}u8
func.func @signed_by_unsigned(%a: !llvm.ptr<3>, %b: !llvm.ptr<3>, %e0: i32, %e1: i32)
    -> (vector<4xi32>, vector<4xi32>) {
  %lhs = "fp8.sparse_tile"(%a, %e0, %e1) {row_bytes = 32} : (!llvm.ptr<3>, i32, i32) -> vector<32x64xi8>
  %rhs = "fp8.shared_tile"(%b) {row_bytes = 64} : (!llvm.ptr<3>) -> vector<8x64xi8>
  %x = arith.extsi %lhs : vector<32x64xi8> to vector<32x64xi32>
  %y = arith.extui %rhs : vector<8x64xi8> to vector<8x64xi32>
  %c = arith.constant dense<0> : vector<32x8xi32>
  %d = vector.contract #matmul %x, %y, %c : vector<32x64xi32>, vector<8x64xi32> into vector<32x8xi32>
  %r:2 = "fp8.split"(%d) : (vector<32x8xi32>) -> (vector<4xi32>, vector<4xi32>)
  return %r#0, %r#1 : vector<4xi32>, vector<4xi32>
}

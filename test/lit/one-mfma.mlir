// A matmul of one instruction's shape, at each step from linalg to the instruction.

// RUN: fp8-opt %S/../../samples/mlir/one_mfma.mlir --target gfx942 \
// RUN:   --normalise --raise --fuse-epilogue --repack --select > %t.selected
// RUN: filecheck %s --check-prefix SELECT < %t.selected

// SELECT: "fp8.scaled_matmul"
// SELECT: config = "tile_m=16,tile_n=16,tile_k=32,

// RUN: fp8-opt %t.selected --target gfx942 --tile > %t.tiled
// RUN: filecheck %s --check-prefix TILE < %t.tiled

// TILE: workgroup_size = [64, 1, 1]
// TILE: %[[A:.*]] = "fp8.shared_tile"{{.*}} -> tensor<16x32xf8E4M3FNUZ>
// TILE: %[[B:.*]] = "fp8.shared_tile"{{.*}} -> tensor<16x32xf8E4M3FNUZ>
// TILE: linalg.matmul {{.*}} ins(%[[A]], %[[B]] :
// TILE-NOT: linalg.matmul

// RUN: fp8-opt %t.tiled --target gfx942 --vectorize > %t.vectorized
// RUN: filecheck %s --check-prefix VECTOR < %t.vectorized

// VECTOR-NOT: linalg.matmul
// VECTOR: vector.contract {{.*}} into vector<16x16xf32>
// VECTOR-NOT: vector.contract

// RUN: fp8-opt %t.vectorized --target gfx942 \
// RUN:   --lower-contract --lower-casts --store-as-bytes --export > %t.lowered
// RUN: filecheck %s --check-prefix AMDGPU < %t.lowered

// AMDGPU-NOT: scf.for
// AMDGPU: %[[SUMS:.*]] = amdgpu.mfma 16x16x32 {{.*}} : vector<8xf8E4M3FNUZ>, vector<8xf8E4M3FNUZ>, vector<4xf32>
// AMDGPU-NOT: amdgpu.mfma
// AMDGPU: llvm.store %[[SUMS]]

// RUN: iree-compile %t.lowered --compile-to=executable-targets | filecheck %s --check-prefix ROCDL

// ROCDL: rocdl.mfma.f32.16x16x32.fp8.fp8 {{.*}} : (i64, i64, vector<4xf32>) -> vector<4xf32>
// ROCDL-NOT: rocdl.mfma

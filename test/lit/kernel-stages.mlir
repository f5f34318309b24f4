// One hand-written matmul through the stages that make its kernel. Each reads the last one's text.
// RUN: fp8-opt %s --select --config tile_m=64,tile_n=32,tile_k=128,stages=2,loader=tma > %t.select
// RUN: filecheck %s --check-prefix SELECT < %t.select
// RUN: fp8-opt %t.select --describe --tile > %t.tile
// RUN: filecheck %s --check-prefix TILE < %t.tile
// RUN: fp8-opt %t.tile --vectorize > %t.vectorize
// RUN: filecheck %s --check-prefix VECTORIZE < %t.vectorize
// RUN: fp8-opt %t.vectorize --lower-contract | filecheck %s --check-prefix CONTRACT
// RUN: fp8-opt %s --target cpu --lower-to-linalg | filecheck %s --check-prefix CPU

// SELECT: kernels = [{config = "tile_m=64,tile_n=32,tile_k=128,stages=2,loader=tma"}]

// TILE: hal.executable private @[[KERNEL:[a-z0-9_]+]]
// TILE: %[[A:.*]] = "fp8.shared_tile"{{.*}} -> tensor<64x128xf8E4M3FN>
// TILE: %[[B:.*]] = "fp8.shared_tile"{{.*}} -> tensor<32x128xf8E5M2>
// TILE: linalg.matmul {{.*}} ins(%[[A]], %[[B]] :
// TILE: func.func @layer({{.*}}iree.reflection = {fp8_iree = {{.*}}wgmma.m64n32k32
// TILE: flow.dispatch @[[KERNEL]]::{{.*}}(%arg0, %arg1, %arg2, %arg3)

// VECTORIZE-NOT: linalg.matmul
// VECTORIZE: vector.contract {{.*}} into vector<64x32xf32>

// CONTRACT-NOT: vector.contract
// CONTRACT-COUNT-4: nvvm.wgmma.mma_async {{.*}}<m = 64, n = 32, k = 32>{{.*}}A[<e4m3>{{.*}}B[<e5m2>
// CONTRACT-NOT: "fp8.

// CPU: tensor.extract %arg2
// CPU: linalg.matmul ins({{.*}} : tensor<128x256xf64>, tensor<256x64xf64>)
// CPU: arith.truncf {{.*}} : f32 to bf16
func.func @layer(%a: tensor<128x256xf8E4M3FN>, %b: tensor<64x256xf8E5M2>, %scale: tensor<128x2xf32>,
                 %bias: tensor<64xf32>) -> tensor<128x64xbf16> {
  %result = "fp8.scaled_matmul"(%a, %b, %scale, %bias) ({
  ^bb0(%sum: f32, %x: f32):
    %biased = arith.addf %sum, %x : f32
    %narrow = arith.truncf %biased : f32 to bf16
    "fp8.yield"(%narrow) : (bf16) -> ()
  }, {}) {
    lhs = {format = f8E4M3FN, map = affine_map<(m, n, k) -> (m, k)>,
           scale = affine_map<(m, n, k) -> (m, k floordiv 128)>},
    rhs = {format = f8E5M2, map = affine_map<(m, n, k) -> (n, k)>},
    input_maps = [affine_map<(m, n, k) -> (n)>],
    result_maps = [affine_map<(m, n, k) -> (m, n)>]
  } : (tensor<128x256xf8E4M3FN>, tensor<64x256xf8E5M2>, tensor<128x2xf32>, tensor<64xf32>) -> tensor<128x64xbf16>
  return %result : tensor<128x64xbf16>
}

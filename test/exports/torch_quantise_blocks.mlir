module {
  func.func @main(%arg0: !torch.vtensor<[?,200],bf16>) -> (!torch.vtensor<[?,200],f8E4M3FN>, !torch.vtensor<[?,2],f32>) {
    %int0 = torch.constant.int 0
    %0 = torch.aten.size.int %arg0, %int0 : !torch.vtensor<[?,200],bf16>, !torch.int -> !torch.int
    %int0_0 = torch.constant.int 0
    %int56 = torch.constant.int 56
    %1 = torch.prim.ListConstruct %int0_0, %int56 : (!torch.int, !torch.int) -> !torch.list<int>
    %str = torch.constant.str "constant"
    %none = torch.constant.none
    %2 = torch.aten.pad %arg0, %1, %str, %none : !torch.vtensor<[?,200],bf16>, !torch.list<int>, !torch.str, !torch.none -> !torch.vtensor<[?,256],bf16>
    %int-1 = torch.constant.int -1
    %int128 = torch.constant.int 128
    %3 = torch.prim.ListConstruct %0, %int-1, %int128 : (!torch.int, !torch.int, !torch.int) -> !torch.list<int>
    %4 = torch.aten.view %2, %3 : !torch.vtensor<[?,256],bf16>, !torch.list<int> -> !torch.vtensor<[?,2,128],bf16>
    %5 = torch.aten.abs %4 : !torch.vtensor<[?,2,128],bf16> -> !torch.vtensor<[?,2,128],bf16>
    %none_1 = torch.constant.none
    %none_2 = torch.constant.none
    %int15 = torch.constant.int 15
    %cpu = torch.constant.device "cpu"
    %int0_3 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %5, %none_1, %none_2, %int15, %cpu, %int0_3 : !torch.vtensor<[?,2,128],bf16>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int6 = torch.constant.int 6
    %none_4 = torch.constant.none
    %none_5 = torch.constant.none
    %none_6 = torch.constant.none
    %false = torch.constant.bool false
    %none_7 = torch.constant.none
    %6 = torch.aten._to_copy %5, %int6, %none_4, %none_5, %none_6, %false, %none_7 : !torch.vtensor<[?,2,128],bf16>, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !torch.vtensor<[?,2,128],f32>
    %int2 = torch.constant.int 2
    %7 = torch.prim.ListConstruct %int2 : (!torch.int) -> !torch.list<int>
    %false_8 = torch.constant.bool false
    %8 = torch.aten.amax %6, %7, %false_8 : !torch.vtensor<[?,2,128],f32>, !torch.list<int>, !torch.bool -> !torch.vtensor<[?,2],f32>
    %int-1_9 = torch.constant.int -1
    %9 = torch.prim.ListConstruct %0, %int-1_9 : (!torch.int, !torch.int) -> !torch.list<int>
    %10 = torch.aten.view %8, %9 : !torch.vtensor<[?,2],f32>, !torch.list<int> -> !torch.vtensor<[?,2],f32>
    %float1.000000e-04 = torch.constant.float 1.000000e-04
    %none_10 = torch.constant.none
    %11 = torch.aten.clamp %10, %float1.000000e-04, %none_10 : !torch.vtensor<[?,2],f32>, !torch.float, !torch.none -> !torch.vtensor<[?,2],f32>
    %int448 = torch.constant.int 448
    %12 = torch.aten.div.Scalar %11, %int448 : !torch.vtensor<[?,2],f32>, !torch.int -> !torch.vtensor<[?,2],f32>
    %int2_11 = torch.constant.int 2
    %13 = torch.aten.unsqueeze %12, %int2_11 : !torch.vtensor<[?,2],f32>, !torch.int -> !torch.vtensor<[?,2,1],f32>
    %14 = torch.aten.reciprocal %13 : !torch.vtensor<[?,2,1],f32> -> !torch.vtensor<[?,2,1],f32>
    %int1 = torch.constant.int 1
    %15 = torch.aten.mul.Scalar %14, %int1 : !torch.vtensor<[?,2,1],f32>, !torch.int -> !torch.vtensor<[?,2,1],f32>
    %16 = torch.aten.mul.Tensor %4, %15 : !torch.vtensor<[?,2,128],bf16>, !torch.vtensor<[?,2,1],f32> -> !torch.vtensor<[?,2,128],f32>
    %none_12 = torch.constant.none
    %none_13 = torch.constant.none
    %int6_14 = torch.constant.int 6
    %cpu_15 = torch.constant.device "cpu"
    %int0_16 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %16, %none_12, %none_13, %int6_14, %cpu_15, %int0_16 : !torch.vtensor<[?,2,128],f32>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int24 = torch.constant.int 24
    %none_17 = torch.constant.none
    %none_18 = torch.constant.none
    %none_19 = torch.constant.none
    %false_20 = torch.constant.bool false
    %none_21 = torch.constant.none
    %17 = torch.aten._to_copy %16, %int24, %none_17, %none_18, %none_19, %false_20, %none_21 : !torch.vtensor<[?,2,128],f32>, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !torch.vtensor<[?,2,128],f8E4M3FN>
    %int-1_22 = torch.constant.int -1
    %18 = torch.prim.ListConstruct %0, %int-1_22 : (!torch.int, !torch.int) -> !torch.list<int>
    %19 = torch.aten.view %17, %18 : !torch.vtensor<[?,2,128],f8E4M3FN>, !torch.list<int> -> !torch.vtensor<[?,256],f8E4M3FN>
    %int0_23 = torch.constant.int 0
    %int0_24 = torch.constant.int 0
    %int9223372036854775807 = torch.constant.int 9223372036854775807
    %int1_25 = torch.constant.int 1
    %20 = torch.aten.slice.Tensor %19, %int0_23, %int0_24, %int9223372036854775807, %int1_25 : !torch.vtensor<[?,256],f8E4M3FN>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?,256],f8E4M3FN>
    %int1_26 = torch.constant.int 1
    %int0_27 = torch.constant.int 0
    %int200 = torch.constant.int 200
    %int1_28 = torch.constant.int 1
    %21 = torch.aten.slice.Tensor %20, %int1_26, %int0_27, %int200, %int1_28 : !torch.vtensor<[?,256],f8E4M3FN>, !torch.int, !torch.int, !torch.int, !torch.int -> !torch.vtensor<[?,200],f8E4M3FN>
    %int0_29 = torch.constant.int 0
    %22 = torch.aten.clone %21, %int0_29 : !torch.vtensor<[?,200],f8E4M3FN>, !torch.int -> !torch.vtensor<[?,200],f8E4M3FN>
    return %22, %12 : !torch.vtensor<[?,200],f8E4M3FN>, !torch.vtensor<[?,2],f32>
  }
}

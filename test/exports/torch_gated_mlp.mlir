module {
  func.func @main(%arg0: !torch.vtensor<[?,64],bf16>, %arg1: !torch.vtensor<[1024,64],f8E4M3FN>, %arg2: !torch.vtensor<[1,1024],f32>, %arg3: !torch.vtensor<[64,512],f8E4M3FN>, %arg4: !torch.vtensor<[1,64],f32>) -> !torch.vtensor<[?,64],bf16> {
    %0 = torch.aten.abs %arg0 : !torch.vtensor<[?,64],bf16> -> !torch.vtensor<[?,64],bf16>
    %int1 = torch.constant.int 1
    %1 = torch.prim.ListConstruct %int1 : (!torch.int) -> !torch.list<int>
    %true = torch.constant.bool true
    %2 = torch.aten.amax %0, %1, %true : !torch.vtensor<[?,64],bf16>, !torch.list<int>, !torch.bool -> !torch.vtensor<[?,1],bf16>
    %none = torch.constant.none
    %none_0 = torch.constant.none
    %int15 = torch.constant.int 15
    %cpu = torch.constant.device "cpu"
    %int0 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %2, %none, %none_0, %int15, %cpu, %int0 : !torch.vtensor<[?,1],bf16>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int6 = torch.constant.int 6
    %none_1 = torch.constant.none
    %none_2 = torch.constant.none
    %none_3 = torch.constant.none
    %false = torch.constant.bool false
    %none_4 = torch.constant.none
    %3 = torch.aten._to_copy %2, %int6, %none_1, %none_2, %none_3, %false, %none_4 : !torch.vtensor<[?,1],bf16>, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !torch.vtensor<[?,1],f32>
    %float1.000000e-09 = torch.constant.float 1.000000e-09
    %none_5 = torch.constant.none
    %4 = torch.aten.clamp %3, %float1.000000e-09, %none_5 : !torch.vtensor<[?,1],f32>, !torch.float, !torch.none -> !torch.vtensor<[?,1],f32>
    %int448 = torch.constant.int 448
    %5 = torch.aten.div.Scalar %4, %int448 : !torch.vtensor<[?,1],f32>, !torch.int -> !torch.vtensor<[?,1],f32>
    %6 = torch.aten.div.Tensor %arg0, %5 : !torch.vtensor<[?,64],bf16>, !torch.vtensor<[?,1],f32> -> !torch.vtensor<[?,64],f32>
    %none_6 = torch.constant.none
    %none_7 = torch.constant.none
    %int6_8 = torch.constant.int 6
    %cpu_9 = torch.constant.device "cpu"
    %int0_10 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %6, %none_6, %none_7, %int6_8, %cpu_9, %int0_10 : !torch.vtensor<[?,64],f32>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int24 = torch.constant.int 24
    %none_11 = torch.constant.none
    %none_12 = torch.constant.none
    %none_13 = torch.constant.none
    %false_14 = torch.constant.bool false
    %none_15 = torch.constant.none
    %7 = torch.aten._to_copy %6, %int24, %none_11, %none_12, %none_13, %false_14, %none_15 : !torch.vtensor<[?,64],f32>, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !torch.vtensor<[?,64],f8E4M3FN>
    %8 = torch.aten.t %arg1 : !torch.vtensor<[1024,64],f8E4M3FN> -> !torch.vtensor<[64,1024],f8E4M3FN>
    %none_16 = torch.constant.none
    %none_17 = torch.constant.none
    %int15_18 = torch.constant.int 15
    %false_19 = torch.constant.bool false
    %9 = torch.aten._scaled_mm %7, %8, %5, %arg2, %none_16, %none_17, %int15_18, %false_19 : !torch.vtensor<[?,64],f8E4M3FN>, !torch.vtensor<[64,1024],f8E4M3FN>, !torch.vtensor<[?,1],f32>, !torch.vtensor<[1,1024],f32>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[?,1024],bf16>
    %int512 = torch.constant.int 512
    %int-1 = torch.constant.int -1
    %10 = torch.aten.split.Tensor %9, %int512, %int-1 : !torch.vtensor<[?,1024],bf16>, !torch.int, !torch.int -> !torch.list<vtensor>
    %11:2 = torch.prim.ListUnpack %10 : !torch.list<vtensor> -> !torch.vtensor<[?,512],bf16>, !torch.vtensor<[?,512],bf16>
    %12 = torch.aten.silu %11#0 : !torch.vtensor<[?,512],bf16> -> !torch.vtensor<[?,512],bf16>
    %13 = torch.aten.mul.Tensor %12, %11#1 : !torch.vtensor<[?,512],bf16>, !torch.vtensor<[?,512],bf16> -> !torch.vtensor<[?,512],bf16>
    %14 = torch.aten.abs %13 : !torch.vtensor<[?,512],bf16> -> !torch.vtensor<[?,512],bf16>
    %int1_20 = torch.constant.int 1
    %15 = torch.prim.ListConstruct %int1_20 : (!torch.int) -> !torch.list<int>
    %true_21 = torch.constant.bool true
    %16 = torch.aten.amax %14, %15, %true_21 : !torch.vtensor<[?,512],bf16>, !torch.list<int>, !torch.bool -> !torch.vtensor<[?,1],bf16>
    %none_22 = torch.constant.none
    %none_23 = torch.constant.none
    %int15_24 = torch.constant.int 15
    %cpu_25 = torch.constant.device "cpu"
    %int0_26 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %16, %none_22, %none_23, %int15_24, %cpu_25, %int0_26 : !torch.vtensor<[?,1],bf16>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int6_27 = torch.constant.int 6
    %none_28 = torch.constant.none
    %none_29 = torch.constant.none
    %none_30 = torch.constant.none
    %false_31 = torch.constant.bool false
    %none_32 = torch.constant.none
    %17 = torch.aten._to_copy %16, %int6_27, %none_28, %none_29, %none_30, %false_31, %none_32 : !torch.vtensor<[?,1],bf16>, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !torch.vtensor<[?,1],f32>
    %float1.000000e-09_33 = torch.constant.float 1.000000e-09
    %none_34 = torch.constant.none
    %18 = torch.aten.clamp %17, %float1.000000e-09_33, %none_34 : !torch.vtensor<[?,1],f32>, !torch.float, !torch.none -> !torch.vtensor<[?,1],f32>
    %int448_35 = torch.constant.int 448
    %19 = torch.aten.div.Scalar %18, %int448_35 : !torch.vtensor<[?,1],f32>, !torch.int -> !torch.vtensor<[?,1],f32>
    %20 = torch.aten.div.Tensor %13, %19 : !torch.vtensor<[?,512],bf16>, !torch.vtensor<[?,1],f32> -> !torch.vtensor<[?,512],f32>
    %none_36 = torch.constant.none
    %none_37 = torch.constant.none
    %int6_38 = torch.constant.int 6
    %cpu_39 = torch.constant.device "cpu"
    %int0_40 = torch.constant.int 0
    torch.aten._assert_tensor_metadata %20, %none_36, %none_37, %int6_38, %cpu_39, %int0_40 : !torch.vtensor<[?,512],f32>, !torch.none, !torch.none, !torch.int, !torch.Device, !torch.int
    %int24_41 = torch.constant.int 24
    %none_42 = torch.constant.none
    %none_43 = torch.constant.none
    %none_44 = torch.constant.none
    %false_45 = torch.constant.bool false
    %none_46 = torch.constant.none
    %21 = torch.aten._to_copy %20, %int24_41, %none_42, %none_43, %none_44, %false_45, %none_46 : !torch.vtensor<[?,512],f32>, !torch.int, !torch.none, !torch.none, !torch.none, !torch.bool, !torch.none -> !torch.vtensor<[?,512],f8E4M3FN>
    %22 = torch.aten.t %arg3 : !torch.vtensor<[64,512],f8E4M3FN> -> !torch.vtensor<[512,64],f8E4M3FN>
    %none_47 = torch.constant.none
    %none_48 = torch.constant.none
    %int15_49 = torch.constant.int 15
    %false_50 = torch.constant.bool false
    %23 = torch.aten._scaled_mm %21, %22, %19, %arg4, %none_47, %none_48, %int15_49, %false_50 : !torch.vtensor<[?,512],f8E4M3FN>, !torch.vtensor<[512,64],f8E4M3FN>, !torch.vtensor<[?,1],f32>, !torch.vtensor<[1,64],f32>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[?,64],bf16>
    return %23 : !torch.vtensor<[?,64],bf16>
  }
}

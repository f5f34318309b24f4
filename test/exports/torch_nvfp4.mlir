module {
  func.func @main(%arg0: !torch.vtensor<[144,80],f4E2M1FN>, %arg1: !torch.vtensor<[48,80],f4E2M1FN>, %arg2: !torch.vtensor<[3072],f8E4M3FN>, %arg3: !torch.vtensor<[1536],f8E4M3FN>, %arg4: !torch.vtensor<[1],f32>, %arg5: !torch.vtensor<[1],f32>) -> !torch.vtensor<[144,48],bf16> {
    %0 = torch.aten.t %arg1 : !torch.vtensor<[48,80],f4E2M1FN> -> !torch.vtensor<[80,48],f4E2M1FN>
    %1 = torch.prim.ListConstruct %arg2, %arg4 : (!torch.vtensor<[3072],f8E4M3FN>, !torch.vtensor<[1],f32>) -> !torch.list<vtensor>
    %int2 = torch.constant.int 2
    %int0 = torch.constant.int 0
    %2 = torch.prim.ListConstruct %int2, %int0 : (!torch.int, !torch.int) -> !torch.list<int>
    %int1 = torch.constant.int 1
    %int0_0 = torch.constant.int 0
    %3 = torch.prim.ListConstruct %int1, %int0_0 : (!torch.int, !torch.int) -> !torch.list<int>
    %4 = torch.prim.ListConstruct %arg3, %arg5 : (!torch.vtensor<[1536],f8E4M3FN>, !torch.vtensor<[1],f32>) -> !torch.list<vtensor>
    %int2_1 = torch.constant.int 2
    %int0_2 = torch.constant.int 0
    %5 = torch.prim.ListConstruct %int2_1, %int0_2 : (!torch.int, !torch.int) -> !torch.list<int>
    %int1_3 = torch.constant.int 1
    %int0_4 = torch.constant.int 0
    %6 = torch.prim.ListConstruct %int1_3, %int0_4 : (!torch.int, !torch.int) -> !torch.list<int>
    %none = torch.constant.none
    %int15 = torch.constant.int 15
    %7 = torch.prim.ListConstruct  : () -> !torch.list<int>
    %false = torch.constant.bool false
    %8 = torch.aten._scaled_mm_v2 %arg0, %0, %1, %2, %3, %4, %5, %6, %none, %int15, %7, %false : !torch.vtensor<[144,80],f4E2M1FN>, !torch.vtensor<[80,48],f4E2M1FN>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.list<vtensor>, !torch.list<int>, !torch.list<int>, !torch.none, !torch.int, !torch.list<int>, !torch.bool -> !torch.vtensor<[144,48],bf16>
    return %8 : !torch.vtensor<[144,48],bf16>
  }
}

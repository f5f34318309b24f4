module {
  func.func @main(%arg0: !torch.vtensor<[48,64],f8E4M3FN>, %arg1: !torch.vtensor<[4,32,64],f8E4M3FN>, %arg2: !torch.vtensor<[48],f32>, %arg3: !torch.vtensor<[4,32],f32>, %arg4: !torch.vtensor<[4],si32>) -> !torch.vtensor<[48,32],bf16> {
    %int-2 = torch.constant.int -2
    %int-1 = torch.constant.int -1
    %0 = torch.aten.transpose.int %arg1, %int-2, %int-1 : !torch.vtensor<[4,32,64],f8E4M3FN>, !torch.int, !torch.int -> !torch.vtensor<[4,64,32],f8E4M3FN>
    %none = torch.constant.none
    %none_0 = torch.constant.none
    %int15 = torch.constant.int 15
    %false = torch.constant.bool false
    %1 = torch.operator "torch.aten._scaled_grouped_mm"(%arg0, %0, %arg2, %arg3, %arg4, %none, %none_0, %int15, %false) : (!torch.vtensor<[48,64],f8E4M3FN>, !torch.vtensor<[4,64,32],f8E4M3FN>, !torch.vtensor<[48],f32>, !torch.vtensor<[4,32],f32>, !torch.vtensor<[4],si32>, !torch.none, !torch.none, !torch.int, !torch.bool) -> !torch.vtensor<[48,32],bf16> 
    return %1 : !torch.vtensor<[48,32],bf16>
  }
}

module {
  func.func @main(%arg0: !torch.vtensor<[144,80],f4E2M1FN>, %arg1: !torch.vtensor<[48,80],ui8>, %arg2: !torch.vtensor<[2048],f8E8M0FNU>, %arg3: !torch.vtensor<[1024],f8E8M0FNU>) -> !torch.vtensor<[144,48],f32> {
    %int45 = torch.constant.int 45
    %0 = torch.aten.view.dtype %arg1, %int45 : !torch.vtensor<[48,80],ui8>, !torch.int -> !torch.vtensor<[48,80],f4E2M1FN>
    %1 = torch.aten.t %0 : !torch.vtensor<[48,80],f4E2M1FN> -> !torch.vtensor<[80,48],f4E2M1FN>
    %none = torch.constant.none
    %none_0 = torch.constant.none
    %int6 = torch.constant.int 6
    %false = torch.constant.bool false
    %2 = torch.aten._scaled_mm %arg0, %1, %arg2, %arg3, %none, %none_0, %int6, %false : !torch.vtensor<[144,80],f4E2M1FN>, !torch.vtensor<[80,48],f4E2M1FN>, !torch.vtensor<[2048],f8E8M0FNU>, !torch.vtensor<[1024],f8E8M0FNU>, !torch.none, !torch.none, !torch.int, !torch.bool -> !torch.vtensor<[144,48],f32>
    return %2 : !torch.vtensor<[144,48],f32>
  }
}

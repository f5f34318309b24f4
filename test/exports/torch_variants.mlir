// Other forms of the calls in the torch_scaled_mm files. Unlike those, this is not an exporter's output.

!a = !torch.vtensor<[5,272],f8E4M3FN>
!b = !torch.vtensor<[272,144],f8E5M2>
!scalar = !torch.vtensor<[],f32>
!bias = !torch.vtensor<[144],bf16>
!fp8 = !torch.vtensor<[5,144],f8E4M3FN>

func.func @quantised(%a: !a, %b: !b, %bias: !bias, %s: !scalar, %t: !scalar, %out: !scalar) -> !fp8 {
  %dtype = torch.constant.int 24
  %fast = torch.constant.bool true
  %0 = torch.aten._scaled_mm %a, %b, %s, %t, %bias, %out, %dtype, %fast
    : !a, !b, !scalar, !scalar, !bias, !scalar, !torch.int, !torch.bool -> !fp8
  return %0 : !fp8
}

!any_a = !torch.vtensor<[?,?],f8E4M3FN>
!any_b = !torch.vtensor<[?,144],f8E5M2>
!any_s = !torch.vtensor<[?,?],f32>
!any_t = !torch.vtensor<[?,2],f32>
!any_result = !torch.vtensor<[?,144],f32>

func.func @blocks(%a: !any_a, %b: !any_b, %s: !any_s, %t: !any_t) -> !any_result {
  %none = torch.constant.none
  %dtype = torch.constant.int 6
  %fast = torch.constant.bool false
  %0 = torch.operator "torch.aten._scaled_mm"(%a, %b, %s, %t, %none, %none, %dtype, %fast)
    : (!any_a, !any_b, !any_s, !any_t, !torch.none, !torch.none, !torch.int, !torch.bool) -> !any_result
  return %0 : !any_result
}

!s = !torch.vtensor<[4,1],f32>
!t = !torch.vtensor<[144,3],f32>
!result = !torch.vtensor<[5,144],bf16>
!tensors = !torch.list<vtensor>
!ints = !torch.list<int>

func.func @padded_blocks(%a: !a, %b: !b, %s: !s, %t: !t) -> !result {
  %none = torch.constant.none
  %dtype = torch.constant.int 15
  %fast = torch.constant.bool false
  %by_128x128 = torch.constant.int 5
  %by_1x128 = torch.constant.int 4
  %ss = torch.prim.ListConstruct %s : (!s) -> !tensors
  %ts = torch.prim.ListConstruct %t : (!t) -> !tensors
  %left = torch.prim.ListConstruct %by_128x128 : (!torch.int) -> !ints
  %right = torch.prim.ListConstruct %by_1x128 : (!torch.int) -> !ints
  %empty = torch.prim.ListConstruct : () -> !ints
  %0 = "torch.aten._scaled_mm_v2"(%a, %b, %ss, %left, %empty, %ts, %right, %empty, %none, %dtype, %empty, %fast)
    : (!a, !b, !tensors, !ints, !ints, !tensors, !ints, !ints, !torch.none, !torch.int, !ints, !torch.bool) -> !result
  return %0 : !result
}

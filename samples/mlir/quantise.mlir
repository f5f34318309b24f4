// Dynamic quantisation of any number of rows to E4M3, with a scale for each 128 columns: one kernel,
// which reads the input once.
#each = affine_map<(m, b) -> (m, b)>
#element = affine_map<(m, b, j) -> (m, b, j)>
#block = affine_map<(m, b, j) -> (m, b)>

func.func @main(%x: tensor<?x512xbf16>) -> (tensor<?x512xf8E4M3FN>, tensor<?x4xf32>) {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %least = arith.constant -448.0 : f32
  %largest = arith.constant 448.0 : f32
  %m = tensor.dim %x, %c0 : tensor<?x512xbf16>
  %blocks = tensor.expand_shape %x [[0], [1, 2]] output_shape [%m, 4, 128]
      : tensor<?x512xbf16> into tensor<?x4x128xbf16>

  %empty = tensor.empty(%m) : tensor<?x4xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x4xf32>) -> tensor<?x4xf32>
  %amax = linalg.reduce ins(%blocks : tensor<?x4x128xbf16>) outs(%zeros : tensor<?x4xf32>) dimensions = [2]
    (%value: bf16, %running: f32) {
      %wide = arith.extf %value : bf16 to f32
      %magnitude = math.absf %wide : f32
      %larger = arith.maximumf %magnitude, %running : f32
      linalg.yield %larger : f32
    }
  %scales = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel", "parallel"]}
      ins(%amax : tensor<?x4xf32>) outs(%empty : tensor<?x4xf32>) {
  ^bb0(%top: f32, %unused: f32):
    // The floor keeps a block of zeros from dividing by zero.
    %floor = arith.constant 1.0e-30 : f32
    %ratio = arith.divf %top, %largest : f32
    %scale = arith.maximumf %ratio, %floor : f32
    linalg.yield %scale : f32
  } -> tensor<?x4xf32>

  %storage = tensor.empty(%m) : tensor<?x4x128xf8E4M3FN>
  %codes = linalg.generic {indexing_maps = [#element, #block, #element], iterator_types = ["parallel", "parallel", "parallel"]}
      ins(%blocks, %scales : tensor<?x4x128xbf16>, tensor<?x4xf32>) outs(%storage : tensor<?x4x128xf8E4M3FN>) {
  ^bb0(%value: bf16, %scale: f32, %unused: f8E4M3FN):
    %wide = arith.extf %value : bf16 to f32
    %scaled = arith.divf %wide, %scale : f32
    %above = arith.maximumf %scaled, %least : f32
    %within = arith.minimumf %above, %largest : f32
    %code = arith.truncf %within : f32 to f8E4M3FN
    linalg.yield %code : f8E4M3FN
  } -> tensor<?x4x128xf8E4M3FN>
  %result = tensor.collapse_shape %codes [[0], [1, 2]] : tensor<?x4x128xf8E4M3FN> into tensor<?x512xf8E4M3FN>
  return %result, %scales : tensor<?x512xf8E4M3FN>, tensor<?x4xf32>
}

"""Narrow weights against wider activations, zero points, and integer sums."""

import pytest
from harness import GPUS_ONLY, Suite, cases_of
from programs import E2M1, E4M3, E8M0, product, type_text

M, N, K = 9, 24, 256


def signed(x, element="f32"):
    return x.cast("arith.sitofp", element)


def unsigned(x, element="f32"):
    return x.cast("arith.uitofp", element)


def grouped(f, weights, group, convert=signed, element="f16", zeros=None):
    """Dequantises N x K `weights`, in the activations' type."""
    n, k = weights.shape
    scale = f.scale(n, -(-k // group), element=element)
    if zeros is None:
        nest = f"n k, n k/{group} -> n k"
        return f.map(nest, [weights, scale], lambda w, s: convert(w, element) * s)
    return f.map(
        f"n k, n k/{group}, n k/{group} -> n k",
        [weights, zeros, scale],
        lambda w, z, s: (
            (convert(w, element) - (z if z.element == element else convert(z, element))) * s
        ),
    )


def stacked(f, low, high):
    """As `torch.stack([low, high], -1).flatten(-2)` exports."""
    rows, length = low.shape
    parts = [f.expand(each, [rows], [length, 1]) for each in (low, high)]
    types = f"({parts[0].type}, {parts[1].type}) -> {type_text((rows, length, 2), 'i8')}"
    text = f"tensor.concat dim(2) {parts[0].name}, {parts[1].name} : {types}"
    return f.collapse(f.emit(text, "i8", (rows, length, 2)), [rows], [length, 2])


def shifted(f, words, length):
    """Gathers each nibble from its byte, so that `length` may be odd."""

    def nibble():
        row, column = f.index(0), f.index(1)
        byte = f.extract(words, row, column.apply("arith.divui", 2))
        odd = column.apply("arith.remui", 2).cast("arith.index_cast", "i8")
        return byte.apply("arith.shrui", odd.apply("arith.muli", 4)).apply("arith.andi", 15)

    rows = f.fill(0, "i8", (words.shape[0], length))
    return f.each(rows, lambda _: nibble())


suite, sharing = Suite(), Suite()


@suite.case(operands=("f16", "si4"), block_scales=["n,k/128"], sizes=({"M": 3},))
def bitcast_and_dequantised_through_reshapes(f):
    w = f.expand(f.nibbles("i4", N, K), [N], [2, 128])
    inputs = [w, f.scale(N, 2, element="f16")]
    w = f.map(
        "n g j, n g -> n g j", inputs, lambda w, s: signed(w.cast("arith.extsi", "i32"), "f16") * s
    )
    return f.matmul(f.tensor("f16", "M", K), f.collapse(w, [N], [2, 128]))


@suite.case(operands=("bf16", "ui4"), zero_points=["si8[]"], block_scales=["n,k/64"])
def eight_to_a_word_with_an_offset(f):
    def centred(w, element):
        return signed(w.cast("arith.extui", "i8").apply("arith.subi", 8), element)

    w = grouped(f, f.nibbles("i4", N, K, word="i32"), 64, centred, "bf16")
    return f.matmul(f.tensor("bf16", M, K), w)


@suite.case(operands=("f16", "si4"), block_scales=["n,k/32"])
def nibbles_stacked(f):
    words = f.bits(N, K // 2)
    low = f.each(words, lambda x: x.apply("arith.shli", 4).apply("arith.shrsi", 4))
    high = f.each(words, lambda x: x.apply("arith.shrsi", 4))
    return f.matmul(f.tensor("f16", M, K), grouped(f, stacked(f, low, high), 32))


@suite.case(operands=("bf16", E2M1), block_scales=["n,k/32"])
def a_table_of_four_bit_floats(f):
    values = [sign * each for sign in (1, -1) for each in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
    table = f.emit(f"arith.constant dense<{values}> : tensor<16xbf16>", "bf16", (16,))

    def look_up(code, _):
        return f.extract(table, code.cast("arith.index_castui", "index"))

    w = grouped(f, shifted(f, f.bits(N, K // 2), K), 32, look_up, "bf16")
    return f.matmul(f.tensor("bf16", M, K), w)


@suite.case(operands=("f16", "si8"), block_scales=["n,k/32"])
def the_high_nibble_first_is_unpacked(f):
    words = f.bits(N, K // 2)
    low = f.each(words, lambda x: x.apply("arith.andi", 15))
    high = f.each(words, lambda x: x.apply("arith.shrui", 4))
    return f.matmul(f.tensor("f16", M, K), grouped(f, stacked(f, high, low), 32))


@suite.case(operands=("f16", "ui4"), zero_points=["ui4[n,k/64]"], block_scales=["n,k/64"])
def shifts_and_masks_with_odd_sizes(f):
    w, zeros = shifted(f, f.bits(N, 81), 161), shifted(f, f.bits(N, 2), 3)
    return f.matmul(f.tensor("f16", M, 161), grouped(f, w, 64, unsigned, zeros=zeros))


@suite.case(operands=("f16", "si8"))
def a_difference_that_wraps_is_no_zero_point(f):
    inputs = [f.bits(N, K), f.bits(N)]
    w = f.map("n k, n -> n k", inputs, lambda w, z: signed(w.apply("arith.subi", z), "f16"))
    return f.matmul(f.tensor("f16", M, K), w)


@suite.case(operands=("f16", "si8"), fused=["arith.mulf"])
def computed_activations(f):
    x = f.map(
        "m k, k -> m k", [f.tensor("f16", M, K), f.scale(K, element="f16")], lambda x, w: x * w
    )
    inputs = [x, f.bits(N, K), f.scale(N, element="f16")]
    return f.sum("m k, n k, n -> m n", inputs, lambda x, w, s: product(x, signed(w), s))


@suite.case(operands=("f16", "si8"), fused=["arith.mulf"])
def one_row_and_a_scale_for_each_channel(f):
    inputs = [f.scale(N, element="f16"), f.tensor("f16", K), f.bits(N, K)]
    return f.sum("n, k, n k -> n", inputs, lambda s, x, w: product(s, x, signed(w)))


@suite.case(operands=("si8", "si4"), block_scales=["n,k/128"], fused=["arith.mulf"])
def integer_partial_sums_then_scales(f):
    def multiply_add(a, b, total):
        wide = [each.cast("arith.extsi", "i32") for each in (a, b)]
        return total.apply("arith.addi", wide[0].apply("arith.muli", wide[1]))

    a, b = f.expand(f.bits(M, K), [M], [2, 128]), f.expand(f.nibbles("i4", N, K), [N], [2, 128])
    partial = f.reduce("m g j, n g j -> m n g", [a, b], multiply_add, "i32")
    inputs = [partial, f.scale(M), f.scale(N, 2, element=E8M0)]
    return f.sum("m n g, m, n g -> m n", inputs, lambda p, s, t: product(signed(p), s, t))


@suite.case(operands=("ui8", "si8"), zero_points=["ui8[]"])
def integers_dequantised_first(f):
    inputs = [f.bits(M, K), f.bits(), f.scale()]
    a = f.map("m k, , -> m k", inputs, lambda a, z, s: (unsigned(a) - unsigned(z)) * s)
    return f.matmul(
        a, f.map("n k, n -> n k", [f.bits(N, K), f.scale(N)], lambda b, s: signed(b) * s)
    )


@suite.case(operands=(E2M1, E4M3), block_scales=["m,k/32"])
def quantised_to_four_bits_here(f):
    scale = f.scale(M, K // 32, element=E8M0)
    nest = "m k, m k/32 -> m k"
    x = f.map(nest, [f.tensor("f32", M, K), scale], lambda x, s: x.scaled("truncf", s, E2M1))
    x = f.map(nest, [x, scale], lambda x, s: x.scaled("extf", s, "f32"))
    return f.matmul(x, f.tensor(E4M3, N, K))


@suite.case(operands=("f16", "si8"), fused=["arith.mulf", "arith.addf"])
def channel_scales_and_a_bias(f):
    w = f.map("n k, n -> n k", [f.bits(40, 208), f.scale(40)], lambda w, s: signed(w) * s)
    sums = f.matmul(f.tensor("f16", 21, 208).to("f32"), w)
    return f.map("m n, n -> m n", [sums, f.tensor("f32", 40)], lambda x, bias: x + bias)


@suite.case(
    operands=("bf16", "ui4"),
    zero_points=["ui4[n,k/64]"],
    block_scales=["n,k/64"],
    sizes=({"M": 1}, {"M": 35}),
)
def groups_with_packed_zero_points(f):
    """The last group is partial."""
    w = grouped(f, f.nibbles("i4", 40, 224), 64, unsigned, "bf16", f.nibbles("i4", 40, 4))
    return f.matmul(f.tensor("bf16", "M", 224), w)


@sharing.case(raised=2, operands=("f16", "si8"))
def zero_points_by_value_and_in_memory(f):
    """The two matmuls are otherwise alike, but cannot share a kernel."""

    def centred(zero):
        inputs = [f.bits(N, 64), zero]
        return f.map("n k,  -> n k", inputs, lambda w, z: signed(w, "f16") - signed(z, "f16"))

    zeros = f.bits(), f.argument("i8", role=3)
    return tuple(f.matmul(f.tensor("f16", M, 64), centred(each)) for each in zeros)


@suite.case(operands=("ui8", "f16"), zero_points=["f16[m,k/32]"], block_scales=["m,k/32"])
def narrow_on_the_left_with_float_zero_points(f):
    w = grouped(f, f.bits(40, 96), 32, unsigned, zeros=f.tensor("f16", 40, 3))
    return f.matmul(w, f.tensor("f16", M, 96))


@suite.case(operands=(E4M3, "si4"), block_scales=["n,k/256"])
def fp8_by_four_bits(f):
    return f.matmul(f.tensor(E4M3, M, 384), grouped(f, f.nibbles("i4", N, 384), 256, element="f32"))


@suite.case(operands=("ui8", "si8"), fused=["arith.addi"])
def integers(f):
    """The sums pass 2^24, so that f32 would not do."""

    def multiply_add(a, b, total):
        wide = a.cast("arith.extui", "i32"), b.cast("arith.extsi", "i32")
        return total.apply("arith.addi", wide[0].apply("arith.muli", wide[1]))

    inputs = [f.argument("i8", (M, 1072), -1), f.argument("i8", (N, 1072), 127)]
    return f.reduce("m k, n k -> m n", inputs, multiply_add, f.tensor("i32", M, N))


@suite.case(operands=("si8", "si8"), zero_points=["si32[]", "si32[]"])
def quantized_matmul(f):
    inputs = [f.bits(M, 80), f.bits(80, N), f.argument("i32", role=-7), f.argument("i32", role=100)]
    return f.named("linalg.quantized_matmul", inputs, f.fill(0, "i32", (M, N)))


@pytest.mark.usually("cpu")
@cases_of(suite)
def test_mixed_input(case, backend):
    case.run(backend)


@pytest.mark.usually("sm_89")
@GPUS_ONLY
@cases_of(sharing)
def test_sharing_a_kernel(case, backend):
    case.run(backend)

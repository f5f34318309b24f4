"""The usual ways to quantise a matrix, for `programs.Function`s. Each gives codes and scales."""

from programs import E4M3, E4M3_FNUZ, E5M2

LARGEST = {E4M3: 448.0, E5M2: 57344.0, E4M3_FNUZ: 240.0}


def amax(f, nest, x, combiner="arith.maximumf"):
    def keep_larger(each, running):
        return each.to("f32").apply("math.absf").apply(combiner, running)

    return f.reduce(nest, [x], keep_larger)


def scale_of(f, largest, format=E4M3):
    return f.each(largest, lambda each: (each / LARGEST[format]).apply("arith.maximumf", 2.0**-126))


def code(format=E4M3):
    return lambda x, s: (x.to("f32") / s).clamp(-LARGEST[format], LARGEST[format]).to(format)


def pad(f, x, *shape):
    sizes = ", ".join(map(f.size, x.shape))
    zeros = f.fill(0, x.element, shape)
    text = (
        f"tensor.insert_slice {x.name} into {zeros.name}[0, 0] [{sizes}] [1, 1] "
        f": {x.type} into {zeros.type}"
    )
    return f.emit(text, x.element, shape)


def by_rows(f, x, format=E4M3):
    scale = scale_of(f, amax(f, "m n -> m", x), format)
    return f.map("m n, m -> m n", [x, scale], code(format)), scale


def by_blocks(f, x, size, format=E4M3):
    rows, columns = x.shape
    count = -(-columns // size)
    whole = x if columns % size == 0 else pad(f, x, rows, count * size)
    scale = scale_of(f, amax(f, "m b j -> m b", f.expand(whole, [rows], [count, size])), format)
    return f.map(f"m n, m n/{size} -> m n", [x, scale], code(format)), scale


def by_tensor(f, x):
    scale = scale_of(f, amax(f, "m n ->", x))
    return f.map("m n,  -> m n", [x, scale], code()), scale


def by_squares(f, x):
    down, across = (-(-size // 128) for size in x.shape)
    whole = f.expand(pad(f, x, down * 128, across * 128), [down, 128], [across, 128])
    scale = scale_of(f, amax(f, "a i b j -> a b", whole))
    return f.map("m n, m/128 n/128 -> m n", [x, scale], code()), scale

"""Draws chains of ops at random, as a model has them: norms, quantisers, matmuls and views.

Each link takes a matrix of floats whose elements are about 1, and gives another.
"""

from dataclasses import dataclass, field
from random import Random

import quantisers
from drawing import INTEGERS, MX, STEPS, Operand
from programs import E4M3, E4M3_FNUZ, E5M2, E8M0, Function, Value, product, type_text

ROWS = (1, 3, 16, 33, 70, 128, 130, 300, 1030)
WIDTHS = (32, 48, 64, 96, 128, 136, 192, 256, 384, 640)
_BLOCKS = (None, "", "r", "r k/128", "r/128 k/128", "r k/32")


@dataclass
class Chain:
    f: Function
    random: Random
    largest: int
    #: Each link's name and the shape of what it gave, for a failure's message.
    links: list = field(default_factory=list)
    earlier: list = field(default_factory=list)
    results: list = field(default_factory=list)

    def choose(self, *choices):
        return self.random.choice(choices)

    def size(self, sizes):
        return self.choose(*(size for size in sizes if size <= self.largest))

    def build(self):
        rows = "M" if self.random.random() < 0.15 else self.size(ROWS)
        x = self.f.tensor(self.choose("f32", "bf16", "f16"), rows, self.size(WIDTHS))
        names = self.random.choices(list(LINKS), LINKS.values(), k=self.choose(1, 2, 3, 4))
        names.insert(self.random.randrange(len(names) + 1), self.choose("linear", "gated"))
        for name in names:
            self.earlier.append(x)
            x = getattr(self, name)(self.f.each(x, lambda e: e.to("f32")))
            element = self.choose("f32", "f32", "bf16")
            x = self.f.each(x, lambda e, element=element: e.to(element))
            self.links.append(f"{name} {x.type}")
            self.results += [x] * (self.random.random() < 0.15)
        ending = self.quantised(x)[0] if self.random.random() < 0.2 else [x]
        return tuple(dict.fromkeys([*self.results, *ending]))

    def quantised(self, x):
        """The codes and the scale of `x`, and the scale's loops."""
        f, format = self.f, self.choose(E4M3, E4M3, E4M3, E5M2, E4M3_FNUZ)
        match self.choose("row", "row", "tensor", "given", 32, 128):
            case "row":
                return quantisers.by_rows(f, x, format), "m"
            case "tensor":
                return quantisers.by_tensor(f, x), ""
            case "given":
                scale = f.scale()
                return (f.map("m n, -> m n", [x, scale], quantisers.code(format)), scale), ""
            case size:
                return quantisers.by_blocks(f, x, size, format), f"m k/{size}"

    def left_operand(self, x):
        """An operand's tensors and their loops, and a function that draws weights to suit it."""
        k_major = self.random.random() < 0.8
        if self.random.random() < 0.25:
            narrow = Operand(self.choose(*INTEGERS), k_major, self.choose("r", "r k/32", "r k/128"))
            weights = self.choose(narrow, Operand(self.choose(*MX), k_major, "r k/32", E8M0))
            return [(self.f.each(x, lambda e: e.to("bf16")), "m k")], weights
        (codes, scale), loops = self.quantised(x)
        weights = Operand(self.choose(E4M3, E4M3, E5M2, E4M3_FNUZ), k_major, self.choose(*_BLOCKS))
        return [(codes, "m k"), (scale, loops)], weights

    def products(self, x, widths):
        """Matmuls of one left operand by weights that are alike."""
        f, (left, weights), k = self.f, self.left_operand(x), x.shape[1]
        factor = k**-0.5 / {"8": 100, "4": 5}.get(weights.format[2:], 1)

        def term(*elements):
            return product(*elements[: len(left)]) * weights.value(*elements[len(left) :])

        for n in widths:
            right = [(t, loops.replace("r", "n")) for t, loops in weights.tensors(f, n, k)]
            tensors, loops = zip(*left, *right, strict=True)
            sums = f.sum(f"{', '.join(loops)} -> m n", tensors, term)
            yield f.each(sums, lambda e: e * factor)

    def linear(self, x):
        (y,) = self.products(x, [self.size(WIDTHS)])
        return y

    def gated(self, x):
        pair, (_, silu) = list(self.products(x, [self.size(WIDTHS)] * 2)), STEPS["silu"]
        return self.f.map("m n, m n -> m n", pair, lambda gate, up: silu(gate) * up)

    def projections(self, x):
        first, *others = self.products(x, [self.size(WIDTHS) for _ in "qkv"])
        self.results += [self.choose(self.rotation, lambda y: y)(y) for y in others]
        return first

    def experts(self, x):
        f, (m, k), n, count = self.f, x.shape, self.size(WIDTHS), self.choose(2, 5, 40)
        ends = (*sorted(self.random.randrange(self.largest) for _ in range(count - 1)), 2**31 - 1)
        (codes, scale), weights = quantisers.by_rows(f, x), f.tensor(E4M3, count, n, k)
        operands = codes, weights, scale, f.argument("i32", (count,), ends)
        maps = [
            f"affine_map<(g, m, n, k) -> ({dims})>" for dims in ("m, k", "m", "g, n, k", "m, n")
        ]
        text = f""""fp8.scaled_matmul"({", ".join(value.name for value in operands)})
          ({{ ^bb0(%sum: f32): "fp8.yield"(%sum) : (f32) -> () }}, {{}}) {{
            lhs = {{format = {E4M3}, map = {maps[0]}, scale = {maps[1]}}},
            rhs = {{format = {E4M3}, map = {maps[2]}}},
            groups = "offsets", result_maps = [{maps[3]}]
          }} : ({", ".join(value.type for value in operands)}) -> {type_text((m, n), "f32")}"""
        return f.each(f.emit(text, "f32", (m, n)), lambda e: e * k**-0.5)

    def heads(self, x):
        size = self.choose(*(size for size in (8, 32, 48, 64, 128) if x.shape[1] % size == 0))
        return self.f.expand(x, x.shape[:1], [x.shape[1] // size, size])

    def joined(self, heads):
        return self.f.collapse(heads, heads.shape[:1], heads.shape[1:])

    def attention(self, x):
        """The matrix gives the queries. The keys and the values are a cache."""
        f, (codes, scale) = self.f, quantisers.by_tensor(self.f, x)
        queries, is_causal = self.heads(codes), self.choose(False, True)
        keys = f.tensor(E4M3, self.size(ROWS[1:]), *queries.shape[1:])
        values, size = f.tensor(E4M3, *keys.shape), keys.shape[-1]

        def score(sum, by):
            scaled = sum * by * size**-0.5
            query, key = (f.index(loop).cast("arith.index_cast", "i32") for loop in (1, 2))
            return key.compare("sle", query).select(scaled, -3e38) if is_causal else scaled

        sums = f.sum("m h d, n h d -> h m n", [queries, keys])
        scores = f.map("h m n, -> h m n", [sums, scale], score)
        least = f.fill(-3e38, "f32", scores.shape[:-1])
        peaks = f.reduce("h m n -> h m", [scores], lambda a, b: a.apply("arith.maximumf", b), least)
        by_row = "h m n, h m -> h m n"
        powers = f.map(by_row, [scores, peaks], lambda e, peak: (e - peak).apply("math.exp"))
        weights = f.map(by_row, [powers, f.sum("h m n -> h m", [powers])], Value.__truediv__)
        return self.joined(f.sum("h m n, n h e -> m h e", [weights, values]))

    def rotation(self, x):
        f, heads = self.f, self.heads(x)
        m, count, size = heads.shape
        low, high = (f.slice(heads, [0, 0, at], [m, count, size // 2]) for at in (0, size // 2))
        turned = f.concat(2, f.each(high, Value.__neg__), low)
        tables = [f.tensor(self.choose("f32", "bf16"), m, size) for _ in ("cos", "sin")]
        return self.joined(
            f.map(
                "m h d, m h d, m d, m d -> m h d",
                [heads, turned, *tables],
                lambda own, other, cos, sin: product(own, cos) + product(other, sin),
            )
        )

    def norm(self, x):
        f, n = self.f, x.shape[1]
        if self.choose(False, True):
            x = f.map("m n, m -> m n", [x, f.sum("m n -> m", [x])], lambda e, sum: e - sum / n)
        squares = f.sum("m n -> m", [x], lambda e: e * e)
        inverse = f.each(squares, lambda sum: (sum / n + 0.1).apply("math.rsqrt"))
        return f.map("m n, m, n -> m n", [x, inverse, f.scale(n, element="bf16")], product)

    def residual(self, x):
        other = self.choose(*(tensor for tensor in self.earlier if tensor.shape == x.shape))
        return self.f.map("m n, m n -> m n", [x, other], lambda a, b: a + b.to("f32"))

    def elementwise(self, x):
        (loops, step), sizes = self.choose(*STEPS.values()), dict(zip("mn", x.shape, strict=True))
        others = [self.f.tensor("f32", *map(sizes.get, loops.split()))] if loops else []
        return self.f.map(", ".join(filter(None, ("m n", loops))) + " -> m n", [x, *others], step)

    def view(self, x):
        f, (m, n) = self.f, x.shape
        match self.choose("columns", "rows", "transpose", "fold", "double"):
            case "columns" if n > 40:
                return f.slice(x, [0, self.choose(0, 3, 8, 16)], [m, self.choose(n - 16, 24)])
            case "rows" if m != "M" and m > 2:
                return f.slice(x, [1, 0], [m - 2, n])
            case "transpose" if m != "M" and m % 8 == 0:
                return f.map("m n -> n m", [x], lambda e: e)
            case "fold" if m != "M" and n % 32 == 0:
                return f.collapse(f.expand(x, [m], [2, n // 2]), [m, 2], [n // 2])
        return f.concat(1, x, f.each(x, Value.__neg__))


#: How often each link is drawn.
LINKS = {
    "linear": 4,
    "gated": 1,
    "projections": 1,
    "experts": 1,
    "attention": 1,
    "rotation": 1,
    "norm": 3,
    "residual": 3,
    "elementwise": 3,
    "view": 3,
}


def draw_chain(name, seed, largest):
    """A function, and what its links are. No size is drawn over `largest`."""
    links = []
    return Function(name, lambda f: Chain(f, Random(seed), largest, links).build()), links

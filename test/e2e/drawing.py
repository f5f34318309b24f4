"""Draws programs at random: formats, layouts, sizes, scales, spellings and epilogues."""

from dataclasses import dataclass

from programs import E2M1, E2M3, E3M2, E4M3, E5M2, E8M0, FORMATS, Function, product

INTEGERS = ("si8", "ui8", "si4", "ui4")
MX = (E4M3, E5M2, E3M2, E2M3, E2M1)
#: Sizes on both sides of an atom, a chunk, a tile and a block.
SIZES = (1, 2, 5, 8, 16, 17, 31, 48, 64, 65, 100, 128, 130, 192, 257, 272, 400, 520, 1024, 1168)


@dataclass(frozen=True)
class Operand:
    format: str
    k_major: bool
    #: The scale's loops, with "r" for the operand's own; or none.
    scale: str | None = None
    scale_type: str = "f32"
    has_zero: bool = False

    def tensors(self, f, rows, k):
        """The codes, and any zero point and scale, each with its loops."""
        shape, loops = ((rows, k), "r k") if self.k_major else ((k, rows), "k r")
        if self.format in INTEGERS:
            codes = f.bits(*shape) if self.format.endswith("8") else f.nibbles("i4", *shape)
        else:
            codes = f.codes(self.format, *shape)
        if self.scale is None:
            return [(codes, loops)]
        blocks = [each.partition("/") for each in self.scale.split()]
        sizes = [(rows if loop == "r" else k, block) for loop, _, block in blocks]
        shape = [-(-size // int(block)) if block else size for size, block in sizes]
        zeros = [(f.argument("i8", tuple(shape)), self.scale)] if self.has_zero else []
        return [(codes, loops), *zeros, (f.scale(*shape, element=self.scale_type), self.scale)]

    def value(self, code, *rest):
        if self.format in INTEGERS:
            code = code.cast("arith.sitofp" if self.format[0] == "s" else "arith.uitofp", "f32")
        code = code if code.element == "f32" else code.cast("arith.extf", "f32")
        if self.has_zero:
            code -= rest[0].cast("arith.sitofp", "f32")
        return product(code, *rest[-1:])


def _gelu(x):
    return x * 0.5 * (((x + x * x * x * 0.044715) * 0.7978845608).apply("math.tanh") + 1.0)


#: The loops of an input, if there is one, and what is done with it.
STEPS = {
    "bias": ("n", lambda x, bias: x + bias),
    "row_scale": ("m", lambda x, scale: x * scale),
    "residual": ("m n", lambda x, other: x + other * 0.5),
    "transposed_residual": ("n m", lambda x, other: x - other),
    "relu": (None, lambda x: x.apply("arith.maximumf", 0.0)),
    "gelu": (None, _gelu),
    "silu": (None, lambda x: x / ((-x).apply("math.exp") + 1.0)),
}


@dataclass(frozen=True)
class Draw:
    shape: tuple
    lhs: Operand
    rhs: Operand
    #: Whether the operands are dequantised by ops of their own, or inside the sum.
    beforehand: bool
    steps: tuple
    result: str
    result_loops: str
    #: The values of M to run, if it is dynamic.
    rows: tuple = ()

    def function(self, name="main"):
        return Function(name, self._build)

    def _build(self, f):
        m, n, k = self.shape
        sizes = {"m": "M" if self.rows else m, "n": n}
        sides = [
            (operand, [(t, loops.replace("r", axis)) for t, loops in operand.tensors(f, size, k)])
            for operand, (axis, size) in zip((self.lhs, self.rhs), sizes.items(), strict=True)
        ]
        x = self._dequantised(f, sides) if self.beforehand else self._fused(f, sides)
        for loops, step in map(STEPS.get, self.steps):
            others = [f.tensor("f32", *map(sizes.get, loops.split()))] if loops else []
            x = f.map(", ".join(filter(None, ("m n", loops))) + " -> m n", [x, *others], step)
        return f.map(f"m n -> {self.result_loops}", [x], self._stored)

    def _stored(self, x):
        return (x.clamp(-448.0, 448.0) if self.result in (E4M3, "f16") else x).to(self.result)

    def _dequantised(self, f, sides):
        matrices, layouts = [], [parts[0][1] for _, parts in sides]
        for (operand, parts), layout in zip(sides, layouts, strict=True):
            tensors, loops = zip(*parts, strict=True)
            matrices.append(f.map(f"{', '.join(loops)} -> {layout}", tensors, operand.value))
        return f.matmul(*matrices, f"{', '.join(layouts)} -> m n")

    def _fused(self, f, sides):
        tensors, loops = zip(*sides[0][1], *sides[1][1], strict=True)
        count = len(sides[0][1])

        def term(*elements):
            return self.lhs.value(*elements[:count]) * self.rhs.value(*elements[count:])

        return f.sum(f"{', '.join(loops)} -> m n", tensors, term)


def draw(random, largest):
    """No size is over `largest`."""
    choose = random.choice

    def operand(formats, scales, scale_types=("f32",), zero_points=False):
        scale, k_major = choose(scales), random.random() < 0.7
        has_zero = zero_points and scale is not None and choose((False, True))
        return Operand(choose(formats), k_major, scale, choose(scale_types), has_zero)

    plain = (None, "", "r")
    groups = tuple(f"r k/{block}" for block in (32, 64, 128, 256))
    blocks = (*plain, "r k/128", "k/128 r", "r/128 k/128", "r k/32")
    pair = choose(
        [
            lambda: [operand((E4M3, E5M2), blocks) for _ in "ab"],
            lambda: [operand(FORMATS, blocks) for _ in "ab"],
            lambda: [operand(MX, ["r k/32"], [E8M0]) for _ in "ab"],
            lambda: [operand([E2M1], ["r k/16"], [E4M3]) for _ in "ab"],
            lambda: [operand(INTEGERS, plain) for _ in "ab"],
            lambda: [
                operand(("f16", "bf16", E4M3), [None]),
                operand(INTEGERS, plain + groups, ("f32", "f16", "bf16"), zero_points=True),
            ],
            lambda: [operand(("f16", "bf16"), [None]), operand(MX, groups[:1], [E8M0])],
        ]
    )()
    lhs, rhs = pair[::-1] if random.random() < 0.25 else pair
    sizes = [size for size in SIZES if size <= largest]
    m, n, k = (choose(sizes) for _ in "mnk")
    if {lhs.format, rhs.format} & {E2M1, "si4", "ui4"}:
        m, n, k = (size + size % 2 for size in (m, n, k))  # whole bytes, in any layout
    # A dynamic size is known from a tensor that has it whole.
    may_vary = lhs.k_major and "r/" not in (lhs.scale or "")
    return Draw(
        (m, n, k),
        lhs,
        rhs,
        beforehand=choose((False, True)),
        steps=tuple(choose(list(STEPS)) for _ in range(choose((0, 1, 2, 3)))),
        result=choose(("f32", "bf16", "f16", E4M3)),
        result_loops=choose(("m n", "m n", "n m")),
        rows=(m, choose(sizes)) if may_vary and random.random() < 0.1 else (),
    )

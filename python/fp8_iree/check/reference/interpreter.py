"""Interprets a function op by op, on estimates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from compiler_plugin.abi import parameter_name
from fp8_iree.check.reference import estimates, scalars, syntax, tensors
from fp8_iree.check.reference.estimates import Estimate
from fp8_iree.check.reference.loops import Loops
from fp8_iree.check.reference.matmuls import scaled_matmul
from fp8_iree.check.reference.nests import affine
from fp8_iree.check.reference.sums import Accumulation, sum_of_products
from fp8_iree.check.reference.syntax import Block, Op
from fp8_iree.errors import ArgumentError
from fp8_iree.runtime.dtypes import NUMPY_TYPES
from fp8_iree.runtime.signature import Parameter, ValueType


class Reference:
    """A parsed program whose functions can be evaluated in float64."""

    def __init__(
        self,
        source: bytes,
        name: str = "<mlir>",
        parameters: Mapping[Parameter, Any] = {},
        target: str = "cpu",
        rounds_powers: bool = False,
    ) -> None:
        """Parse a program, and import it as for `target`.

        `parameters` has the bytes of each parameter that it names. `rounds_powers` allows each
        exponential the error of FP8, to which an attention's kernel rounds its probabilities.
        """
        self._power_error = (2.0**-4, 2.0**-16) if rounds_powers else (0.0, 0.0)
        self._parameters = {
            (parameter.scope, parameter.key): (parameter.type, data)
            for parameter, data in parameters.items()
        }
        tops = syntax.parse(source, name, target)
        self._symbols = {op.attributes.get("sym_name"): op for op in tops}

    def __call__(
        self, function: str, inputs: Sequence[Any], accumulation: Accumulation
    ) -> list[Estimate]:
        """Evaluate each result of `function`, on arguments that the compiled one would accept."""
        interpreter = _Interpreter(self._symbols, self._parameters, accumulation, self._power_error)
        elements = self._symbols[function].blocks[0].elements
        with np.errstate(all="ignore"):
            arguments = [_argument(*pair) for pair in zip(inputs, elements, strict=True)]
            return interpreter.call(self._symbols[function], arguments)


def _argument(given: Any, element: str) -> Estimate:
    array, dtype = np.asarray(given), NUMPY_TYPES.get(element, np.dtype(np.int64))
    is_bits = dtype.kind == "i" and array.dtype.itemsize == dtype.itemsize
    return Estimate.of(array.view(dtype) if is_bits else array.astype(dtype), element)


@dataclass(frozen=True)
class _Interpreter:
    symbols: dict[Any, Op]
    parameters: Mapping[tuple[str, str], tuple[ValueType, Any]]
    accumulation: Accumulation
    #: The relative and the absolute error that an exponential may have, besides its rounding.
    power_error: tuple[float, float]
    values: dict[int, Estimate] = field(default_factory=dict)

    def call(self, function: Op, arguments: list[Estimate]) -> list[Estimate]:
        if len(function.blocks) != 1:
            raise function.unsupported("a function that is not a single block")
        return replace(self, values={}).run(function.blocks[0], arguments)

    def run(self, block: Block, arguments: list[Estimate]) -> list[Estimate]:
        self.values.update(zip(block.arguments, arguments, strict=True))
        *inner, terminator = block.ops
        for op in inner:
            try:
                results = self.execute(op, [self.values[operand] for operand in op.operands])
            except (IndexError, ValueError) as error:
                message = f"the arguments' sizes do not fit {op.name}: {error}"
                raise ArgumentError(message, op.location) from None
            self.values.update(zip(op.results, results, strict=True))
        return [self.values[operand] for operand in terminator.operands]

    def execute(self, op: Op, operands: list[Estimate]) -> list[Estimate]:
        attributes = op.attributes
        match op.name:
            case "linalg.generic":
                return Loops(self.values, self.execute, self._mode(op)).generic(op, operands)
            case "fp8.scaled_matmul":
                return scaled_matmul(op, operands, self.values, self.execute, self._mode(op))
            case "linalg.softmax":
                return [self._softmax(operands[0], attributes["dimension"], op.elements[0])]
            case "arith.constant" | "flow.tensor.constant" | "util.unfoldable_constant":
                return [self._constant(attributes["value"], op)]
            case "util.global.load" | "ml_program.global_load_const":
                held = self.symbols[attributes["global"]].attributes
                value = held.get("initial_value", held.get("value", "that an initializer sets"))
                return [self._constant(value, op)]
            case "func.call" | "util.call":
                return self.call(self.symbols[attributes["callee"]], operands)
            case "scf.if":
                taken = op.blocks[not int(operands[0]) :]
                return self.run(taken[0], []) if taken else []
            case "scf.for":
                carried = operands[3:]
                for index in range(*map(int, operands[:3])):
                    carried = self.run(op.blocks[0], [Estimate.exactly(index), *carried])
                return carried
            case "affine.apply" | "affine.min" | "affine.max":
                results = [
                    affine(e, [operand.value for operand in operands]) for e in attributes["map"]
                ]
                choose = np.minimum if op.name == "affine.min" else np.maximum
                return [Estimate.exactly(choose.reduce(np.broadcast_arrays(*results)))]
            case "tensor.pad":
                body = op.blocks[0]
                if {n for inner in body.ops for n in inner.operands} & set(body.arguments):
                    raise op.unsupported("padding that varies")
                (filler,) = self.run(replace(body, arguments=[]), [])
                return [tensors.pad(op, operands, filler)]
            case "math.exp" if any(self.power_error):
                return [self._as_probabilities(scalars.apply(op, operands))]
            case "util.optimization_barrier":
                return operands
            case "cf.assert":
                return []
        if op.name in tensors.HANDLERS:
            return [tensors.HANDLERS[op.name](op, operands)]
        if op.name.startswith(("arith.", "math.", "fp8.scale")) and len(op.results) == 1:
            return [scalars.apply(op, operands)]
        raise op.unsupported()

    def _mode(self, op: Op) -> Accumulation:
        """The accumulation mode of an op, which may ask for fast in a precise program."""
        asks = "fp8.fast_accumulation" in op.attributes or op.attributes.get("accumulate") == "fast"
        is_precise = self.accumulation is Accumulation.PRECISE
        return Accumulation.FAST if asks and is_precise else self.accumulation

    def _constant(self, value: Any, op: Op) -> Estimate:
        name = parameter_name(value) if isinstance(value, str) else None
        if name is None or name not in self.parameters:
            return scalars.constant(value, op.elements[0], op)
        type, data = self.parameters[name]
        if type.element.endswith("i4"):
            raise op.unsupported("a parameter of four-bit integers")
        return _argument(data.view(type.dtype).reshape(type.shape), op.elements[0])

    def _as_probabilities(self, powers: Estimate) -> Estimate:
        relative, absolute = self.power_error
        return powers.widened(powers.value * relative + absolute * (powers.value > 0))

    def _softmax(self, logits: Estimate, axis: int, element: str) -> Estimate:
        peak = logits.value.max(axis, keepdims=True, initial=-np.inf)
        powers = logits.map(lambda array: np.exp(array - peak))
        powers = estimates.rounded(powers.widened(powers.value * 2.0**-16), element)
        powers = self._as_probabilities(powers)
        total = sum_of_products([powers], logits.shape, [axis], Accumulation.F32)
        return estimates.rounded(estimates.at_corners(np.divide, [powers, total]), element)

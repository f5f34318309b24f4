"""Quantised layers as plain data, composed of steps. `layers.build` writes one as a program.

A layer starts with a step that makes an M x N matrix, and each later step changes that matrix:

    Layer.of((m, n, k), Matmul.of("row", bias="bf16"), Activation("tanh"), Cast("bf16"))

Its function, `main`, takes each step's arguments in turn. Integers and 4- and 6-bit floats are
passed as i8, stored as `formats.ELEMENT_BITS` says.
"""

from compiler_plugin.layers.first_steps import (
    SCALE_FORMS,
    Attend,
    Experts,
    Gate,
    GatedPair,
    Input,
    Matmul,
    Operand,
)
from compiler_plugin.layers.later_steps import BLOCKS, Activation, Amax, Cast, Quantise
from compiler_plugin.layers.layer import Layer, Step, Tensors

__all__ = [
    "BLOCKS",
    "SCALE_FORMS",
    "Activation",
    "Amax",
    "Attend",
    "Cast",
    "Experts",
    "Gate",
    "GatedPair",
    "Input",
    "Layer",
    "Matmul",
    "Operand",
    "Quantise",
    "Step",
    "Tensors",
]

"""Whole numbers of things, for sizes that are known. `ir.values.ceil_div` takes any size."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple

"""Rounding division for static sizes. `ir.values.ceil_div` takes dynamic ones too."""


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple

"""Rows of results, as text for a terminal or as CSV or JSON for a file."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tabulate import tabulate

from fp8_iree import files
from fp8_iree.errors import Error

Row = dict[str, Any]


def _columns(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.2e}" if 0 < value < 0.01 else f"{value:.2f}"
    return "-" if value is None else str(value)


def render(rows: Sequence[Row]) -> str:
    names = _columns(rows)
    cells = [[_cell(row.get(name)) for name in names] for row in rows]
    return tabulate(cells, names, "plain", disable_numparse=True)


def check_suffix(path: Path | None) -> None:
    if path and path.suffix not in (".csv", ".json"):
        raise Error(f"cannot tell how to write {path}: its name must end in .csv or .json")


def write(path: Path, rows: Sequence[Row]) -> None:
    rounded = [
        {name: float(f"{v:.4g}") if isinstance(v, float) else v for name, v in row.items()}
        for row in rows
    ]
    text = io.StringIO()
    if path.suffix == ".json":
        text.write(json.dumps(rounded, indent=1) + "\n")
    else:
        writer = csv.DictWriter(text, _columns(rows), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rounded)
    files.write_output(path, text.getvalue().encode())

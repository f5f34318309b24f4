"""Draws the speed section of a benchmark's CSV as an SVG: speed-up over torch._scaled_mm.

python benchmarks/chart.py benchmarks/h100.csv > docs/h100.svg
"""

import csv
import math
import sys
from pathlib import Path

COLOURS = ("#0072b2", "#56b4e9", "#d55e00", "#e69f00", "#009e73")
LEFT, WIDTH, TOP, ROW = 140, 560, 64, 24
TICKS = (0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2.0, 2.5)


def x_of(speedup):
    return LEFT + WIDTH * math.log(speedup / TICKS[0]) / math.log(TICKS[-1] / TICKS[0])


def text(x, y, words, anchor="start"):
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def dot(x, y, colour):
    return f'<circle cx="{x:.1f}" cy="{y:.0f}" r="4" fill="{colour}"/>'


def elements(rows, shapes, forms):
    bottom = TOP + ROW * len(shapes)
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield text(LEFT, 20, "Speed-up over torch._scaled_mm, by M x N x K (right of 1 is faster)")
    for number, (form, colour) in enumerate(forms.items()):
        yield dot(LEFT + 4 + 112 * number, 40, colour) + text(LEFT + 12 + 112 * number, 44, form)
    for tick in TICKS:
        line = (
            f'd="M{x_of(tick):.1f} {TOP - 6}V{bottom}" stroke="{"#222" if tick == 1 else "#ddd"}"'
        )
        yield f"<path {line}/>" + text(x_of(tick), bottom + 16, f"{tick:g}", "middle")
    for number, shape in enumerate(shapes):
        yield text(LEFT - 10, TOP + ROW * number + 14, shape, "end")
    for row in rows:
        y = TOP + ROW * shapes.index(row["shape"]) + 4 + 3 * list(forms).index(row["form"])
        yield dot(x_of(float(row["speedup"])), y, forms[row["form"]])


def main(path):
    table = csv.DictReader(Path(path).read_text().splitlines())
    rows = [row for row in table if row["section"] == "speed" and row["speedup"]]
    shapes = list(dict.fromkeys(row["shape"] for row in rows))
    forms = dict(zip(dict.fromkeys(row["form"] for row in rows), COLOURS, strict=False))
    size = f'width="{LEFT + WIDTH + 30}" height="{TOP + ROW * len(shapes) + 28}"'
    print(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    print(*elements(rows, shapes, forms), "</svg>", sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])

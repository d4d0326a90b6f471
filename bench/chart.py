"""A chart of ratios, as SVG. It has no dependencies, and is legible on a light or a dark page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

WIDTH, LEFT, RIGHT, ROW, TOP = 760, 290, 700, 18, 46
MET, MISSED = "#1f6fb2", "#d9730d"


@dataclass(frozen=True)
class Bar:
    group: str
    name: str
    ratio: float
    lowest: float
    highest: float
    goal: float


def draw(bars: Sequence[Bar]) -> str:
    """Bars grow from a ratio of 1, on a logarithmic axis."""
    values = [max(it, 0.01) for bar in bars for it in (bar.lowest, bar.highest, bar.goal)]
    low, high = math.floor(math.log2(min(0.5, *values))), math.ceil(math.log2(max(2, *values)))

    def x(ratio: float) -> int:
        return round(LEFT + (math.log2(max(ratio, 0.01)) - low) / (high - low) * (RIGHT - LEFT))

    def text(left: int, y: int, words: str, more: str = "") -> str:
        return f'<text x="{left}" y="{y + 4}"{more}>{escape(words)}</text>'

    def box(start: int, end: int, y: int, height: int, colour: str) -> str:
        place = f'x="{min(start, end)}" y="{y - height / 2:g}" width="{max(abs(end - start), 1)}"'
        return f'<rect {place} height="{height}" fill="{colour}"/>'

    rows, y, group = [], TOP, None
    for bar in bars:
        if bar.group != group:
            group, y = bar.group, y + ROW + 6
            rows.append(text(8, y, group, ' font-weight="bold"'))
        y += ROW
        rows += [
            text(18, y, bar.name),
            box(x(1), x(bar.ratio), y, 10, MET if bar.ratio >= bar.goal else MISSED),
            box(x(bar.lowest), x(bar.highest), y, 2, "#999"),
            box(x(bar.goal) - 1, x(bar.goal) + 1, y, 16, "#000"),
            text(WIDTH - 10, y, f"{bar.ratio:.2f}", ' text-anchor="end"'),
        ]
    height = y + ROW
    size = f'width="{WIDTH}" height="{height}"'
    head = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        "<title>Flashweave's speed, as a multiple of its peer's</title>",
        f'<rect {size} fill="#fff"/>',
        text(8, 14, "Flashweave's speed, as a multiple of its peer's", ' font-weight="bold"'),
        text(
            8,
            30,
            "Black is the goal, and grey the range. Blue bars meet their goal; orange ones do not.",
        ),
    ]
    for power in range(low, high + 1):
        at, top = x(2.0**power), TOP + 14
        head.append(text(at, TOP + 4, f"{2.0**power:g}×", ' text-anchor="middle"'))
        head.append(box(at, at, (top + height) // 2, height - top, "#ddd" if power else "#666"))
    return "\n".join([*head, *rows, "</svg>"]) + "\n"

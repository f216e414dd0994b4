"""Draws docs/performance.svg from the ratios in docs/performance.md: python -m benchmarks.chart"""

import re
from html import escape
from math import log
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/performance.md"
LEFT, WIDTH, TOP, LINE = 230, 560, 44, 26
TICKS = 0.1, 0.25, 0.5, 1, 2, 5, 10, 25, 100, 1000
VERDICTS = {"met": "target met", "MISSED": "target missed", "": "no target"}
COLOURS = {"target met": "#1a7f37", "target missed": "#cf222e", "no target": "#8c959f"}


def tables(page):
    """Each comparison's title, and its rows as (name, ratio, verdict)."""
    for title, body in re.findall(r"^\| ([^|]+) \| Peer \|.*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE):
        rows = re.findall(r"^\| ([^|]+) \|.*\| ([\d.]+)x \| (?:\S+ (\w+))? \|$", body, re.MULTILINE)
        yield title, [(name, float(ratio), VERDICTS[word]) for name, ratio, word in rows]


def x(ratio):
    return round(LEFT + WIDTH * log(ratio / TICKS[0]) / log(TICKS[-1] / TICKS[0]), 1)


def draw(page):
    lines = list(tables(page))
    bottom = TOP + LINE * len(lines)
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {LEFT + WIDTH + 30} {bottom + 44}" '
        'font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="white"/>'
    )
    for index, (verdict, colour) in enumerate(COLOURS.items()):
        yield f'<text x="{LEFT + 130 * index}" y="20" fill="{colour}">● {verdict}</text>'
    for tick in TICKS:
        colour = "#24292f" if tick == 1 else "#d8dee4"
        yield f'<path d="M{x(tick)} {TOP - 12}V{bottom}" stroke="{colour}"/>'
        yield f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick}x</text>'
    yield f'<text x="{x(1)}" y="{bottom + 36}" text-anchor="middle">← slower | faster →</text>'
    for index, (title, rows) in enumerate(lines):
        y = TOP + LINE * index + 4
        yield f'<text x="{LEFT - 12}" y="{y + 4}" text-anchor="end">{escape(title.replace("`", ""))}</text>'
        for name, ratio, verdict in rows:
            yield (
                f'<circle cx="{x(ratio)}" cy="{y}" r="5" fill="{COLOURS[verdict]}" opacity="0.7">'
                f"<title>{escape(name)}: {ratio}x</title></circle>"
            )
    yield "</svg>"


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text("\n".join(draw(PAGE.read_text("utf-8"))) + "\n", "utf-8")

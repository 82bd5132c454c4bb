"""Draws the time to the first token after an edit, as SVG."""

import math
import statistics
from collections.abc import Sequence
from html import escape

from fixserve_compat.bench.checkpoints import first_token_title
from fixserve_compat.bench.comparison import Comparison
from fixserve_compat.bench.scenes import LONG, SETUPS

# The benchmarks that it draws, with their labels.
CHARTED = {first_token_title(name, LONG): name for name in SETUPS}

_WIDTH, _LEFT, _RIGHT, _TOP, _ROW, _BAR = 760, 190, 130, 78, 44, 16
_COLOURS = {"unpatched": "#a8b0ba", "under fixserve": "#0969da"}


def as_svg(results: Sequence[Comparison]) -> str:
    by_name = {result.name: result for result in results}
    rows = {
        label: by_name[f"{title} edit"]
        for title, label in CHARTED.items()
        if f"{title} edit" in by_name
    }
    longest = max(sample for row in rows.values() for sample in (*row.unpatched, *row.patched))
    scale, height = (_WIDTH - _LEFT - _RIGHT) / longest, _TOP + _ROW * len(rows) + 28
    heading = f"Time to the first token after an edit, at {LONG:,} tokens of context"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">',
        f"<title>{heading}</title>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        _text(16, 28, heading, 'font-size="16" font-weight="600"'),
        _text(16, height - 12, "Tiny models. Bars are medians, and lines span the runs."),
    ]
    for index, (name, colour) in enumerate(_COLOURS.items()):
        x = _LEFT + 120 * index
        parts += (_bar(x, 44, _BAR, colour), _text(x + _BAR + 6, 57, name))
    for index, (label, row) in enumerate(rows.items()):
        top = _TOP + _ROW * index
        parts.append(_text(_LEFT - 10, top + _BAR + 5, label, 'text-anchor="end"'))
        sooner = f", {1 / row.figure:.0f} times sooner" if row.figure <= 0.5 else ""
        sides = zip((row.unpatched, row.patched), _COLOURS.values(), ("", sooner), strict=True)
        for side, (samples, colour, note) in enumerate(sides):
            y, median = top + side * (_BAR + 1), statistics.median(samples)
            low, high = (_LEFT + scale * end(samples) for end in (min, max))
            parts += (
                _bar(_LEFT, y, math.ceil(scale * median), colour),
                f'<path d="M{low:.1f} {y + _BAR / 2}H{high:.1f}" stroke="#1f2328"/>',
                _text(high + 6, y + _BAR - 3, f"{median:,.0f} ms{note}"),
            )
    return "\n".join([*parts, "</svg>", ""])


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{_BAR}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'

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

_WIDTH = 760
_LEFT_MARGIN = 190
_RIGHT_MARGIN = 130
_TOP_MARGIN = 78
_ROW_HEIGHT = 44
_BAR_HEIGHT = 16
_UNPATCHED_COLOUR = "#a8b0ba"
_PATCHED_COLOUR = "#0969da"


def as_svg(results: Sequence[Comparison]) -> str:
    """Return a chart with two bars for each charted benchmark among `results`."""
    by_name = {result.name: result for result in results}
    rows = {
        label: by_name[f"{title} edit"]
        for title, label in CHARTED.items()
        if f"{title} edit" in by_name
    }
    longest = max(sample for row in rows.values() for sample in (*row.unpatched, *row.patched))
    scale = (_WIDTH - _LEFT_MARGIN - _RIGHT_MARGIN) / longest
    height = _TOP_MARGIN + _ROW_HEIGHT * len(rows) + 28
    heading = f"Time to the first token after an edit, at {LONG:,} tokens of context"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" role="img" '
        'font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">',
        f"<title>{heading}</title>",
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        _text(16, 28, heading, 'font-size="16" font-weight="600"'),
        _text(16, height - 12, "Tiny models. Bars are medians, and lines span the runs."),
        *_legend(_LEFT_MARGIN, "unpatched", _UNPATCHED_COLOUR),
        *_legend(_LEFT_MARGIN + 120, "under fixserve", _PATCHED_COLOUR),
    ]
    for index, (label, row) in enumerate(rows.items()):
        top = _TOP_MARGIN + _ROW_HEIGHT * index
        sooner = f", {1 / row.figure:.0f} times sooner" if row.figure <= 0.5 else ""
        parts.append(_text(_LEFT_MARGIN - 10, top + _BAR_HEIGHT + 5, label, 'text-anchor="end"'))
        parts += _side(top, scale, row.unpatched, _UNPATCHED_COLOUR, "")
        parts += _side(top + _BAR_HEIGHT + 1, scale, row.patched, _PATCHED_COLOUR, sooner)
    return "\n".join([*parts, "</svg>", ""])


def _legend(x: int, name: str, colour: str) -> list[str]:
    return [_bar(x, 44, _BAR_HEIGHT, colour), _text(x + _BAR_HEIGHT + 6, 57, name)]


def _side(y: int, scale: float, samples: list[float], colour: str, note: str) -> list[str]:
    """Return a bar for the median, a line that spans the samples, and a caption."""
    median = statistics.median(samples)
    low = _LEFT_MARGIN + scale * min(samples)
    high = _LEFT_MARGIN + scale * max(samples)
    return [
        _bar(_LEFT_MARGIN, y, math.ceil(scale * median), colour),
        f'<path d="M{low:.1f} {y + _BAR_HEIGHT / 2}H{high:.1f}" stroke="#1f2328"/>',
        _text(high + 6, y + _BAR_HEIGHT - 3, f"{median:,.0f} ms{note}"),
    ]


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width}" height="{_BAR_HEIGHT}" fill="{colour}"/>'


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{escape(text)}</text>'

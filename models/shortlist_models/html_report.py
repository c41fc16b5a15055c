"""Reports as one HTML file, with SVG plots and no script. All text is escaped here."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from itertools import cycle

_COLOURS = ("#2f6fed", "#e8710a", "#12a37f", "#a142f4", "#8a8f98", "#d93025")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 720, 300, 70, 620, 15, 255
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 56rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #8884 }
figure { margin: 2rem 0 } figcaption { font-weight: 600 }
svg { width: 100%; max-width: 45rem; font-size: 12px; fill: currentColor }
"""


def page(title: str, sections: Iterable[str]) -> str:
    head = f'<meta charset="utf-8"><title>{escape(title)}</title><style>{_STYLE}</style>'
    return (
        f'<!doctype html><html lang="en">{head}<h1>{escape(title)}</h1>{"".join(sections)}</html>'
    )


def heading(text: str) -> str:
    return f"<h2>{escape(text)}</h2>"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line('th', columns)}{''.join(line('td', row) for row in rows)}</table>"


def lines(title: str, x_name: str, series: Mapping[str, Sequence[tuple[float, float]]]) -> str:
    """Both axes start at zero."""
    points = [point for line in series.values() for point in line]
    most_x, most_y = (max((point[axis] for point in points), default=0) or 1 for axis in (0, 1))
    across, up = (_RIGHT - _LEFT) / most_x, (_BOTTOM - _TOP) / most_y
    shapes = [_text((_LEFT + _RIGHT) / 2, _HEIGHT - 5, x_name, "middle")]
    for tick in range(5):
        x, y = _LEFT + (_RIGHT - _LEFT) * tick / 4, _BOTTOM - (_BOTTOM - _TOP) * tick / 4
        shapes += [
            f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#8884"/>',
            _text(_LEFT - 8, y + 4, f"{most_y * tick / 4:.3g}", "end"),
            _text(x, _BOTTOM + 18, f"{most_x * tick / 4:.4g}", "middle"),
        ]
    for index, ((name, line), colour) in enumerate(zip(series.items(), cycle(_COLOURS))):
        path = " ".join(f"{_LEFT + across * x:.1f},{_BOTTOM - up * y:.1f}" for x, y in line)
        shapes += [
            f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>',
            f'<g fill="{colour}">{_text(_RIGHT + 10, _TOP + 10 + 18 * index, name, "start")}</g>',
        ]
    return _figure(title, _HEIGHT, shapes)


def bars(title: str, estimates: Mapping[str, tuple[float, float]]) -> str:
    """Each is a value, and the margin to draw on both sides of it."""
    scale = (_RIGHT - _LEFT) / (max(map(sum, estimates.values())) or 1)
    shapes = []
    for index, (name, colour) in enumerate(zip(estimates, cycle(_COLOURS))):
        (value, margin), y = estimates[name], 20 + 30 * index
        low, high = (_LEFT + scale * max(end, 0) for end in (value - margin, value + margin))
        shapes += [
            _text(_LEFT - 8, y + 4, name, "end"),
            f'<path d="M{_LEFT} {y}h{scale * value:.1f}" stroke="{colour}" stroke-width="18"/>',
            f'<path d="M{low:.1f} {y}H{high:.1f}" stroke="currentColor" stroke-width="2"/>',
            _text(high + 8, y + 4, f"{value:.4f}", "start"),
        ]
    return _figure(title, 10 + 30 * len(estimates), shapes)


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _figure(title: str, height: int, shapes: Iterable[str]) -> str:
    plot = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img">{"".join(shapes)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{plot}</figure>"

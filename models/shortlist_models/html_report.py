"""Reports as one HTML file, with SVG plots and no script. All text is escaped here."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from html import escape
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from shortlist_index.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 70rem; margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0; font-size: 1.6rem } h2 { margin-top: 2rem; font-size: 1.15rem }
h1 + p { margin-top: 0; opacity: .7 }
table { display: block; overflow-x: auto; border-collapse: collapse; white-space: nowrap }
th, td { padding: .25rem .6rem; text-align: right; border-bottom: 1px solid #8884 }
td { font-variant-numeric: tabular-nums }
figure { margin: 2rem 0 } figcaption { font-weight: 600 }
svg { width: 100%; max-width: 38rem; height: auto }
"""
_INK = "#010203"
"""Stands for the page's own text colour, so that a plot follows the light or dark scheme."""
_PLOT_STYLE = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _INK),
    **{f"axes.spines.{side}": False for side in ("top", "right", "left", "bottom")},
    "axes.axisbelow": True,
    "grid.color": "#88888844",
    "svg.fonttype": "none",
    "text.parse_math": False,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_WIDTH_INCHES = 5.2
_TICK = "{x:,.10g}"
"""In full, however large or small: never in scientific notation."""


def check_writable(path: Path) -> None:
    """Call it before the work that a report is about, so that none of that work is lost."""
    if find_spec("matplotlib") is None:
        raise InputError("A report's plots need matplotlib. Install it: pip install '.[report]'")
    is_new = not path.exists()
    try:
        path.open("a").close()
    except OSError as error:
        raise InputError(f"Cannot write the report to {path}: {error.strerror}.") from None
    if is_new:
        path.unlink()


def page(title: str, sections: Iterable[str], subject: str = "") -> str:
    """`subject` says what was measured, such as a release. The date is added to it."""
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)}</title><style>{_STYLE}</style>"
    )
    about = " · ".join(filter(None, [subject, f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC"]))
    body = f"<h1>{escape(title)}</h1><p>{escape(about)}</p>{''.join(sections)}"
    return f'<!doctype html><html lang="en">{head}{body}</html>'


def heading(text: str) -> str:
    """What is in backticks is set as code."""
    marked = re.sub("`([^`]*)`", r"<code>\1</code>", escape(text))
    return f"<h2>{marked}</h2>"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{line('th', columns)}{''.join(line('td', row) for row in rows)}</table>"


def lines(
    title: str,
    x_name: str,
    series: Mapping[str, Sequence[tuple[float, float]]],
    limits: Mapping[str, float] | None = None,
) -> str:
    """Both axes start at zero. Each of the `limits` is a dashed, level line."""
    with _axes(height_inches=3) as axes:
        for name, points in series.items():
            marker = "o" if len(points) < 20 else ""
            axes.plot([x for x, _ in points], [y for _, y in points], label=name, marker=marker)
        for name, level in (limits or {}).items():
            axes.axhline(level, label=name, color="tab:red", linestyle="--")
        axes.set(xlim=0, ylim=0, xlabel=x_name)
        axes.yaxis.set_major_formatter(_TICK)
        axes.grid(axis="y")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False)
        return _figure(title, axes)


def bars(title: str, estimates: Mapping[str, tuple[float, float]]) -> str:
    """Each is a value, and the margin to draw on both sides of it."""
    values, margins = zip(*estimates.values(), strict=True)
    with _axes(height_inches=0.5 + 0.32 * len(estimates)) as axes:
        colours = [f"C{index}" for index in range(len(estimates))]  # As `lines` gives them.
        drawn = axes.barh([*estimates], values, xerr=margins, color=colours, ecolor=_INK)
        axes.bar_label(drawn, fmt="{:.4f}", padding=4)
        axes.margins(x=0.15)
        axes.set_xlim(left=0)
        axes.invert_yaxis()
        axes.grid(axis="x")
        return _figure(title, axes)


@contextmanager
def _axes(height_inches: float) -> Iterator["Axes"]:
    from matplotlib import style  # It is an extra, and slow to import.
    from matplotlib.figure import Figure

    with style.context(["default", _PLOT_STYLE]):
        axes = Figure((_WIDTH_INCHES, height_inches), layout="constrained").subplots()
        axes.xaxis.set_major_formatter(_TICK)
        axes.locator_params(nbins=6, steps=[1, 2, 5, 10])
        yield axes


def _figure(title: str, axes: "Axes") -> str:
    figure, drawing = axes.get_figure(root=True), io.StringIO()
    assert figure
    no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(drawing, format="svg", transparent=True, metadata=no_metadata)
    plot = drawing.getvalue().replace(_INK, "currentColor").partition("<svg")[2]
    return f'<figure><figcaption>{escape(title)}</figcaption><svg role="img"{plot}</figure>'

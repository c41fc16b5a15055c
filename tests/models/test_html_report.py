"""The HTML reports have round ticks, true legends, and text that stays text."""

import re
from xml.etree import ElementTree

import pytest

from shortlist_index.errors import InputError
from shortlist_models import html_report


def groups(figure, prefix):
    svg = ElementTree.fromstring(re.search("<svg.*</svg>", figure, re.DOTALL)[0])
    return [group for group in svg.iter() if group.get("id", "").startswith(prefix)]


def texts(elements):
    return [text.strip() for element in elements for text in element.itertext() if text.strip()]


def colours(elements):
    styles = (path.get("style", "") for element in elements for path in element.findall("{*}path"))
    return [re.search("stroke: (#\\w+)", style)[1] for style in styles]


@pytest.mark.parametrize(
    ("highest", "ticks"),
    [
        (2060, ["0", "500", "1,000", "1,500", "2,000"]),
        (2_060_000, ["0", "500,000", "1,000,000", "1,500,000", "2,000,000"]),
        (0.317, ["0", "0.1", "0.2", "0.3"]),
    ],
)
def test_ticks_are_round_and_written_in_full(highest, ticks):
    figure = html_report.lines("", "", {"p99": [(0, 0), (highest, highest)]})
    assert texts(groups(figure, "xtick")) == texts(groups(figure, "ytick")) == ticks


def test_the_legend_has_each_line_by_its_name_and_colour():
    names = ["<b>&", "$x$", *"cdefg"]
    series = {name: [(x, level) for x in range(30)] for level, name in enumerate(names)}
    figure = html_report.lines("", "", series)
    (legend,), (axes,) = groups(figure, "legend"), groups(figure, "axes")
    drawn = colours(child for child in axes if child.get("id", "").startswith("line2d"))
    assert texts([legend]) == names
    assert colours(legend) == drawn and len({*drawn}) == len(names)


def test_a_page_has_a_viewport_its_subject_and_the_date():
    page = html_report.page("Test", [html_report.heading("Tested `<next>`")], "Release <v2>")
    assert 'name="viewport"' in page and "Tested <code>&lt;next&gt;</code>" in page
    assert re.search(r"Release &lt;v2&gt; · \d{4}-\d\d-\d\d", page)


def test_checking_a_path_refuses_a_bad_one_and_leaves_no_trace(tmp_path):
    for path in (tmp_path, tmp_path / "missing" / "report.html"):
        with pytest.raises(InputError, match="Cannot write the report"):
            html_report.check_writable(path)
    (old := tmp_path / "old.html").write_text("kept")
    for path in (old, tmp_path / "new.html"):
        html_report.check_writable(path)
    assert ([*tmp_path.iterdir()], old.read_text()) == ([old], "kept")

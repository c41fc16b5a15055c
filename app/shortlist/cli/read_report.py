"""Printing the report on how the user's files were read."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Table
from rich.text import Text

from shortlist.cli.output import printable

if TYPE_CHECKING:
    from shortlist_models.data.event_weights import EventWeight
    from shortlist_models.data.report import RatingReport, ReadReport, TableReport

MOST_LISTED = 12


def print_understood(report: "ReadReport", console: Console) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    for label, text in _lines(report):
        # As Text, and without control codes, a file's words can restyle nothing.
        grid.add_row(label, Text(printable(text), style="yellow" if label == "Note" else ""))
    console.print(grid)


def _lines(report: "ReadReport") -> Iterator[tuple[str, str]]:
    if report.files:
        source = report.files[0] if len(report.files) == 1 else f"{len(report.files):,} files"
        yield "Events", f"{report.events:,} of {report.rows_read:,} rows in {source}"
        yield "Columns", ", ".join(f"{role} = {name}" for role, name in report.columns.items())
        if report.skipped:
            yield "Skipped", _counts(report.skipped)
        if "type" in report.columns or len(report.event_types) > 1:
            types = report.event_types.items()
            yield "Types", ", ".join(_type(name, n, report.meanings[name]) for name, n in types)
        if report.ratings:
            yield "Ratings", _ratings(report.ratings)
        if report.time_span:
            yield "Time", "{:%Y-%m-%d %H:%M} to {:%Y-%m-%d %H:%M} UTC".format(*report.time_span)
        yield "Repeats", f"{report.repeat_share:.0%} of {report.repeats_among} return to an item"
    yield "Items", _table(report.items)
    if report.users.count:
        yield "Users", _table(report.users)
    if report.anonymous_sessions:
        yield "Sessions", f"{report.anonymous_sessions:,} with no user"
    for advice in report.advice:
        yield "Note", advice


def _type(name: str, count: int, weight: "EventWeight") -> str:
    return f"{name} ({count:,}; {weight if isinstance(weight, str) else f'weight {weight:g}'})"


def _ratings(ratings: "RatingReport") -> str:
    scale = ratings.scale
    return (
        f"{ratings.positive:,} from {scale.min_positive:g} to {scale.top:g} show interest, "
        f"{ratings.low:,} lower ones only count as seen" + "; 0 is unrated" * scale.zero_is_unrated
    )


def _table(table: "TableReport") -> str:
    text = f"{table.count:,}" + (f" by {table.id_column}" if table.id_column else "")
    if table.attributes:
        text += ", with " + _some([f"{name} ({kind})" for name, kind in table.attributes.items()])
    return text + (f"; skipped {_counts(table.skipped)}" if table.skipped else "")


def _counts(counts: Mapping[str, int]) -> str:
    return _some([f"{name} ({count:,})" for name, count in counts.items()])


def _some(entries: list[str]) -> str:
    more = len(entries) - MOST_LISTED
    return ", ".join(entries[:MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")

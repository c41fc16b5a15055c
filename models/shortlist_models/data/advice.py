"""Advice on files that can be read, but perhaps not as the user intended."""

import re
from collections.abc import Iterator, Mapping

from shortlist_models.data.dataset import IMPRESSION, Dataset
from shortlist_models.data.event_weights import EventWeight, preset_of
from shortlist_models.data.log import UNKNOWN_ITEM
from shortlist_models.data.names import plain
from shortlist_models.data.report import ReadReport

NEGATIVE_TYPE = re.compile(
    "cancel|return|refund|remov|delet|reject|dismiss|dislik|skip|hidden|spam|downvot|thumbs?down"
    "|^(hide|block|report|not(interest|like|relevant)|un(lik|sav|fav|follow|subscrib))"
)
SHOWN_TYPE = re.compile("impression|shown|displayed|expos|viewitemlist")


def on_result(
    dataset: Dataset, report: ReadReport, event_weights: Mapping[str, EventWeight]
) -> Iterator[str]:
    if not report.events:
        return
    yield from _on_types([name for name in report.event_types if name not in event_weights])
    if report.skipped.get("no user", 0) > report.rows_read / 10 and "session" not in report.columns:
        yield "Many rows have no user. If a column groups them, name it with --session-col."
    if report.skipped.get(UNKNOWN_ITEM, 0) > report.rows_read / 10:
        yield "Many events are on items that the items file lacks. Is it complete?"
    if dataset.listed_users and dataset.events.user[0] >= dataset.listed_users:
        yield "No user of the users file has an event. Check --user-id-col."
    if report.time_span is None:
        yield "With no time column, each user's rows count as oldest first. See --time-col."
    elif report.time_span[0].year <= 1970 or report.time_span[1].year > 2100:
        yield "The time span looks wrong. Check the time column, or pass --time-format."


def _on_types(unlisted: list[str]) -> Iterator[str]:
    for name in unlisted:
        if name == IMPRESSION or preset_of(name) is not None:
            continue
        if NEGATIVE_TYPE.search(plain(name)):
            fix = 'If it is not, give it "undo", "hide" or 0'
        elif SHOWN_TYPE.search(plain(name)):
            fix = 'If it means "shown", rename it "impression", or give it 0'
        else:
            continue
        yield f"The type {name!r} counts as interest. {fix} under [events] in shortlist.toml."

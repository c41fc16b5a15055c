"""The report on what the reader understood, for the user to check before a build."""

from datetime import datetime
from typing import Literal

import msgspec

from shortlist_models.data.options import RatingScale


class TableReport(msgspec.Struct, frozen=True):
    """A summary of the items or the users."""

    count: int
    id_column: str | None
    """None when they come from the log."""
    attributes: dict[str, str]
    """Each one's type: text, integer, number, boolean, time or list."""
    skipped: dict[str, int]


class RatingReport(msgspec.Struct, frozen=True):
    """The scale of a log's ratings, and how many of them are on each side of its threshold."""

    scale: RatingScale
    positive: int
    low: int


class ReadReport(msgspec.Struct, frozen=True):
    """A summary of the log, the items and the users that were read."""

    files: list[str]
    columns: dict[str, str]
    """The log's column for each role that it has: user, item, time, type, weight, session."""
    rows_read: int
    """The events plus the skipped rows."""
    events: int
    skipped: dict[str, int]
    event_types: dict[str, int]
    meanings: dict[str, float | Literal["undo", "hide"]]
    """Each type's weight, or what it does."""
    time_span: tuple[datetime, datetime] | None
    repeat_share: float
    """The share of `repeats_among` whose user already had one of them on that item."""
    repeats_among: Literal["purchases", "events"]
    """Purchases where a type is one, and else all positive events."""
    anonymous_sessions: int
    items: TableReport
    users: TableReport
    advice: list[str]
    ratings: RatingReport | None = None

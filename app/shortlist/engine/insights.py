"""Insights: bringing the journal's daily totals up to date, and reading a period of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from time import sleep

from shortlist.api.insights import MAX_DAYS, DayInsights, Insights, ScenarioInsights
from shortlist.journal.attribution import MICROS, Roles
from shortlist.journal.database import Row
from shortlist.journal.journal import Journal
from shortlist.journal.totals import NO_SCENARIO, UNATTRIBUTED, read_counted, read_totals
from shortlist_index import times
from shortlist_index.errors import InputError, UnavailableError
from shortlist_models.data.event_weights import EventWeight

BACKGROUND_SLICE, REPORT_SLICE = 5000, 20_000
"""The events that one commit counts. Other writes wait for that commit."""
_PAUSE_SECONDS = 0.005
"""Between two commits. A file lock has no queue, so a waiting write needs a moment to take it."""


class BackgroundCount:
    """Counts events as they pile up, so that a report finds few left to count."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._counted = journal, 0
        self._roles: Roles | None = None

    def step(self, event_weights: Mapping[str, EventWeight], position: int) -> None:
        """`position` is the latest that this process has read, so an idle one makes no query."""
        position = max(position, self._journal.last_written)
        if position < BACKGROUND_SLICE:
            return
        # Only when its own table changes, so that two servers which disagree do not take turns.
        if self._roles is None or self._roles.event_weights != event_weights:
            self._journal.count_again(roles := Roles(event_weights))
            self._counted, self._roles = 0, roles
        if position - self._counted >= BACKGROUND_SLICE:
            counted = self._journal.count_events(self._roles, BACKGROUND_SLICE)
            self._counted = counted or position


def read_insights(home: Path, roles: Roles, days: int) -> Insights:
    """Every event that was written before the call is in it."""
    if not 1 <= days <= MAX_DAYS:
        raise InputError(f"`days` takes 1 to {MAX_DAYS:,}, not {days}.")
    today = times.now() // times.DAY
    with Journal(home) as journal:
        _catch_up(journal, roles)
        rows = read_totals(journal.db, today - days + 1, today)
    by_key = defaultdict(list)
    for key, *row in rows:
        by_key[key].append(tuple(row))
    unattributed = _scenario(None, by_key.pop(UNATTRIBUTED, []))
    scenarios = [
        _scenario(None if key == NO_SCENARIO else key, by_key[key]) for key in sorted(by_key)
    ]
    scenarios.sort(key=lambda own: (own.value, own.conversions, own.clicks), reverse=True)
    return Insights(_date(today - days + 1), _date(today), scenarios, unattributed)


def _catch_up(journal: Journal, roles: Roles) -> None:
    head, counted = journal.head().position, read_counted(journal.db, roles)
    if counted is None:
        journal.count_again(roles)
        counted = 0
    while counted is not None and counted < head:
        counted = journal.count_events(roles, REPORT_SLICE)
        sleep(_PAUSE_SECONDS)
    if counted is None:
        raise UnavailableError(
            "Another server is counting purchases by another [events] table. Give every server "
            "the same shortlist.toml, and try again."
        )


def _scenario(name: str | None, rows: Sequence[Row]) -> ScenarioInsights:
    days = [DayInsights(*_totals([row]), _date(row[0])) for row in rows]
    return ScenarioInsights(*_totals(rows), name, days)


def _totals(rows: Sequence[Row]) -> tuple[int, int, int, float, float]:
    impressions, clicks, conversions, value, refunded = (
        sum(row[column] for row in rows) for column in range(1, 6)
    )
    return impressions, clicks, conversions, value / MICROS, refunded / MICROS


def _date(day: int) -> date:
    return times.to_datetime(day * times.DAY).date()

"""From the journal to one line of numbers for each exposed user."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shortlist.config import Experiment
from shortlist.experiments.statistics import Values
from shortlist.journal import exposures
from shortlist.journal.database import Row
from shortlist.journal.opening import Journal
from shortlist.request_ids import scenario_of
from shortlist_index.times import SECOND
from shortlist_models.data.dataset import IMPRESSION

MOST_FOR_COVERAGE = 2000
_CLOCK_SLACK = 60 * SECOND
"""An event written after an exposure counts even if its sender's clock was this far behind."""


class Outcomes(NamedTuple):
    """Of one variant's users."""

    goals: Values
    clicks: Values
    impressions: Values
    took_ms: Values
    is_slow: Values
    items_shown: int


class Gathered(NamedTuple):
    variants: list[Outcomes]
    coverage_users: int = 0
    """How many users of each variant `items_shown` is over: more would always show more."""
    crossed: int = 0
    started: int | None = None


def gather(journal: Journal, experiment: Experiment) -> Gathered:
    joined = exposures.ids_of_joined_users(journal)
    firsts, crossed = _first_of_each_user(
        [*exposures.exposures_to(journal, experiment.design)], joined
    )
    members = [[row for row in firsts if row[1] == it.name] for it in experiment.variants]
    sampled = min([MOST_FOR_COVERAGE, *filter(None, map(len, members))]) if firsts else 0
    variants = []
    for rows in members:
        spread = [rows[at * len(rows) // sampled][0] for at in range(sampled if rows else 0)]
        took_ms, is_slow = np.array([row[4:] for row in rows], np.float64).reshape(-1, 2).T
        shown = exposures.items_first_shown(journal, experiment.design, spread)
        goals, clicks, impressions = _counts(journal, experiment, rows, joined)
        variants.append(Outcomes(goals, clicks, impressions, took_ms, is_slow, len(shown)))
    return Gathered(variants, sampled, crossed, firsts[0][3] if firsts else None)


def _first_of_each_user(rows: list[Row], joined: dict[str, list[str]]) -> tuple[list[Row], int]:
    """Oldest first. Also how many users met two variants, under ids that a login later joined."""
    firsts, crossed = dict[str, Row](), set()
    for row in sorted(rows, key=lambda it: it[3]):
        user = joined[row[0]][0] if row[0] in joined else row[0]
        if firsts.setdefault(user, row)[1] != row[1]:
            crossed.add(user)
    return [*firsts.values()], len(crossed)


def _counts(
    journal: Journal, experiment: Experiment, rows: Sequence[Row], joined: dict[str, list[str]]
) -> tuple[Values, ...]:
    """A goal counts wherever it was reached. Clicks and impressions are the scenario's own."""
    goals, clicks, impressions = np.zeros((3, len(rows)))
    since = [
        (at, user_id, position, time - _CLOCK_SLACK)
        for at, (unit, _, position, time, *_) in enumerate(rows)
        for user_id in joined.get(unit, [unit])
    ]
    for member, kind, request_id, count in exposures.count_events(journal, since):
        if kind == experiment.goal:
            goals[member] += count
        if scenario_of(request_id, unknown=experiment.scenario) == experiment.scenario:
            if kind == experiment.click:
                clicks[member] += count
            if kind == IMPRESSION:
                impressions[member] += count
    return goals, clicks, impressions

"""What an experiment has shown so far: from the journal, to numbers for each user, to a report."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shortlist.api.reports import Estimate, ExperimentReport, Finding, Guardrail, VariantReport
from shortlist.api.request_ids import scenario_of
from shortlist.config import Experiment, Variant
from shortlist.experiments.statistics import (
    Values,
    difference,
    proportion,
    ratio,
    sample_ratio_p,
    z_for,
)
from shortlist.journal import exposures
from shortlist.journal.database import Row
from shortlist.journal.journal import Journal
from shortlist_index.times import SECOND, to_datetime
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


MISMATCH_BELOW_P = 0.001
FEWEST_EXPECTED = 5
"""Conversions, and failures to convert, that the smaller side must expect for a finding."""
FEWEST_FOR_GUARDRAILS = 100
LEAST_COVERAGE = 0.8
"""As a share of the control's."""


def reports(home: Path, experiments: Iterable[Experiment]) -> list[ExperimentReport]:
    with Journal(home) as journal:
        return [judge(it, gather(journal, it)) for it in experiments]


def judge(experiment: Experiment, gathered: Gathered) -> ExperimentReport:
    users = [len(it.goals) for it in gathered.variants]
    p = sample_ratio_p(users, [it.share for it in experiment.variants])
    withheld: Finding | None = None
    if p < MISMATCH_BELOW_P:
        withheld = "invalid"
    elif sum(users) < experiment.users:
        withheld = "not yet known"
    variants = [_variant(experiment, gathered, at, withheld) for at in range(len(users))]
    return ExperimentReport(
        name=experiment.name,
        scenario=experiment.scenario,
        goal=experiment.goal,
        running=experiment.running,
        started=None if gathered.started is None else to_datetime(gathered.started),
        users=sum(users),
        planned_users=experiment.users,
        crossed_users=gathered.crossed,
        coverage_users=gathered.coverage_users,
        sample_ratio_p=p,
        sample_ratio_ok=p >= MISMATCH_BELOW_P,
        control=experiment.control.name,
        variants=variants,
        summary=_summary(experiment, variants, withheld),
    )


def _variant(
    experiment: Experiment, gathered: Gathered, at: int, withheld: Finding | None
) -> VariantReport:
    variant: Variant = experiment.variants[at]
    own, z = gathered.variants[at], z_for(1)
    report = VariantReport(
        name=variant.name,
        share=variant.share,
        release=variant.release,
        users=len(own.goals),
        conversion=proportion(own.goals, z),
        click_rate=ratio(own.clicks, own.impressions, z),
        slow=proportion(own.is_slow, z),
        p50_ms=_percentile(own, 50),
        p99_ms=_percentile(own, 99),
        items_shown=own.items_shown,
    )
    if variant is experiment.control:
        return report
    control = gathered.variants[experiment.variants.index(experiment.control)]
    z = z_for(max(sum(it.share > 0 for it in experiment.variants) - 1, 1))
    sides = own, control
    report.conversion_change = difference(*(proportion(it.goals, z) for it in sides))
    report.click_rate_change = difference(*(ratio(it.clicks, it.impressions, z) for it in sides))
    report.finding = withheld or _finding(report.conversion_change, own, control)
    slower = difference(*(proportion(it.is_slow, z) for it in sides))
    fewest = min(len(own.goals), len(control.goals))
    report.latency = _guardrail(fewest, slower is not None and slower.low > 0)
    is_narrow = own.items_shown < LEAST_COVERAGE * control.items_shown
    report.coverage = _guardrail(min(fewest, gathered.coverage_users), is_narrow)
    return report


def _finding(change: Estimate | None, own: Outcomes, control: Outcomes) -> Finding:
    if change is None:
        return "not yet known"
    pooled = np.mean(np.concatenate([own.goals, control.goals]) > 0)
    if min(len(own.goals), len(control.goals)) * min(pooled, 1 - pooled) < FEWEST_EXPECTED:
        return "not yet known"
    return "better" if change.low > 0 else "worse" if change.high < 0 else "not yet known"


def _guardrail(users: int, is_breached: bool) -> Guardrail:
    if users < FEWEST_FOR_GUARDRAILS:
        return "not yet known"
    return "breached" if is_breached else "held"


def _percentile(outcomes: Outcomes, percent: int) -> float | None:
    took_ms = outcomes.took_ms
    return round(float(np.percentile(took_ms, percent)), 3) if len(took_ms) else None


def _summary(experiment: Experiment, variants: list[VariantReport], withheld: str | None) -> str:
    users, control = sum(it.users for it in variants), experiment.control.name
    if withheld == "invalid":
        return (
            "Invalid: users are split too far from the shares for chance. Look for requests that "
            "fail in one variant, or for servers with another shortlist.toml."
        )
    if withheld:
        lines = [f"The result is not yet known: {users:,} of {experiment.users:,} users so far."]
    elif not any(it.conversion and it.conversion.value for it in variants):
        lines = [f"The result is not yet known: no exposed user has a `{experiment.goal}` event."]
    else:
        lines = [
            f"Whether `{it.name}` differs from `{control}` is not yet known."
            if it.finding == "not yet known"
            else f"`{it.name}` converts {it.finding} than `{control}`."
            for it in variants
            if it.finding
        ]
    lines += [
        f"`{it.name}` breaches the {name} guardrail."
        for it in variants
        for name, state in (("latency", it.latency), ("coverage", it.coverage))
        if state == "breached"
    ]
    return " ".join(lines)

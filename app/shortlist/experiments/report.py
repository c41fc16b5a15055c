"""Experiment reports. `gather` reads each user's outcomes, and `judge` compares the variants."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shortlist.api.reports import Estimate, ExperimentReport, Finding, Guardrail, VariantReport
from shortlist.api.request_ids import scenario_of
from shortlist.config import Experiment
from shortlist.experiments.statistics import (
    Values,
    difference,
    mean_spend,
    proportion,
    ratio,
    sample_ratio_p,
    size_biased_mean,
    z_for,
)
from shortlist.journal import exposures
from shortlist.journal.attribution import MICROS, Roles, Touchpoint, sales
from shortlist.journal.exposures import FirstAnswer, Since
from shortlist.journal.journal import Journal
from shortlist_index.times import SECOND, to_datetime
from shortlist_models.data.dataset import IMPRESSION

VALUE = "value"
"""The goal that compares what users spent. Any other goal is an event type."""
MISMATCH_BELOW_P = 0.001
MIN_EXPECTED = 5
"""Conversions, and failures to convert, that the smaller side must expect for a finding."""
MIN_GUARDRAIL_USERS = 100
MIN_COVERAGE = 0.8
"""The distinct items that a variant must show, as a share of those that the control shows."""
MAX_COVERAGE_USERS = 2000
_CLOCK_SLACK = 60 * SECOND
"""An event written after an exposure counts even if its sender's clock was this far behind."""


class Outcomes(NamedTuple):
    """One variant's results. Each array has an entry for each user."""

    goals: Values
    clicks: Values
    impressions: Values
    spent: Values
    took_ms: Values
    is_slow: Values
    items_shown: int


class ExperimentData(NamedTuple):
    """The data of one experiment, before any statistics."""

    variants: list[Outcomes]
    coverage_users: int = 0
    """The users of each variant that `items_shown` counts. Equal numbers keep it comparable."""
    crossed: int = 0
    started: int | None = None


def gather(journal: Journal, experiment: Experiment, roles: Roles) -> ExperimentData:
    joined = exposures.ids_of_joined_users(journal)
    firsts, crossed = _first_of_each_user(
        exposures.exposures_to(journal, experiment.design), joined
    )
    members = [
        [first for first in firsts if first.variant == variant.name]
        for variant in experiment.variants
    ]
    coverage_users = min([MAX_COVERAGE_USERS, *filter(None, map(len, members))]) if firsts else 0
    variants = []
    for rows in members:
        steps = range(coverage_users if rows else 0)
        sample = [rows[step * len(rows) // coverage_users].user for step in steps]
        took_ms = np.array([row.took_ms for row in rows], np.float64)
        is_slow = np.array([row.is_slow for row in rows], np.float64)
        shown = exposures.items_first_shown(journal, experiment.design, sample)
        goals, clicks, impressions, spent = _counts(journal, experiment, roles, rows, joined)
        variants.append(Outcomes(goals, clicks, impressions, spent, took_ms, is_slow, len(shown)))
    return ExperimentData(variants, coverage_users, crossed, firsts[0].time if firsts else None)


def _first_of_each_user(
    rows: list[FirstAnswer], joined: dict[str, list[str]]
) -> tuple[list[FirstAnswer], int]:
    """Each user's first exposure, oldest first, and the number of users who saw two variants.

    That happens when a login joins two ids that were assigned differently.
    """
    firsts, crossed = dict[str, FirstAnswer](), set()
    for row in sorted(rows, key=lambda exposure: exposure.time):
        user = joined[row.user][0] if row.user in joined else row.user
        if firsts.setdefault(user, row).variant != row.variant:
            crossed.add(user)
    return [*firsts.values()], len(crossed)


def _counts(
    journal: Journal,
    experiment: Experiment,
    roles: Roles,
    rows: Sequence[FirstAnswer],
    joined: dict[str, list[str]],
) -> tuple[Values, ...]:
    """A goal counts wherever it was reached. Clicks and impressions are the scenario's own."""
    goals, clicks, impressions = np.zeros((3, len(rows)))
    since = [
        (index, user_id, row.position, row.time - _CLOCK_SLACK)
        for index, row in enumerate(rows)
        for user_id in joined.get(row.user, [row.user])
    ]
    role_of, buyers, money_types = cache(roles.of), set(), set()
    for member, kind, request_id, count in exposures.count_events(journal, since):
        if role_of(kind) in ("purchase", "refund"):
            buyers.add(member)
            money_types.add(kind)
        if (role_of(kind) == "purchase") if experiment.goal == VALUE else (kind == experiment.goal):
            goals[member] += count
        if scenario_of(request_id, unknown=experiment.scenario) == experiment.scenario:
            if kind == experiment.click:
                clicks[member] += count
            if kind == IMPRESSION:
                impressions[member] += count
    of_buyers = [row for row in since if row[0] in buyers]
    return goals, clicks, impressions, _spent(journal, roles, of_buyers, money_types, len(rows))


def _spent(
    journal: Journal, roles: Roles, since: Sequence[Since], types: set[str], users: int
) -> Values:
    """What each user's purchases were worth, after the refunds of those purchases."""
    role_of = {kind: role for kind in types if (role := roles.of(kind))}
    by_item = defaultdict(list)
    for member, item, position, time, kind, value in exposures.events_of_types(
        journal, since, types
    ):
        by_item[member, item].append(Touchpoint(position, time, role_of[kind], None, value))
    spent = np.zeros(users)
    for (member, _), touchpoints in by_item.items():
        spent[member] += sum(sale.value for sale in sales(touchpoints))
    return spent / MICROS


def reports(home: Path, experiments: Iterable[Experiment], roles: Roles) -> list[ExperimentReport]:
    with Journal(home) as journal:
        return [judge(experiment, gather(journal, experiment, roles)) for experiment in experiments]


def judge(experiment: Experiment, gathered: ExperimentData) -> ExperimentReport:
    users = [len(outcomes.goals) for outcomes in gathered.variants]
    p = sample_ratio_p(users, [variant.share for variant in experiment.variants])
    overriding: Finding | None = None  # It replaces the finding of every variant.
    if p < MISMATCH_BELOW_P:
        overriding = "invalid"
    elif sum(users) < experiment.users:
        overriding = "not yet known"
    variants = [_variant(experiment, gathered, index, overriding) for index in range(len(users))]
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
        summary=_summary(experiment, variants, overriding),
    )


def _variant(
    experiment: Experiment, gathered: ExperimentData, index: int, overriding: Finding | None
) -> VariantReport:
    variant = experiment.variants[index]
    own, z = gathered.variants[index], z_for(1)
    large_spend = size_biased_mean(np.concatenate([side.spent for side in gathered.variants]))
    report = VariantReport(
        name=variant.name,
        share=variant.share,
        release=variant.release,
        users=len(own.goals),
        conversion=proportion(own.goals, z),
        click_rate=ratio(own.clicks, own.impressions, z),
        value=mean_spend(own.spent, z, large_spend) if large_spend else None,
        slow=proportion(own.is_slow, z),
        p50_ms=_percentile(own, 50),
        p99_ms=_percentile(own, 99),
        items_shown=own.items_shown,
    )
    if variant is experiment.control:
        return report
    control = gathered.variants[experiment.variants.index(experiment.control)]
    z = z_for(max(sum(other.share > 0 for other in experiment.variants) - 1, 1))
    sides = own, control
    report.conversion_change = difference(*(proportion(side.goals, z) for side in sides))
    report.click_rate_change = difference(
        *(ratio(side.clicks, side.impressions, z) for side in sides)
    )
    if large_spend:
        report.value_change = difference(
            *(mean_spend(side.spent, z, large_spend) for side in sides)
        )
    change = report.value_change if experiment.goal == VALUE else report.conversion_change
    report.finding = overriding or _finding(change, own, control, experiment.goal)
    slower = difference(*(proportion(side.is_slow, z) for side in sides))
    fewest = min(len(own.goals), len(control.goals))
    report.latency = _guardrail(fewest, slower is not None and slower.low > 0)
    is_narrow = own.items_shown < MIN_COVERAGE * control.items_shown
    report.coverage = _guardrail(min(fewest, gathered.coverage_users), is_narrow)
    return report


def _finding(change: Estimate | None, own: Outcomes, control: Outcomes, goal: str) -> Finding:
    if change is None:
        return "not yet known"
    pooled = np.mean(np.concatenate([own.goals, control.goals]) > 0)
    rarer = pooled if goal == VALUE else min(pooled, 1 - pooled)
    if min(len(own.goals), len(control.goals)) * rarer < MIN_EXPECTED:
        return "not yet known"
    return "better" if change.low > 0 else "worse" if change.high < 0 else "not yet known"


def _guardrail(users: int, is_breached: bool) -> Guardrail:
    if users < MIN_GUARDRAIL_USERS:
        return "not yet known"
    return "breached" if is_breached else "held"


def _percentile(outcomes: Outcomes, percent: int) -> float | None:
    took_ms = outcomes.took_ms
    return round(float(np.percentile(took_ms, percent)), 3) if len(took_ms) else None


def _summary(experiment: Experiment, variants: list[VariantReport], overriding: str | None) -> str:
    users, control = sum(variant.users for variant in variants), experiment.control.name
    if overriding == "invalid":
        return (
            "Invalid: users are split too far from the shares for chance. Look for requests that "
            "fail in one variant, or for servers with another shortlist.toml."
        )
    if overriding:
        lines = [f"The result is not yet known: {users:,} of {experiment.users:,} users so far."]
    elif experiment.goal == VALUE and not any(variant.value for variant in variants):
        lines = ["The result is not yet known: no exposed user has a purchase with a `value`."]
    elif not any(variant.conversion and variant.conversion.value for variant in variants):
        lines = [f"The result is not yet known: no exposed user has a `{experiment.goal}` event."]
    else:
        verb = "sells" if experiment.goal == VALUE else "converts"
        lines = [
            f"Whether `{variant.name}` differs from `{control}` is not yet known."
            if variant.finding == "not yet known"
            else f"`{variant.name}` {verb} {variant.finding} than `{control}`."
            for variant in variants
            if variant.finding
        ]
    lines += [
        f"`{variant.name}` breaches the {name} guardrail."
        for variant in variants
        for name, state in (("latency", variant.latency), ("coverage", variant.coverage))
        if state == "breached"
    ]
    return " ".join(lines)

"""`make bench-insights`: the report over a long journal, beside a plain recount in SQL."""

import sqlite3
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Annotated

import typer

from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.harness.processes import serve_command, serving
from benchmarks.harness.releases import import_release
from benchmarks.harness.workload import ITEM_PREFIX, USER_PREFIX, cached_folder, generate
from benchmarks.live.journal import JOURNAL
from shortlist import Client, Engine
from shortlist.api.insights import MAX_DAYS, Insights
from shortlist_index.errors import InputError
from shortlist_index.times import DAY, EPOCH, now

ITEMS, USERS, SCENARIOS, DAYS = 10_000, 500_000, 8, 90
ROUNDS, NEW_EVENTS = 5, 4000
_PROCESS = "3289a6fe24482010"

# Each visit is ten impressions, a click or a view, and then a purchase, a refund or a view.
# A purchase is of what an earlier visit showed, up to ten days before, clicked or not.
_FILL = f"""
    WITH RECURSIVE numbers(n) AS (
        SELECT 12 UNION ALL SELECT n + 1 FROM numbers WHERE n < :count + 11),
    lines AS (SELECT n, n / 12 AS visit, n % 12 AS line, n / 96 * 8 AS sale FROM numbers),
    typed AS (SELECT *,
        CASE WHEN line < 10 THEN 'impression' WHEN line = 10 AND visit % 2 THEN 'click'
            WHEN line = 11 AND visit % 8 = 0 THEN 'purchase'
            WHEN line = 11 AND visit % 80 = 1 THEN 'refund' ELSE 'view' END AS type,
        iif(line = 11 AND visit % 8 < 2, max(sale - sale * 7919 % :lag, 1), visit) AS source
        FROM lines)
    INSERT INTO events (position, user_id, item_id, type, time, weight, request_id, value)
    SELECT n - 11, '{USER_PREFIX}' || (source * 2654435761 % 4294967291 % {USERS}),
        '{ITEM_PREFIX}' || ((source * 31 + line % 10 * (line < 10)) % {ITEMS}),
        type, :start + :step * n, 1,
        iif(line < 11, '{_PROCESS}.' || visit || '.row' || (visit / 2 % {SCENARIOS}), NULL),
        CASE type WHEN 'purchase' THEN 5 + visit % 97 WHEN 'refund' THEN 5 END
    FROM typed"""
_SCENARIO = "substr(request_id, -4)"
_COUNTS = f"""SELECT {_SCENARIO}, time / {DAY}, type || 's', count(*) FROM events
    WHERE type IN ('impression', 'click') GROUP BY 1, 2, 3"""
_SAME_PAIR = "user_id = own.user_id AND item_id = own.item_id AND time <= own.time"
_SALES = f"""WITH money AS (
        SELECT user_id, item_id, time, 1 AS conversions, value FROM events WHERE type = 'purchase'
        UNION ALL SELECT user_id, item_id,
            (SELECT max(time) FROM events WHERE {_SAME_PAIR} AND type = 'purchase'), 0, -value
        FROM events AS own WHERE type = 'refund')
    SELECT (SELECT {_SCENARIO} FROM events WHERE {_SAME_PAIR} AND type = 'click'
            AND time >= own.time - 7 * {DAY} ORDER BY time DESC LIMIT 1),
        time / {DAY}, sum(conversions), sum(value)
    FROM money AS own WHERE time IS NOT NULL GROUP BY 1, 2"""

Figures = Counter[tuple[str | None, int, str]]
"""By scenario, day and measure."""


def prepare(home: Path, count: int) -> None:
    """A home with a long journal, as after an upgrade. The first report then counts all of it."""
    import_release(home, generate(home / "workload", ITEMS, 0, users=2000))
    Engine.open(home).close()
    with closing(sqlite3.connect(home / JOURNAL, isolation_level=None)) as journal:
        by_user = "SELECT sql FROM sqlite_master WHERE name = 'events_by_user'"
        (index,) = journal.execute(by_user).fetchone()
        journal.executescript("PRAGMA journal_mode = OFF; DROP INDEX events_by_user")
        sizes = {
            "count": count,
            "lag": count // 12 * 10 // DAYS,
            "step": DAYS * DAY // (count + 12),
        }
        journal.execute(_FILL, sizes | {"start": now() - DAYS * DAY})
        journal.execute(index)
        journal.execute("UPDATE head SET position = ?", (count,))
    with Engine.open(home) as engine:
        started = perf_counter()
        engine.insights()
        (home / "first-seconds").write_text(f"{perf_counter() - started:.1f}")


def recount(home: Path) -> Figures:
    figures = Figures()
    with closing(sqlite3.connect(home / JOURNAL)) as journal:
        for scenario, day, measure, count in journal.execute(_COUNTS):
            figures[scenario, day, measure] = count
        for scenario, day, conversions, value in journal.execute(_SALES):
            figures[scenario, day, "conversions"] = conversions
            figures[scenario, day, "value"] = round(value)
    return figures


def figures_of(report: Insights) -> Figures:
    return Counter(
        {
            (own.scenario, (day.day - EPOCH.date()).days, measure): round(getattr(day, measure))
            for own in (*report.scenarios, report.unattributed)
            for day in own.days
            for measure in ("impressions", "clicks", "conversions", "value")
        }
    )


def main(
    events: Annotated[int, typer.Option(min=10_000, help="Length of the journal.")] = 20_000_000,
    data: Annotated[Path, typer.Option(help="Keeps the journal.")] = Path("bench-data"),
) -> None:
    """Time `GET /v1/insights` just after some writes, and check it against a recount."""
    say("Preparing the journal")
    home = cached_folder(data / f"insights-{events}", partial(prepare, count=events))
    seconds = []
    with serving(serve_command(home)) as server, Client(server.api.url, timeout=600) as client:
        for _ in range(ROUNDS):
            client.add_events(
                {
                    "user": f"{USER_PREFIX}{number // 2}",
                    "item": f"{ITEM_PREFIX}{number // 2}",
                    "type": "purchase" if number % 2 else "click",
                    "request_id": f"{_PROCESS}.{number}.row0",
                    "value": 10,
                }
                for number in range(NEW_EVENTS)
            )
            started = perf_counter()
            report = client.insights(MAX_DAYS)
            seconds.append(perf_counter() - started)
    say("Recounting")
    started = perf_counter()
    expected = recount(home)
    rows = [
        ["a recount in SQL", f"{perf_counter() - started:.1f}"],
        ["Shortlist, the first time after an upgrade", (home / "first-seconds").read_text()],
        [
            f"Shortlist, the slowest of {ROUNDS} after {NEW_EVENTS:,} new events",
            f"{max(seconds):.3f}",
        ],
    ]
    print_table([f"{events:,} events over {DAYS} days", "seconds"], rows)
    if figures_of(report) != expected:
        raise InputError("The report differs from the recount.")
    print(f"\nThe report equals the recount in all {len(expected):,} figures.")


if __name__ == "__main__":
    run_benchmark(main)

"""The ranker's measurements on simulated users: position bias, exploration and speed."""

import json
import shutil
import time
from collections import defaultdict
from contextlib import AbstractContextManager
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness import workload
from benchmarks.harness.output import print_table, say
from benchmarks.harness.processes import Server, python, run, serve_command, serving
from benchmarks.ranker.world import (
    ATTENTION,
    DAYS,
    NEW_ITEMS_A_DAY,
    Integers,
    Numbers,
    World,
    events_of,
)
from shortlist import Answer, Item
from shortlist_index.times import DAY
from shortlist_load.api import Api
from shortlist_models.metrics import Estimate
from shortlist_models.ranker.model import RANKER_FILE

_CONFIG = "[scenarios.blend]\n[scenarios.ranked]\nrank = 200"
_USERS_TESTED = 1000

_SHARES = {"greedy": 0, "explore = 0.1": 0.1}
_ROUNDS_A_DAY, _PAGES_A_ROUND = 4, 60
_DAYS_A_BUILD = 7
_GOOD_QUALITY = 1
_FOUND_CLICKS = 10

_BOOST_AND_PIN = """boost = [{ filter = { price = { "$lte" = 20 } }, by = 1.5 }]
pin = [{ id = "item-1", position = 1 }]
"""
_RULES = _BOOST_AND_PIN + "cap = { price = 2 }\n"
_SCENARIOS = {
    "off": "",
    "ranker": "rank = 500",
    "rules": _RULES,
    "ranker-rules": _RULES + "rank = 500",
    "ranker-rules-diversity": _RULES + "rank = 500\ndiversity = 0.2",
    "ranker-rules-explore": _RULES + "rank = 500\nexplore = 0.05",
    # Most of a user's candidates share a category, so this cap has to search again.
    "ranker-rules-tight-cap": _BOOST_AND_PIN + "rank = 500\ncap = { category = 200 }",
}
_USERS, _REQUESTS, _TURNS = 10_000, 400, 4


def shortlist(home: Path, *arguments: Any) -> str:
    return run(python("shortlist", *arguments, "--home", home))


def served(home: Path, config: str) -> AbstractContextManager[Server]:
    """Serve a home with this config, and a budget so long that no answer is degraded."""
    (home / "shortlist.toml").write_text(config)
    return serving(serve_command(home, "--device=cpu", "--budget-ms=10000"))


def retrieve(api: Api, **request: Any) -> Answer:
    return api.post("/v1/retrieve", request, Answer)


def pages_for(api: Api, users: Integers, **request: Any) -> tuple[Integers, list[Item]]:
    """Each user's page as item numbers [users, PAGE], and the items of all the answers."""
    items = [item for user in users for item in retrieve(api, user=f"u{user}", **request).items]
    return np.array([int(item.id[1:]) for item in items]).reshape(len(users), -1), items


def measure_bias(world: World, home: Path, blind_home: Path, files: list[str | Path]) -> None:
    """Whether the position tower recovers a known bias, and whether that improves the pages.

    `home` has been imported from the files. `blind_home` is imported here, without the positions.
    """
    say(shortlist(blind_home, "import", *files, "--position-col", ""))
    metadata = json.loads(next(home.glob("releases/*/about.json")).read_text())
    found = metadata["verdict"]["attention"]
    print_table(
        ["position", *found],
        [
            ["true attention", *(f"{share:.2f}" for share in ATTENTION)],
            ["recovered", *(f"{share:.2f}" for share in found.values())],
        ],
    )
    users, rows, clicks = np.arange(min(world.users, _USERS_TESTED)), [], []
    for name, folder, scenario in (
        ("ranker", home, "ranked"),
        ("ranker with no positions", blind_home, "ranked"),
        ("blend", home, "blend"),
    ):
        with served(folder, _CONFIG) as server:
            pages, items = pages_for(server.api, users, scenario=scenario)
        is_ranked = scenario == "ranked" and any(folder.glob(f"releases/*/{RANKER_FILE}"))
        appeal = world.appeal(users, pages)
        clicks.append(appeal @ ATTENTION)
        own, behind = Estimate.of(clicks[-1]), Estimate.of(clicks[-1] - clicks[0])
        ratio = f"{np.mean([item.score for item in items]) / appeal.mean():.2f}"
        figures = f"{own.mean:.3f} ±{own.margin:.3f}", f"{behind.mean:+.3f} ±{behind.margin:.3f}"
        rows.append([name, *figures, ratio if is_ranked else ""])
    print()
    print_table(["", "true clicks a page", "against the ranker", "score / true chance"], rows)


class Month(NamedTuple):
    """The totals of thirty simulated days."""

    shown: Integers
    clicks: Integers
    """By item."""
    daily: Numbers
    """The true clicks a page."""


def measure_exploration(world: World, home: Path) -> None:
    """Simulate thirty days in which new items arrive, with and without exploration."""
    good = world.items + np.flatnonzero(world.quality[world.items :] > _GOOD_QUALITY)
    rows = []
    for name, share in _SHARES.items():
        say(f"Thirty days: {name}")
        own = Path(shutil.copytree(home, home.with_name(f"explore-{share}")))
        with served(own, f"[defaults]\nrank = 200\nexplore = {share}") as server:
            shown, clicks, daily = _month(world, own, server.api)
        counts = shown[good] == 0, clicks[good] >= _FOUND_CLICKS, clicks[good]
        rates = (f"{days.mean():.3f}" for days in (daily, daily[-7:]))
        rows.append([name, *(str(count.sum()) for count in counts), *rates])
    never, found = f"of {len(good)} good new items, never shown", f"with {_FOUND_CLICKS}+ clicks"
    print_table(["", never, found, "their clicks", "true clicks a page", "in the last week"], rows)


def _month(world: World, home: Path, api: Api) -> Month:
    visitors, count = np.random.default_rng(0), len(world.quality)
    month = Month(np.zeros(count, np.int64), np.zeros(count, np.int64), np.zeros(DAYS))
    for day in range(DAYS):
        new = world.items + day * NEW_ITEMS_A_DAY + np.arange(NEW_ITEMS_A_DAY)
        items = [{"id": f"i{row}", "vector": world.vectors[row].tolist()} for row in new]
        api.put("/v1/items", {"items": items}, dict[str, Any])
        for turn in range(_ROUNDS_A_DAY):
            users = visitors.integers(world.users, size=_PAGES_A_ROUND)
            pages, answered = pages_for(api, users)
            clicked = world.clicks(users, pages)
            moment = world.start + (DAYS + day) * DAY + turn * DAY // _ROUNDS_A_DAY
            events = events_of(users, pages, clicked, np.full(len(users), moment)).to_pylist()
            for event, item in zip(events, answered, strict=False):
                event["propensity"] = item.propensity
            api.post("/v1/events", {"events": events}, dict[str, Any])
            np.add.at(month.shown, pages, 1)
            np.add.at(month.clicks, pages, clicked)
            month.daily[day] += (world.appeal(users, pages) @ ATTENTION).mean() / _ROUNDS_A_DAY
        if (day + 1) % _DAYS_A_BUILD == 0:
            before = retrieve(api).release
            shortlist(home, "releases", "reindex")
            while retrieve(api).release == before:
                time.sleep(0.05)
    return month


def measure_speed(folder: Path, ranker: Path, items: int) -> None:
    """Time what the ranker and the rules add to a request for 500 items.

    The ranker reads only retrieval's features, so one from another catalogue costs the same.
    """
    files, home = workload.generate(folder / "workload", items, 0, _USERS), folder / "speed"
    data = "--items", files.items, "--vectors", files.vectors, "--events", files.events
    models = "--tower", files.tower, "--ranker", ranker
    shortlist(home, "import", *data, *models, "--index", "ivf-sq")
    config = "\n".join(f"[scenarios.{name}]\n{settings}" for name, settings in _SCENARIOS.items())
    times, users = defaultdict(list), np.random.default_rng(0)
    with served(home, config) as server:
        for name in [*_SCENARIOS] * _TURNS:
            for user in users.integers(_USERS, size=_REQUESTS // _TURNS):
                started = perf_counter()
                answer = retrieve(
                    server.api, user=f"{workload.USER_PREFIX}{user}", k=500, scenario=name
                )
                times[name].append((answer.took_ms, 1000 * (perf_counter() - started)))
                assert not answer.flags, answer.flags
    medians = {name: np.median(pairs, axis=0) for name, pairs in times.items()}
    print_table(
        ["k = 500", "in the server, ms", "times off", "at the client, ms", "times off"],
        [
            [
                name,
                *(
                    f"{x:.2f}"
                    for pair in zip(median, median / medians["off"], strict=True)
                    for x in pair
                ),
            ]
            for name, median in medians.items()
        ],
    )

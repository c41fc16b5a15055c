"""Thirty simulated days in which new items arrive: the greedy loop, and one that explores."""

import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.harness.output import print_table, say
from benchmarks.ranker.served import ask, pages_for, served, shortlist
from benchmarks.ranker.world import (
    ATTENTION,
    DAYS,
    NEW_ITEMS_A_DAY,
    Numbers,
    Places,
    World,
    events_of,
)
from shortlist_index.times import DAY
from shortlist_load.api import Api

_SHARES = {"greedy": 0, "explore = 0.1": 0.1}
_ROUNDS_A_DAY, _PAGES_A_ROUND = 4, 60
_DAYS_A_BUILD = 7
_GOOD_QUALITY = 1
_FOUND_CLICKS = 10


class Month(NamedTuple):
    shown: Places
    clicks: Places
    """By item."""
    daily: Numbers
    """The true clicks a page."""


def measure(world: World, home: Path) -> None:
    good = world.items + np.flatnonzero(world.quality[world.items :] > _GOOD_QUALITY)
    rows = []
    for name, share in _SHARES.items():
        say(f"Thirty days: {name}")
        own = Path(shutil.copytree(home, home.with_name(f"explore-{share}")))
        with served(own, f"[defaults]\nrank = 200\nexplore = {share}") as server:
            shown, clicks, daily = _month(world, own, server.api)
        counts = shown[good] == 0, clicks[good] >= _FOUND_CLICKS, clicks[good]
        rates = (f"{it.mean():.3f}" for it in (daily, daily[-7:]))
        rows.append([name, *(str(it.sum()) for it in counts), *rates])
    never, found = f"of {len(good)} good new items, never shown", f"with {_FOUND_CLICKS}+ clicks"
    print_table(["", never, found, "their clicks", "true clicks a page", "in the last week"], rows)


def _month(world: World, home: Path, api: Api) -> Month:
    visitors, count = np.random.default_rng(0), len(world.quality)
    month = Month(np.zeros(count, np.int64), np.zeros(count, np.int64), np.zeros(DAYS))
    for day in range(DAYS):
        new = world.items + day * NEW_ITEMS_A_DAY + np.arange(NEW_ITEMS_A_DAY)
        items = [{"id": f"i{it}", "vector": world.vectors[it].tolist()} for it in new]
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
            before = ask(api).release
            shortlist(home, "releases", "reindex")
            while ask(api).release == before:
                time.sleep(0.05)
    return month

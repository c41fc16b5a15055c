"""What the ranker and the rules add to a request for 500 items."""

from collections import defaultdict
from pathlib import Path
from time import perf_counter

import numpy as np

from benchmarks.harness import workload
from benchmarks.harness.output import print_table
from benchmarks.ranker.served import ask, served, shortlist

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


def measure(folder: Path, ranker: Path, items: int) -> None:
    """The ranker reads only retrieval's features, so one from another catalogue costs the same."""
    files, home = workload.generate(folder / "workload", items, 0, _USERS), folder / "speed"
    data = "--items", files.items, "--vectors", files.vectors, "--events", files.events
    models = "--tower", files.tower, "--ranker", ranker
    shortlist(home, "import", *data, *models, "--index", "ivf-sq")
    config = "\n".join(f"[scenarios.{name}]\n{it}" for name, it in _SCENARIOS.items())
    times, users = defaultdict(list), np.random.default_rng(0)
    with served(home, config) as server:
        for name in [*_SCENARIOS] * _TURNS:
            for user in users.integers(_USERS, size=_REQUESTS // _TURNS):
                started = perf_counter()
                answer = ask(server.api, user=f"{workload.USER_PREFIX}{user}", k=500, scenario=name)
                times[name].append((answer.took_ms, 1000 * (perf_counter() - started)))
                assert not answer.flags, answer.flags
    medians = {name: np.median(it, axis=0) for name, it in times.items()}
    print_table(
        ["k = 500", "in the server, ms", "times off", "at the client, ms", "times off"],
        [
            [
                name,
                *(f"{x:.2f}" for pair in zip(it, it / medians["off"], strict=True) for x in pair),
            ]
            for name, it in medians.items()
        ],
    )

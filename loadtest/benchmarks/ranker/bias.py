"""Whether the position tower recovers a known bias, and whether pages are better for it."""

import json
from pathlib import Path

import numpy as np

from benchmarks.harness.output import print_table, say
from benchmarks.ranker.served import pages_for, served, shortlist
from benchmarks.ranker.world import ATTENTION, World
from shortlist_models.metrics import Estimate
from shortlist_models.ranker.model import RANKER_FILE

_CONFIG = "[scenarios.blend]\n[scenarios.ranked]\nrank = 200"
_USERS_ASKED = 1000


def measure(world: World, home: Path, blind_home: Path, files: list[str | Path]) -> None:
    """`home` has been imported from the files. `blind_home` will be, without their positions."""
    say(shortlist(blind_home, "import", *files, "--position-col", ""))
    metadata = json.loads(next(home.glob("releases/*/about.json")).read_text())
    found = metadata["verdict"]["attention"]
    print_table(
        ["position", *found],
        [
            ["true attention", *(f"{it:.2f}" for it in ATTENTION)],
            ["recovered", *(f"{it:.2f}" for it in found.values())],
        ],
    )
    users, rows, clicks = np.arange(min(world.users, _USERS_ASKED)), [], []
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
        ratio = f"{np.mean([it.score for it in items]) / appeal.mean():.2f}"
        figures = f"{own.mean:.3f} ±{own.margin:.3f}", f"{behind.mean:+.3f} ±{behind.margin:.3f}"
        rows.append([name, *figures, ratio if is_ranked else ""])
    print()
    print_table(["", "true clicks a page", "against the ranker", "score / true chance"], rows)

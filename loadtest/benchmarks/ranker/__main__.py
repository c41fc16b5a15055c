"""The ranker and exploration, on simulated users and on a public log."""

from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

from benchmarks.harness.output import run_benchmark, say
from benchmarks.ranker.open_bandit import measure_open_bandit
from benchmarks.ranker.simulation import measure_bias, measure_exploration, measure_speed, shortlist
from benchmarks.ranker.world import World
from shortlist_models.ranker.model import RANKER_FILE


class Part(StrEnum):
    """The parts of this benchmark that use simulated users."""

    BIAS = "bias"
    EXPLORE = "explore"
    SPEED = "speed"


def main(
    parts: Annotated[list[Part] | None, typer.Argument(help="By default, all.")] = None,
    open_bandit: Annotated[
        Path | None, typer.Option(help="That data set's folder. Alone, it is the only part.")
    ] = None,
    visits: Annotated[int, typer.Option(help="The pages in the simulated log.")] = 30_000,
    items: Annotated[int, typer.Option(help="The catalogue that is timed.")] = 200_000,
    seed: int = 0,
) -> None:
    """Print a table for each part."""
    if open_bandit:
        measure_open_bandit(open_bandit)
        if not parts:
            return
    with TemporaryDirectory() as scratch:
        folder, world = Path(scratch), World(users=visits // 15, items=1000, seed=seed)
        home, files = folder / "home", world.write(folder, visits)
        say(shortlist(home, "import", *files))
        ranker = next(home.glob(f"releases/*/{RANKER_FILE}"), None)
        if ranker is None:
            raise typer.Exit(1)
        for part in parts or [*Part]:
            print(f"\n{part.title()}, on simulated users")
            if part == Part.BIAS:
                measure_bias(world, home, folder / "blind", files)
            elif part == Part.EXPLORE:
                measure_exploration(world, home)
            else:
                measure_speed(folder, ranker, items)


if __name__ == "__main__":
    run_benchmark(main)

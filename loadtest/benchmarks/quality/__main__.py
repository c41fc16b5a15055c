"""The command: each folder is measured in the ways that its log allows."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.quality import next_item, placements


def main(
    folders: Annotated[
        list[Path],
        typer.Argument(
            exists=True,
            file_okay=False,
            help=f"{', '.join(next_item.LOGS | placements.LOGS)}, or any with a file `events.*`.",
        ),
    ],
    ablations: Annotated[bool, typer.Option(help="Also train without each part in turn.")] = False,
    seed: int = 0,
) -> None:
    of_next, of_placements = list[list[str]](), list[list[str]]()
    for folder in folders:
        say(name := folder.name)
        if name in placements.LOGS:
            of_placements += [[name, *row] for row in placements.LOGS[name](folder, seed)]
        if name in next_item.LOGS or name not in placements.LOGS:
            for run in [next_item.compare, next_item.ablate][: 1 + ablations]:
                of_next += [[name, *row] for row in run(next_item.log_in(folder), folder, seed)]
    for columns, rows in ((next_item.COLUMNS, of_next), (placements.COLUMNS, of_placements)):
        if rows:
            print_table(columns, rows)
            print()


if __name__ == "__main__":
    run_benchmark(main)

"""The command: each folder is measured in the ways that its log allows."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.quality import ablations, next_item, placements


def main(
    folders: Annotated[
        list[Path],
        typer.Argument(
            exists=True,
            file_okay=False,
            help=f"{', '.join(next_item.LOGS | placements.LOGS)}, or any with a file `events.*`.",
        ),
    ],
    ablate: Annotated[
        bool, typer.Option("--ablations", help="Instead, change one part at a time.")
    ] = False,
    rectools: Annotated[
        Path | None, typer.Option(help="A Python that has RecTools, to race its SASRec.")
    ] = None,
    seed: int = 0,
) -> None:
    of_next, of_placements, of_parts = (list[list[str]]() for _ in range(3))
    for folder in folders:
        say(name := folder.name)
        log = next_item.log_in(folder)
        if ablate:
            dataset = log.read(folder)
            rows = ablations.ablate(dataset, log.split_of(dataset), seed)
            of_parts += [[name, *row] for row in rows]
            continue
        if name in placements.LOGS:
            of_placements += [[name, *row] for row in placements.LOGS[name](folder, seed)]
        if name in next_item.LOGS or name not in placements.LOGS:
            of_next += [[name, *row] for row in next_item.compare(log, folder, seed)]
        if rectools and log.sasrec:
            of_next += [[name, *row] for row in next_item.race(log, folder, rectools)]
    for kind, table in ((next_item, of_next), (placements, of_placements), (ablations, of_parts)):
        if table:
            print_table(kind.COLUMNS, table)
            print()


if __name__ == "__main__":
    run_benchmark(main)

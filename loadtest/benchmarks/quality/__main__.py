"""Quality on public logs: `shortlist evaluate` with its defaults, beside ALS on the same split."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.harness.output import print_table, run_benchmark, say
from benchmarks.quality.sets import LOGS, Log, log_in
from benchmarks.quality.sides import Result, als, ours

COLUMNS = ("log", "model", "HR@10", "NDCG@10", "Recall@100", "seconds")
ABLATIONS = {
    "no logQ": ["--no-logq"],
    "in-batch negatives only": ["--uniform-negatives", "0"],
    "no features": [],
    "one pass": ["--epochs", "1"],
}


def compare(log: Log, folder: Path, seed: int) -> Iterator[list[str]]:
    results = ours([*log.arguments(folder), "--seed", str(seed)])
    blend, peer = results["blend"], als(log.read(folder), log.split, seed)
    if blend.cases != peer.cases:
        say(f"Shortlist was tested on {blend.cases:,} users, and ALS on {peer.cases:,}.")
    for name, result in results.items():
        yield ["Shortlist" if name == "blend" else f"its `{name}` alone", *result.cells()]
    yield ["ALS", *peer.cells()]
    yield ["Shortlist / ALS", *_ratios(blend, [it.mean for it in peer.figures]), ""]
    if paper := log.published:
        figures = [paper.hit_rate_at_10, paper.ndcg_at_10]
        yield [f"{paper.model}, published", *(f"{it:.4f}" for it in figures), "", ""]
        yield [f"Shortlist / {paper.model}", *_ratios(blend, figures), "", ""]


def ablate(log: Log, folder: Path, seed: int) -> Iterator[list[str]]:
    for name, options in ABLATIONS.items():
        say(f"{folder.name}: {name}")
        arguments = log.arguments(folder, features=name != "no features")
        results = ours([*arguments, *options, "--seed", str(seed)])
        yield [name, *results["blend"].cells()]
        yield [f"{name}, `ann` alone", *results["ann"].cells()]


def _ratios(result: Result, theirs: list[float]) -> list[str]:
    return [f"{a.mean / b:.2f}" if b else "-" for a, b in zip(result.figures, theirs, strict=False)]


def main(
    folders: Annotated[
        list[Path],
        typer.Argument(
            exists=True, file_okay=False, help=f"{', '.join(LOGS)}, or any with a file `events.*`."
        ),
    ],
    ablations: Annotated[bool, typer.Option(help="Also train without each part in turn.")] = False,
    seed: int = 0,
) -> None:
    rows: list[list[str]] = []
    for folder in folders:
        say(folder.name)
        for run in [compare, ablate] if ablations else [compare]:
            rows += [[folder.name, *row] for row in run(log_in(folder), folder, seed)]
    print_table(COLUMNS, rows)


if __name__ == "__main__":
    run_benchmark(main)

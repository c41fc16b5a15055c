"""Audiences: their quality on Online Retail, or their speed over generated users."""

from pathlib import Path
from typing import Annotated

import typer

from benchmarks.audience.quality import quality
from benchmarks.audience.speed import speed
from benchmarks.harness.output import run_benchmark


def main(
    retail: Annotated[
        Path | None, typer.Option(help="Online Retail's CSV. With it, measure quality, not speed.")
    ] = None,
    percent: Annotated[int, typer.Option(min=10, max=90, help="Of its sales, to learn from.")] = 90,
    users: Annotated[int, typer.Option(min=100_000, help="For the speed.")] = 1_000_000,
    pin: Annotated[bool, typer.Option(help="Hold the server to one core.")] = True,
    data: Annotated[Path, typer.Option(help="Keeps the releases.")] = Path("bench-data"),
) -> None:
    """Measure an audience's time and its cost to retrieves, or the later buyers that it holds."""
    if retail:
        quality(retail, data, percent)
    else:
        speed(data, users, pin)


if __name__ == "__main__":
    run_benchmark(main)

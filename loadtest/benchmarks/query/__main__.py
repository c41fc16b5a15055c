"""The command. Each part prints Shortlist beside its peer, from one run."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Literal

import typer

from benchmarks.harness.output import run_benchmark
from benchmarks.query import beauty, shop, speed


def main(
    part: Literal["shop", "meaning", "beauty", "speed"],
    data: Annotated[
        Path | None, typer.Argument(help="The folder of Online Retail, or for `beauty` of Beauty.")
    ] = None,
    text_model: Annotated[
        str, typer.Option(help="With `none`, `speed` times words alone.")
    ] = "Xenova/all-MiniLM-L6-v2",
    cache: Annotated[Path | None, typer.Option(help="Keeps what is generated and built.")] = None,
    items: Annotated[int, typer.Option(min=1000, help="For `speed`.")] = 1_000_000,
    seed: int = 0,
) -> None:
    with TemporaryDirectory() as scratch:
        folder = cache or Path(scratch)
        if part == "speed":
            speed.compare(folder, items, text_model, seed)
        elif data is None:
            raise typer.BadParameter(f"`{part}` needs the folder of its data.")
        elif part == "beauty":
            beauty.compare(data, folder, text_model, seed)
        elif part == "meaning":
            shop.compare_meaning(data, folder, text_model)
        else:
            shop.compare(data, folder, seed)


if __name__ == "__main__":
    run_benchmark(main)

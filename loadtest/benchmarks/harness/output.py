"""Running a benchmark as a command. Progress goes to stderr, and Markdown tables to stdout."""

import signal
import sys
from collections.abc import Callable, Iterable, Sequence

import typer

from shortlist_index.errors import ShortlistError


def run_benchmark(main: Callable[..., None]) -> None:
    """Exit with 2 for an error that a user can act on."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its servers stop too.
    try:
        typer.run(main)
    except ShortlistError as error:
        say(str(error))
        sys.exit(2)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    body = list(rows)
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    for row in (header, ["-" * width for width in widths], *body):
        print("|", " | ".join(map(str.ljust, row, widths)), "|")

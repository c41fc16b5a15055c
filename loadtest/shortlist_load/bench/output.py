"""What benchmarks print: progress on stderr, and Markdown tables, ready for the docs, on stdout."""

import sys
from collections.abc import Iterable, Sequence


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    body = list(rows)
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    for row in (header, ["-" * width for width in widths], *body):
        print("|", " | ".join(map(str.ljust, row, widths)), "|")

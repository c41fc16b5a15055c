"""Output of the commands: results go to stdout, and progress to stderr."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

stderr = Console(stderr=True, highlight=False)


def print_json(document: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(document)).decode())


def printable(text: str) -> str:
    """Without control codes, a user's text can restyle no terminal."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


class Steps:
    """One progress bar for each step of a long job."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._current: TaskID | None = None

    def announce(self, step: str) -> None:
        self.finish()
        self._current = self._progress.add_task(step, total=None, note="")

    def advance(self, done: int, total: int, loss: float | None = None) -> None:
        assert self._current is not None
        note = "" if loss is None else f"loss {loss:.3f}"
        self._progress.update(self._current, completed=done, total=total, note=note)

    def finish(self) -> None:
        if self._current is not None:
            self._progress.update(self._current, completed=1, total=1)


@contextmanager
def steps() -> Iterator[Steps]:
    columns = TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn()
    with Progress(*columns, TextColumn("{task.fields[note]}"), console=stderr) as progress:
        running = Steps(progress)
        yield running
        running.finish()

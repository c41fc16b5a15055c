"""What `releases prune` does to the journal."""

from collections.abc import Callable
from pathlib import Path

from shortlist.journal.opening import Journal
from shortlist.journal.writer import Writer


def tidy(home: Path, before: int | None, absorbed: Callable[[str], int]) -> None:
    """Drop events before a time, but none that a release lacks, and wipe what erasures left."""
    if not Journal.exists(home):
        return
    journal = Journal(home)
    writer, up_to = Writer(journal), absorbed(journal.identity)
    has_expired = False
    while before is not None and writer.write(lambda it: it.expire(before, up_to)):
        has_expired = True
    writer.purge(thoroughly=has_expired or journal.head().person_position > 0)
    writer.close()

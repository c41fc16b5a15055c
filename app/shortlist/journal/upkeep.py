"""What `releases prune` does to the journal."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from shortlist.journal.opening import Journal
from shortlist.journal.writer import Writer
from shortlist_index import times

_LONGEST_ECHO = 90 * times.DAY
"""No export is expected to be staler than this."""


def tidy(home: Path, before: int | None, absorbed: Callable[[str], int]) -> None:
    """Drop events before a time, but none that a release lacks, and wipe what erasures left."""
    if not Journal.exists(home):
        return
    journal = Journal(home)
    with closing(Writer(journal)) as writer:
        if before is not None:
            up_to = absorbed(journal.identity)
            while writer.write(lambda it: it.expire(before, up_to)):
                pass
        writer.write(lambda it: it.forget_superseded(times.now() - _LONGEST_ECHO))
        # A wipe rewrites the whole file while writers wait, so it is done only when it is owed.
        ((owed,),) = journal.db.run("SELECT unwiped FROM head")
        if owed:
            writer.purge(thoroughly=True)
            writer.write(lambda it: it.note_wiped(owed))

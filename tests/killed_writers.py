"""Processes that write until they are killed. They import only the journal and the store."""

import itertools
import multiprocessing
import threading
import time
from contextlib import suppress

from shortlist.journal.fields import NO_RELEASE
from shortlist.journal.journal import Journal
from shortlist.journal.records import Event, ItemWrite, UserWrite, unpack_item
from shortlist_index.store.releases import ReleaseStore

BATCH_ROWS = 600
"""More than one statement takes."""
ERASED_ROWS = 2500
"""More than one step of a purge takes."""

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["pytest", __name__])


def killed(job, seconds, *arguments):
    """Send SIGKILL that long after the job's first report, and return all its reports."""
    ours, theirs = _FORKS.Pipe()
    process = _FORKS.Process(target=job, args=(theirs.send, *arguments))
    process.start()
    theirs.close()
    try:
        reports = [ours.recv()]
        time.sleep(seconds)
    finally:
        process.kill()
        process.join()
    assert process.exitcode == -9, "It ended by itself."
    with ours, suppress(EOFError):
        while True:
            reports.append(ours.recv())
    return reports


def write_batch(writer, name):
    events = [Event(name, "a", "view", 1, 1, f"{name}/{row}") for row in range(BATCH_ROWS)]
    writer.write(lambda transaction: transaction.add_events(events, 0, NO_RELEASE))


def write(report, home, run):
    writer, numbers, reporting = Journal(home), itertools.count(), threading.Lock()

    def say(*words):
        with reporting:
            report(words)

    def write_events():
        for number in numbers:
            say("sent", name := f"{run}-{number}")
            write_batch(writer, name)
            say("done", name)

    for _ in range(2):
        threading.Thread(target=write_events).start()
    for version in itertools.count(run << 20):
        fields = {"version": version}
        items = [ItemWrite(str(row), True, fields) for row in range(BATCH_ROWS)]
        writer.write(lambda transaction, items=items: transaction.put_items(items, NO_RELEASE))
        say("version", version)


def commit_and_hang(report, home):
    writer = Journal(home)
    commit = writer._commit
    writer._commit = lambda group: (commit(group), report("committed"), time.sleep(60))
    write_batch(writer, "u")


def erase(report, home, run):
    writer = Journal(home)
    for number in itertools.count():
        user, alias = f"user-{run}-{number}-end", f"alias-{run}-{number}-end"
        events = [Event(user_id, "a", "view", 1, 1) for user_id in [alias, *[user] * ERASED_ROWS]]
        writer.write(
            lambda transaction, user=user, alias=alias, events=events: _join(
                transaction, user, alias, events
            )
        )
        report(("joined", user))
        writer.write(lambda transaction, user=user: transaction.erase(user))
        report(("erased", user))
        writer.purge()
        writer.compact()


def _join(transaction, user, alias, events):
    transaction.add_events(events, 0, NO_RELEASE)
    transaction.put_users([UserWrite(user, {}, [], [], [alias])], NO_RELEASE)


def publish(report, home, run):
    store = ReleaseStore(home)
    for number in itertools.count():
        with store.building(name := f"{run:04}-{number:04}") as folder:
            for part in ("tower", "index"):
                (folder / part).write_text(name * 1000)
        store.promote(name)
        report(name)
        if number % 3 == 2:
            store.rollback()
            store.promote(name)
        store.prune(store.ids())


def version_of(item_state):
    return unpack_item(item_state).fields["version"].value

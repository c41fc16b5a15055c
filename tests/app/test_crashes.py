"""After kill -9, no acknowledged write is lost, doubled or half applied."""

import random
from collections import Counter
from contextlib import closing

from shortlist.journal.journal import Journal, take_snapshot
from shortlist_index.store.manifest import verify
from shortlist_index.store.releases import ReleaseStore
from tests import victims
from tests.servers import FULL

KILLS = 70 if FULL else 4


def lives(job, home, longest_seconds):
    dice = random.Random(0)
    for life in range(KILLS):
        yield victims.killed(job, dice.uniform(0, longest_seconds), home, life)


def said(reports, word):
    return [it for kind, it in reports if kind == word]


def test_a_killed_writer_loses_nothing_and_a_retry_doubles_nothing(tmp_path):
    for reports in lives(victims.write, tmp_path, 0.06):
        journal = Journal(tmp_path)

        def stored(name, journal=journal):
            return journal.db.run("SELECT count(*) FROM events WHERE user_id = ?", (name,))[0][0]

        sent, done = said(reports, "sent"), said(reports, "done")
        assert all(stored(it) == victims.BATCH_ROWS for it in done)
        assert all(stored(it) in (0, victims.BATCH_ROWS) for it in sent)
        with closing(journal) as writer:
            for name in sent[-3:]:
                victims.write_batch(writer, name)
                assert stored(name) == victims.BATCH_ROWS
            states = journal.db.run("SELECT state FROM items")
        versions = Counter(victims.version_of(it) for (it,) in states)
        assert [*versions.values()] in ([], [victims.BATCH_ROWS])
        assert max(versions, default=-1) >= max(said(reports, "version"), default=-1)
    assert Journal(tmp_path).db.run("PRAGMA integrity_check") == [("ok",)]


def test_a_killed_erasure_is_whole_or_absent_and_is_finished_later(tmp_path):
    for reports in lives(victims.erase, tmp_path, 0.04):
        snapshot = take_snapshot(tmp_path)
        tombstones = {it.digest for it in snapshot.people if it.erased_position}
        with closing(Journal(tmp_path)) as writer:
            writer.purge_if_unfinished()
        events = Counter(take_snapshot(tmp_path).events["user"].to_pylist())
        Journal(tmp_path).compact()
        on_disk = b"".join(it.read_bytes() for it in tmp_path.iterdir())
        for user in said(reports, "joined"):
            names = user, user.replace("user", "alias")
            found = [
                (snapshot.digest(it) in tombstones, events[it], it.encode() in on_disk)
                for it in names
            ]
            if found != [(True, 0, False)] * 2:
                assert user not in said(reports, "erased")
                assert found == [(False, victims.ERASED_ROWS, True), (False, 1, True)]


def test_a_killed_publication_leaves_whole_releases_and_one_of_them_live(tmp_path):
    store = ReleaseStore(tmp_path)
    for promoted in lives(victims.publish, tmp_path, 0.06):
        assert all(
            verify(store.folder(it)).checksums.keys() == {"tower", "index"} for it in store.ids()
        )
        # It may have died in the middle of a rollback and return.
        assert verify(store.live_folder()).id >= promoted[-2 if len(promoted) % 3 == 0 else -1]
    store.prune(store.ids())
    assert {it.name for it in store.root.iterdir() if it.is_dir()} == {*store.promoted()[:2]}

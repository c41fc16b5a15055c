"""After kill -9, no acknowledged write is lost, doubled or half applied."""

import random
from collections import Counter
from contextlib import closing

from shortlist.journal.journal import Journal, take_snapshot
from shortlist_index.store.manifest import verify
from shortlist_index.store.releases import ReleaseStore
from tests import killed_writers
from tests.servers import FULL

KILLS = 70 if FULL else 4


def killed_runs(job, home, longest_seconds):
    rng = random.Random(0)
    for run in range(KILLS):
        yield killed_writers.killed(job, rng.uniform(0, longest_seconds), home, run)


def reported(reports, word):
    return [subject for kind, subject in reports if kind == word]


def test_a_killed_writer_loses_nothing_and_a_retry_doubles_nothing(tmp_path):
    for reports in killed_runs(killed_writers.write, tmp_path, 0.06):
        journal = Journal(tmp_path)

        def stored(name, journal=journal):
            return journal.db.run("SELECT count(*) FROM events WHERE user_id = ?", (name,))[0][0]

        sent, done = reported(reports, "sent"), reported(reports, "done")
        assert all(stored(batch) == killed_writers.BATCH_ROWS for batch in done)
        assert all(stored(batch) in (0, killed_writers.BATCH_ROWS) for batch in sent)
        with closing(journal) as writer:
            for name in sent[-3:]:
                killed_writers.write_batch(writer, name)
                assert stored(name) == killed_writers.BATCH_ROWS
            states = journal.db.run("SELECT state FROM items")
        versions = Counter(killed_writers.version_of(stored_item) for (stored_item,) in states)
        assert [*versions.values()] in ([], [killed_writers.BATCH_ROWS])
        assert max(versions, default=-1) >= max(reported(reports, "version"), default=-1)
    assert Journal(tmp_path).db.run("PRAGMA integrity_check") == [("ok",)]


def test_a_killed_erasure_is_whole_or_absent_and_is_finished_later(tmp_path):
    for reports in killed_runs(killed_writers.erase, tmp_path, 0.04):
        snapshot = take_snapshot(tmp_path)
        tombstones = {person.digest for person in snapshot.people if person.erased_position}
        with closing(Journal(tmp_path)) as writer:
            writer.purge_if_unfinished()
        events = Counter(take_snapshot(tmp_path).events["user"].to_pylist())
        Journal(tmp_path).compact()
        on_disk = b"".join(path.read_bytes() for path in tmp_path.iterdir())
        for user in reported(reports, "joined"):
            names = user, user.replace("user", "alias")
            found = [
                (
                    snapshot.digest(identity) in tombstones,
                    events[identity],
                    identity.encode() in on_disk,
                )
                for identity in names
            ]
            if found != [(True, 0, False)] * 2:
                assert user not in reported(reports, "erased")
                assert found == [(False, killed_writers.ERASED_ROWS, True), (False, 1, True)]


def test_a_killed_publication_leaves_whole_releases_and_one_of_them_live(tmp_path):
    store = ReleaseStore(tmp_path)
    for promoted in killed_runs(killed_writers.publish, tmp_path, 0.06):
        assert all(
            verify(store.folder(release_id)).checksums.keys() == {"tower", "index"}
            for release_id in store.ids()
        )
        # It may have died in the middle of a rollback and return.
        assert verify(store.live_folder()).id >= promoted[-2 if len(promoted) % 3 == 0 else -1]
    store.prune(store.ids())
    assert {path.name for path in store.root.iterdir() if path.is_dir()} == {*store.promoted()[:2]}

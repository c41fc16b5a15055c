"""A home that an earlier version wrote still opens, takes writes and rebuilds."""

import shutil
import sqlite3
from contextlib import closing

import msgspec
import pytest

from shortlist.api.errors import NotFoundError
from shortlist.engine import Engine
from shortlist.journal.database import marks
from shortlist.journal.journal import take_snapshot
from shortlist.journal.location import connect
from shortlist.journal.transfer import back_up_journal
from shortlist_index.errors import InputError
from tests.shops import ids, put_items, put_users
from tests.stored_home import CURRENT, FIXTURES


def check_rating_and_value_are_kept(engine, backup, monkeypatch):
    """Through a copy from table to table too, which needs a migrated table's columns in order."""
    event = {"user": "u5", "item": "a", "id": "order-2", "rating": 4.5, "value": 1234567.89}
    assert engine.add_events([event, event]).accepted == 1
    backup.mkdir()
    back_up_journal(engine.home, backup)
    monkeypatch.delenv("SHORTLIST_JOURNAL", raising=False)
    *earlier, last = take_snapshot(backup).events.select(["rating", "value"]).to_pylist()
    assert last == {"rating": 4.5, "value": 1234567.89}
    assert earlier and all(row == {"rating": None, "value": None} for row in earlier)


@pytest.mark.parametrize(
    "archive", sorted({CURRENT, *FIXTURES.glob("home-*.zip")}), ids=lambda path: path.stem
)
def test_a_stored_home_holds_all_that_was_written(archive, tmp_path, cli, monkeypatch):
    assert archive.stat().st_size < 100_000
    shutil.unpack_archive(archive, tmp_path)
    engine = Engine.open(tmp_path)
    assert engine.add_events([{"user": "u0", "item": "d", "id": "order-1"}]).duplicates == 1
    with pytest.raises(InputError, match="takes a number"):
        put_users(engine, {"id": "m", "fields": {"age": "thirty"}})
    put_items(engine, {"id": "new", "fields": {"author": "w0"}})
    for _ in range(2):
        assert [event.item for event in engine.get_user("u0").history] == [*"abcde"]
        answer = engine.retrieve(user="u0", exclude_seen=False, k=6)
        assert (sorted(ids(answer)), answer.flags) == ([*"acdfn", "new"], [])
        assert ids(engine.retrieve(vector=[1, 0], sources=["ann"], k=1)) == ["n"]
        assert sorted(ids(engine.retrieve(user="visitor", sources=["following"]))) == [*"dfn"]
        assert engine.get_user("m").fields == {"age": 30}
        assert engine.get_item("new").has_vector
        with pytest.raises(NotFoundError):
            engine.get_user("u1")
        assert cli("releases", "reindex", "--home", tmp_path).status == 0
        engine.refresh()
    check_rating_and_value_are_kept(engine, tmp_path / "backup", monkeypatch)


@pytest.mark.parametrize("archive", ["home-release1-journal1", "home-release2-journal2"])
def test_an_earlier_journal_on_postgres_is_migrated(archive, tmp_path, postgres, monkeypatch):
    shutil.unpack_archive(FIXTURES / f"{archive}.zip", tmp_path)
    url, file = postgres.new_url(), tmp_path / "journal.sqlite"
    with closing(sqlite3.connect(file)) as old, closing(connect(url)) as db:
        for kind, name, sql in old.execute(
            "SELECT type, name, sql FROM sqlite_master WHERE sql > ''"
        ):
            db.run(sql.replace("BLOB", "BYTEA").replace("INTEGER PRIMARY", "BIGINT PRIMARY"))
            for row in old.execute(f"SELECT * FROM {name}") if kind == "table" else ():
                db.run(f"INSERT INTO {name} VALUES ({marks(len(row))})", row)
    file.unlink()
    monkeypatch.setenv("SHORTLIST_JOURNAL", url)
    engine = Engine.open(tmp_path)
    order = [{"user": "u0", "item": item, "id": "order-1", "type": "event"} for item in "df"]
    assert engine.add_events([*order, order[0] | {"type": "quote"}]).duplicates == 1
    with pytest.raises(InputError, match="takes a number"):
        put_items(engine, {"id": "a", "fields": {"price": "low"}})
    assert [event.item for event in engine.get_user("u0").history][:5] == [*"abcde"]
    check_rating_and_value_are_kept(engine, tmp_path / "backup", monkeypatch)


def test_values_of_mixed_types_that_format_1_accepted_stop_no_build(tmp_path, cli):
    shutil.unpack_archive(FIXTURES / "home-release1-journal1.zip", tmp_path)
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as journal, journal:
        (head,) = journal.execute("UPDATE head SET position = position + 1 RETURNING position")
        present, size = [True, *head, 0, "boolean"], {"a": (5, "number"), "c": ("five", "text")}
        for item, (value, kind) in size.items():
            fields = {"size": [value, *head, 0, kind], "unset": [None, *head, 0, "text"]}
            state = msgspec.msgpack.encode([item, 0, present, fields, None])
            journal.execute("INSERT INTO items VALUES (?, ?, ?)", (item, *head, state))
    assert cli("releases", "reindex", "--home", tmp_path).status == 0
    engine = Engine.open(tmp_path)
    put_items(engine, {"id": "a", "fields": {"unset": 4.5}})
    assert ids(engine.retrieve(filter={"size": 5, "unset": 4.5})) == ["a"]

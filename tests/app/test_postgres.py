"""What is particular to a journal on PostgreSQL."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import psycopg
import pytest

from benchmarks.harness.processes import free_port
from shortlist.engine import Engine
from shortlist.journal import transfer
from shortlist.journal.changes import _own_events_of
from shortlist.journal.database import KEYS, TABLES, JournalError
from shortlist.journal.fields import NO_RELEASE
from shortlist.journal.journal import Journal
from shortlist.journal.libpq import PipelinedConnection
from shortlist.journal.records import Event, Exposure
from tests.services import PASSWORD
from tests.shops import fan, ids, import_release, post, put_items, put_users


@pytest.fixture
def home(tmp_path):
    return import_release(tmp_path / "home", [*"abcde"], fan(5))


@pytest.fixture
def url(postgres, monkeypatch):
    monkeypatch.setenv("SHORTLIST_JOURNAL", url := postgres.new_url())
    return url


def tables(journal):
    return {table: sorted(journal.db.run(f"SELECT * FROM {table}"), key=repr) for table in KEYS}


def test_a_copy_is_the_same_journal(home, postgres, cli, monkeypatch):
    with Engine.open(home) as engine:
        post(
            engine,
            *[("u", item) for item in "abc"],
            {"user": "gone", "item": "a", "type": "quote", "id": 1},
        )
        put_items(engine, {"id": "é'?", "vector": [1, 0]})
        for age in (30, 31):
            put_users(engine, {"id": "u", "aliases": ["visitor"], "fields": {"age": age}})
        engine.erase_user("gone")
        post(engine, ("u", "d", "purchase"))
        engine.insights()
        before = engine.retrieve(user="visitor").items
    seen = [(Exposure(user, "e", d, "v", 1, 2, 0.1, 0, b"\0"), 0) for user in "uv" for d in "xy"]
    Journal(home).write(lambda transaction: transaction.add_exposures(seen))
    original, url = tables(Journal(home)), postgres.new_url()
    assert {*re.findall(r"TABLE IF NOT EXISTS (\w+)", " ".join(TABLES))} == {*original}
    assert all(original.values())

    with mock.patch.dict("os.environ", SHORTLIST_JOURNAL=url):
        assert "shortlist journal copy" in cli("recommend", "--user", "u", "--home", home).err
    monkeypatch.setattr(transfer, "_ROWS_PER_READ", 3)
    result = cli("journal", "copy", url, "--home", home, "--json")
    assert json.loads(result.out) == {name: len(rows) for name, rows in original.items()}
    assert "holds a journal already" in cli("journal", "copy", url, "--home", home).err
    monkeypatch.setenv("SHORTLIST_JOURNAL", url)
    assert tables(Journal(home)) == original
    assert Engine.open(home).retrieve(user="visitor").items == before
    Engine.open(home).erase_user("u")
    assert cli("releases", "prune", "--events-older-than", "1d", "--home", home).status == 0
    assert Journal(home).db.run("SELECT unwiped FROM head") == [(0,)]


def test_positions_become_visible_in_order(url, tmp_path):
    def write(_):
        writer = Journal(tmp_path)  # They race to make the tables, too.
        for _ in range(25):
            writer.write(
                lambda transaction: transaction.add_events(
                    [Event("u", "a", "view", 0, 1)] * 2, 0, NO_RELEASE
                )
            )

    with ThreadPoolExecutor(4) as threads:
        writers, db = [threads.submit(write, number) for number in range(4)], Journal(tmp_path).db
        queries = ["SELECT position FROM head", "SELECT count(*) FROM events"]
        while not all(writer.done() for writer in writers):
            head, events = db.read([(query, ()) for query in queries])
            assert head == events
    assert [writer.result() for writer in writers] == [None] * 4
    assert db.run("SELECT count(*), max(position) FROM events") == [(200, 200)]


def test_a_batch_takes_one_round_trip(url, home):
    engine, threads, exchange = Engine.open(home), [], PipelinedConnection.exchange
    post(engine, ("u", "a"))
    put_items(engine, {"id": "n"})
    put_users(engine, {"id": "u", "fields": {"age": 30}})

    def counted(*arguments):
        threads.append(threading.current_thread())
        return exchange(*arguments)

    with mock.patch.object(PipelinedConnection, "exchange", counted):
        answers = engine.retrieve_batch([{"user": "u"}, {"user": "u\0"}, {}])
    assert ["a" in ids(answer) for answer in answers] == [False, True, True]
    assert threads.count(threading.current_thread()) == 1


def test_a_history_is_read_by_its_index_even_when_two_users_hold_every_event(url, tmp_path):
    db = Journal(tmp_path).db
    db.run("INSERT INTO events SELECT n, n % 2, 'a', 'view', 0, 1 FROM generate_series(1, 20000) n")
    db.run("ANALYZE events")
    db.run("PREPARE own AS " + _own_events_of(1).replace("?", "$1", 1).replace("?", "$2"))
    assert "events_by_user" in str(db.run("EXPLAIN EXECUTE own ('nobody', 0)"))


def test_a_write_that_loses_its_connection_applies_nothing(url, tmp_path):
    journal = Journal(tmp_path)

    def change(transaction):
        transaction.add_events([Event("u", "a", "view", 0, 1)], 0, NO_RELEASE)
        with psycopg.connect(url) as other:
            (backend,) = journal.db.run("SELECT pg_backend_pid()")
            other.execute("SELECT pg_terminate_backend(%s, 5000)", backend)
        transaction.add_events([Event("u", "b", "view", 0, 1)], 0, NO_RELEASE)

    with pytest.raises(JournalError):
        journal.write(change)
    assert (journal.head().position, journal.db.run("SELECT * FROM events")) == (0, [])


@pytest.mark.parametrize(
    "bad",
    [
        "postgresql://me:{password}@127.0.0.1:{port}/db",
        "postgresql://me:%{password}@127.0.0.1:{port}/db",
        "postgresql://me:a@{password}@127.0.0.1:{port}/db",
        "postgresql://me:{password}/a@127.0.0.1:{port}/db",
        "mysql://me:{password}@127.0.0.1:{port}/db",
    ],
)
def test_no_error_shows_the_password(bad, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PGHOSTADDR", "127.0.0.1")  # However it is misread, no name is looked up.
    Journal(tmp_path)
    url = bad.format(password=PASSWORD, port=free_port())
    result = cli("journal", "copy", url, "--home", tmp_path)
    assert result.status == 2
    assert "journal" in result.err and PASSWORD not in result.err

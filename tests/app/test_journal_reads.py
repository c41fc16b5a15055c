"""What a View reads from the journal: nothing if nothing is new, and a large write in slices."""

import cProfile
import random
import sys
from contextlib import suppress
from unittest import mock

import pytest

from shortlist.api.errors import NotFoundError
from shortlist.api.page import PageRequest
from shortlist.api.schema import Request
from shortlist.engine import Engine, Job
from shortlist.engine.executor import HistoryPending
from shortlist.engine.yielding import yielding_to
from shortlist.journal.changes import EVENTS_PER_READ, EVENTS_PER_SLICE, LONG_HISTORY
from shortlist.journal.counters import COUNTERS_FILE
from shortlist.retrieval.pipeline import Stopwatch
from shortlist_index.errors import InputError
from tests import killed_writers
from tests.servers import eventually
from tests.shops import fan, ids, import_release, post, put_users

ITEMS = [*"abcde"]


@pytest.fixture
def home(tmp_path):
    events = [("old", "a", "view", 1704067200), ("other", "b", "view", 1704067300)]
    return import_release(tmp_path / "home", ITEMS, fan(5), events)


def queries_of(engine, **request):
    """The statements that one retrieve runs."""
    statements = []
    engine._reader.db._connection.set_trace_callback(statements.append)
    engine.retrieve(**request)
    engine._reader.db._connection.set_trace_callback(None)
    return statements


def record(engine, user):
    with suppress(NotFoundError):
        return engine.get_user(user)


def test_a_read_runs_no_sql_until_something_is_written(home):
    reader, writer = Engine.open(home), Engine.open(home)
    assert queries_of(reader, user="old") == []
    post(writer, ("u", "a"))
    assert queries_of(reader, user="u") != []
    assert queries_of(reader, user="u") == queries_of(reader, user="never asked") == []
    put_users(writer, {"id": "old", "aliases": ["u"]})
    assert queries_of(reader, user="old") != []
    assert queries_of(reader, user="old") == []


def test_a_view_that_stays_open_knows_what_a_new_one_reads(home, each_database, monkeypatch):
    monkeypatch.setattr("shortlist.state.recent_events._SLOTS", 4)
    rng, users = random.Random(0), ["old", "u", "v", "w", "x"]
    reader, writer = Engine.open(home), Engine.open(home)
    for step in range(80):
        user, other = rng.sample(users, 2)
        match rng.randrange(8):
            case 0:
                writer.erase_user(user)
            case 1:
                with suppress(InputError):  # It is another user's alias.
                    put_users(writer, {"id": user, "aliases": [other], "follow": [step]})
            case _:
                post(writer, *[(user, rng.choice(ITEMS))] * rng.choice([1, 1, 1, 300]))
        for asked in rng.sample(users, 2):
            reader.retrieve(user=asked)
        if step % 10 == 0:
            with Engine.open(home) as new:
                assert [record(reader, u) for u in users] == [record(new, u) for u in users]


def test_a_user_whose_events_a_view_skipped_is_still_read(home):
    reader = Engine.open(home)
    reader.retrieve(user="u")
    post(reader, ("u", "e"))
    for _ in range(2):
        post(reader, *[("crowd", "a")] * 10_000)
    reader.retrieve()
    assert "e" not in ids(reader.retrieve(user="u"))


def test_a_write_shows_though_its_process_died_right_after_the_commit(home):
    reader = Engine.open(home)
    reader.retrieve(user="u")
    killed_writers.killed(killed_writers.commit_and_hang, 0, home)
    assert len(reader.get_user("u").history) == killed_writers.BATCH_ROWS


def test_a_home_that_lost_its_counters_while_it_was_closed_misses_no_write(home):
    with Engine.open(home) as engine:
        post(engine, ("u", "a"))
    (home / COUNTERS_FILE).unlink()
    engine = Engine.open(home)
    assert "a" not in ids(engine.retrieve(user="u"))
    post(engine, ("u", "b"))
    assert {*ids(engine.retrieve(user="u"))} == {*"cde"}


def test_the_cache_of_users_counts_the_size_of_their_values(home):
    engine, wishes = Engine.open(home), [f"sku-{number}" for number in range(1000)]
    engine.put_users({"id": f"u{user}", "fields": {"wishes": wishes}} for user in range(200))
    for user in range(200):
        engine.retrieve(user=f"u{user}")
    assert 0 < len(engine.view.users._cached_groups) < 100


def test_a_write_that_has_committed_returns_even_if_its_engine_closes(home, monkeypatch):
    reader, writer = Engine.open(home), Engine.open(home)
    reader.retrieve()
    monkeypatch.setattr("shortlist.journal.counters._JUST_NOW_NS", 10**12)
    monkeypatch.setattr("shortlist.journal.journal.sleep", lambda _: writer.close())
    post(writer, *[(f"u{user}", "e") for user in range(10 * EVENTS_PER_SLICE)])
    assert "e" not in ids(reader.retrieve(user="u7"))


def test_a_large_write_reaches_the_trends_in_slices_and_whole_before_it_returns(home, monkeypatch):
    reader, writer, seen = Engine.open(home), Engine.open(home), []

    def trend(engine):
        return engine.retrieve(sources=["trending"], filter={"id": "e"}).items

    reader.retrieve()
    monkeypatch.setattr("shortlist.journal.counters._JUST_NOW_NS", 10**12)
    monkeypatch.setattr("shortlist.journal.journal.sleep", lambda _: seen.extend(trend(reader)))
    post(writer, *[(f"u{user}", "e") for user in range(10 * EVENTS_PER_SLICE)])
    assert len({item.score for item in seen}) == 6
    assert trend(reader) == trend(Engine.open(home)) != seen[-1:]


def test_work_in_turns_waits_for_a_batch_and_goes_on_even_if_it_never_ends():
    answering = mock.Mock(**{"acquire.return_value": False})
    with yielding_to(answering):
        eventually(lambda: answering.acquire.call_count > 2)
    assert (sys.getprofile(), answering.release.call_count) == (None, 0)


def test_a_large_write_works_under_a_profiler(home):
    engine, events = Engine.open(home), [{"user": "new", "item": "a"}] * 1000
    with cProfile.Profile():
        engine.retrieve()
        assert engine.add_events(events).accepted == 1000


def test_a_very_long_history_is_read_before_it_is_asked_for(home):
    running = Engine.open(home)
    for _ in range(2 * LONG_HISTORY // 10_000):
        post(running, *[("long", item) for item in "abcd"] * 2500)
    started = Engine.open(home)
    assert queries_of(started, user="long") == []
    running.retrieve()
    eventually(lambda: running.view.users.recent_events._long.get("long"))
    assert ids(started.retrieve(user="long")) == ids(running.retrieve(user="long")) == ["e"]


def test_a_page_finishes_though_its_users_histories_do_not_fit_the_cache(home, monkeypatch):
    monkeypatch.setattr("shortlist.state.recent_events._LONG_CACHE_BYTES", 1000)
    users, reader = [f"crawler{number}" for number in range(6)], Engine.open(home)
    for user in users:
        post(reader, *[(user, "a")] * 2 * EVENTS_PER_READ, (user, "b"))
    page = PageRequest(rows=[Request(user=user, k=5) for user in users])
    outcomes = (reader.answer([Job(page, 0)], Stopwatch())[0] for _ in range(20))
    done = next(outcome for outcome in outcomes if not isinstance(outcome, HistoryPending))
    assert [len(row.retrieval.query.history) for row in done.answers] == [
        2 * EVENTS_PER_READ + 1
    ] * len(users)

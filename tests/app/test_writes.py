"""Writes count on the next request, and outlive restarts, rebuilds and rollbacks."""

from datetime import UTC, datetime, timedelta

import msgspec
import numpy as np
import pytest

from shortlist.api.errors import NotFoundError
from shortlist.api.writes import ItemRecord
from shortlist.engine import Engine
from shortlist.journal.changes import RECENT_EVENTS
from shortlist_index.errors import InputError
from tests.conftest import run_cli, sqlite_only
from tests.servers import demo_home
from tests.shops import fan, ids, import_release, post, put_items, put_users

pytestmark = pytest.mark.usefixtures("each_database")

LONG_AGO = datetime(2024, 1, 1, tzinfo=UTC)
ITEMS = [
    {"id": name, "price": number, "author": f"w{number % 2}"} for number, name in enumerate("abcde")
]
EVENTS = [
    ("old", "a", "view", LONG_AGO),
    ("old", "b", "view", LONG_AGO),
    ("x", "a", "view", LONG_AGO),
]


def build(home, items=ITEMS, *options):
    return import_release(home, items, fan(len(items)), EVENTS, *options)


@pytest.fixture
def engine(built_once, tmp_path):
    return Engine.open(built_once(build, tmp_path / "home"))


def reindexed(engine):
    result = run_cli("releases", "reindex", "--home", engine.home)
    assert result.status == 0, result.err
    return Engine.open(engine.home)


def through_restarts_and_rebuilds(engine):
    """Live; after a restart; after a rebuild has folded the writes in; and after a rollback."""
    yield engine
    yield Engine.open(engine.home)
    yield reindexed(engine)
    assert run_cli("releases", "rollback", "--home", engine.home).status == 0
    yield Engine.open(engine.home)


def history(engine, user):
    return [event.item for event in engine.get_user(user).history]


def test_an_event_moves_the_vector_the_seen_set_and_every_source(engine):
    post(engine, ("u", "e", "purchase"))
    for opened in through_restarts_and_rebuilds(engine):
        assert ids(opened.retrieve(user="u", sources=["ann"])) == ["d", "c", "b", "a"]
        assert ids(opened.retrieve(user="u", sources=["again"])) == ["e"]
        assert opened.retrieve(sources=["trending"], filter={"id": "e"}).items[0].score > 0.5
        assert history(opened, "u") == ["e"]


def test_the_next_answer_drops_what_was_just_taken_and_keeps_its_length(engine):
    first, *_ = ids(engine.retrieve(user="x", k=3))
    post(engine, ("x", first))
    after = ids(engine.retrieve(user="x", k=3))
    assert (first in after, len(after)) == (False, 3)


def test_live_events_follow_the_events_table(engine):
    post(engine, ("u", "e", "purchase"), ("u", "e", "cancel"), ("u", "d", "dislike"))
    post(engine, ("u", "c", "impression"))
    for opened in through_restarts_and_rebuilds(engine):
        answer = opened.retrieve(user="u", exclude_seen=False)
        assert (set(ids(answer)), answer.flags[0]) == (set("abce"), "cold_start")
        assert ids(opened.retrieve(sources=["trending"], k=1)) == ["a"]


def test_a_retried_event_counts_once_and_a_late_one_takes_its_place(engine):
    for _ in range(2):
        post(engine, {"user": "old", "item": "c", "id": 7}, {"user": "old", "item": "c", "id": "7"})
    post(engine, {"user": "old", "item": "d", "time": "2023-06-01T08:00:00+08:00"})
    for opened in through_restarts_and_rebuilds(engine):
        assert history(opened, "old") == ["d", "a", "b", "c"]


@sqlite_only
@pytest.mark.parametrize("time", ["2024-01-01T08:00:00+08:00", 1704067200, 1704067200000])
def test_each_spelling_of_a_time_is_the_same_instant(engine, time):
    post(engine, {"user": "u", "item": "a", "time": time})
    assert engine.get_user("u").history[0].time == LONG_AGO


def test_a_new_item_is_searchable_filterable_and_usable_as_history(engine):
    post(engine, ("u", "a/b"))
    put_items(engine, {"id": "a/b", "vector": [1, 0], "fields": {"price": 9.5, "tags": ["new"]}})
    for opened in through_restarts_and_rebuilds(engine):
        assert ids(opened.retrieve(seed="a/b", k=2)) == ["a", "b"]
        assert ids(opened.retrieve(user="u", k=1, sources=["ann"])) == ["a"]
        assert ids(opened.retrieve(vector=[1, 0], exclude=["a"], k=1, sources=["ann"])) == ["a/b"]
        (item,) = opened.retrieve(filter={"tags": "new"}, fields=["price", "author"]).items
        assert (item.id, item.fields) == ("a/b", {"price": 9.5, "author": None})


def test_an_item_with_no_vector_waits_but_is_eligible(engine):
    put_items(engine, {"id": "n"})
    for opened in through_restarts_and_rebuilds(engine):
        assert opened.status(None).items_without_vector == 1
        last = opened.retrieve(vector=[-1, -1], sources=["ann"]).items[-1]
        assert (last.id, last.sources) == ("n", ["fill"])


@sqlite_only
def test_an_item_with_only_fields_is_embedded_by_the_item_tower(tmp_path):
    engine = Engine.open(demo_home(tmp_path))
    (like,) = engine.retrieve(user="u2", k=1).items
    put_items(engine, {"id": "n", "fields": msgspec.to_builtins(engine.get_item(like.id).fields)})
    assert "n" in ids(engine.retrieve(seed=like.id, sources=["ann"], k=20))
    assert "n" in ids(reindexed(engine).retrieve(seed=like.id, sources=["ann"], k=20))


def test_a_learned_blend_takes_no_candidates_and_the_largest_vectors(tmp_path):
    engine = Engine.open(demo_home(tmp_path))
    sizes = {"none": 0, "huge": 1e15, "opposite": -1e15}
    width = engine.view.items.width
    put_items(engine, *[{"id": name, "vector": [size] * width} for name, size in sizes.items()])
    (item,) = engine.retrieve(user="u1", filter={"id": "none"}, explain=True).items
    assert (item.id, item.sources) == ("none", ["fill"])
    scores = [item.score for item in engine.retrieve(history=["huge"], k=10_000).items]
    assert len(scores) == engine.status().items - 1
    assert np.isfinite(scores).all()


def test_a_deleted_item_is_gone_from_every_source_until_it_is_put(engine):
    engine.delete_item("a")
    for opened in through_restarts_and_rebuilds(engine):
        for source in ("ann", "related", "popular", "trending", "fresh"):
            assert sorted(ids(opened.retrieve(seed="b", sources=[source]))) == list("cde")
        with pytest.raises(NotFoundError):
            opened.get_item("a")
    put_items(engine, {"id": "a", "fields": {"price": 3}})
    assert engine.get_item("a") == ItemRecord("a", {"price": 3}, has_vector=True)


def test_a_written_vector_is_never_scored_in_another_space(engine):
    put_items(engine, {"id": "n", "vector": [1, 0]}, {"id": "e", "vector": [2, 0]})
    assert ids(engine.retrieve(vector=[1, 0], k=1, sources=["ann"])) == ["e"]
    import_release(engine.home, ITEMS, fan(5)[:, ::-1], EVENTS)
    engine.refresh()
    assert not engine.get_item("n").has_vector
    assert ids(engine.retrieve(vector=[0, 1], k=1, sources=["ann"])) == ["a"]


def test_a_write_outlives_the_items_file_until_the_file_changes(engine):
    put_items(engine, {"id": "b", "fields": {"price": 50}}, {"id": "c", "fields": {"price": 60}})
    engine.delete_item("d")

    def prices_after(items, *options):
        opened = Engine.open(build(engine.home, items, *options))
        return {item.id: item.fields["price"] for item in opened.retrieve(fields=["price"]).items}

    assert prices_after(ITEMS) == {"a": 0, "b": 50, "c": 60, "e": 4}
    repriced = [item | {"price": 7} if item["id"] == "b" else item for item in ITEMS]
    for _ in range(2):
        assert prices_after(repriced) == {"a": 0, "b": 7, "c": 60, "e": 4}
    assert reindexed(engine).get_item("b").fields["price"] == 7
    assert prices_after(repriced, "--as-of", "now") == {"a": 0, "b": 7, "c": 2, "d": 3, "e": 4}


def test_an_event_in_both_the_file_and_the_journal_counts_once(engine):
    post(engine, {"user": "old", "item": "a", "type": "view", "time": LONG_AGO.isoformat()})
    assert history(Engine.open(build(engine.home)), "old") == ["a", "b"]


def test_with_no_log_the_live_releases_events_stand_in(engine, tmp_path):
    post(engine, ("old", "c"), ("gone", "c"))
    reindexed(engine)
    engine.erase_user("gone")
    (users := tmp_path / "users.csv").write_text("id,age\nnew,20\nx,30\n")
    for options in ((), ("--users", users), ()):
        opened = Engine.open(import_release(engine.home, [*"zca"], fan(3), (), *options))
        assert [history(opened, user) for user in ("old", "x")] == [[*"abc"], ["a"]]
        assert ids(opened.retrieve(sources=["popular"])) == ["a", "c", "z"]
        assert "gone" not in opened.sample().users
    assert opened.get_user("x").fields == {"age": 30}


def test_follows_give_the_newest_items_of_those_followed(engine):
    put_users(engine, {"id": "u", "follow": ["w0", "w1"], "fields": {"age": 30}})
    put_users(engine, {"id": "u", "unfollow": ["w0"]})
    put_items(engine, {"id": "n", "fields": {"author": "w1"}})
    assert ids(engine.retrieve(user="u", sources=["following"], k=1)) == ["n"]
    for opened in through_restarts_and_rebuilds(engine):
        assert sorted(ids(opened.retrieve(user="u", sources=["following"]))) == ["b", "d", "n"]
        assert opened.get_user("u").fields == {"age": 30}


def test_an_aliases_history_becomes_the_users(engine):
    post(engine, ("visitor", "c"))
    put_users(engine, {"id": "u", "aliases": ["visitor", "old"]})
    post(engine, ("visitor", "d"))
    for opened in through_restarts_and_rebuilds(engine):
        assert history(opened, "u") == history(opened, "visitor") == ["a", "b", "c", "d"]
        assert ids(opened.retrieve(user="old")) == ["e"]
    with pytest.raises(InputError, match="alias of another user"):
        put_users(engine, {"id": "v", "aliases": ["visitor"]})


def test_erasure_holds_in_every_release_and_against_tonights_file(engine):
    post(engine, *[("old", "c")] * 30, ("visitor", "d"))
    put_users(engine, {"id": "old", "aliases": ["visitor"], "fields": {"age": 30}})
    assert len(history(engine, "old")) == 33
    Engine.open(engine.home).erase_user("old")
    for opened in [*through_restarts_and_rebuilds(engine), Engine.open(build(engine.home))]:
        assert opened.sample(10).users == ["x"]
        for user in ("old", "visitor"):
            assert opened.retrieve(user=user, k=5).flags == ["cold_start"]
            with pytest.raises(NotFoundError):
                opened.get_user(user)
    post(engine, ("old", "e"))
    assert history(engine, "old") == history(reindexed(engine), "old") == ["e"]


@sqlite_only
def test_after_erasure_two_rebuilds_and_a_prune_no_file_holds_the_id(tmp_path):
    users = [f"user-{number:05}-end" for number in np.random.default_rng(0).permutation(400)]
    events = [(user, "a", "view", LONG_AGO) for user in users]
    listed = tmp_path / "users.csv"
    listed.write_text("\n".join(["id,age", *(f"{user},30" for user in users[::2])]))
    arguments = tmp_path / "home", ITEMS, fan(5), events, "--users", listed
    engine = Engine.open(import_release(*arguments))
    for item in "bcd":
        post(engine, *[(user, item) for user in users])
    put_users(engine, *[{"id": user, "fields": {"name": user}} for user in users])
    for user in users[:15]:
        engine.erase_user(user)
    for _ in range(2):
        import_release(*arguments)
    engine.refresh()
    assert run_cli("releases", "prune", "--home", engine.home).status == 0
    stored = b"".join(path.read_bytes() for path in engine.home.rglob("*") if path.is_file())
    assert [user for user in users[:16] if user.encode() in stored] == [users[15]]


def test_a_long_history_is_read_in_slices_and_whole(tmp_path):
    items = [f"i{row}" for row in range(3000)]
    engine = Engine.open(import_release(tmp_path / "home", items, fan(3000)))
    post(engine, *[("u", item) for item in items[:2998]])
    assert set(ids(engine.retrieve(user="u"))) == {"i2998", "i2999"}
    post(engine, ("u", "i2998"))
    assert ids(engine.retrieve(user="u")) == ["i2999"]


def test_trends_are_the_same_whenever_a_worker_started(engine):
    for item in "dec":
        post(engine, *[(f"u{user}", item) for user in range(RECENT_EVENTS * 2 // 5)])
        engine.retrieve()
    early, late = (
        worker.retrieve(sources=["trending"]) for worker in (engine, Engine.open(engine.home))
    )
    assert early.items == late.items
    assert ids(early)[2] == "d"


def test_an_event_that_came_before_its_item_counts_in_every_workers_trends(engine):
    post(engine, ("u", "n"), ("v", "n", "purchase"), ("w", "n", "purchase"), ("u", "never"))
    engine.retrieve()
    post(engine, ("w", "n", "cancel"))
    engine.retrieve()
    put_items(engine, {"id": "n"})
    early, late = (
        worker.retrieve(sources=["trending"]) for worker in (engine, Engine.open(engine.home))
    )
    assert early.items == late.items
    assert ids(early)[0] == "n"


@pytest.mark.parametrize(
    ("write", "bad", "cause"),
    [
        (put_items, {"id": "n", "vector": [1e39, 1]}, r"items\[1\].*finite"),
        (put_items, {"id": "n", "vector": [1]}, "has 1 values"),
        (
            put_items,
            {"id": "n", "fields": {"price": "low"}},
            r"items\[1\].fields.price` takes a number",
        ),
        (put_items, {"id": "n", "fields": {"id": "m"}}, "cannot hold 'id'"),
        (put_items, {"id": "é" * 300}, "512 bytes"),
        (post, {"user": "u", "item": "a", "time": "soon"}, r"events\[1\].time"),
        (post, {"user": "u", "item": "a", "time": "2999-01-01"}, "a day ahead"),
    ],
)
def test_a_batch_with_a_bad_row_is_refused_whole(engine, write, bad, cause):
    with pytest.raises(InputError, match=cause):
        write(engine, ("u", "a") if write is post else {"id": "good"}, bad)
    assert engine.status(None).journal.position == 0


@sqlite_only
def test_a_journal_restored_from_an_older_backup_still_shows_new_writes(engine, tmp_path):
    backup = tmp_path / "backup.sqlite"
    engine._writer.db.run("VACUUM INTO ?", (str(backup),))
    post(engine, *[("u", "a")] * 5)
    reindexed(engine)
    for path in engine.home.glob("journal.sqlite*"):
        path.unlink()
    backup.rename(engine.home / "journal.sqlite")
    restored = Engine.open(engine.home)
    post(restored, ("u", "b"))
    assert history(restored, "u") == [*"aaaaab"]


def test_a_clock_moves_a_filter_on_written_items(engine):
    soon = datetime.now(UTC) + timedelta(hours=1)
    put_items(engine, {"id": "n", "fields": {"ends": soon.isoformat()}})
    assert ids(engine.retrieve(filter={"ends": {"$gt": "now"}})) == ["n"]
    assert ids(engine.retrieve(filter={"ends": {"$gt": "now+2h"}})) == []

"""An audience is the users who are likeliest to take up some items, and have not yet."""

import csv
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shortlist import Client, Engine, InputError
from shortlist.engine import audience
from shortlist_models import lookalike
from shortlist_models.data.event_weights import HIDE, UNDO
from tests.conftest import sqlite_only
from tests.servers import serving
from tests.shops import import_release, post, put_items, put_users

pytestmark = pytest.mark.usefixtures("each_database")

TEA, GOLF = ([f"{topic}{number}" for number in range(6)] for topic in ("tea", "golf"))
START = 1_700_000_000


@pytest.fixture
def home(tmp_path):
    """Drinkers and golfers each have three items of their own topic, and `both` has one of each."""
    events = [
        (f"{name}{user}", items[(user + step) % 6], "purchase", START + step)
        for name, items in (("drinker", TEA), ("golfer", GOLF))
        for user in range(12)
        for step in range(3)
    ]
    events += [("both", item, "purchase", START) for item in (TEA[1], GOLF[1])]
    names = [*sorted({user for user, *_ in events}), "idle"]
    users = pa.table({"id": names, "country": ["pt" if "1" in name else "fr" for name in names]})
    pq.write_table(users, tmp_path / "users.parquet")
    vectors = [[1, 0]] * 6 + [[0, 1]] * 6
    options = "--users", tmp_path / "users.parquet"
    return import_release(tmp_path / "home", TEA + GOLF, vectors, events, *options)


def users_of(engine, seed="tea0", **request):
    return [user.id for user in engine.audience(seed=seed, **request).users]


def test_it_holds_everyone_who_lacks_the_items_and_those_with_the_taste_come_first(home):
    engine = Engine.open(home)
    users = engine.audience(seed="tea0").users
    assert {user.id for user in users[:6]} == {f"drinker{n}" for n in (1, 2, 3, 7, 8, 9)}
    assert (users[6].id, users[-1].id, users[-1].score, len(users)) == ("both", "idle", 0, 20)
    assert [user.score for user in users] == sorted((user.score for user in users), reverse=True)
    assert users_of(engine, k=3) == [user.id for user in users[:3]]
    assert len(users_of(engine, ["tea0", "golf0", "tea0"])) == 14
    with pytest.raises(InputError, match="'tea9', which is no item"):
        users_of(engine, ["tea0", "tea9"])


def test_an_item_that_was_put_just_now_has_an_audience(home):
    engine = Engine.open(home)
    put_items(engine, {"id": "putter", "vector": [0, 1]}, {"id": "mystery"})
    post(engine, *(("busy", item) for item in TEA[:5]))
    assert all(user.startswith("golfer") for user in users_of(engine, "putter", k=12))
    assert users_of(engine, "mystery", k=1) == ["busy"]


def test_live_events_logins_and_erasures_count_at_once(home):
    engine = Engine.open(home)
    post(engine, *(("visitor", item) for item in TEA[1:]), ("drinker1", "tea0", "view"))
    post(engine, ("drinker2", "tea0", "impression"), ("drinker3", "tea0", "dislike"))
    post(engine, *({"user": "critic", "item": item, "rating": 1} for item in TEA[1:]))
    users = users_of(engine)
    assert users[0] == "visitor" and {*users[-2:]} == {"critic", "idle"}
    assert {*users} & {"drinker1", "drinker2", "drinker3"} == {"drinker2"}
    viewers = users_of(engine, exclude_seen=["Purchase"])
    assert viewers[:2] == ["drinker1", "visitor"] and "drinker3" not in viewers

    put_users(
        engine, {"id": "ana", "aliases": ["visitor"]}, {"id": "golfer1", "aliases": ["drinker0"]}
    )
    engine.erase_user("drinker7")
    engine.erase_user("drinker8")
    post(engine, ("drinker8", "golf1"))
    after = users_of(engine)
    assert after[0] == "ana" and {*users} - {*after} == {"visitor", "golfer1", "drinker7"}
    assert after.index("drinker8") > after.index("golfer2")
    assert users_of(engine, k=4) == after[:4]


def test_a_filter_reads_the_users_current_fields(home):
    engine = Engine.open(home)
    put_users(
        engine,
        {"id": "drinker2", "fields": {"country": "pt", "opted_in": True}},
        {"id": "golfer10", "fields": {"country": None}},
        {"id": "new", "fields": {"country": "pt"}},
    )
    engine.erase_user("golfer11")
    post(engine, ("golfer11", "tea1"))
    assert users_of(engine, filter={"country": "pt"}) == ["drinker1", "drinker2", "golfer1", "new"]
    assert users_of(engine, filter={"opted_in": True}) == ["drinker2"]
    assert users_of(engine, filter={"id": {"$in": ["new", "drinker0"]}}) == ["new"]
    with pytest.raises(InputError, match="no field 'price'"):
        users_of(engine, filter={"price": 3})


@sqlite_only
@pytest.mark.parametrize("seed", range(2))
def test_live_writes_give_the_audience_that_a_rebuild_does(home, cli, seed, monkeypatch):
    monkeypatch.setattr(audience, "_HELD_OUT", 1)  # Its cut-off comes from a sample of the events.
    rng, engine = random.Random(seed), Engine.open(home)
    names = [f"{name}{user}" for name in ("drinker", "golfer", "new") for user in range(12)]
    kinds = ["view", "purchase", "purchase", "refund", "dislike", "impression"]
    post(engine, *((user, "golf2") for user in names))
    for step in range(60):
        event = {
            "user": rng.choice(names),
            "item": rng.choice(TEA + GOLF),
            "type": rng.choice(kinds),
        }
        post(engine, event, event | {"type": "refund", "time": START - step - 1})
        if step % 10 == 0:
            alias = names.pop(rng.randrange(len(names)))
            put_users(engine, {"id": rng.choice(names), "aliases": [alias]})
        if step % 25 == 24:
            erased = engine.get_user(rng.choice(names))
            engine.erase_user(erased.id)
            post(engine, *((user, "tea3") for user in (erased.id, *erased.aliases)))
    live = {user.id: user.score for user in engine.audience(seed="tea0").users}
    assert cli("releases", "reindex", "--home", home).status == 0
    engine.refresh()
    rebuilt = {user.id: user.score for user in engine.audience(seed="tea0").users}
    assert len(live) > 10 and live == pytest.approx(rebuilt, abs=1e-3)


@sqlite_only
def test_the_fit_is_the_ridge_regression_of_the_seed_on_what_stands_of_the_other_items():
    rng = np.random.default_rng(0)
    items, types = rng.integers(30, size=(2, 500, 12)) // [[[1]], [[6]]]
    type_weights = np.array([1, 5, 0, UNDO, HIDE], np.float32)
    matrix = np.zeros((500, 30))
    for row, own_items, own_types in zip(matrix, items, type_weights[types], strict=True):
        for item, weight in zip(own_items, own_types, strict=True):
            row[item] = max(row[item] + (weight > 0) - (weight == UNDO), 0)
        row[own_items[own_types == HIDE]] = 0
    matrix = matrix**0.25
    events = items.astype(np.int32), np.zeros_like(items), types.astype(np.uint16)
    columns = *(column.ravel() for column in events), np.ones(6000, np.float32), type_weights
    others = np.zeros(500, np.bool_), 30, 0, lookalike.room_for(6000)
    block = lookalike.Interests(*lookalike.interests(np.arange(0, 6001, 12), *columns, *others))
    counts = lookalike.item_counts([block], 30)
    assert counts.tolist() == (matrix > 0).sum(axis=0).tolist()
    weights = lookalike.fit([block], counts, np.eye(30, dtype=np.float32)[0], np.array([0]))
    others = matrix[:, 1:]
    weighted = others.T / np.sqrt((matrix > 0).sum(axis=1) + 10)
    exact = np.linalg.solve(
        weighted @ others + lookalike.RIDGE * np.eye(29), weighted @ matrix[:, 0]
    )
    assert exact.min() > 0
    assert weights[1:] == pytest.approx(exact, abs=0.005 * exact.mean())
    assert block.dot(weights) == pytest.approx(matrix @ weights, rel=1e-4)


@sqlite_only
@pytest.mark.parametrize("do_users_leave", [True, False])
def test_recency_matters_as_much_as_the_log_shows(do_users_leave):
    earlier_latest, earlier = np.arange(1000), np.full(1000, 10)
    later = 5 * (earlier_latest >= 800) if do_users_leave else 1
    factors = lookalike.recency_factors(earlier_latest, earlier + later, earlier_latest, earlier)
    assert factors[-1] / factors[0] == pytest.approx(11 if do_users_leave else 1, rel=0.05)


@sqlite_only
def test_a_server_gives_it_only_for_the_admin_key_and_a_file_holds_no_formula(home, cli, tmp_path):
    engine = Engine.open(home)
    post(engine, *(("=1+1", item) for item in TEA[1:]))
    expected = engine.audience(seed="tea0", k=5)
    with serving(home, SHORTLIST_ADMIN_KEY="admin", SHORTLIST_READ_KEY="read") as server:
        assert Client(server.url, "admin").audience(seed="tea0", k=5) == expected
        server.headers["Authorization"] = "Bearer read"
        assert server.post("/v1/audience", json={"seed": "tea0"}).status_code == 403
    for name in ("out.csv", "out.parquet"):
        result = cli("audience", "tea0", "-k", 5, "--output", tmp_path / name, "--home", home)
        assert result.out.startswith("Wrote 5 users")
    ids = [user.id for user in expected.users]
    assert pq.read_table(tmp_path / "out.parquet")["user"].to_pylist() == ids
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        assert [row["user"] for row in csv.DictReader(file)] == ["'=1+1", *ids[1:]]
    assert "=1+1" in cli("audience", "tea0", "--home", home).out

"""What holds a build back, and the ordinary nights that must not."""

import json

import numpy as np
import pytest

from shortlist.engine import Engine
from shortlist_index.store.releases import ReleaseStore
from tests.conftest import run_cli
from tests.shops import import_release, post
from tests.towers import node, save_tower

DAY, START = 86_400, 1_704_067_200
ITEMS = [f"i{number}" for number in range(100)]


def log(days, users=200, a_day=40, items=ITEMS):
    """A day's events are the same in every log that holds it."""
    events = []
    for day in days:
        dice = np.random.default_rng(day)
        for second in range(dice.poisson(a_day)):
            user, item = dice.integers(users), dice.choice(items)
            events.append((f"u{user}", str(item), "view", START + day * DAY + 60 * second))
    return events


def objection(home, events, items=ITEMS, *options, vectors=None):
    """What the build said, if it was held back."""
    if vectors is None:
        vectors = np.random.default_rng(0).normal(size=(len(items), 4))
    live = ReleaseStore(home).promoted()
    try:
        import_release(home, items, vectors, events, *options)
    except AssertionError as error:
        assert "releases promote" in str(error)
        assert ReleaseStore(home).promoted() == live
        return str(error)
    return None


def posted(home, events):
    with Engine.open(home) as engine:
        names = "user", "item", "type", "time"
        post(engine, *(dict(zip(names, event, strict=True)) for event in events))


def first_release(home):
    assert not objection(home, log(range(60)))


@pytest.fixture
def home(built_once, tmp_path):
    return built_once(first_release, tmp_path / "home")


@pytest.mark.parametrize(
    ("events", "items", "named"),
    [
        (log(range(57, 61)), ITEMS, "events"),
        (log(range(61))[::2], ITEMS, "events"),
        (log(range(61), users=100), ITEMS, "users"),
        (log(range(61), items=ITEMS[:60]), ITEMS[:60], "items"),
        (log(range(50)), ITEMS, "log ends on 2024-02-19"),
        ([*log(range(50)), ("u1", "i1", "view", START + 61 * DAY)], ITEMS, "log ends"),
    ],
    ids=["tail", "half", "users", "items", "stale", "stale but for a row"],
)
def test_a_build_that_lost_data_is_held_back_until_it_is_promoted(home, events, items, named):
    assert named in objection(home, events, items, "--name", "short")
    assert run_cli("releases", "promote", "short", "--home", home).status == 0
    assert not objection(home, events, items)


def test_a_little_less_data_passes_and_is_said_to_be_unmeasured(home):
    assert not objection(home, log(range(10, 55)))
    files = home.with_name("home-files")
    given = "--items", files / "items.parquet", "--vectors", files / "vectors.npy"
    result = run_cli("import", *given, "--home", home, "--json")
    assert json.loads(result.out)["live"]
    assert "quality is not measured" in result.err


def test_live_events_do_not_hide_a_truncated_log(home):
    posted(home, log(range(60, 62), a_day=1000))
    assert "events" in objection(home, log(range(55, 60)))
    assert not objection(home, log(range(60)))


def test_live_events_do_not_hide_a_stale_log(home):
    posted(home, log([60]))
    assert "log ends" in objection(home, log(range(48)))
    assert run_cli("releases", "reindex", "--home", home).status == 0
    assert "log ends" in objection(home, log(range(48)))


def test_written_items_do_not_hide_a_truncated_items_file(home):
    with Engine.open(home) as engine:
        engine.put_items([{"id": f"new{number}"} for number in range(60)])
    assert "items" in objection(home, log(range(60), items=ITEMS[:50]), ITEMS[:50])


def test_a_few_late_rows_in_the_live_release_hold_nothing_back(home):
    late = [("u1", "i1", "view", START + days * DAY) for days in (300, 27_000)]
    assert not objection(home, log(range(60)) + late)
    assert not objection(home, log(range(61)))


def test_a_crawler_can_be_taken_out_of_the_log(home):
    crawler = [("bot", ITEMS[n % 100], "view", START + 90 * DAY + n) for n in range(3000)]
    assert not objection(home, log(range(60)) + crawler)
    assert not objection(home, log(range(61)))


def test_erasures_deletions_and_logins_are_no_loss(home):
    with Engine.open(home) as engine:
        for number in range(100):
            engine.erase_user(f"u{number}")
        engine.put_users([{"id": f"u{n}", "aliases": [f"u{n + 50}"]} for n in range(100, 150)])
        for item in ITEMS[:60]:
            engine.delete_item(item)
    assert not objection(home, log(range(60)))


@pytest.mark.parametrize(("window", "a_day"), [(1, 8), (3, 15), (1, 500), (7, 100)])
def test_a_sliding_window_passes_every_night(tmp_path, window, a_day):
    for night in range(6):
        assert not objection(tmp_path / "home", log(range(night, night + window), a_day=a_day))


def test_a_window_whose_events_are_also_posted_passes_every_night(tmp_path):
    for night in range(7):
        assert not objection(tmp_path / "home", log(range(night, night + 4), a_day=100))
        posted(tmp_path / "home", log([night + 4], a_day=100))


def test_a_catalogue_that_turns_over_passes_every_night(tmp_path):
    """Half of it is new each day, and so are the vectors, in which a topic's items are close."""
    events = []
    for night in range(5):
        numbers, dice = np.arange(50 * night, 50 * night + 100), np.random.default_rng(night)
        for user in range(200):
            read = dice.choice(numbers[numbers % 10 == user % 10], 3, replace=False)
            events += [(f"u{user}", f"i{n}", "view", START + night * DAY + n) for n in read]
        vectors = np.eye(10)[numbers % 10] + dice.normal(0, 0.01, (100, 10))
        items = [f"i{number}" for number in numbers]
        assert not objection(tmp_path / "home", events, items, vectors=vectors)


class TestMemorising:
    """Each user keeps to one of ten topics. Stored factors also point at their very items."""

    ITEMS = tuple(f"i{number}" for number in range(1000))
    dice = np.random.default_rng(0)
    TAKEN = dice.permuted(np.tile(np.arange(100), (300, 1)), axis=1)[:, :6] * 10
    TAKEN += np.arange(300)[:, None] % 10
    VECTORS = np.hstack([np.eye(10)[np.arange(1000) % 10], dice.normal(0, 0.1, (1000, 64))])

    def build(self, tmp_path, days, factors=None, vectors=VECTORS):
        events = [
            (f"u{user}", f"i{item}", "view", START + day * DAY)
            for user, own in enumerate(self.TAKEN)
            for day, item in enumerate(own[:days])
        ]
        options = []
        if factors is not None:
            users = tmp_path / "users.csv"
            users.write_text("\n".join(["user_id", *(f"u{user}" for user in range(300))]))
            inputs, nodes = {"user_row": (np.int64,)}, [node("Gather", "table user_row", "query")]
            table = np.vstack([0 * factors[0], factors]).astype(np.float32)
            tower = save_tower(tmp_path / "tower.onnx", inputs, nodes, table=table)
            options = ["--tower", tower, "--users", users, "--user-row-offset", 1]
        return objection(tmp_path / "home", events, self.ITEMS, *options, vectors=vectors)

    @pytest.mark.parametrize("days", [5, 6])
    def test_stored_user_factors_do_not_hold_back_the_historys_mean(self, tmp_path, days):
        assert not self.build(tmp_path, 5, self.VECTORS[self.TAKEN[:, :5]].mean(axis=1))
        assert not self.build(tmp_path, days)

    def test_factors_in_the_wrong_order_are_held_back(self, tmp_path):
        factors = self.VECTORS[self.TAKEN[:, :5]].mean(axis=1)
        assert not self.build(tmp_path, 5, factors)
        assert "measurably worse" in self.build(tmp_path, 5, np.roll(factors, 1, axis=0))

    def test_a_model_that_is_somewhat_worse_on_new_events_is_held_back(self, tmp_path):
        damaged = self.VECTORS.copy()
        damaged[:300] = np.roll(damaged[:300], 1, axis=0)
        assert not self.build(tmp_path, 5)
        assert "measurably worse" in self.build(tmp_path, 6, vectors=damaged)


def test_a_few_writes_do_not_hide_the_loss_of_a_column_that_a_filter_names(tmp_path):
    home, stocked = tmp_path / "home", [{"id": id, "in_stock": id != "i1"} for id in ITEMS]
    assert not objection(home, log(range(3)), stocked)
    (home / "shortlist.toml").write_text('defaults.filter.in_stock."$ne" = false')
    Engine.open(home).put_items([{"id": "i2", "fields": {"in_stock": False}}])
    assert run_cli("releases", "reindex", "--home", home).status == 0
    assert "lack the column 'in_stock'" in objection(home, log(range(3)))


def test_posting_what_the_files_hold_loses_nothing(home):
    posted(home, log(range(25, 60)))
    assert not objection(home, log(range(60)))

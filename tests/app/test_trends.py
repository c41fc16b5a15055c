"""No single row, user or clock moves what everyone sees, whether live or built into a release."""

import json
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from shortlist.config import Config
from shortlist.engine import Engine
from shortlist.journal.changes import RECENT_EVENTS
from shortlist.release import Release
from shortlist.state.view import View
from shortlist_index.store.files import save_arrays
from shortlist_index.store.releases import ReleaseStore
from shortlist_models.counts.popularity import SortedScores
from tests.conftest import run_cli
from tests.shops import fan, ids, import_release, post, put_items

END = datetime(2020, 1, 31, tzinfo=UTC)
ITEMS = ["classic", "rising", "steady", "newcomer", "dull", "unseen"]
LOG = [
    *[(f"c{n}", "classic", "view", END - timedelta(days=30, hours=-n)) for n in range(200)],
    *[(f"s{n}", "steady", "view", END - timedelta(hours=4 * n)) for n in range(150)],
    *[(f"r{n}", "rising", "view", END - timedelta(minutes=20 * n)) for n in range(50)],
    *[(f"n{n}", "newcomer", "view", END - timedelta(hours=n)) for n in range(4)],
    *[(f"d{n}", "dull", "view", END - timedelta(days=20)) for n in range(3)],
]
STRAYS = {
    "2099": [("x", "dull", "view", datetime(2099, 1, 1, tzinfo=UTC))],
    "2099, on an item with no other": [("x", "unseen", "view", datetime(2099, 1, 1, tzinfo=UTC))],
    "1970": [("x", "newcomer", "view", datetime(1970, 1, 5, tzinfo=UTC))],
    "years later": [("x", "dull", "view", datetime(2025, 1, 1, tzinfo=UTC))],
    "200 views": [("x", "dull", "view", END - timedelta(minutes=n)) for n in range(200)],
    "200 days": [("x", "dull", "view", END + timedelta(days=n)) for n in range(200)],
}


def shop(home, events=LOG):
    return Engine.open(import_release(home, ITEMS, fan(len(ITEMS)), events))


def reindexed(engine):
    result = run_cli("releases", "reindex", "--home", engine.home)
    assert result.status == 0, result.err
    return Engine.open(engine.home)


def trends(engine):
    answer = engine.retrieve(sources=["trending"], k=100)
    return {item.id: item.score for item in answer.items if item.sources == ["trending"]}


def release_of(engine):
    return Release.open(ReleaseStore(engine.home).live_folder())


def priors(engine, item):
    release = release_of(engine)
    return release.priors[release.items.ids.rows([item]).item()]


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return shop(tmp_path_factory.mktemp("calm") / "home")


def assert_barely_moved(engine, calm):
    before, after = trends(calm), trends(engine)
    assert [*after][:2] == [*before][:2] == ["rising", "steady"]
    assert all(
        after[item_id] == pytest.approx(before.get(item_id, 0), rel=0.05, abs=1.01)
        for item_id in after
    )
    assert ids(engine.retrieve(k=3)) == ids(calm.retrieve(k=3))


@pytest.mark.parametrize("stray", STRAYS)
def test_one_users_rows_in_a_log_move_nothing(tmp_path, calm, stray):
    engine = shop(tmp_path / "home", LOG + STRAYS[stray])
    assert_barely_moved(engine, calm)
    assert ids(engine.retrieve(sources=["fresh"], k=2)) == ["newcomer", "rising"]
    half_lives = [release_of(opened).metadata.clock.half_life for opened in (engine, calm)]
    assert half_lives[0] == pytest.approx(half_lives[1], rel=0.01)
    for item in ("rising", "steady"):
        assert priors(engine, item) == pytest.approx(priors(calm, item), rel=0.15)


@pytest.mark.parametrize("views", [1, RECENT_EVENTS + 500])
@pytest.mark.parametrize("item", ["dull", "unseen"])
def test_one_live_user_counts_as_one_after_an_old_log(tmp_path, calm, item, views):
    engine = shop(tmp_path / "home")
    for start in range(0, views, 5000):
        post(engine, *[("x", item, "view")] * min(views - start, 5000))
    for opened in (engine, rebuilt := reindexed(engine)):
        assert_barely_moved(opened, calm)
        assert trends(opened)[item] == pytest.approx(1, abs=0.01)
    assert priors(rebuilt, "rising") == pytest.approx(priors(calm, "rising"), rel=0.02)
    assert priors(rebuilt, item).max() <= 1


def test_one_live_view_makes_no_trend_in_a_log_without_times(tmp_path):
    engine = shop(tmp_path / "home", [event[:3] for event in LOG])
    post(engine, ("x", "dull", "view"))
    assert ids(reindexed(engine).retrieve(sources=["trending"], k=1)) == ["classic"]


def test_many_live_users_overtake_an_old_log_and_a_few_do_not(tmp_path):
    engine = shop(tmp_path / "home")
    post(engine, *[(f"few{n}", "dull", "view") for n in range(5)])
    assert next(iter(trends(engine))) == "rising"
    post(engine, *[(f"many{n}", f"other{n}", "view") for n in range(100)])
    for opened in (engine, Engine.open(engine.home)):
        assert next(iter(trends(opened))) == "dull"
    post(engine, *[(f"more{n}", "unseen", "view") for n in range(100)])
    assert [*trends(reindexed(engine))][:2] == ["unseen", "dull"]


def test_live_events_fade_as_later_users_come(tmp_path):
    engine, earlier = shop(tmp_path / "home"), (END + timedelta(days=100)).isoformat()
    post(engine, *[{"user": f"a{n}", "item": "dull", "time": earlier} for n in range(100)])
    post(engine, *[(f"b{n}", "unseen") for n in range(60)])
    assert [*trends(engine)][:2] == ["unseen", "dull"]


def test_workers_agree_whatever_they_read_and_whenever_they_started(tmp_path):
    engine, random = shop(tmp_path / "home"), np.random.default_rng(0)
    items, types = [*ITEMS, "late0", "late1"], ["view", "view", "cancel", "impression"]
    for step, count in enumerate([1, 2, 40, 3, 900, 7, 9000, 9000, 5, 3000, 600, 1]):
        drawn = random.integers([300, len(items), len(types), 10**6], size=(count, 4)).tolist()
        time = 1_700_000_000 + step * 10**5
        events = [
            {"user": user, "item": items[item], "type": types[kind], "time": time + delay}
            for user, item, kind, delay in drawn
        ]
        post(engine, *events)
        trends(engine)
        if step in (4, 9):
            put_items(engine, {"id": f"late{step % 2}"})
        if step % 3 == 2:
            engine.erase_user(str(drawn[0][0]))
        assert trends(engine) == trends(Engine.open(engine.home))


def test_a_release_that_counted_every_event_is_counted_again_as_it_opens(tmp_path, calm):
    """Such a release has a clock of two numbers, and one stray row may have taken it over."""
    folder = release_of(shop(tmp_path / "home", LOG + STRAYS["years later"])).folder
    metadata = json.loads((folder / "about.json").read_text())
    metadata["clock"] = [1_735_689_600 * 10**6, 7 * 86_400 * 10**6]
    (folder / "about.json").write_text(json.dumps(metadata))
    taken_over = np.float32(np.array(Release.draft(folder).items.ids.ids(range(6))) == "dull")
    save_arrays(folder / "trending", SortedScores.of(taken_over))
    np.save(folder / "priors.npy", np.stack([taken_over] * 3, axis=1))
    view = View(Release.draft(folder), Config({}))
    (row,) = view.items.ids.rows(["rising"])
    assert view.trends.by_row[row] == pytest.approx(trends(calm)["rising"], rel=0.05)
    assert view.trends.priors[row] == pytest.approx(priors(calm, "rising"), rel=0.05)


def test_an_item_dated_far_ahead_is_not_fresh(tmp_path):
    dates = {"old": END, "new": END + timedelta(days=1), "typo": datetime(2099, 1, 1, tzinfo=UTC)}
    items = [{"id": name, "added": date} for name, date in dates.items()]
    engine = Engine.open(import_release(tmp_path / "home", items, fan(3)))
    put_items(engine, {"id": "placeholder", "fields": {"added": "2199-12-31"}})
    assert ids(engine.retrieve(sources=["fresh"], k=2)) == ["new", "old"]

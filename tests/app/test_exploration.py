"""`explore`: slots for little-shown items, within every other guarantee."""

from collections import Counter

import numpy as np
import pytest

from shortlist.engine import Engine
from shortlist.retrieval import explore
from tests.shops import fan, ids, import_release, post, put_items

CONFIG = """
[scenarios.some]
explore = 0.15
[scenarios.all]
explore = 1
[scenarios.ruled]
explore = 0.4
cap = { kind = 2 }
pin = [{ id = "i30", position = 2 }]
"""


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """Of 60 items, the last ten have been shown often."""
    monkeypatch.setattr(explore, "_random", np.random.default_rng(0))
    items = [{"id": f"i{number}", "kind": f"k{number % 6}"} for number in range(60)]
    events = [
        (f"u{n}", f"i{number}", "impression", 1_700_000_000)
        for n in range(40)
        for number in range(50, 60)
    ]
    events += [(user, item, "click", time) for user, item, _, time in events[:200]]
    home = import_release(tmp_path / "home", items, fan(60), events)
    (home / "shortlist.toml").write_text(CONFIG)
    return Engine.open(home)


def explored(engine, times, **request):
    answers = (engine.retrieve(history=["i0"], **request) for _ in range(times))
    return [item for answer in answers for item in answer.items if item.sources == ["explore"]]


def test_a_share_of_slots_goes_to_little_shown_items_which_are_marked(engine):
    items = explored(engine, 200, scenario="some")
    assert len(items) == pytest.approx(300, rel=0.1)
    assert all(0 < item.propensity <= 1 and int(item.id[1:]) < 50 for item in items)
    usual = engine.retrieve(history=["i0"]).items
    answer = engine.retrieve(history=["i0"], scenario="some")
    others = [item for item in answer.items if item.propensity is None]
    assert others == usual[: len(others)]
    assert (np.diff([item.score for item in answer.items]) <= 0).all()


@pytest.mark.parametrize("scenario", ["some", "all"])
def test_exploring_keeps_the_guarantee(engine, scenario):
    engine.delete_item("i20")
    random = np.random.default_rng(0)
    for _ in range(60):
        allowed, excluded = (
            {f"i{number}" for number in random.choice(60, n)} for n in random.integers(60, size=2)
        )
        k, eligible = int(random.integers(1, 30)), allowed - excluded - {"i20"}
        request = {"filter": {"id": {"$in": sorted(allowed)}}, "exclude": sorted(excluded), "k": k}
        found = ids(engine.retrieve(scenario=scenario, explain=True, **request))
        assert len(found) == len({*found}) == min(k, len(eligible)) and {*found} <= eligible


def test_exploring_keeps_pins_and_caps(engine):
    answers = [engine.retrieve(history=["i0"], scenario="ruled") for _ in range(40)]
    for answer in answers:
        assert ids(answer)[1] == "i30" and len({*ids(answer)}) == 10
        assert max(Counter(int(item_id[1:]) % 6 for item_id in ids(answer)).values()) == 2
    assert all(any(item.propensity for item in answer.items) for answer in answers)


def test_live_clicks_decide_which_new_item_is_shown_until_it_is_known(engine):
    put_items(engine, {"id": "good"}, {"id": "poor"})
    request = {"scenario": "some", "k": 5, "filter": {"kind": {"$nin": ["k0", "k1", "k2", "k3"]}}}

    def counts():
        return Counter(item.id for item in explored(engine, 200, **request))

    assert {"good", "poor"} <= {*counts()}
    post(
        engine,
        *((f"v{n}", item_id, "impression") for n in range(10) for item_id in ("good", "poor")),
    )
    post(engine, *((f"v{n}", "good", "click") for n in range(10)), ("stranger", "poor", "click"))
    assert counts()["poor"] == 0 < counts()["good"]
    post(engine, *((f"w{n}", "good", "impression") for n in range(30)))
    assert counts()["good"] == 0


@pytest.mark.parametrize("types", [["impression"], ["impression", "click"]])
def test_one_user_neither_ends_an_items_exploration_nor_wins_it(engine, cli, types):
    post(engine, *(("bot", "i20", name) for _ in range(500) for name in types))
    post(engine, *(("person", "i21", name) for name in types))
    assert cli("releases", "reindex", "--home", engine.home).status == 0
    # With only three items to explore, each is drawn often enough for the counts to compare.
    allowed = [f"i{number}" for number in (1, 2, 3, 4, 19, 20, 21)]
    request = {"scenario": "some", "k": 4, "filter": {"id": {"$in": allowed}}}
    for opened in (engine, Engine.open(engine.home)):
        counts = Counter(item.id for item in explored(opened, 600, **request))
        assert 50 < counts["i20"] < 2 * counts["i21"] < 4 * counts["i20"]

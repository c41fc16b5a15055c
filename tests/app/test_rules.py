"""The page rules: boost, pin, cap and diversity."""

import json
import math
from collections import Counter
from time import perf_counter

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shortlist.api.schema import Request
from shortlist.config import Boost, ResolvedRequest, Scenario
from shortlist.engine import Engine, Job
from shortlist.retrieval.pipeline import Stopwatch
from shortlist.retrieval.ranked import Ranked
from shortlist.retrieval.rerank import Reranker
from shortlist.retrieval.selection import select
from tests import generated, oracle
from tests.shops import fan, ids, import_release, put_items

RELEASED = generated.items(400)
WRITTEN = [
    {"id": "i3", "colour": "pink", "tags": ["red", "red", "pink"], "seller": 2.0},
    {"id": "i4", "colour": None, "price": 2},
    *({"id": f"i{400 + n}", "colour": "red", "added": generated.START} for n in range(20)),
]
ITEMS = {item["id"]: item for item in RELEASED}
ITEMS |= {item["id"]: ITEMS.get(item["id"], {}) | item for item in WRITTEN}
del ITEMS["i5"]
SEEN = [f"i{row}" for row in range(10, 40)]


def with_rules(engine, **rules):
    table = msgspec.convert(rules, Scenario)
    engine.view.config.scenarios["page"] = ResolvedRequest().under(table)
    return lambda **request: engine.retrieve(scenario="page", **request)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    vectors = np.random.default_rng(0).normal(size=(len(RELEASED), 8))
    events = [("ana", item_id) for item_id in SEEN]
    engine = Engine.open(import_release(tmp_path_factory.mktemp("home"), RELEASED, vectors, events))
    with_rules(engine, cap={"colour": 1, "tags": 1})()  # These see the writes come, others don't.
    put_items(
        engine, *({"id": item["id"], "fields": dict([*item.items()][1:])} for item in WRITTEN)
    )
    engine.delete_item("i5")
    return engine


@pytest.fixture(scope="module")
def shelves(tmp_path_factory):
    """From [1, 0]: 600 shoes, then 600 bags, and then 3 hats. Every third item is on sale."""
    kinds = ["shoes"] * 600 + ["bags"] * 600 + ["hats"] * 3
    items = [{"id": f"i{n}", "kind": kind, "sale": n % 3 == 2} for n, kind in enumerate(kinds)]
    events = [(f"u{user}", f"i{item}") for item in range(4) for user in range(8 - item)]
    return Engine.open(import_release(tmp_path_factory.mktemp("home"), items, fan(1203), events))


def values(item_id, field):
    value = ITEMS[item_id].get(field)
    return set() if value is None else {*value} if isinstance(value, list) else {value}


def fits(item_id, page, cap):
    uses = Counter((name, value) for other in page for name in cap for value in values(other, name))
    return all(uses[name, value] < cap[name] for name in cap for value in values(item_id, name))


some_ids = st.integers(0, 430).map("i{}".format)
fields = st.sampled_from(["colour", "price", "seller", "in_stock", "added", "tags"])
pins = st.fixed_dictionaries({"id": some_ids, "position": st.integers(1, 12)})
boosts = st.fixed_dictionaries(
    {"filter": generated.filters, "by": st.sampled_from([1e-6, 1.5, 1e6])}
)
rules = st.fixed_dictionaries(
    {
        "cap": st.dictionaries(fields, st.sampled_from([1, 3, 40]), max_size=2),
        "pin": st.lists(
            pins, max_size=3, unique_by=(lambda pin: pin["id"], lambda pin: pin["position"])
        ),
        "boost": st.lists(boosts, max_size=2),
        "diversity": st.sampled_from([0, 0.3, 1]),
    }
)
requests = st.fixed_dictionaries(
    {"k": st.sampled_from([1, 10, 60, 1000]), "explain": st.booleans()},
    optional={
        "user": st.just("ana"),
        "filter": generated.filters,
        "exclude": st.lists(some_ids, max_size=3),
        "sources": st.sampled_from([["ann"], ["popular"], ["related", "fresh"]]),
    },
)


@settings(max_examples=250)
@given(rules, requests, st.booleans())
def test_rules_hold_and_keep_the_guarantee(engine, rules, request, is_late):
    with_rules(engine, **rules)
    job = Job(Request(scenario="page", **request), perf_counter() - is_late, may_degrade=is_late)
    answer = json.loads(engine.answer([job], Stopwatch())[0].body)
    page, k, cap = [item["id"] for item in answer["items"]], request["k"], rules["cap"]
    eligible = {
        item_id
        for item_id, item in ITEMS.items()
        if oracle.matches(item, request.get("filter", {}))
    }
    eligible -= {*request.get("exclude", []), *(SEEN if "user" in request else [])}

    assert len({*page}) == len(page) == min(k, len(eligible))
    assert {*page} <= eligible
    assert ("exhausted" in answer["flags"]) == (len(eligible) < k)
    for explained in answer["items"] if request["explain"] else []:
        size = max(map(abs, [1, *explained["parts"].values()]))
        assert sum(explained["parts"].values()) == pytest.approx(
            explained["score"], abs=1e-4 * size
        )

    due = [pin for pin in rules["pin"] if pin["id"] in eligible and pin["position"] <= k]
    placed = [item["id"] for item in answer["items"] if item["sources"] == ["pin"]]
    assert sorted(placed) == sorted(pin["id"] for pin in due)
    if len(page) == k:
        assert all(page[pin["position"] - 1] == pin["id"] for pin in due)
    for item in [item_id for item_id in page if item_id not in placed]:
        if not fits(item, placed, cap):  # Then no item at all was left that did fit.
            is_excused = "degraded" in answer["flags"]
            assert is_excused or not any(fits(other, placed, cap) for other in eligible - {*placed})
            break
        placed.append(item)


@pytest.mark.parametrize("diversity", [0.1, 0.5, 0.9])
def test_diversity_is_maximal_marginal_relevance(diversity):
    rng = np.random.default_rng(1)
    scores = np.sort(rng.random(80, np.float32))[::-1].copy()
    vectors = rng.normal(size=(80, 6)).astype(np.float32)
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    worth, expected = (1 - diversity) * (scores - scores[-1]) / np.ptp(scores), []
    for _ in range(25):
        gain = worth - diversity * (unit @ unit[expected].T).max(axis=1, initial=0)
        gain[expected] = -np.inf
        expected.append(gain.argmax())
    no_caps = np.zeros((80, 0), np.int64), np.zeros(0, np.int32)
    assert select(scores, 0, 25, *no_caps, vectors, diversity).tolist() == expected


def test_diversity_spreads_a_page_out(shelves):
    request = {"vector": [1, 0], "sources": ["ann"], "k": 2}
    assert ids(with_rules(shelves)(**request)) == ["i0", "i1"]
    assert ids(with_rules(shelves, diversity=1)(**request)) == ["i0", "i99"]


def test_a_cap_reaches_past_a_head_that_is_all_one_kind(shelves):
    page = with_rules(shelves, cap={"kind": 2})(vector=[1, 0], sources=["ann"], k=8)
    assert ids(page) == ["i0", "i1", "i600", "i601", "i1200", "i1201", "i2", "i3"]
    assert page.flags == []


def test_a_boost_multiplies_the_odds(shelves):
    sale = [{"filter": {"sale": True}, "by": 1.5}]
    counted = with_rules(shelves, boost=sale)(sources=["popular"], k=5).items
    assert [item.id for item in counted[:4]] == ["i2", "i0", "i1", "i3"]
    assert [item.score for item in counted] == pytest.approx([9, 8, 7, 5, 0])
    assert int(counted[4].id[1:]) % 3 == 2  # Even among those that fill.
    plain = {item.id: item.score for item in shelves.retrieve(seed="i900", k=100).items}
    for boosted in with_rules(shelves, boost=sale)(seed="i900").items:
        lift = math.log(1.5) * (int(boosted.id[1:]) % 3 == 2)
        assert boosted.score == pytest.approx(plain[boosted.id] + lift, abs=1e-5)

    request = ResolvedRequest().under(Scenario(boost=[Boost({"sale": True}, 3)]))
    query = shelves.pipeline.decoder.decode(request)
    rows = shelves.view.items.ids.rows(["i0", "i2"])
    ranked = Ranked(
        rows, np.array([0.6, 0.5], np.float32), np.ones(2, np.uint32), "probability", ()
    )
    (page,) = Reranker(shelves.view.items).start([query], [ranked])
    assert page.candidates.scores == pytest.approx([0.75, 0.6])


def test_a_boost_below_one_buries(shelves):
    buried = with_rules(shelves, boost=[{"filter": {"id": "i0"}, "by": 0.1}])
    assert "i0" not in ids(buried(vector=[1, 0], sources=["ann"]))

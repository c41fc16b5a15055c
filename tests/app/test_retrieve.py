"""Retrieval: exactly min(k, eligible) items, with their scores, fields and flags."""

import json
from datetime import UTC, datetime, timedelta
from time import perf_counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shortlist.api.schema import Request
from shortlist.engine import Engine, Job
from shortlist.retrieval.pipeline import Stopwatch
from shortlist_index.errors import InputError
from tests import generated, oracle
from tests.servers import demo_home
from tests.shops import fan, ids, import_release

ITEMS = generated.items(1500)
VECTORS = np.random.default_rng(0).normal(size=(len(ITEMS), 8)).astype(np.float32)
SOURCES = ["ann", "related", "popular", "trending", "fresh"]
HISTORIES = {
    f"u{user}": [f"i{row}" for row in np.random.default_rng(user).integers(400, size=length)]
    for user, length in enumerate([1, 5, 30, 30, 900])
}


@pytest.fixture(scope="module", params=["exact", "ivf-sq4", "ivf-pq", "hnsw"])
def engine(request, tmp_path_factory):
    events = [
        (user, item, "view", generated.START + timedelta(hours=hour))
        for user, items in HISTORIES.items()
        for hour, item in enumerate(items)
    ]
    home = tmp_path_factory.mktemp("home")
    return Engine.open(import_release(home, ITEMS, VECTORS, events, "--index", request.param))


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """a is nearest to [1, 0], then b, and so on. e has no events."""
    now = datetime.now(UTC)
    events = [
        ("pair", "a", "view", now - timedelta(days=9)),
        ("pair", "b", "view", now - timedelta(days=8)),
        ("mixed", "c", "purchase", now - timedelta(days=7)),
        ("mixed", "d", "view", now - timedelta(days=3)),
        ("mixed", "a", "impression", now - timedelta(days=2)),
        ("mixed", "b", "impression", now - timedelta(hours=1)),
        ("other", "d", "view", now),
    ]
    return Engine.open(import_release(tmp_path_factory.mktemp("home"), "abcde", fan(5), events))


some_ids = st.lists(st.integers(0, 1600).map("i{}".format), max_size=4)
requests = st.fixed_dictionaries(
    {"k": st.sampled_from([1, 10, 200, 10_000])},
    optional={
        "user": st.sampled_from([*HISTORIES, "stranger"]),
        "history": some_ids,
        "seed": some_ids,
        "exclude": some_ids,
        "exclude_seen": st.booleans(),
        "filter": generated.filters,
        "sources": st.lists(st.sampled_from(SOURCES), min_size=1),
        "explain": st.booleans(),
    },
)


@settings(max_examples=120)
@given(requests)
def test_an_answer_holds_exactly_min_k_eligible_items(engine, request):
    blocked = {*request.get("seed", []), *request.get("exclude", [])}
    if request.get("exclude_seen", True):
        blocked |= {*HISTORIES.get(request.get("user"), []), *request.get("history", [])}
    allowed = {item["id"] for item in ITEMS if oracle.matches(item, request.get("filter", {}))}
    eligible = allowed - blocked

    answer = engine.retrieve(**request)
    assert len(set(ids(answer))) == len(answer.items) == min(request["k"], len(eligible))
    assert set(ids(answer)) <= eligible
    assert ("exhausted" in answer.flags) == (len(eligible) < request["k"])
    scores = [item.score for item in answer.items]
    assert scores == sorted(scores, reverse=True)
    named = {*request.get("sources", [*SOURCES[:4], "basket", "content", "history"]), "fill"}
    assert all(item.sources and set(item.sources) <= named for item in answer.items)
    assert engine.retrieve(**request).items == answer.items


def test_one_source_gives_its_own_scores(engine):
    answer = engine.retrieve(vector=VECTORS[0].tolist(), sources=["ann"], k=300)
    scores = VECTORS @ VECTORS[0]
    assert answer.items[0].id == f"i{scores.argmax()}"
    expected = [scores[int(item.id[1:])] for item in answer.items]
    assert [item.score for item in answer.items] == pytest.approx(expected, abs=1e-5)


def test_fields_come_back_as_they_were_given(engine):
    names = ["colour", "price", "seller", "in_stock", "added", "tags", "id"]
    for item in engine.retrieve(k=1200, fields=names).items:
        added = item.fields["added"] and datetime.fromisoformat(item.fields["added"])
        assert item.fields | {"added": added} == ITEMS[int(item.id[1:])]


def test_explain_gives_the_plan_and_parts_that_add_up(engine):
    answer = engine.retrieve(user="u2", explain=True, filter={"id": {"$in": ["i900", "i901"]}})
    assert (answer.explain.search.name, answer.explain.search.eligible) == ("scan", 2)
    assert "search" in answer.explain.stages_ms
    for item in engine.retrieve(user="u2", explain=True).items:
        assert sum(item.parts.values()) == pytest.approx(item.score, abs=1e-4)


def test_a_batch_answers_as_single_requests_do_and_a_bad_one_fails_alone(tmp_path):
    engine = Engine.open(demo_home(tmp_path))
    batch = [Request(user=f"u{user}", k=50) for user in range(1, 20)] + [Request(fields=["nope"])]
    *answers, error = engine.answer(
        [Job(request, perf_counter()) for request in batch], Stopwatch()
    )
    assert isinstance(error, InputError)
    for request, answer in zip(batch, answers, strict=False):
        alone = engine.retrieve(user=request.user, k=50).items
        together = json.loads(answer.body)["items"]
        assert [(item["id"], item["score"]) for item in together] == [
            (item.id, item.score) for item in alone
        ]


def test_a_short_answer_is_the_start_of_a_longer_one(engine):
    assert engine.retrieve(user="u2", k=10).items == engine.retrieve(user="u2", k=100).items[:10]


def test_excluding_the_best_brings_up_the_next(letters):
    assert ids(letters.retrieve(vector=[1, 0], sources=["ann"], k=2, exclude=["a"])) == ["b", "c"]


def test_a_seed_and_exclusions_take_no_places(tmp_path):
    engine = Engine.open(import_release(tmp_path / "home", "abcdefghij", fan(10)))
    assert ids(engine.retrieve(seed="a", k=3, exclude=["b", "c"])) == ["d", "e", "f"]


def test_a_set_of_ids_and_an_exclusion_both_hold_and_an_empty_set_gives_nothing(letters):
    assert ids(letters.retrieve(filter={"id": {"$in": ["b", "d"]}}, exclude=["d"])) == ["b"]
    assert ids(letters.retrieve(filter={"id": {"$in": []}})) == []


@pytest.mark.parametrize("kind", ["exact", "ivf-sq4", "ivf-pq", "hnsw"])
def test_of_four_items_the_search_finds_the_one_allowed(tmp_path, kind):
    engine = Engine.open(import_release(tmp_path / "home", "abcd", fan(4), (), "--index", kind))
    (item,) = engine.retrieve(vector=[1, 0], k=1, filter={"id": "b"}).items
    assert (item.id, item.sources) == ("b", ["ann"])


def test_asking_for_more_than_there_is_says_exhausted(letters):
    answer = letters.retrieve(vector=[1, 0], k=9)
    assert (sorted(ids(answer)), answer.flags) == (list("abcde"), ["exhausted"])


def test_seen_neighbours_are_replaced_by_fill(letters):
    answer = letters.retrieve(user="pair", sources=["related"], k=2)
    assert [(item.id, item.sources) for item in answer.items] == [("d", ["fill"]), ("c", ["fill"])]


def test_an_item_with_no_events_can_be_the_only_match(letters):
    assert ids(letters.retrieve(sources=["popular"], filter={"id": "e"})) == ["e"]


def test_a_stranger_gets_popular_items_until_they_have_a_history(letters):
    cold = letters.retrieve(user="stranger", k=1)
    assert (ids(cold), cold.flags) == (["d"], ["cold_start"])
    warm = letters.retrieve(user="stranger", history=["a", "unknown"], k=1)
    assert (ids(warm), warm.flags) == (["b"], [])


def test_a_seed_alone_finds_similar_items_but_never_itself(letters):
    assert ids(letters.retrieve(seed="e", k=4)) == ["d", "c", "b", "a"]


@pytest.mark.parametrize(
    ("exclude_seen", "left"),
    [
        (True, "abe"),
        (False, "abcde"),
        (["Purchase"], "abde"),
        ({"purchase": True, "impression": "24h", "view": False}, "ade"),
        ({"view": "2d", "never-logged": True}, "abcde"),
    ],
)
def test_exclude_seen_goes_by_type_and_age(letters, exclude_seen, left):
    assert sorted(ids(letters.retrieve(user="mixed", exclude_seen=exclude_seen))) == list(left)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"k": 0}, "`k`"),
        ({"k": 10_001}, "<= 10000"),
        ({"usr": "a"}, "unknown field `usr`. The fields are: user,"),
        ({"sources": ["best"]}, "The sources are: ann,"),
        ({"vector": [1]}, "has 1 values, but this release's have 2"),
        ({"vector": [1e39, 1]}, "finite"),
        ({"fields": ["title"]}, "Unknown field 'title'"),
        ({"exclude_seen": {"view": "soon"}}, "exclude_seen.view"),
        ({"exclude": ["a"] * 10_001}, "`exclude`"),
        ({"user": "é" * 300}, "512 bytes"),
    ],
)
def test_a_bad_request_is_refused_by_name(letters, request_, cause):
    with pytest.raises(InputError) as refusal:
        letters.retrieve(**request_)
    assert cause in str(refusal.value)


def test_any_id_and_any_score_survive_encoding(tmp_path):
    names = ["007", "7", "a/b", "NA", "1E2", 'say "hi"', "back\\slash", "tab\there", "né", "😀"]
    sizes = [1e14, 999_999.94, 12.5, 9.9999999, 0.01, 3e-9, 0, -1e-20, -0.5, -4e7]
    engine = Engine.open(import_release(tmp_path / "home", names, [[size] for size in sizes]))
    answer = engine.retrieve(vector=[1], sources=["ann"])
    assert ids(answer) == names
    assert [item.score for item in answer.items] == pytest.approx(sizes, rel=1e-6, abs=0)
    assert "7" not in ids(engine.retrieve(exclude=[7]))
    assert "007" in ids(engine.retrieve(exclude=[7]))


def test_an_answer_past_the_size_limit_is_refused(tmp_path):
    items = [{"id": f"i{row}", "text": "x" * 70_000} for row in range(1000)]
    engine = Engine.open(import_release(tmp_path / "home", items, fan(1000)))
    with pytest.raises(InputError, match="64 MiB"):
        engine.retrieve(k=1000, fields=["text"])

"""The Engine gives the answers that the plain pipeline gives, for seeded, varied requests."""

import random
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np
import pytest

from shortlist import Engine
from shortlist.retrieval.features import GROUPS, proposal_features
from shortlist.retrieval.intents import INTENTS
from shortlist.retrieval.rank import CANDIDATE_FEATURES, USER_FEATURES
from shortlist_index.text.words import query_words
from tests.plain_pipeline import DEFAULT_SOURCES, SOURCES, PlainPipeline
from tests.servers import demo_home
from tests.shops import ids, import_release, to_toml
from tests.towers import node, save_tower

REQUEST_COUNT, SEARCH_COUNT, SCENARIO_COUNT = 200, 40, 40
START = datetime(2024, 1, 1, tzinfo=UTC)
EVENT_TYPES = {"view": 10, "impression": 6, "click": 3, "purchase": 4, "return": 1, "dislike": 1}


def imported_home(folder):
    """It has the demo's attributes, but fixed weights, no tower, a ranker and more event types."""
    rng = random.Random(0)
    items = [
        {
            "id": f"i{number}",
            "category": f"c{number // 40}",
            "brand": rng.choice([None, *"abcdefgh"]),
            "price": rng.uniform(1, 100),
            "in_stock": rng.random() < 0.8,
            "tags": rng.sample("pqrstuvwxyz", rng.randint(1, 2)),
            "added": START - timedelta(hours=rng.randrange(10_000)),
        }
        for number in range(320)
    ]
    events = []
    for user in range(120):
        taste = rng.randrange(300)
        for kind in rng.choices([*EVENT_TYPES], [*EVENT_TYPES.values()], k=rng.randint(1, 90)):
            item = int(rng.gauss(taste, 12)) % 300  # The last 20 have no events.
            events.append((f"u{user}", f"i{item}", kind, START + timedelta(days=30 * rng.random())))
    normal = np.random.default_rng(0).normal
    vectors = normal(size=(8, 8)).repeat(40, axis=0) + normal(size=(320, 8)) / 2
    ranker = linear_ranker(folder / "ranker.onnx", normal)
    return import_release(folder / "home", items, vectors, events, "--ranker", ranker)


def linear_ranker(path, normal):
    """Every feature has a weight, so that a wrong one shows in the scores."""
    widths = len(CANDIDATE_FEATURES), len(USER_FEATURES)
    inputs = {
        "candidate_features": (np.float32, "candidates", widths[0]),
        "user_features": (np.float32, widths[1]),
    }
    nodes = [
        node("MatMul", "candidate_features candidate_weights", "of_candidates"),
        node("MatMul", "user_features user_weights", "of_user"),
        node("Add", "of_candidates of_user", "logits"),
        node("Sigmoid", "logits", "query"),
    ]
    weights = [np.float32(normal(size=width) / 10) for width in widths]
    return save_tower(path, inputs, nodes, 1, candidate_weights=weights[0], user_weights=weights[1])


def some_of(rng, choices):
    """`choices` gives each key's probability and its value."""
    return {key: value for key, (chance, value) in choices.items() if rng.random() < chance}


def random_filter(rng, items):
    item = rng.choice(items)
    return rng.choice(
        [
            {"in_stock": True},
            {"price": {"$lte": item["price"]}},
            {"category": item["category"]},
            {"tags": {"$nin": item["tags"]}},
            {"category": item["category"], "price": {"$lt": item["price"]}},
        ]
    )


def random_rules(rng, items):
    boosts = [{"filter": random_filter(rng, items), "by": rng.uniform(0.1, 5)} for _ in range(2)]
    pinned = zip(rng.sample(items, 3), rng.sample(range(1, 15), 3), strict=True)
    capped = rng.sample(["category", "brand", "tags"], rng.randint(1, 2))
    choices = {
        "boost": (0.5, boosts),
        "pin": (0.4, [{"id": item["id"], "position": position} for item, position in pinned]),
        "cap": (0.5, {name: rng.randint(1, 4) for name in capped}),
        "diversity": (0.4, rng.uniform(0.1, 0.9)),
        "rank": (0.5, rng.choice([5, 40, 120])),
    }
    return some_of(rng, choices)


def random_words(rng, plain):
    texts = (rng.choice(plain.items)[name] for name in ("category", plain.text_fields[0]))
    words = sorted({word for text in texts for word in query_words(text or "")})
    return rng.sample(words, min(len(words), rng.randint(1, 3)))


def random_request(rng, plain):
    item_ids = [*plain.item_rows, "unknown"]
    choices = {
        "user": (0.7, rng.choice([*plain.user_rows, "stranger"])),
        "history": (0.25, rng.choices(item_ids, k=rng.choice([1, 4, 160]))),
        "seed": (0.5, rng.sample(item_ids, rng.choice([1, 3, 7]))),
        "intent": (0.4, rng.choice(["next", "similar", "together", "together", "again"])),
        "vector": (0.1, [rng.gauss(0, 1) for _ in plain.vectors[0]]),
        "k": (0.7, rng.choice([1, 5, 30, 130])),
        "filter": (0.4, random_filter(rng, plain.items)),
        "exclude": (0.2, rng.sample(item_ids, 50)),
        "exclude_seen": (0.2, rng.choice([False, ["purchase"]])),
        "sources": (0.3, rng.sample(SOURCES, rng.choice([1, 1, 2, 4]))),
        "scenario": (0.5, f"s{rng.randrange(SCENARIO_COUNT)}"),
    }
    return some_of(rng, choices)


class Shop(NamedTuple):
    engine: Engine
    plain: PlainPipeline
    requests: list
    expected: list


@pytest.fixture(scope="module", params=[demo_home, imported_home])
def shop(request, tmp_path_factory):
    home, rng = request.param(tmp_path_factory.mktemp("oracle")), random.Random(0)
    # The budget is long so that no answer is degraded, however busy the machine is.
    with Engine.open(home, budget_ms=60_000) as engine:
        plain = PlainPipeline(engine.view.release)
        assert bool(plain.metadata.blends) != bool(plain.ranker)
        scenarios = {f"s{n}": random_rules(rng, plain.items) for n in range(SCENARIO_COUNT)}
        (home / "shortlist.toml").write_text(f"scenarios = {to_toml(scenarios)}")
        engine.refresh()
        requests = [random_request(rng, plain) for _ in range(REQUEST_COUNT)]
        for asked in requests[: SEARCH_COUNT * bool(plain.release.words)]:
            requests.append(asked | {"query": " ".join(random_words(rng, plain))})
        expected = [plain.retrieve(scenarios.get(r.get("scenario"), {}) | r) for r in requests]
        yield Shop(engine, plain, requests, expected)


def close_to(scores):
    return pytest.approx(scores, rel=1e-4, abs=1e-4)


def assert_as_expected(shop, answers):
    """Items may change places only with those that score the same, and backfill not at all."""
    for request, answer, (page, flags) in zip(shop.requests, answers, shop.expected, strict=True):
        served = {item.id: item for item in answer.items}
        expected = {shop.plain.items[candidate.row]["id"]: candidate for candidate in page}
        assert served.keys() == expected.keys(), request
        scores = close_to([candidate.score for candidate in page])
        assert [item.score for item in answer.items] == scores, request
        assert [served[item_id].score for item_id in expected] == scores, request
        for served_id, (item_id, candidate) in zip(ids(answer), expected.items(), strict=True):
            assert served[item_id].sources == candidate.sources, request
            assert served_id == item_id or candidate.sources not in (["fill"], ["pin"]), request
        assert answer.flags == flags, request


def test_single_answers_match_the_plain_pipeline(shop):
    assert_as_expected(shop, [shop.engine.retrieve(**request) for request in shop.requests])


def test_answers_in_mixed_batches_match_the_plain_pipeline(shop):
    assert_as_expected(shop, shop.engine.retrieve_batch(shop.requests))


def test_each_row_of_a_page_is_a_request_that_excludes_the_rows_above(shop):
    rng = random.Random(0)
    for _ in range(40):
        shared, shown = {"user": rng.choice([*shop.plain.user_rows])}, []
        rows = [row | shared if rng.random() < 0.8 else row for row in rng.sample(shop.requests, 5)]
        for row, answer in zip(rows, shop.engine.page(rows).rows, strict=True):
            alone = shop.engine.retrieve(**row | {"exclude": row.get("exclude", []) + shown})
            assert_same(answer, alone)
            shown += ids(answer)


def test_a_cursor_is_a_request_that_excludes_the_earlier_pages(shop):
    for request in shop.requests:
        if "scenario" not in request:  # A pin's position counts from the first page.
            first = shop.engine.retrieve(**request, cursor="")
            exclude = request.get("exclude", []) + ids(first)
            rest = shop.engine.retrieve(**request | {"exclude": exclude})
            if first.cursor:
                assert_same(shop.engine.retrieve(**request, cursor=first.cursor), rest)
            else:
                assert not rest.items


def assert_same(answer, expected):
    assert ({*ids(answer)}, answer.flags) == ({*ids(expected)}, expected.flags)
    assert [item.score for item in answer.items] == close_to([i.score for i in expected.items])


def test_the_requests_reach_every_source_placement_and_flag(shop):
    pages, flags = zip(*shop.expected, strict=True)
    origins = {name for page in pages for candidate in page for name in candidate.sources}
    queries = [shop.plain.decode(request) for request in shop.requests]
    assert {query.intent for query in queries if "sources" not in query.request} | {"search"} == {
        *INTENTS
    }
    assert origins | {"query"} == {*SOURCES, "query", "fill", "pin"}
    assert {flag for some in flags for flag in some} == {"cold_start", "exhausted"}


def test_the_plain_pipeline_knows_every_declared_feature(shop):
    plain = shop.plain
    query = plain.decode({"user": "u1"})
    groups = [*GROUPS, *map(proposal_features, DEFAULT_SOURCES)]
    declared = {name for group in groups for name in group.names}
    assert plain.blend_features(query, plain.propose(query), [0]).keys() == declared
    of_candidates, of_user = plain.ranker_features(query, plain.pre_rank(query)[0])
    assert ((*of_candidates,), (*of_user,)) == (CANDIDATE_FEATURES, USER_FEATURES)

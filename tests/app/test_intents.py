"""Each placement gets the answer to its own question. docs/intents.md makes these promises."""

import json
import random
import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

from shortlist import Engine
from shortlist.retrieval.neighbourhood import related_scores
from shortlist_index.errors import InputError
from shortlist_models.onnx.feeds import UserState
from tests.servers import demo_home
from tests.shops import fan, ids, import_release, post
from tests.stored_home import FIXTURES

SHOES = "sku-0148"


def day(number):
    return datetime(2024, 1, 1, tzinfo=UTC) + timedelta(days=number)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Engine.open(demo_home(tmp_path_factory.mktemp("demo")), budget_ms=60_000) as engine:
        yield engine


def kinds(engine, **request):
    return {item.fields["tags"][1] for item in engine.retrieve(fields=["tags"], **request).items}


def test_a_product_page_offers_stand_ins_and_a_cart_offers_accessories(demo):
    assert kinds(demo, seed=SHOES, k=8) <= {"road running shoes", "trail running shoes"}
    assert kinds(demo, seed=SHOES, k=3) == {"road running shoes"}
    assert kinds(demo, seed=SHOES, k=5, intent="together") == {"running socks", "running shorts"}


def test_a_user_only_tilts_a_product_page(demo):
    plain = ids(demo.retrieve(seed=SHOES, k=30))
    pages = [ids(demo.retrieve(seed=SHOES, user=f"u{number}", k=8)) for number in range(2, 60)]
    assert np.mean([len({*page} & {*plain}) / 8 for page in pages]) > 0.9
    assert np.mean([page != plain[:8] for page in pages]) > 0.5
    assert "road running shoes" in kinds(demo, seed=SHOES, user="u2", k=1)
    # With `next`, the seed is just the latest item of a baker's history.
    own = ids(demo.retrieve(history=[SHOES], user="u2"))
    assert {*ids(demo.retrieve(seed=SHOES, user="u2", intent="next"))} & {*own}


@pytest.mark.parametrize(
    ("request_", "sees_own"),
    [
        ({}, False),
        ({"exclude_seen": False}, True),
        ({"seed": SHOES}, False),
        ({"seed": SHOES, "exclude_seen": False}, True),
        ({"seed": SHOES, "intent": "together"}, True),
        ({"seed": SHOES, "intent": "together", "exclude_seen": True}, False),
        ({"seed": SHOES, "sources": ["related"]}, False),
    ],
)
def test_each_intent_has_its_default_for_seen_items(demo, request_, sees_own):
    own = {event.item for event in demo.get_user("u1").history}
    assert bool(own & {*ids(demo.retrieve(user="u1", k=60, **request_))}) == sees_own


def test_again_gives_only_purchases_and_supplies_first(demo):
    bought = {event.item for event in demo.get_user("u1").history if event.type == "purchase"}
    assert {*ids(demo.retrieve(user="u1", intent="again", exclude_seen=True))} == bought
    assert kinds(demo, user="u1", intent="again", k=1) == {"running socks"}


@pytest.mark.parametrize("intent", ["similar", "together"])
@pytest.mark.parametrize("seed", [None, [], "no such item"])
def test_an_intent_without_its_seed_is_a_cold_start_of_next(demo, intent, seed):
    answer = demo.retrieve(user="u1", intent=intent, seed=seed)
    assert (answer.flags, ids(answer)) == (["cold_start"], ids(demo.retrieve(user="u1")))


@pytest.mark.parametrize("user", [None, "stranger"])
def test_again_without_a_known_user_is_an_empty_cold_start(demo, user):
    answer = demo.retrieve(user=user, intent="again")
    assert (answer.flags, answer.items) == (["cold_start"], [])


def test_an_unknown_intent_is_refused(demo):
    with pytest.raises(InputError, match="intent"):
        demo.retrieve(intent="repeats")


@pytest.mark.parametrize("sources", [None, ["ann"], ["related"]])
def test_the_heavier_item_of_a_history_leads_the_answer(demo, sources):
    tin = ids(demo.retrieve(user="u2", filter={"tags": "cake tin"}, k=1))[0]
    answers = []
    for weights in ((5, 0.5), (0.5, 5)):
        user = f"weighs {weights} {sources}"
        events = zip((SHOES, tin), weights, strict=True)
        post(demo, *({"user": user, "item": item, "weight": weight} for item, weight in events))
        answer = demo.retrieve(user=user, sources=sources, fields=["tags"], k=40)
        ranks = [rank for rank, item in enumerate(answer.items) if "running" in item.fields["tags"]]
        answers.append(sum(1 / (1 + rank) for rank in ranks))
    assert answers[0] > answers[1]


def test_weights_count_for_vectors_that_came_without_a_tower(tmp_path):
    with Engine.open(import_release(tmp_path / "home", "abcde", fan(5))) as engine:
        for user, weights in {"b": (50, 0.5), "d": (0.5, 50)}.items():
            events = zip("ae", weights, strict=True)
            post(engine, *({"user": user, "item": item, "weight": own} for item, own in events))
            assert ids(engine.retrieve(user=user, sources=["ann"], k=1)) == [user]


@pytest.mark.parametrize("name", ["related", "basket", "content"])
def test_an_items_affinity_is_what_it_would_score_as_the_only_seed(demo, name):
    source, count = demo.pipeline.sources.by_name[name], len(demo.view.items.ids)
    items, rows = (
        np.int32([0, 7, 200, count + 5, 31]),
        np.arange(count, dtype=np.int32)[::-2].copy(),
    )
    alone = [source.neighbourhood(UserState(items[:0], item)) for item in items[:, None]]
    expected = np.array([related_scores(rows, *near) for near in alone])
    assert expected.any()
    np.testing.assert_allclose(source.affinity(items, rows), expected, rtol=1e-5)


def test_because_names_the_history_items_of_the_same_taste(demo):
    tin = ids(demo.retrieve(user="u2", filter={"tags": "cake tin"}, k=1))[0]
    for taste, cause in {"running": SHOES, "baking": tin}.items():
        answer = demo.retrieve(history=[SHOES, tin], filter={"tags": taste}, k=5, explain=True)
        assert [item.because for item in answer.items] == [[cause]] * 5


@pytest.mark.parametrize("intent", ["next", "similar", "together", "again"])
def test_because_holds_only_the_users_items_and_seeds_and_parts_add_up(demo, intent):
    own = {SHOES, *(event.item for event in demo.get_user("u1").history)}
    for item in demo.retrieve(user="u1", seed=SHOES, intent=intent, explain=True).items:
        assert 1 <= len({*item.because}) == len(item.because) <= 3 and {*item.because} <= own
        assert sum(item.parts.values()) == pytest.approx(item.score, abs=1e-4)
        assert intent != "again" or item.because == [item.id]


def test_nothing_is_the_cause_of_a_popular_item(demo):
    assert [item.because for item in demo.retrieve(k=2, explain=True).items] == [[], []]
    assert demo.retrieve(user="u1").items[0].because is None


def test_an_item_with_hardly_an_event_is_placed_by_its_words(tmp_path):
    titles = ["Toy Story", "Heat", "Casino", "Fargo", "Toy Story of Terror", "Alien", "Babe"]
    items = [{"id": title, "title": title} for title in titles]
    events = [("u", "Toy Story of Terror"), ("u", "Heat")]
    home = import_release(tmp_path / "home", items, np.eye(len(titles)), events)
    assert ids(Engine.open(home).retrieve(seed="Toy Story of Terror", k=1)) == ["Toy Story"]


@pytest.mark.parametrize("archive", sorted(FIXTURES.glob("home-*.zip")), ids=lambda path: path.stem)
def test_a_stored_release_answers_every_intent(archive, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    with Engine.open(tmp_path) as engine:
        for intent in ("next", "similar", "together"):
            answer = engine.retrieve(user="u1", seed="a", intent=intent, exclude_seen=False, k=2)
            assert (len(answer.items), answer.flags) == (2, [])
        post(engine, ("buyer", "c", "purchase"))
        assert ids(engine.retrieve(user="buyer", intent="again")) == ["c"]


def grocer(weeks):
    """Customers buy their own three foods most weeks, and a tool only once."""
    rng = random.Random(0)
    for user in range(150):
        foods, tools = rng.sample(range(30), 3), rng.sample(range(30), weeks)
        for week, tool in enumerate(tools):
            basket = [f"food{food}" for food in foods if rng.random() < 0.8] + [f"tool{tool}"]
            yield from ((f"u{user}", item, "purchase", day(7 * week)) for item in basket)


GROCERIES = [f"{kind}{number}" for kind in ("food", "tool") for number in range(30)]


@pytest.fixture(scope="module")
def grocers_home(tmp_path_factory):
    """Release `fixed` has the first six weeks, and `learned` has fitted blends on them too."""
    home, vectors = tmp_path_factory.mktemp("grocer") / "home", np.eye(len(GROCERIES))
    past = [event for event in grocer(8) if event[3] < day(42)]
    import_release(home, GROCERIES, vectors, past, "--name", "fixed")
    cut_off = "--trained-until", day(22).isoformat()
    return import_release(home, GROCERIES, vectors, past, "--name", "learned", *cut_off)


def test_repeats_are_learned_from_what_other_buyers_came_back_for(grocers_home):
    with Engine.open(grocers_home) as engine:
        purchases = [("food1", 0), ("tool1", 7), ("tool2", 14)]
        events = [{"item": item, "time": day(number)} for item, number in purchases]
        engine.add_events([{"user": "new", "type": "purchase", **event} for event in events])
        assert ids(engine.retrieve(user="new", sources=["again"]))[0] == "tool2"
        assert ids(engine.retrieve(user="new", intent="again"))[0] == "food1"
        mixed = ids(engine.retrieve(user="new", exclude_seen=False, k=10))
        assert mixed[0] == "food1" and "tool1" not in mixed


@pytest.mark.parametrize(
    ("intent", "baseline"),
    [("repeats", "history"), ("again", "again"), ("together", "basket"), ("similar", "related")],
)
def test_evaluate_compares_two_releases_on_an_intent(grocers_home, cli, tmp_path, intent, baseline):
    lines = [f"{user},{item},{kind},{time.isoformat()}" for user, item, kind, time in grocer(8)]
    (log := tmp_path / "log.csv").write_text("\n".join(["user_id,item_id,type,time", *lines]))
    command = "evaluate", log, "--home", grocers_home, "--intent", intent
    releases = "--release", "fixed", "--release", "learned"
    first, second = json.loads(cli(*command, *releases, "--json").out)
    assert (first["difference"], second["difference"]["minus"]) == (None, "fixed")
    assert first["cases"] == second["cases"] > 100
    before, after = (own["scores"]["blend"]["ndcg_at_10"] for own in (first, second))
    change = second["difference"]["ndcg_at_10"]
    assert change["mean"] == pytest.approx(after["mean"] - before["mean"])
    assert intent != "repeats" or change["mean"] > change["margin"]
    _, same = json.loads(cli(*command, *releases[2:] * 2, "--json").out)
    assert same["difference"]["ndcg_at_10"] == {"mean": 0, "margin": 0}  # It is paired.
    printed = cli(*command, *releases).out
    assert f"{baseline} (baseline)" in printed and "learned minus fixed" in printed


def test_a_log_with_no_cases_for_an_intent_says_what_it_lacks(cli, tmp_path):
    (log := tmp_path / "log.csv").write_text("user_id,item_id\nu,a\nu,b\nu,c\n")
    result = cli("evaluate", log, "--intent", "again")
    assert result.status == 2 and "a repeated purchase" in result.err


@pytest.mark.parametrize("users", [60, 600])
def test_the_blend_is_as_good_as_popularity_where_nothing_else_tells(tmp_path, users):
    """The vectors are noise. With 60 users there is too little to learn a blend from."""
    rng, items = np.random.default_rng(0), [f"i{number}" for number in range(2000)]
    events = [(f"u{user}", items[100 + user], "view", day(0)) for user in range(users)]
    events += [(f"v{user}", items[user % 5], "view", day(0)) for user in range(50)]
    events += [(f"u{user}", items[user % 5], "view", day(2)) for user in range(users)]
    options = "--trained-until", day(1).isoformat()
    home = import_release(tmp_path / "home", items, rng.normal(size=(2000, 8)), events, *options)
    with Engine.open(home) as engine:
        quality = engine.view.release.metadata.quality
        assert quality.ndcg_at_10 > 0.9 * quality.popular_ndcg_at_10 > 0.4
        assert {*ids(engine.retrieve(history=["i1999"], k=5))} == {*items[:5]}


def test_recommend_takes_seeds_and_an_intent(demo, cli):
    def printed(*options):
        answer = json.loads(cli("recommend", "--home", demo.home, "--json", *options).out)
        return [item["id"] for item in answer["items"]]

    cart = demo.retrieve(seed=[SHOES, "sku-0157"], intent="together")
    assert printed("--seed", SHOES, "--seed", "sku-0157", "--intent", "together") == ids(cart)
    assert printed("--user", "u1", "--intent", "again") == ids(
        demo.retrieve(user="u1", intent="again")
    )

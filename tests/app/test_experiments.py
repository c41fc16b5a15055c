"""Experiments: assignment to variants, the exposure log, and the report."""

import json
import math
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from shortlist.config import read_config
from shortlist.engine import Engine
from shortlist.experiments import exposure_log
from shortlist.experiments.report import ExperimentData, Outcomes, judge
from shortlist.experiments.statistics import difference, proportion, sample_ratio_p, z_for
from shortlist.journal.journal import Journal
from shortlist_index.errors import InputError
from tests.conftest import sqlite_only
from tests.servers import FULL, eventually, serving
from tests.shops import fan, ids, import_release, post, put_users

pytestmark = pytest.mark.usefixtures("each_database")

ITEMS = [{"id": f"i{n}", "kind": "ab"[n % 2], "price": n} for n in range(40)]
USERS = [f"u{n}" for n in range(300)]
TEST = """
[scenarios.home]
k = 3
[experiments.trial]
scenario = "home"
goal = "purchase"
variants.control = {{ share = {} }}
variants.new = {{ share = {}, {} }}
"""


def configure(home, text, *engines):
    (home / "shortlist.toml").write_text(text)
    for engine in engines:
        engine.refresh()


def first_release(home):
    import_release(home, ITEMS, fan(40), (), "--name", "v1")


@pytest.fixture
def home(built_once, tmp_path):
    home = built_once(first_release, tmp_path / "home")
    configure(home, TEST.format(50, 50, "k = 4"))
    return home


def variant(engine, user):
    return engine.retrieve(user=user, scenario="home").variant


def report_of(engine):
    (report,) = engine.experiments().experiments
    return report


@sqlite_only
def test_later_layers_win_and_filters_add_up(home):
    layers = """
    [defaults]
    k = 1
    filter = { kind = "a" }
    fields = ["price"]
    [scenarios.home]
    k = 2
    filter = { price = { "$gte" = 10 } }
    [experiments.trial]
    scenario = "home"
    goal = "purchase"
    variants.control = { share = 0 }
    variants.new = { share = 1, k = 3, filter = { price = { "$lt" = 20 } } }
    """
    configure(home, layers)
    engine = Engine.open(home)
    requests = [{"user": "ana"}, {"scenario": "home"}, {"scenario": "home", "user": "ana"}]
    answers = [engine.retrieve(**request) for request in requests]
    assert [len(answer.items) for answer in answers] == [1, 2, 3]
    assert [(answer.experiment, answer.variant) for answer in answers] == [
        *[(None, None)] * 2,
        ("trial", "new"),
    ]
    answer = engine.retrieve(**requests[2], k=40, filter={"price": {"$ne": 12}})
    assert sorted(item.fields["price"] for item in answer.items) == [10, 14, 16, 18]
    with pytest.raises(InputError, match=r"`scenario` is 'hom', but .* are: home"):
        engine.retrieve(scenario="hom")


@sqlite_only
@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ("[scenarios.home]\ncaps = 1", "`scenarios.home`: Object contains unknown field `caps`"),
        (
            "[scenarios.home]\nexplore = 2",
            "<= 1.0 - at `scenarios.home.explore`",
        ),
        ("[scenarios.home]\ncap = { knd = 1 }", "`scenarios.home` does not suit release v1"),
        ("[defaults]\nboost = [{ filter = { knd = 1 }, by = 2 }]", "In `boost`: "),
        (
            "[defaults]\npin = [{ id = 1, position = 1 }, { id = 2, position = 1 }]",
            "`defaults.pin`",
        ),
        ('[scenarios."a b"]', "'a b' in `scenarios`"),
        (TEST.format(0, 0, "k = 1"), "`experiments.trial.variants` all have a `share` of 0"),
        (TEST.format(1, 1, 'release = "v9"'), "`experiments.trial.variants.new.release`"),
        (TEST.format(1, 1, 'fields = ["knd"]'), "`experiments.trial.variants.new` does not suit"),
        (TEST.format(1, 1, "k = 1").replace('"home"', '"hom"'), "`experiments.trial.scenario`"),
    ],
)
def test_a_bad_edit_keeps_the_last_good_file_and_names_the_key(home, edit, named):
    engine = Engine.open(home)
    configure(home, edit, engine)
    assert named in engine.status(None).load_error
    assert len(engine.retrieve(scenario="home").items) == 3
    configure(home, "[scenarios.home]\nk = 5", engine)
    assert len(engine.retrieve(scenario="home").items) == 5
    assert engine.status(None).load_error is None


def test_a_variant_that_widens_keeps_its_users_and_starts_a_new_count(home):
    configure(home, TEST.format(90, 10, "k = 4"))
    engine = Engine.open(home)
    before = {user for user in USERS if variant(engine, user) == "new"}
    assert [result.users for result in report_of(engine).variants] == [
        300 - len(before),
        len(before),
    ]
    configure(home, TEST.format(50, 50, "k = 4"), engine)
    assert report_of(engine).users == 0
    after = {user for user in USERS if variant(engine, user) == "new"}
    assert 15 < len(before) < 45 and 125 < len(after) < 175 and before < after


def test_a_login_keeps_the_variant_of_whichever_id_came_first(home):
    one, other = Engine.open(home), Engine.open(home)
    for user in USERS[:30]:
        first = variant(one, f"{user}-laptop")
        put_users(other, {"id": user, "aliases": [f"{user}-laptop"]})
        assert variant(other, user) == first  # Even if `one` has not logged it yet.
        variant(other, f"{user}-phone")
        put_users(other, {"id": user, "aliases": [f"{user}-phone"]})
        assert variant(one, f"{user}-phone") == variant(other, user) == first
    for user in USERS[30:60]:
        first = variant(one, user)
        put_users(one, {"id": user, "aliases": [f"{user}-laptop"]})
        assert variant(other, user) == first
    report_of(other)
    assert (report := report_of(one)).users == 60
    assert 5 < report.crossed_users < 25


@sqlite_only
def test_a_variant_may_serve_another_release_which_prune_spares(home, cli):
    import_release(home, ITEMS, fan(40)[::-1], (), "--name", "v2", "--no-promote")
    configure(home, TEST.format(50, 50, 'release = "v2"'))
    assert cli("releases", "prune", "--home", home).out == "Pruned nothing.\n"
    engine = Engine.open(home)
    engine.delete_item("i39")
    post(engine, *((user, "i0") for user in USERS[:20]))
    request = {"scenario": "home", "vector": [1, 0], "sources": ["ann"], "k": 1}
    answers = [engine.retrieve(user=user, **request) for user in USERS[:20]]
    served = {(answer.variant, answer.release, *ids(answer)) for answer in answers}
    assert served == {("control", "v1", "i1"), ("new", "v2", "i38")}
    cli("releases", "promote", "v2", "--home", home)
    engine.refresh()
    assert {engine.retrieve(user=user, **request).release for user in USERS[:20]} == {"v2"}


@sqlite_only
def test_a_variant_on_another_release_explores_as_the_control_does(home):
    import_release(home, ITEMS, fan(40), (), "--name", "v2", "--no-promote")
    configure(home, "[defaults]\nexplore = 1" + TEST.format(50, 50, 'release = "v2"'))
    engine = Engine.open(home)
    answers = [engine.retrieve(user=user, scenario="home") for user in USERS[:20]]
    served = {(answer.release, *answer.items[0].sources) for answer in answers}
    assert served == {("v1", "explore"), ("v2", "explore")}


def test_an_exposure_is_erased_with_its_user_even_before_it_is_written(home):
    one, other = Engine.open(home), Engine.open(home)
    variant(one, "written-away")
    report_of(one)
    with one._exposures._flushing:
        variant(one, "waiting-away")
        other.erase_user("waiting-away")
    other.erase_user("written-away")
    assert report_of(one).users == 0
    Journal(home).db.scrub(thoroughly=True)
    assert not any(b"-away" in path.read_bytes() for path in home.glob("journal*"))
    variant(one, "written-away")
    assert report_of(one).users == 1


def test_the_log_has_bounded_memory_and_still_counts_each_user_once(home, monkeypatch):
    monkeypatch.setattr(exposure_log, "MAX_WAITING", 20)
    monkeypatch.setattr(exposure_log, "MAX_REMEMBERED", 25)
    engine = Engine.open(home)
    for expected in (20, 40, 50):
        with engine._exposures._flushing:
            for user in USERS[:50]:
                variant(engine, user)
        assert report_of(engine).users == expected
    for user in USERS * 2:
        variant(engine, user)
        engine._exposures.flush() if user.endswith("0") else None
    assert report_of(engine).users == 300
    assert len(engine._exposures._recent | engine._exposures._earlier) <= 50


def test_the_report_counts_what_users_did_after_their_first_answer(home, cli):
    configure(home, TEST.format(50, 50, 'filter = { id = "i1" }'))
    engine = Engine.open(home)
    post(engine, *((user, "i0", "purchase") for user in USERS))
    variants = {user: variant(engine, user) for user in USERS}
    assert "not yet known" in report_of(engine).summary
    buyers = [
        user
        for number, user in enumerate(USERS)
        if number % (2 if variants[user] == "new" else 10) == 0
    ]
    put_users(engine, *({"id": f"member-{user}", "aliases": [user]} for user in buyers[::2]))
    post(engine, *((f"member-{user}", "i2", "purchase") for user in buyers[::2] * 2))
    post(engine, *((user, "i2", "purchase") for user in buyers[1::2]))
    post(engine, *({"user": user, "item": "i3", "type": "purchase", "time": 1e9} for user in USERS))
    post(engine, *((user, "i1", kind) for user in USERS for kind in ["impression"] * 4 + ["click"]))

    result = cli("experiments", "report", "trial", "--home", home, "--json")
    control, new = json.loads(result.out)["variants"]
    users, bought = Counter(variants.values()), Counter(variants[user] for user in buyers)
    for arm in (control, new):
        assert arm["users"] == users[arm["name"]]
        assert arm["conversion"]["value"] == bought[arm["name"]] / users[arm["name"]]
        assert arm["click_rate"]["value"] == 0.25
    assert (new["finding"], new["items_shown"], new["coverage"]) == ("better", 1, "breached")
    assert result.status == 1
    assert "`new` converts better" in cli("experiments", "report", "trial", "--home", home).out
    assert "are: trial" in cli("experiments", "report", "other", "--home", home).err


def test_value_per_user_is_what_was_spent_after_exposure_less_its_refunds(home, cli):
    configure(home, TEST.format(50, 50, "k = 4").replace("purchase", "value"))
    engine = Engine.open(home)

    def spend(users, kind, item, value):
        post(engine, *({"user": u, "item": item, "type": kind, "value": value} for u in users))

    spend(USERS, "purchase", "i0", 1000)
    treated = [user for user in USERS if variant(engine, user) == "new"]
    assert "purchase with a `value`" in report_of(engine).summary
    spend(USERS, "purchase", "i1", 20)
    spend(treated, "order", "i2", 50)
    assert report_of(engine).summary == "`new` sells better than `control`."
    put_users(engine, *({"id": f"member-{user}", "aliases": [user]} for user in treated))
    spend([f"member-{user}" for user in treated], "refund", "i2", None)
    spend(treated, "refund", "i1", 7.5)
    spend(treated, "refund", "i0", 1000)
    spend(USERS, "cart", "i1", 20)
    spend(USERS, "remove_from_cart", "i1", 20)
    control, new = report_of(engine).variants
    assert (control.value.value, new.value.value, new.value_change.value) == (20, 12.5, -7.5)
    assert (new.finding, new.conversion.value) == ("worse", 1)
    assert "-7.50 (" in cli("experiments", "report", "trial", "--home", home).out


@pytest.mark.parametrize("scenario", ["home", None])
def test_the_click_rate_leaves_out_what_another_scenario_showed(home, scenario):
    text = '[scenarios."home.2"]' + TEST.format(50, 50, "k = 4").replace("purchase", "click")
    configure(home, text if scenario else text.replace('scenario = "home"', ""))
    engine = Engine.open(home)
    for user in USERS[:40]:
        answers = {name: engine.retrieve(user=user, scenario=name) for name in ("home", None)}
        answers["home.2"] = engine.retrieve(user=user, scenario="home.2")
        own = answers.pop(scenario).request_id
        events = [("impression", id) for id in (own, None, "3289a6fe24482010-7", "our.own.id")]
        events += [("click", own)]
        events += [
            (kind, other.request_id)
            for other in answers.values()
            for kind in ("impression", "click")
        ]
        post(engine, *({"user": user, "item": "i1", "type": t, "request_id": r} for t, r in events))
    for variant_report in report_of(engine).variants:
        assert (variant_report.click_rate.value, variant_report.conversion.value) == (0.25, 1)


def test_load_and_recommend_expose_nobody_and_leave_no_trace(tmp_path, cli):
    home = import_release(tmp_path / "home", ITEMS, fan(40), [(user, "i1") for user in USERS])
    trial = TEST.format(50, 50, "k = 4").replace('scenario = "home"', "")
    configure(home, "[defaults]\nexplore = 0.5" + trial)
    assert '"variant"' in cli("recommend", "--user", "u1", "--home", home, "--json").out
    with serving(home) as server, Engine.open(home) as engine:
        load = ["load", server.url, "--rate=200", "--seconds=0.2", "--writes=0.5"]
        engine.retrieve()
        shown = engine.view.impressions.counts(np.arange(40))
        assert cli(*load).status == 0
        costly = server.get("/v1/retrieve?user=u2&k=9000", headers={"Shortlist-Preview": "true"})
        assert costly.json()["variant"]
        server.ids(user="u3")
        assert server.get("/v1/experiments").json()["experiments"][0]["users"] == 1
        assert engine.status().journal.position > 5
        assert np.array_equal(engine.view.impressions.counts(np.arange(40)), shown)
    assert Journal(home).db.run("SELECT user_id FROM events") == []


def test_servers_agree_on_variants_and_report_them(home):
    keys = {"SHORTLIST_ADMIN_KEY": "admin", "SHORTLIST_READ_KEY": "read"}
    with serving(home, **keys) as server:
        server.headers["Authorization"] = "Bearer read"
        assert server.get("/v1/experiments").status_code == 403
        requests = [
            {"user": user, "scenario": "home", "k": 1 + 999 * (number % 2), "fields": "id"}
            for number, user in enumerate(USERS[:20])
        ]
        served = [
            server.get("/v1/retrieve", params=params).json()["variant"] for params in requests
        ]
        eventually(lambda: len(Journal(home).db.run("SELECT 1 FROM exposures")) == 20)
        server.headers["Authorization"] = "Bearer admin"
        (report,) = server.get("/v1/experiments").json()["experiments"]
    assert {result["name"]: result["users"] for result in report["variants"]} == Counter(served)
    engine = Engine.open(home)
    assert [variant(engine, user) for user in USERS[:20]] == served


def simulated(experiment, rng, rates, sizes=None, slow=(0, 0)):
    """Users who differ widely in how much they look, and in how often they click."""
    variants = []
    sizes = sizes or rng.multinomial(4000, [variant.share for variant in experiment.variants])
    for rate, size, late in zip(rates, sizes, slow, strict=True):
        shown = rng.geometric(0.05, size)
        clicks = rng.binomial(shown, rng.beta(1, 9, size))
        goals, is_slow = rng.random(size) < rate, rng.random(size) < late
        variants.append(Outcomes(goals, clicks, shown, np.zeros(size), np.ones(size), is_slow, 50))
    return judge(experiment, ExperimentData(variants, 1000))


@sqlite_only
def test_simulated_aa_tests_differ_one_time_in_twenty_and_a_planted_lift_is_found(home):
    experiment, rng = read_config(home).experiments["trial"], np.random.default_rng(0)
    same = [simulated(experiment, rng, (0.05, 0.05)).variants[1] for _ in range(1000)]
    conversions = sum(result.finding in ("better", "worse") for result in same)
    clicks = sum(
        not result.click_rate_change.low < 0 < result.click_rate_change.high for result in same
    )
    lifted = Counter(
        simulated(experiment, rng, (0.05, 0.075)).variants[1].finding for _ in range(200)
    )
    print(f"Simulated: {conversions} and {clicks} false differences in 1,000; lifts: {lifted}")
    assert 35 <= conversions <= 65 and 35 <= clicks <= 65
    assert lifted["better"] > 160 and not lifted["worse"]


SPENDING = {
    "log-normal, sigma 1": (lambda rng, size: rng.lognormal(0, 1, size), math.exp(0.5)),
    "log-normal, sigma 2": (lambda rng, size: rng.lognormal(0, 2, size), math.exp(2)),
    "Pareto, alpha 1.5": (lambda rng, size: 1 + rng.pareto(1.5, size), 3),
}
"""How to draw what buyers spend, and its mean."""


@sqlite_only
@pytest.mark.parametrize("shares", [(50, 50), (90, 10)])
def test_simulated_heavy_tailed_spending_keeps_to_its_interval(home, shares):
    configure(home, TEST.format(*shares, "k = 4").replace("purchase", "value"))
    experiment, rng = read_config(home).experiments["trial"], np.random.default_rng(0)
    runs = 2000 if FULL else 150

    def run(draw, lift):
        variants = []
        for share, scale in zip(shares, (1, lift), strict=True):
            spent, none = np.zeros((2, 200 * share))
            buyers = rng.binomial(len(spent), 0.05)
            spent[:buyers] = scale * draw(rng, buyers)
            variants.append(Outcomes(spent, none, none, spent, none[:1], none, 50))
        return judge(experiment, ExperimentData(variants)).variants[1]

    for name, (draw, mean) in SPENDING.items():
        same, lifted = ([run(draw, lift) for _ in range(runs)] for lift in (1, 1.5))
        false = np.mean([result.finding != "not yet known" for result in same])
        changes, truth = [result.value_change for result in lifted], 0.5 * 0.05 * mean
        covered = np.mean([change.low <= truth <= change.high for change in changes])
        found = np.mean([result.finding == "better" for result in lifted])
        print(f"{shares}, {name}: {false:.1%} false, {covered:.1%} covered, {found:.1%} found")
        slack = 2.5 * math.sqrt(0.05 * 0.95 / runs)
        assert false < 0.05 + slack and covered > 0.93 - slack
        assert found > (0.5 if "sigma 1" in name else 0.02)


@sqlite_only
def test_a_simulated_result_is_withheld_when_it_cannot_be_trusted(home):
    experiment, rng = read_config(home).experiments["trial"], np.random.default_rng(0)
    assert simulated(experiment, rng, (0, 1), (3, 3)).variants[1].finding == "not yet known"
    assert simulated(experiment, rng, (0.1, 0.5), (2000, 1700)).variants[1].finding == "invalid"
    assert simulated(experiment, rng, (0.5, 0.1)).variants[1].latency == "held"
    assert simulated(experiment, rng, (0.5, 0.1), slow=(0, 0.02)).variants[1].latency == "breached"
    configure(home, TEST.format(50, 50, "k = 4").replace("goal", "users = 5000\ngoal"))
    early = simulated(read_config(home).experiments["trial"], rng, (0.1, 0.5))
    assert early.summary == "The result is not yet known: 4,000 of 5,000 users so far."


@sqlite_only
def test_the_statistics_agree_with_scipy():
    for counts in ([520, 480], [300, 350, 350], [9, 30, 20, 25], [50, 60, 70, 80, 90, 55]):
        p = sample_ratio_p(counts, [1 / len(counts)] * len(counts))
        assert p == pytest.approx(stats.chisquare(counts).pvalue)
    one, other = (proportion(np.arange(n) < k, z_for(1)) for k, n in ((56, 70), (48, 80)))
    assert (one.low, one.high) == pytest.approx(
        stats.binomtest(56, 70).proportion_ci(method="wilson")
    )
    assert difference(one, other).low == pytest.approx(
        0.2 - math.hypot(0.8 - one.low, other.high - 0.6)
    )

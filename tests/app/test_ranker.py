"""The ranker, from a log of simulated users or from an ONNX file, to answers."""

import json
import shutil
from time import perf_counter

import numpy as np
import onnx
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from onnx import TensorProto, helper, numpy_helper

from benchmarks.ranker.world import ATTENTION, World
from shortlist.api.schema import Request
from shortlist.build.ranker import PageReplay
from shortlist.engine import Engine
from shortlist.engine.executor import Job
from shortlist.retrieval.pipeline import Stopwatch
from shortlist_index.arrays import Hits
from shortlist_index.times import DAY
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import read_dataset
from tests.conftest import run_cli
from tests.shops import fan, ids, import_release, post

CONFIG = "[scenarios.ranked]\nrank = 50\n[scenarios.few]\nrank = 3"


def opened(home):
    (home / "shortlist.toml").write_text(CONFIG)
    return Engine.open(home)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A release of all but the log's last three days."""
    folder, world = tmp_path_factory.mktemp("world"), World(users=1500, items=150, seed=1)
    world.quality *= 2  # So that a small log leaves no doubt.
    world.write(folder, 14_000)
    log = pq.read_table(folder / "events.parquet")
    past = log.filter(pc.field("time") < (world.start + 27 * DAY) // 10**6)
    pq.write_table(past, folder / "past.parquet")
    options = "--epochs", 1, "--dim", 8, "--layers", 16, "--home", folder / "home", "--name", "v1"
    result = run_cli("train", folder / "past.parquet", *options)
    assert "The ranker beat the blend" in result.out, result
    return folder, world


def test_a_trained_ranker_gives_better_pages_and_true_chances(trained):
    folder, world = trained
    engine, users = opened(folder / "home"), np.arange(200)
    attention = [*engine.view.release.metadata.verdict.attention.values()]
    assert np.abs(attention - ATTENTION).mean() < 0.12

    def asked(**request):
        items = [
            item for user in users for item in engine.retrieve(user=f"u{user}", **request).items
        ]
        pages = np.array([int(item.id[1:]) for item in items]).reshape(len(users), -1)
        return world.appeal(users, pages).mean(), np.mean([item.score for item in items])

    (appeal, score), (blended, _) = asked(scenario="ranked"), asked()
    assert appeal > blended
    assert score == pytest.approx(appeal, rel=0.25)


def test_evaluate_measures_the_ranker_on_later_impressions(trained, cli):
    folder, _ = trained
    command = "evaluate", folder / "events.parquet", "--release", "v1", "--home", folder / "home"
    page = folder / "page.html"
    (result,) = json.loads(cli(*command, "--json", "--report", page).out)
    ours, blend = result["ranker"]["scores"].values()
    assert ours["auc"]["mean"] > 0.65 and ours["gauc"]["mean"] > 0.65
    assert ours["normalised_entropy"]["mean"] < blend["normalised_entropy"]["mean"] < 1
    assert "Normalised entropy" in page.read_text()


def test_training_sees_what_serving_saw_before_the_impression(trained, tmp_path):
    engine = opened(shutil.copytree(trained[0] / "home", tmp_path / "home"))
    earlier = [("i1", "click", 0), ("i2", "impression", 60), ("i3", "click", 120)]
    post(engine, *({"user": "new", "item": i, "type": t, "time": 1.7e9 + s} for i, t, s in earlier))
    with engine.current(["new"]) as view:
        pipeline = engine.pipeline
        asked = pipeline.decoder.decode(Request(user="new", k=148))
        ((query, proposals, ranked),) = pipeline.retrieve([asked])
        hits = Hits(ranked.rows[:30], ranked.scores[:30])
        served = pipeline.ranker.features(query, proposals, hits, hits.scores[0])
        shown = view.items.ids.ids(hits.rows.tolist())
        page = [(shown[0], "click", 600), *((item, "impression", 600) for item in shown)]
        lines = [f"new,{i},{t},{1_700_000_000 + s}" for i, t, s in [*earlier, *page]]
        (tmp_path / "log.csv").write_text("\n".join(["user,item,type,time", *lines]))
        dataset, _ = read_dataset([str(tmp_path / "log.csv")], None, None, ReadOptions())
        (replayed,) = PageReplay(view, dataset, np.arange(len(lines)) > 2).pages()
    for ours, theirs in zip(replayed.features, served, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4)


def test_a_rebuild_keeps_the_ranker_and_every_position_and_propensity(trained, tmp_path, cli):
    engine = opened(shutil.copytree(trained[0] / "home", tmp_path / "home"))
    before = engine.view.release.dataset().events.exposure
    post(
        engine,
        {"user": "u1", "item": "i1", "type": "impression", "position": 77, "propensity": 0.5},
    )
    for _ in range(2):
        assert cli("releases", "reindex", "--home", engine.home).status == 0
    engine.refresh()
    after = engine.view.release.dataset().events.exposure
    assert after.filter(pc.field("position") == 77)["propensity"].to_pylist() == [0.5]
    assert after.filter(pc.field("position") != 77) == before.filter(
        pc.field("position").is_valid()
    )
    assert engine.view.release.id != "v1" and engine.view.ranker


def test_a_ranker_that_does_not_beat_the_blend_is_left_out(tmp_path):
    random, events = np.random.default_rng(0), []
    for visit in range(1500):
        user, time = f"u{visit % 100}", 1_700_000_000 + 3600 * visit
        shown = [f"i{row}" for row in random.choice(200, 4, replace=False)]
        events += [(user, item, "impression", time) for item in shown] + [
            (user, shown[0], "buy", time)
        ]
    items = [f"i{row}" for row in range(200)]
    home = import_release(
        tmp_path / "home", items, fan(200), events, "--trained-until", "2024-01-01"
    )
    view = opened(home).view
    assert (view.release.metadata.verdict.outcome, view.ranker) == ("no better", None)


def own_ranker(path, table, last="Sigmoid", name="candidate_rows"):
    """It looks each candidate up in a table, and multiplies that by the context's `sign`."""
    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, [1, "n"]),
        helper.make_tensor_value_info("context.sign", TensorProto.FLOAT, [1]),
    ]
    nodes = [
        helper.make_node("Gather", ["table", name], ["value"]),
        helper.make_node("Mul", ["value", "context.sign"], ["signed"]),
        helper.make_node(last, ["signed"], ["out"]),
    ]
    output = helper.make_tensor_value_info("out", TensorProto.FLOAT, [1, "n"])
    stored = [numpy_helper.from_array(np.float32(table), "table")]
    graph = helper.make_graph(nodes, "own", inputs, [output], stored)
    onnx.save(
        helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 18)]), path
    )
    return path


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """The blend gives b, c, d, e, f for the history a, and the ranker likes the later better."""
    folder = tmp_path_factory.mktemp("own")
    ranker = own_ranker(folder / "own.onnx", range(6), name="item")
    options = "--ranker", ranker, "--feed", "item=candidate_rows", "--default", "context.sign=1"
    return opened(import_release(folder / "home", "abcdef", fan(6), (), *options))


def test_an_imported_ranker_orders_the_first_candidates(imported):
    def order(**request):
        answer = imported.retrieve(history=["a"], **request)
        scores = [item.score for item in answer.items]
        assert scores == sorted(scores, reverse=True)
        return "".join(ids(answer))

    assert order() == order(scenario="ranked", sources=["ann"]) == "bcdef"
    assert order(scenario="ranked", context={"sign": -1}) == "bcdef"
    assert (order(scenario="ranked", k=2), order(scenario="few")) == ("fe", "dcbef")
    best = imported.retrieve(history=["a"], scenario="ranked", explain=True).items[0]
    assert best.score == pytest.approx(1 / (1 + np.exp(-5)), abs=1e-5)
    assert sum(best.parts.values()) == pytest.approx(best.score, abs=1e-4)


def test_the_ranker_is_cut_under_pressure(imported):
    request = Request(history=["a"], scenario="ranked", sources=["ann", "related"], k=2)
    (outcome,) = imported.answer([Job(request, perf_counter() - 1, may_degrade=True)], Stopwatch())
    answer = json.loads(outcome.body)
    assert ([item["id"] for item in answer["items"]], answer["flags"]) == (["b", "c"], ["degraded"])


def test_rank_costs_nothing_without_a_ranker(tmp_path):
    engine = opened(import_release(tmp_path / "home", "abcdef", fan(6)))
    assert engine.pipeline.decoder.decode(Request(scenario="ranked", k=2)).depth == 2
    assert (
        engine.retrieve(history=["a"], scenario="ranked").items
        == engine.retrieve(history=["a"]).items
    )


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"table": range(6), "last": "Identity"}, "not probabilities"),
        ({"table": [np.nan] * 6}, "not probabilities"),
        ({"table": range(5)}, "The ranker failed"),
        ({"table": range(6), "name": "item"}, "'item' has no feed"),
    ],
)
def test_a_faulty_ranker_is_refused_before_it_is_published(model, message, tmp_path):
    options = "--ranker", own_ranker(tmp_path / "own.onnx", **model), "--default", "context.sign=1"
    with pytest.raises(AssertionError, match=message):
        import_release(tmp_path / "home", "abcdef", fan(6), (), *options)
    assert not any((tmp_path / "home").glob("releases/*/about.json"))


@pytest.fixture
def train(cli, tmp_path):
    """Trains on six items, of which a ranker that reads `candidate_rows` prefers the later."""
    (tmp_path / "items.csv").write_text("\n".join(["id", *"abcdef"]))
    (tmp_path / "log.csv").write_text("user,item\nu,a\nu,b\nv,a\nv,c\n")
    files = tmp_path / "log.csv", "--items", tmp_path / "items.csv"
    small = "--home", tmp_path, "--dim", 4, "--layers", 4, "--epochs", 1
    return lambda *options, files=files: cli("train", *files, *small, *options)


def test_train_takes_an_own_ranker_and_a_retrain_never_drops_it_silently(train, tmp_path):
    def order():
        return "".join(ids(opened(tmp_path).retrieve(history=["a"], scenario="ranked")))

    ranker = own_ranker(tmp_path / "own.onnx", np.r_[0:6, np.zeros(300)], name="item")
    options = "--ranker", ranker, "--feed", "item=candidate_rows", "--default", "context.sign=1"
    assert train(*options).status == 0
    assert order() == "fedcb"

    ranker.unlink()
    assert train(files=()).status == 0
    assert order() == "fedcb"

    refused = train()
    assert refused.status == 2 and "rows, which new files may renumber" in refused.err
    assert train("--ranker", "builtin").status == 0
    assert opened(tmp_path).view.ranker is None


def test_train_refuses_a_ranker_that_it_cannot_feed_before_training(train, tmp_path):
    result = train("--ranker", own_ranker(tmp_path / "own.onnx", range(6), name="item"))
    assert result.status == 2 and "'item' has no feed" in result.err
    assert "Training" not in result.err
    assert "but no --ranker" in train("--feed", "item=candidate_rows").err

"""The examples of docs/extending.md, and users' own sources that misbehave."""

import json
import shutil

import numpy as np
import pytest

from shortlist import Engine, InputError
from tests.servers import demo_home
from tests.shops import fan, ids, import_release, keep_shoppers, post
from tests.test_docs import ROOT, blocks, run

PAGE = ROOT / "docs" / "extending.md"


@pytest.fixture(scope="module")
def followed(tmp_path_factory):
    """The home that a reader of the page ends with, and what the commands printed."""
    folder = tmp_path_factory.mktemp("extending")
    set_up, build, *_ = blocks(PAGE, "bash")
    run(set_up, folder)
    keep_shoppers(folder / "shop", 300)
    (folder / "shortlist-data" / "ease.py").write_text(blocks(PAGE, "python")[0])
    (folder / "shortlist-data" / "shortlist.toml").write_text(blocks(PAGE, "toml")[0])
    quick = build.replace("--items", "--epochs 1 --dim 8 --items")
    return folder / "shortlist-data", run(quick, folder)


@pytest.fixture
def home(followed, tmp_path):
    return shutil.copytree(followed[0], tmp_path / "home")


def add_to_config(home, text):
    with (home / "shortlist.toml").open("a") as file:
        file.write(text)


class TestTheExample:
    def test_it_ranks_as_ease_does(self, home):
        engine = Engine.open(home)
        events, item_ids = engine.view.release.dataset().events, engine.view.items.ids
        is_positive = np.isin(events.type, [*map(events.type_names.index, ["view", "purchase"])])
        is_positive |= events.type == events.type_names.index("cart")
        seen = np.zeros((events.user.max() + 1, len(item_ids)))
        seen[events.user[is_positive], events.item[is_positive]] = 1
        # Each column is the ridge regression of one item on all the others.
        gram, others = seen.T @ seen, np.arange(len(item_ids)) != 7
        ridge = gram[others][:, others] + 50 * np.eye(others.sum())
        weights = np.linalg.solve(ridge, gram[others, 7])
        seed, target = item_ids.ids([np.flatnonzero(others)[weights.argmax()], 7])
        (item,) = engine.retrieve(seed=seed, sources=["ease"], filter={"id": target}).items
        assert (item.sources, item.score) == (["ease"], pytest.approx(weights.max(), abs=1e-4))

    def test_the_blend_learns_its_weight_and_explains_it(self, home):
        items = Engine.open(home).retrieve(user="u1", explain=True).items
        proposed = [item for item in items if "ease" in item.sources]
        assert proposed and all(item.parts["ease"] for item in proposed)
        for item in items:
            assert sum(item.parts.values()) == pytest.approx(item.score, abs=1e-4)

    def test_evaluation_gives_it_a_line(self, followed):
        assert "ease" in followed[1].rpartition("blend")[2]

    def test_a_variant_can_name_it(self, home):
        add_to_config(
            home,
            """
            [experiments.trial]
            goal = "purchase"
            users = 100
            variants.control = { share = 1, sources = ["ann"] }
            variants.new = { share = 1, sources = ["ease"] }""",
        )
        engine = Engine.open(home)
        answers = [engine.retrieve(user=f"u{number}", k=1) for number in range(1, 30)]
        found = {(answer.variant, *answer.items[0].sources) for answer in answers}
        assert found == {("control", "ann"), ("new", "ease")}

    def test_it_takes_items_that_are_newer_than_its_fit(self, home):
        engine = Engine.open(home)
        before = ids(engine.retrieve(user="u1", sources=["ease"]))
        engine.put_items([{"id": "new", "fields": {"title": "New"}}])
        post(engine, ("u1", "new", "view"))
        answer = engine.retrieve(user="u1", sources=["ease"])
        assert (ids(answer), answer.flags) == (before, [])

    def test_a_reindex_fits_it_again(self, home, cli):
        engine = Engine.open(home)
        before = ids(engine.retrieve(user="u1", sources=["ease"]))
        engine.put_items([{"id": "new", "fields": {"title": "New"}}])
        post(engine, *((f"u{number}", "new", "view") for number in range(2, 600)))
        assert cli("releases", "reindex", "--home", home).status == 0
        engine.refresh()
        assert "new" not in before and "new" in ids(engine.retrieve(user="u1", sources=["ease"]))

    def test_its_release_names_no_code_and_is_served_without_it(self, home):
        for path in (home / "releases").rglob("*.json"):
            assert "ease.py" not in path.read_text()
        (home / "shortlist.toml").unlink()
        answer = Engine.open(home).retrieve(user="u1")
        assert (len(answer.items), answer.flags) == (10, [])
        assert not any("ease" in item.sources for item in answer.items)


def test_the_pages_tower_is_the_example_and_trains(tmp_path):
    set_up, _, train = blocks(PAGE, "bash")
    (tmp_path / "gru_tower.py").write_text(code := blocks(PAGE, "python")[1])
    assert (ROOT / "examples" / "gru_tower.py").read_text().endswith(code)
    run(set_up, tmp_path)
    keep_shoppers(tmp_path / "shop", 80)
    run(train.replace("--items", "--epochs 1 --dim 8 --items"), tmp_path)
    assert Engine.open(tmp_path / "shortlist-data").view.release.metadata.tower_class == "GruTower"


def write_source(home, propose, more="", table=""):
    (home / "own.py").write_text(
        "import numpy as np\n"
        "from shortlist import Proposal, Source\n"
        "class Own(Source):\n"
        f"    def propose(self, queries): return {propose}\n"
        f"    {more}\n"
    )
    (home / "shortlist.toml").write_text(f'[sources.own]\nclass = "own.py:Own"\n{table}')
    return home


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    return import_release(tmp_path_factory.mktemp("letters") / "home", "abcdef", fan(6))


@pytest.fixture
def small(letters, tmp_path):
    return shutil.copytree(letters, tmp_path / "home")


LAST_FIRST = "[query.best(np.arange(6)) for query in queries]"


def test_a_source_with_nothing_to_fit_serves_at_once(small):
    engine = Engine.open(small)
    write_source(small, LAST_FIRST)
    engine.refresh()
    assert ids(engine.retrieve(sources=["own"], exclude=["e"], k=3)) == [*"fdc"]
    assert all("own" in item.sources for item in engine.retrieve(history=["a"]).items)


def test_a_source_can_be_kept_out_of_the_defaults(small):
    engine = Engine.open(write_source(small, LAST_FIRST, table="default = false"))
    assert not any("own" in item.sources for item in engine.retrieve(history=["a"]).items)
    assert ids(engine.retrieve(sources=["own"], k=1)) == ["f"]


def test_a_learned_blend_waits_for_a_build_before_it_takes_a_new_source(tmp_path):
    home = demo_home(tmp_path)
    before = Engine.open(home).retrieve(user="u1").items
    assert Engine.open(write_source(home, LAST_FIRST)).retrieve(user="u1").items == before


def test_an_entry_point_names_a_source(small, tmp_path, monkeypatch):
    (write_source(small, LAST_FIRST) / "own.py").rename(tmp_path / "packaged_source.py")
    (info := tmp_path / "packaged_source-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: packaged-source\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[shortlist.sources]\nown = packaged_source:Own\n")
    (small / "shortlist.toml").write_text("[sources.own]")
    with pytest.raises(InputError, match="no installed package has an entry point"):
        Engine.open(small)
    monkeypatch.syspath_prepend(tmp_path)
    assert ids(Engine.open(small).retrieve(sources=["own"], k=1)) == ["f"]


@pytest.mark.parametrize("backfill", [True, False])
def test_a_source_says_whether_backfill_suits_it(small, backfill):
    write_source(small, "[query.best([1], [3]) for query in queries]", f"backfill = {backfill}")
    assert len(Engine.open(small).retrieve(sources=["own"]).items) == (6 if backfill else 1)


def test_a_source_can_ask_for_the_users_vector(small):
    by_vector = "[query.best(query.vector) for query in queries]"
    engine = Engine.open(write_source(small, by_vector, "needs_vector = True"))
    best = engine.retrieve(history=["f"], sources=["own"]).items[0]
    assert (best.id, best.score) == ("b", pytest.approx(fan(6)[5, 1], abs=1e-5))


@pytest.mark.parametrize(
    "propose",
    [
        "1 / 0",
        "__import__('sys').exit()",
        "None",
        "[]",
        "[[0, 1]] * len(queries)",
        "[Proposal(np.arange(6), np.ones(6))] * len(queries)",
        "[Proposal(np.array([-1, 2**40, 99]), np.ones(3))] * len(queries)",
        "[Proposal(np.array([2, 2]), np.ones(2))] * len(queries)",
        "[Proposal(np.array([2, 3]), np.array([np.nan, 1e300]))] * len(queries)",
        "[Proposal(np.array([2.5]), np.ones(1))] * len(queries)",
        "[Proposal(np.array([2, 3]), np.ones(1))] * len(queries)",
        "[Proposal(['c'], [1])] * len(queries)",
        "[query.history.fill(99) or query.best([]) for query in queries]",
        "[query.vector.fill(np.nan) or query.best([]) for query in queries]",
    ],
)
@pytest.mark.parametrize("sources", [None, ["own"]])
def test_a_faulty_source_degrades_the_answer_and_keeps_the_guarantee(small, propose, sources):
    engine = Engine.open(write_source(small, propose))
    post(engine, ("u", "a"))
    answer = engine.retrieve(user="u", exclude=["b"], sources=sources, k=4, explain=True)
    assert (sorted(ids(answer)), answer.flags) == ([*"cdef"], ["degraded"])
    assert ids(engine.retrieve(user="u", sources=["ann"], k=2)) == [*"bc"]


def test_a_fault_degrades_only_its_own_request_and_is_logged_once(small, caplog):
    needs_a_seed = "[query.best([1], [query.seeds[0] + 1]) for query in queries]"
    engine = Engine.open(write_source(small, needs_a_seed, table="default = false"))
    requests = [{"seed": "a"}, {"history": ["a"]}, {"seed": "c"}, {"history": ["c"]}]
    answers = engine.retrieve_batch(
        [request | {"sources": ["own"], "k": 1} for request in requests]
    )
    assert [answer.flags for answer in answers] == [[], ["degraded"]] * 2
    assert (ids(answers[0]), ids(answers[2])) == (["b"], ["d"])
    assert caplog.text.count("The source `own` failed") == 1


@pytest.mark.parametrize(
    ("propose", "cause"),
    [("[[0, 1]]", "must return one `query.best"), ("[queries[0].best([1], [0.5])]", "be integers")],
)
def test_the_log_says_how_the_protocol_was_broken(small, caplog, propose, cause):
    Engine.open(write_source(small, propose)).retrieve(sources=["own"])
    assert cause in caplog.messages[-1]


def test_a_source_that_cannot_load_leaves_the_server_as_it_was(small):
    engine = Engine.open(small)
    write_source(small, LAST_FIRST, "def load(self, folder, ids): raise KeyError('weights')")
    engine.refresh()
    status = json.dumps(engine.status(), default=repr)
    assert "could not be loaded: KeyError: 'weights'" in status and "own.py, line 5" in status
    assert ids(engine.retrieve(history=["a"], k=1)) == ["b"]


def test_a_source_that_cannot_be_fitted_stops_the_build(small, cli):
    write_source(small, LAST_FIRST, "def fit(self, given, folder): given.catalogue['typo']")
    result = cli("releases", "reindex", "--home", small)
    assert result.status == 2 and "`own` could not be fitted: KeyError" in result.err
    assert "own.py, line 5" in " ".join(result.err.split())
    with pytest.raises(InputError, match="has not been fitted"):
        Engine.open(small).retrieve(sources=["own"])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('[sources.ann]\nclass = "own.py:Own"', "Choose another"),
        ('[sources.own]\nclass = "own.py"', "must look like file.py:Class"),
        ('[sources.own]\nclass = "gone.py:Own"', "gone.py"),
        ('[sources.own]\nclass = "own.py:Proposal"', "subclass of Source"),
        ('[sources.own]\nclass = "own.py:Own"\noptions = { size = 1 }', "takes no arguments"),
    ],
)
def test_a_wrong_table_is_refused_with_its_cause(small, config, cause):
    (write_source(small, LAST_FIRST) / "shortlist.toml").write_text(config)
    with pytest.raises(InputError, match=cause):
        Engine.open(small)

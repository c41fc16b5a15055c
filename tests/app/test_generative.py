"""The source `generative`, against brute force."""

import json
import shutil

import numpy as np
import pytest

from shortlist import Engine, InputError
from shortlist.retrieval.sources.generative import Generative
from shortlist_index.arrays import unit_length
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.store.files import load_arrays
from shortlist_models.generative.model import InterestModel, Level
from shortlist_models.generative.tree import DEPTH, ROOT, Tree
from tests.shops import fan, import_release
from tests.test_docs import ROOT as REPOSITORY
from tests.test_docs import blocks

pytestmark = pytest.mark.xdist_group("generative")

PAGE = REPOSITORY / "docs" / "generative.md"
COUNT, TOPICS, WIDTH = 4000, 40, 16
_random = np.random.default_rng(0)
CENTRES = unit_length(_random.normal(size=(TOPICS, WIDTH)))
VECTORS = CENTRES[np.arange(COUNT) % TOPICS] + _random.normal(0, 0.08, (COUNT, WIDTH))
VECTORS *= _random.uniform(0.5, 5, (COUNT, 1))
FILTERS = [
    (None, lambda number: True),
    ({"topic": 7}, lambda number: number % TOPICS == 7),
    ({"number": {"$lt": 300}}, lambda number: number < 300),
    ({"number": {"$lt": 9}}, lambda number: number < 9),
    ({"number": -1}, lambda number: False),
]


def configured(home, beam=None):
    home.mkdir(exist_ok=True)
    options = f"options = {{ beam = {beam} }}" if beam else ""
    (home / "shortlist.toml").write_text(blocks(PAGE, "toml")[0] + options)
    return home


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Item n has the topic n % TOPICS, and each user goes from a topic to the opposite number."""
    random, events = np.random.default_rng(1), []
    for user in range(3000):
        pair = [user % TOPICS, (user + TOPICS // 2) % TOPICS]
        numbers = np.tile(pair, 2) + TOPICS * random.integers(COUNT // TOPICS, size=4)
        events += [(f"u{user}", f"i{number}") for number in numbers]
    items = [{"id": f"i{n}", "number": n, "topic": n % TOPICS} for n in range(COUNT)]
    home = configured(tmp_path_factory.mktemp("generative") / "home")
    return import_release(home, items, VECTORS, events)


@pytest.fixture
def home(built, tmp_path):
    return shutil.copytree(built, tmp_path / "home")


def found(engine, **request):
    """What the source proposed, without backfill."""
    answer = engine.retrieve(sources=["generative"], **request)
    assert "degraded" not in answer.flags
    return {item.id: item.score for item in answer.items if item.sources == ["generative"]}


def brute_force(engine, history, candidates, k):
    """The best k by the last level of the model, one item and one interest at a time."""
    view = engine.view
    folder = view.release.folder / "sources" / "generative"
    own, shared, scales, offsets, weight = load_arrays(folder / f"model.{DEPTH}", InterestModel)
    events = np.bincount(view.release.histories.item, minlength=len(view.items.ids))
    past, rows = (view.items.ids.known_rows(some) for some in (history[::-1][:50], candidates))
    past, vectors = (unit_length(view.items.vectors.take(some)) for some in (past, rows))
    whole = unit_length(sum(np.exp(-age / 10) * vector for age, vector in enumerate(past)))
    pools = [*[*past, 0 * whole, 0 * whole][:3], whole]
    logits = [
        10 * scale * vectors @ (pool @ own + whole @ shared) + offset
        for pool, scale, offset in zip(pools, scales, offsets, strict=True)
    ]
    scores = np.logaddexp.reduce(logits) + weight * np.log(events[rows] + 1)
    return {candidates[place]: scores[place] for place in np.argsort(-scores)[:k]}


def requests(passes):
    """Seeded histories, each with the items that it may be given."""
    random = np.random.default_rng(2)
    for length in (1, 2, 3, 8, 70):
        history = [f"i{number}" for number in random.choice(COUNT, length, replace=False)]
        yield history, sorted({f"i{n}" for n in range(COUNT) if passes(n)} - {*history})


@pytest.mark.parametrize(("filter", "passes"), FILTERS)
def test_a_wide_beam_gives_what_brute_force_does(home, filter, passes):
    engine = Engine.open(configured(home, beam=1000))
    for history, eligible in requests(passes):
        expected = brute_force(engine, history, eligible, 20)
        assert found(engine, history=history, filter=filter, k=20) == pytest.approx(
            expected, abs=1e-3
        )


@pytest.mark.parametrize(("filter", "passes"), FILTERS)
@pytest.mark.parametrize("k", [10, 500])
def test_the_narrowest_beam_still_fills_an_answer(home, filter, passes, k):
    engine = Engine.open(configured(home, beam=1))
    for history, eligible in requests(passes):
        excluded = [*brute_force(engine, history, eligible, 60)]
        rest = {*eligible} - {*excluded}
        given = found(engine, history=history, filter=filter, exclude=excluded, k=k)
        assert len(given) == min(k, len(rest)) and given.keys() <= rest


def test_a_narrow_beam_finds_most_of_the_best_among_few_items(home, monkeypatch):
    engine, scored, scores = Engine.open(configured(home, beam=8)), [], Generative.scores

    def counting(self, pools, rows):
        scored.append(len(rows))
        return scores(self, pools, rows)

    monkeypatch.setattr(Generative, "scores", counting)
    hits = [
        len(found(engine, history=history).keys() & brute_force(engine, history, eligible, 10))
        for history, eligible in requests(lambda number: True)
    ]
    assert np.mean(hits) >= 8.5 and max(scored) < COUNT / 4


def topics_of(items):
    return [int(id[1:]) % TOPICS for id in items]


def test_it_learns_what_follows(built):
    engine = Engine.open(built)
    follows = [
        (topic + TOPICS // 2) % TOPICS in topics_of(found(engine, history=[f"i{topic}"], k=300))
        for topic in range(TOPICS)
    ]
    assert np.mean(follows) > 0.5


def test_a_narrow_beam_follows_several_interests(tmp_path):
    home, numbers = configured(tmp_path / "home", beam=4), np.arange(2000)
    noise = np.random.default_rng(5).normal(0, 0.03, (len(numbers), TOPICS))
    import_release(home, [f"i{n}" for n in numbers], np.eye(TOPICS)[numbers % TOPICS] + noise)
    topics = topics_of(found(Engine.open(home), history=["i1", "i2", "i3"], k=150))
    assert min(map(topics.count, (1, 2, 3))) >= 25


def test_it_leaves_a_new_user_to_backfill(built):
    answer = Engine.open(built).retrieve(user="nobody", sources=["generative"])
    assert [item.sources for item in answer.items] == [["fill"]] * 10


def test_writes_count_at_once_and_after_a_reindex(home, cli):
    engine, history = Engine.open(configured(home, beam=1)), ["i1", "i41"]
    first, second, third, *_ = found(engine, history=history)
    here, far = (sign * VECTORS[int(first[1:])] for sign in (1, -1))
    for id, vector in {"new": here, "i2": here, second: far, third: here}.items():
        engine.put_items([{"id": id, "fields": {"topic": 99}, "vector": vector.tolist()}])
        assert id in found(engine, history=history, filter={"topic": 99})
    engine.put_items([{"id": "waiting", "fields": {"topic": 99}}])
    engine.delete_item(first)
    written = ["new", "i2", second, third]

    def check():
        given = found(engine, history=history, k=100)
        assert given.keys() & {*written, first, "waiting"} == {"new", "i2", third}
        expected = brute_force(engine, ["new"], written[1:], 10)
        given = found(engine, history=["new"], filter={"topic": 99})
        assert given == pytest.approx(expected, abs=1e-3)

    check()
    before = engine.view.release.id
    assert cli("releases", "reindex", "--home", home).status == 0
    engine.refresh()
    assert engine.view.release.id != before
    check()


@pytest.mark.parametrize("count", [1, 6])
def test_it_serves_a_tiny_catalogue_with_no_events(tmp_path, count):
    home = import_release(configured(tmp_path / "home"), "abcdef"[:count], fan(count))
    assert [*found(Engine.open(home), history=["a"])] == [*"abcdef"[1:count]]


def test_a_build_fits_it_only_when_asked(tmp_path, cli):
    home = import_release(tmp_path / "home", "abc", fan(3), [("u1", "a")])
    assert not [*home.glob("releases/*/sources")]
    configured(home)
    assert cli("releases", "reindex", "--home", home).status == 0
    items = Engine.open(home).retrieve(**json.loads(blocks(PAGE, "json")[0])).items
    assert [(item.id, *item.sources) for item in items] == [(id, "generative") for id in "bc"]


@pytest.mark.parametrize("beam", ["'wide'", "-1", "2.5", "true", "10001"])
def test_a_bad_beam_is_refused(home, beam):
    with pytest.raises(InputError, match="`beam` takes a whole number"):
        Engine.open(configured(home, beam))


def test_the_tree_follows_each_items_nearest_codewords():
    vectors = np.vstack([VECTORS[:999], np.zeros(WIDTH)]).astype(np.float32)
    tree = Tree.of(vectors, np.ones(len(vectors), np.float32))
    quantiser, is_allowed = tree.quantiser(), np.random.default_rng(3).random(len(vectors)) < 0.3
    counts = np.zeros(len(tree.vectors), int)
    for row, residual in enumerate(unit_length(vectors[:-1])):
        node = ROOT
        for depth, (codebook, level) in enumerate(
            zip(quantiser.codebooks, tree.levels(), strict=True)
        ):
            code = np.linalg.norm(residual - codebook, axis=1).argmin()
            residual = residual - codebook[code]
            node = quantiser.children(np.array([node]), depth)[code]
            counts[node] += is_allowed[row]
            assert level.of_item[row] == node
        assert row in tree.members_of(np.array([node]))
    assert tree.leaves[-1] == ROOT
    assert (quantiser.counts(Bitmap.of(is_allowed), tree.leaves)[1:] == counts[1:]).all()


def test_the_gradients_are_those_of_the_scores_that_are_served():
    random = np.random.default_rng(4)
    model = InterestModel(*(w + random.normal(0, 0.1, w.shape) for w in InterestModel.initial(3)))
    level = Level(random.normal(size=(7, 3)), random.uniform(1, 9, 7), np.arange(7))
    pools, targets, negatives = random.normal(size=(2, 4, 3)), np.array([0, 1]), np.arange(2, 7)

    def loss():
        losses = []
        for own, target in zip(pools, targets, strict=True):
            scores = model.scores(own, *level[:2]) - np.log(level.frequencies)
            losses.append(np.logaddexp.reduce(scores[[target, *negatives]]) - scores[target])
        return np.mean(losses)

    gradients, before = model.gradients(pools, level, targets, negatives), loss()
    for weight, gradient in zip(model, gradients, strict=True):
        for place in np.ndindex(weight.shape):
            weight[place] += 1e-7
            assert (loss() - before) / 1e-7 == pytest.approx(gradient[place], abs=1e-4)
            weight[place] -= 1e-7

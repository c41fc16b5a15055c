"""Embeddings as attributes of items: in files, in writes, and to the item tower."""

import numpy as np
import pyarrow as pa
import pytest

from shortlist import Engine, InputError
from shortlist_models.tokens import Vocabulary
from tests.conftest import run_cli
from tests.shops import fan, ids, import_release

WIDTH = 24


def embedding(number):
    return np.random.default_rng(number).normal(size=WIDTH).astype(np.float32).tolist()


@pytest.fixture
def engine(tmp_path):
    home = import_release(tmp_path / "home", [{"id": "a", "title": "Mug"}, "b", "c"], fan(3))
    with Engine.open(home) as opened:
        opened.put_items([{"id": "a", "fields": {"image": embedding(0)}}])
        yield opened


def images(engine):
    return {item.id: item.fields["image"] for item in engine.retrieve(fields=["image"]).items}


def test_a_written_vector_is_returned_only_if_asked_for_and_outlives_a_reindex(engine, tmp_path):
    engine.put_items([{"id": "new", "fields": {"image": np.arange(WIDTH)}}])
    expected = {"a": embedding(0), "b": None, "c": None, "new": [*range(WIDTH)]}
    assert run_cli("releases", "reindex", "--home", tmp_path / "home").status == 0
    with Engine.open(tmp_path / "home") as reindexed:
        assert reindexed.status().journal.changed_items == 0
        for served in (engine, reindexed):
            assert images(served) == expected
            assert served.get_item("a").fields == {"title": "Mug"}
            assert {*ids(served.retrieve(filter={"image": {"$exists": True}}))} == {"a", "new"}
        reindexed.put_items([{"id": "a", "fields": {"image": None}}])
        reindexed.put_items([{"id": "b", "fields": {"image": embedding(1)}}])
        assert images(reindexed) == expected | {"a": None, "b": embedding(1)}
        with pytest.raises(InputError, match="24 numbers, not 25"):
            reindexed.put_items([{"id": "b", "fields": {"image": [0.5] * 25}}])


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([0.5] * 23, "a vector of 24 numbers, not 23"),
        ([], "a vector of 24 numbers, not 0"),
        ([float("nan"), *[0.5] * 23], "finite numbers"),
        ([1e39, *[0.5] * 23], "finite numbers"),
        (["0.5"] * 24, "finite numbers"),
        ("red", "a vector, which is a list of numbers"),
    ],
)
def test_a_bad_vector_is_refused_by_name_with_its_whole_batch(engine, value, cause):
    with pytest.raises(InputError, match=rf"`items\[1\].fields.image` takes {cause}"):
        engine.put_items(
            [
                {"id": "b", "fields": {"image": embedding(1)}},
                {"id": "c", "fields": {"image": value}},
            ]
        )
    assert images(engine)["b"] is None


def test_a_short_list_of_numbers_starts_no_vector(engine):
    with pytest.raises(InputError, match=r"fields.sizes` takes a list of text"):
        engine.put_items([{"id": "a", "fields": {"sizes": [36.5, 37.5]}}])


@pytest.mark.parametrize("condition", [0.5, {"$gt": 0}, {"$in": []}])
def test_a_filter_cannot_compare_vectors(engine, condition):
    with pytest.raises(InputError, match=r"'image' takes only \$exists"):
        engine.retrieve(filter={"image": condition})


def test_the_item_tower_reads_a_vector_with_its_angles_kept():
    vectors = np.array([*map(embedding, range(200))], np.float32)
    cells = [*vectors.tolist(), None, [0] * WIDTH]
    table = pa.table({"image": pa.array(cells, pa.list_(pa.float32(), WIDTH))})
    vocabulary = Vocabulary().grown(table)
    bags = vocabulary.encode(table)
    assert bags.is_filled().tolist() == [True] * 200 + [False] * 2
    centred = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    centred -= centred.mean(axis=0)
    centred /= np.sqrt((centred**2).sum(axis=1).mean())
    read = bags.weights.reshape(200, WIDTH)
    assert np.allclose(read @ read.T, centred @ centred.T, atol=1e-3)
    for other in (pa.array([[1, 2]], pa.list_(pa.float32(), 2)), pa.array(["text"])):
        assert not vocabulary.encode(pa.table({"image": other})).is_filled().any()

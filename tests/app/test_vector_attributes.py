"""Embeddings as attributes of items: in files, in writes, and to the item tower."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

import shortlist
from shortlist import Engine, InputError, ReadOptions, TrainOptions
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


def read(path, *options):
    result = run_cli(
        "train", "--items", path, "--dry-run", "--json", "--home", path.parent, *options
    )
    return result.err if result.status else json.loads(result.out)["read"]["items"]["attributes"]


def items_file(path, cells):
    table = pa.table({"id": [f"i{line}" for line in range(len(cells))], "image": cells})
    (pq.write_table if path.suffix == ".parquet" else pyarrow.csv.write_csv)(table, path)
    return path


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("items.parquet", list),
        ("items.parquet", np.float32),
        ("items.csv", json.dumps),
        ("items.csv", lambda values: np.array2string(np.array(values), precision=17)),
    ],
    ids=["doubles", "floats", "json", "numpy"],
)
def test_a_column_of_floats_is_read_as_vectors(tmp_path, name, spell):
    file = items_file(tmp_path / name, [spell(embedding(0)), None, spell(embedding(1))])
    assert read(file) == {"image": "vector[24]"}
    shortlist.import_vectors(file, fan(3), home=tmp_path / "home")
    with Engine.open(tmp_path / "home") as engine:
        assert images(engine) == {"i0": embedding(0), "i1": None, "i2": embedding(1)}


def test_short_or_whole_numbers_are_vectors_only_if_named(tmp_path):
    for cell in ([0.5, 1.5], [*range(WIDTH)]):
        file = items_file(tmp_path / "items.parquet", [cell, cell])
        assert read(file) == {"image": "list"}
        assert read(file, "--vector-cols", "image") == {"image": f"vector[{len(cell)}]"}


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        (embedding(2)[:-1], "does not have 24 numbers"),
        ([float("nan"), *embedding(2)[1:]], "holds NaN"),
        ([None, *embedding(2)[1:]], "holds NaN"),
        ([1e300, *embedding(2)[1:]], "holds NaN, infinity"),
    ],
)
def test_a_bad_cell_is_refused_by_its_row_and_column(tmp_path, cell, cause):
    error = read(items_file(tmp_path / "items.parquet", [embedding(0), embedding(1), cell]))
    assert 'row 3, column "image"' in error and cause in error


def test_a_file_changes_a_vectors_width_only_on_purpose(tmp_path):
    home, narrower = tmp_path / "home", [embedding(0)[:20]]
    shortlist.import_vectors(items_file(tmp_path / "a.parquet", [embedding(0)]), fan(1), home=home)
    file = items_file(tmp_path / "b.parquet", narrower)
    with pytest.raises(InputError, match=r"does not have 24 numbers.*--vector-cols image"):
        shortlist.import_vectors(file, fan(1), home=home)
    shortlist.import_vectors(file, fan(1), home=home, reading=ReadOptions(vector_cols=("image",)))
    with Engine.open(home) as engine:
        assert [*images(engine).values()] == narrower


def test_an_embedding_alone_places_a_new_item_among_its_kind(tmp_path):
    rng, centres = np.random.default_rng(0), np.array([*map(embedding, range(4))])

    def image(kind):
        return (centres[kind] + rng.normal(size=WIDTH) / 3).tolist()

    file = items_file(tmp_path / "items.parquet", [image(line % 4) for line in range(80)])
    events = [
        {"user_id": f"u{user}", "item_id": f"i{4 * number + user % 4}"}
        for user in range(40)
        for number in rng.choice(20, 6, replace=False)
    ]
    home, options = tmp_path / "home", TrainOptions(dim=16, layers=(16,), epochs=30)
    shortlist.train(pa.Table.from_pylist(events), file, home=home, training=options)
    with Engine.open(home) as engine:
        engine.put_items(
            [{"id": f"n{kind}", "fields": {"image": image(kind)}} for kind in range(4)]
        )
        for user in range(8):
            new = {"id": {"$in": ["n0", "n1", "n2", "n3"]}}
            assert ids(engine.retrieve(user=f"u{user}", filter=new, k=1)) == [f"n{user % 4}"]

"""The text model, which is loaded from Hugging Face by name, as a user would."""

import random
import shutil
import time
from contextlib import closing
from pathlib import Path

import jwt
import numpy as np
import pyarrow as pa
import pytest
from fastapi.testclient import TestClient
from huggingface_hub import snapshot_download

import shortlist
from shortlist import Engine, InputError, Progress, TrainOptions
from tests.conftest import run_cli
from tests.shops import ids

MODEL = "Xenova/all-MiniLM-L6-v2"
KINDS = {
    "pets": ["Dog leash", "Dog bowl", "Cat litter", "Cat flap", "Hamster wheel", "Bird cage"],
    "kitchen": ["Frying pan", "Saucepan", "Bread knife", "Cheese grater", "Whisk", "Colander"],
    "music": ["Electric guitar", "Violin", "Drum kit", "Trumpet", "Flute", "Piano stool"],
    "home": ["Wall clock", "Poppy wreath", "Umbrella", "Sofa", "Curtains", "Doormat"],
}
TITLES = [title for titles in KINDS.values() for title in titles]
ITEMS = pa.table({"id": TITLES, "title": TITLES, "price": range(len(TITLES))})


def train(home, text_model, steps=None, **more):
    rng = random.Random(0)
    events = [
        {"user_id": f"{kind}{user}", "item_id": title}
        for kind, titles in KINDS.items()
        for user in range(10)
        for title in rng.sample(titles, 4)
    ]
    options = TrainOptions(dim=16, layers=(16,), epochs=30, text_model=text_model)
    progress = Progress(announce=([] if steps is None else steps).append)
    tables = pa.Table.from_pylist(events), more.pop("items", ITEMS)
    return shortlist.train(*tables, home=home, training=options, progress=progress, **more)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("text-model")
    train(home, MODEL, steps := [])
    assert [step for step in steps if step.startswith("Encoding")] == ["Encoding 24 texts"]
    return home


@pytest.fixture
def home(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "home")


def put(engine, **titles):
    engine.put_items([{"id": name, "fields": {"title": title}} for name, title in titles.items()])


def test_a_query_matches_by_meaning_after_the_items_with_its_words(trained):
    with Engine.open(trained) as engine:
        assert ids(engine.retrieve(query="timepiece"))[0] == "Wall clock"
        assert ids(engine.retrieve(query="couch", user="pets0"))[0] == "Sofa"
        violin, *others = ids(engine.retrieve(query="violin"))
        assert violin == "Violin" and others and {*others} <= {*KINDS["music"]}
        assert ids(engine.retrieve(query="mortgage interest rates")) == []
        assert "Sofa" not in ids(engine.retrieve(query="couch", exclude=["Sofa"]))
        assert "Sofa" not in ids(engine.retrieve(query="couch", filter={"price": {"$lt": 5}}))


def test_a_real_word_is_matched_by_meaning_before_it_is_taken_for_a_typo(trained):
    with Engine.open(trained) as engine:
        found = ids(engine.retrieve(query="puppy"))
        assert found[0].startswith("Dog") and found[-1] == "Poppy wreath"
        assert ids(engine.retrieve(query="trumept"))[0] == "Trumpet"


def test_written_items_are_found_and_placed_by_meaning(home):
    with Engine.open(home) as engine:
        put(engine, new="Saxophone", Sofa="Bicycle")
        assert ids(engine.retrieve(query="jazz sax instrument", k=1)) == ["new"]
        assert ids(engine.retrieve(query="bike", k=1)) == ["Sofa"]
        assert "Sofa" not in ids(engine.retrieve(query="couch"))
        assert ids(engine.retrieve(seed="new", sources=["ann"]))[0] in KINDS["music"]
        engine.delete_item("new")
        assert "new" not in ids(engine.retrieve(query="jazz sax instrument"))


def test_a_token_matches_by_meaning_only_if_it_may_read_all_that_was_encoded(home, monkeypatch):
    with Engine.open(home) as engine:
        engine.put_items([{"id": "Sofa", "fields": {"supplier": "Zanzibar clockmakers"}}])
    assert run_cli("releases", "reindex", "--home", home).status == 0
    (home / "shortlist.toml").write_text(
        'scenarios.some = { public = true, fields = ["title"] }\n'
        'scenarios.all = { public = true, fields = ["title", "supplier"] }'
    )
    monkeypatch.setenv("SHORTLIST_TOKEN_SECRET", secret := "s" * 32)
    bearer = jwt.encode({"sub": "ana", "exp": 4_000_000_000}, secret)
    with closing(shortlist.create_app(home, budget_ms=60_000)) as app:
        http = TestClient(app, headers={"Authorization": f"Bearer {bearer}"})
        some, every = (
            http.get(f"/v1/retrieve?query=timepiece&scenario={name}").json()["items"]
            for name in ("some", "all")
        )
    assert some == [] and "Sofa" in [item["id"] for item in every]


def test_a_cursor_goes_on_past_the_items_that_one_search_finds_by_meaning(home, monkeypatch):
    with Engine.open(home) as engine:
        put(engine, a="Bicycle", b="Bicycle", c="Bicycle", d="Bicycle")
        monkeypatch.setattr("shortlist.state.text.BY_MEANING", 2)
        first = engine.retrieve(query="bike", k=2, cursor="")
        assert first.cursor
        second = engine.retrieve(query="bike", k=2, cursor=first.cursor)
    assert {*ids(first), *ids(second)} == {"a", "b", "c", "d"}


def test_a_large_write_is_found_by_words_at_once_and_by_meaning_soon(home):
    with Engine.open(home) as engine:
        put(engine, **{f"n{number}": f"Saxophone {number}" for number in range(30)})
        assert len(ids(engine.retrieve(query="saxophone", k=30))) == 30
        put(engine, n0="Bicycle")
        deadline = time.monotonic() + 60
        while ids(engine.retrieve(query="bike", k=1)) != ["n0"]:
            assert time.monotonic() < deadline
        assert engine.get_item("n1").has_vector


def test_later_builds_keep_the_model_and_encode_only_what_changed(home):
    titles = ["Bicycle", *TITLES[1:]]
    train(home, None, steps := [], items=ITEMS.set_column(1, "title", [titles]))
    assert [step for step in steps if "text model" in step or "Enc" in step] == ["Encoding 1 texts"]
    with Engine.open(home) as engine:
        # With this many, the texts' index has several cells, and so an order of its own.
        put(engine, new="Saxophone", **{f"n{number}": f"Towel {number}" for number in range(200)})
        assert run_cli("releases", "reindex", "--home", home).status == 0
        engine.refresh()
        put(engine, newer="Tricycle")
        assert {*ids(engine.retrieve(query="bike", k=2))} == {"Dog leash", "newer"}
        for item in ("Dog leash", "newer"):
            assert ids(engine.retrieve(query="bike", filter={"id": item})) == [item]
        assert ids(engine.retrieve(query="jazz sax instrument", k=1)) == ["new"]
        assert engine.get_item("new").has_vector


def test_an_import_takes_a_folder_and_none_drops_the_model(tmp_path):
    folder = snapshot_download(MODEL, allow_patterns=["tokenizer.json", "onnx/*quantized.onnx"])
    vectors, home = np.eye(len(TITLES)), tmp_path / "home"
    for text_model, expected in ((folder, ["Sofa"]), ("none", [])):
        shortlist.import_vectors(ITEMS, vectors, home=home, text_model=text_model)
        with Engine.open(home) as engine:
            assert ids(engine.retrieve(query="couch", k=1)) == expected
            stored = b"".join(map(Path.read_bytes, engine.view.release.folder.rglob("*.json")))
            assert folder.encode() not in stored


def test_a_model_that_cannot_be_had_is_refused_before_training(home, tmp_path):
    (tmp_path / "empty").mkdir()
    (broken := tmp_path / "broken").mkdir()
    for name in ("model.onnx", "tokenizer.json"):
        (broken / name).write_text("{}")
    causes = {
        tmp_path / "missing": "is no folder, and cannot be downloaded",
        tmp_path / "empty": "has no model.onnx",
        broken: "is no usable sentence encoder",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"--text-model {name} {cause}"):
            train(home, str(name), steps := [])
        assert "Training" not in steps
    with pytest.raises(InputError, match="Train once without --incremental"):
        train(home, "none", incremental=True)
    with pytest.raises(InputError, match="has no text to read"):
        train(tmp_path / "bare", MODEL, items=ITEMS.drop_columns("title"))

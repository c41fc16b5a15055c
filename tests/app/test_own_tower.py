"""Imported towers of many builds are served as brute force in the same model ranks."""

import numpy as np
import onnx
import pytest

from shortlist.engine import Engine
from shortlist_index.errors import InputError
from tests.shops import import_release
from tests.towers import answer_together, assert_serves, node, save_tower, summing_tower

WIDTH = 8
IDS = ["007", "7", "a/b", "NA", "1E2", *(f"sku-{number}" for number in range(595))]


def random(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


VECTORS = random(0, len(IDS), WIDTH)
VECTOR_OF = dict(zip(IDS, VECTORS, strict=True))


def scores(query, vectors=VECTORS, ids=IDS):
    return dict(zip(ids, (vectors @ query).tolist(), strict=True))


def serve(tmp_path, *options, events=(), ids=IDS):
    home = import_release(tmp_path / "home", ids, VECTORS, events, "--recall", 0.999, *options)
    return Engine.open(home)


class FeatureModel:
    """String ids with their own look-up tables, two user features and two of the context."""

    def __init__(self):
        self.words = {
            "clicks": ["<pad>", *reversed(IDS)],
            "seed_id": IDS,
            "user_id": ["ana", "bo"],
            "user.country": ["fr", "NA", "other"],
            "context.device": ["web", "phone"],
        }
        self.tables = {
            name: random(seed, 1 + len(words), WIDTH)
            for seed, (name, words) in enumerate(self.words.items(), 1)
        }
        self.positions, self.age, self.hour = random(7, 4, 1), *random(8, 2, WIDTH) / 20

    def look_up(self, name, word):
        words = self.words[name]
        return self.tables[name][1 + words.index(word) if word in words else 0]

    def __call__(self, clicks=(), seed="", user="", country="other", age=30, device="web", hour=0):
        padded = (["<pad>"] * 4 + list(clicks))[-4:]
        total = (self.positions * [self.look_up("clicks", item) for item in padded]).sum(axis=0)
        for name, word in zip(list(self.words)[1:], (seed, user, country, device), strict=True):
            total += self.look_up(name, word)
        return total + age * self.age + hour * self.hour

    def save(self, path):
        nodes = []
        for name, words in self.words.items():
            rows = {"keys_strings": words, "values_int64s": range(1, 1 + len(words))}
            nodes += [
                node(
                    "LabelEncoder",
                    name,
                    f"{name}:row",
                    domain="ai.onnx.ml",
                    default_int64=0,
                    **rows,
                ),
                node("Gather", f"{name}:table {name}:row", f"{name}:vector"),
            ]
        others = " ".join(f"{name}:vector" for name in list(self.words)[1:])
        nodes += [
            node("Mul", "clicks:vector positions", "weighed"),
            node("ReduceSum", "weighed one", "history", keepdims=0),
            node("Mul", "user.age by_age", "age"),
            node("Cast", "context.hour", "hours", to=onnx.TensorProto.FLOAT),
            node("Mul", "hours by_hour", "hour"),
            node("Sum", f"history age hour {others}", "query"),
        ]
        inputs = dict.fromkeys(self.words, (object,)) | {"clicks": (object, 4)}
        inputs |= {"user.age": (np.float32, 1), "context.hour": (np.int32, 1)}
        weights = {f"{name}:table": table for name, table in self.tables.items()}
        weights |= {"positions": self.positions, "by_age": self.age, "by_hour": self.hour}
        return save_tower(path, inputs, nodes, one=[1], **weights)


def serve_features(tmp_path, model, *options):
    users = tmp_path / "users.csv"
    users.write_text("user_id,country,age\nbo,NA,\nana,fr,41.5\ncy,,19\n")
    events = [("ana", item) for item in IDS[:6]] + [("bo", "007"), ("dee", "7")]
    options += ("--tower", model.save(tmp_path / "tower.onnx"), "--users", users)
    options += ("--feed", "clicks=history_ids", "--default", "clicks=<pad>")
    for default in ("user.country=other", "user.age=30", "context.device=web"):
        options += ("--default", default)
    return serve(tmp_path, *options, events=events)


@pytest.mark.parametrize("index", ["exact", "ivf-sq"])
def test_tower_over_string_ids_and_features(tmp_path, index):
    model = FeatureModel()
    ana = {"user": "ana", "country": "fr", "age": 41.5}
    phone = {"device": "phone", "hour": 23}
    cases = [
        ({"user": "ana"}, model(IDS[:6], **ana)),
        ({"user": "ana", "history": ["NA", "gone"]}, model([*IDS[:6], "NA"], **ana)),
        ({"user": "bo", "context": phone}, model(["007"], user="bo", country="NA", **phone)),
        ({"user": "cy"}, model(age=19)),
        ({"user": "dee"}, model(["7"])),
        ({"user": "stranger"}, model()),
        ({"seed": ["7", "a/b"]}, model(seed="a/b")),
        ({"context": {"hour": "5", "unused": 1}}, model(hour=5)),
    ]
    engine = serve_features(tmp_path, model, "--index", index)
    assert_serves(engine, [(request, scores(query)) for request, query in cases])
    for hour in ("noon", 1.5, 2**31):
        with pytest.raises(InputError, match=r"`context.hour` is .* takes int32"):
            engine.retrieve(context={"hour": hour})


@pytest.mark.parametrize("index", ["exact", "ivf-sq"])
@pytest.mark.parametrize("metric", ["dot", "cosine"])
def test_tower_reads_the_vectors_as_they_were_given(tmp_path, metric, index):
    inputs = {
        "history_vectors": (np.float32, "length", WIDTH),
        "history_mask": (np.float32, "length", 1),
        "seed_vector": (np.float32, WIDTH),
    }
    nodes = [
        node("Add", "history_vectors history_mask", "marked"),
        node("ReduceSum", "marked one", "history", keepdims=0),
        node("Sub", "history seed_vector", "query"),
    ]
    tower = save_tower(tmp_path / "tower.onnx", inputs, nodes, one=[1])
    options = "--tower", tower, "--metric", metric, "--index", index, "--history-length", 3
    cases = [
        ({"history": IDS[:5]}, VECTORS[2:5].sum(axis=0) + 3),
        ({"history": ["7"], "seed": ["NA"]}, VECTOR_OF["7"] + 1 - VECTOR_OF["NA"]),
    ]

    def scaled(item):
        return item / np.linalg.norm(item, axis=-1, keepdims=True) if metric == "cosine" else item

    truths = [(request, scores(scaled(query), scaled(VECTORS))) for request, query in cases]
    assert_serves(serve(tmp_path, *options), truths)


def test_with_no_tower_recent_items_weigh_more(tmp_path):
    def mean(history):
        weights = 0.5 ** (np.arange(len(history))[::-1] / 10)
        return np.average([VECTOR_OF[item] for item in history], axis=0, weights=weights)

    cases = [({"history": IDS[:n]}, scores(mean(IDS[:n][-50:]))) for n in (1, 7, 80)]
    assert_serves(serve(tmp_path), cases)


def test_batch_fixed_at_one_still_serves_batches(tmp_path):
    table = random(1, len(IDS) + 1, WIDTH)
    tower = summing_tower(tmp_path / "tower.onnx", table, batch=1)
    engine = serve(tmp_path, "--tower", tower, "--padding-row", len(IDS))
    cases = [({"history": [IDS[row]]}, scores(table[row] + 2 * table[-1])) for row in range(4)]
    assert_serves(engine, cases)


def test_release_keeps_its_own_readable_copy_of_external_weights(tmp_path):
    table = random(1, len(IDS) + 1, WIDTH)
    tower = summing_tower(tmp_path / "tower.onnx", table)
    onnx.save(onnx.load(tower), tower, save_as_external_data=True, location="weights.bin")
    serve(tmp_path, "--tower", tower, "--row-offset", 1)
    (tmp_path / "weights.bin").unlink()
    engine = Engine.open(tmp_path / "home")
    assert_serves(engine, [({"history": IDS[:3]}, scores(table[1:4].sum(axis=0)))])
    assert len({path.stat().st_mode for path in engine.view.release.folder.iterdir()}) == 1


def test_user_and_seed_rows_follow_the_files(tmp_path):
    people, items = random(1, 4, WIDTH), random(2, len(IDS) + 2, WIDTH)
    nodes = [
        node("Gather", "people user_row", "person"),
        node("Gather", "items seed_row", "item"),
        node("Add", "person item", "query"),
    ]
    inputs = {"user_row": (np.int64,), "seed_row": (np.int32,)}
    tower = save_tower(tmp_path / "tower.onnx", inputs, nodes, people=people, items=items)
    (tmp_path / "users.csv").write_text("id\nzoe\nana\n")
    options = ["--tower", tower, "--users", tmp_path / "users.csv", "--index", "ivf-sq"]
    options += ["--row-offset", 2, "--padding-row", 1]
    options += ["--user-row-offset", 1, "--unknown-user-row", 3]
    cases = [
        ({"user": "zoe"}, scores(people[1] + items[1])),
        ({"user": "ana", "seed": ["7"]}, scores(people[2] + items[3])),
        ({"user": "bo"}, scores(people[3] + items[1])),
        ({"seed": ["007"]}, scores(people[3] + items[2])),
    ]
    assert_serves(serve(tmp_path, *options, events=[("bo", "7"), ("ana", "NA")]), cases)


def test_integer_ids_are_fed_as_numbers_and_007_is_not_7(tmp_path):
    ids = [str(2 * number) for number in range(len(IDS), 0, -1)]
    people, items = random(1, 8, WIDTH), random(2, 2 * len(IDS) + 1, WIDTH)
    nodes = [
        node("Gather", "people user_id", "person"),
        node("Gather", "items seed_id", "item"),
        node("Add", "person item", "query"),
    ]
    inputs = {"user_id": (np.int64,), "seed_id": (np.int32,)}
    tower = save_tower(tmp_path / "tower.onnx", inputs, nodes, people=people, items=items)
    cases = [
        ({"user": user, "seed": ["40"]}, scores(people[row] + items[40], ids=ids))
        for user, row in [("7", 7), (7, 7), ("007", 0), ("guest", 0), ("9" * 30, 0)]
    ]
    assert_serves(serve(tmp_path, "--tower", tower, ids=ids), cases)


@pytest.mark.parametrize("slot", [1, 99], ids=["NaN", "error"])
def test_request_that_breaks_the_tower_is_degraded_alone(tmp_path, slot):
    table = random(1, 3, WIDTH)
    table[1] = np.nan
    nodes = [node("Gather", "table context.slot", "query")]
    tower = save_tower(tmp_path / "tower.onnx", {"context.slot": (np.int64,)}, nodes, table=table)
    requests = [{"context": {"slot": value}, "sources": ["ann"]} for value in (0, slot, 2)]
    answers = answer_together(serve(tmp_path, "--tower", tower), requests)
    assert [answer["flags"] for answer in answers] == [[], ["degraded"], []]
    assert [len(answer["items"]) for answer in answers] == [10, 10, 10]
    for row in (0, 2):
        assert answers[row]["items"][0]["id"] == IDS[(VECTORS @ table[row]).argmax()]


def test_a_tower_may_be_told_the_length_of_its_history(tmp_path):
    """As RecBole's sequential models are, which read their state at the last real entry."""
    inputs = {"item_seq": (np.int64, 3), "item_seq_len": (np.int64,)}
    nodes = [
        node("Sub", "item_seq_len one", "last"),
        node("Unsqueeze", "last one", "place"),
        node("GatherElements", "item_seq place", "row", axis=1),
        node("Gather", "table row", "found"),
        node("Squeeze", "found one", "query"),
    ]
    table = random(1, 1 + len(IDS), WIDTH)
    tower = save_tower(tmp_path / "tower.onnx", inputs, nodes, table=table, one=[1])
    feeds = "--feed", "item_seq=history_rows", "--feed", "item_seq_len=history_length"
    truths = [({"history": IDS[:length]}, scores(table[length])) for length in (1, 2, 3, 5)]
    assert_serves(serve(tmp_path, "--tower", tower, *feeds, "--row-offset", 1), truths)

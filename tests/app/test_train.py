import json
import shutil
import subprocess
import sys
from contextvars import Context, copy_context
from pathlib import Path

import numpy as np
import pytest

from shortlist.engine import Engine
from shortlist_index.store.manifest import read_manifest
from tests.shops import fan, ids, import_release, post

MEAN_TOWER = """
from torch import nn

class MeanTower(nn.Module):
    def __init__(self, dim, length):
        super().__init__()
        self.head = nn.Linear(dim, dim)

    def forward(self, history, mask, context):
        return self.head(history.mean(dim=1))
"""


def test_a_log_becomes_a_release_that_knows_its_users(cli, tmp_path):
    assert cli("demo", "--write-data", tmp_path).status == 0
    files = tmp_path / "events.csv", "--items", tmp_path / "items.csv"
    result = cli("train", *files, "--home", tmp_path, "--epochs", 2, "--name", "v1", "--json")
    assert (result.status, json.loads(result.out)["release"]) == (0, "v1")

    engine = Engine.open(tmp_path)
    for user, taste in [("u1", "running"), ("u2", "baking")]:
        answer = engine.retrieve(user=user, k=5, sources=["ann"], fields=["tags"])
        assert {item.fields["tags"][0] for item in answer.items} == {taste}

    before = ids(engine.retrieve(user="u1"))
    assert cli("train", *files, "--home", tmp_path, "--where", "item_id = 'none'").status == 2
    assert ids(Engine.open(tmp_path).retrieve(user="u1")) == before


def test_attributes_and_context_steer_the_tower_and_outlast_an_increment(cli, tmp_path):
    """An item's name is its user's country and age group, and the device that it was seen on."""
    people = [(f"u{n}", ["de", "fr"][n % 2], 20 + n % 50 + n / 1000) for n in range(600)]
    devices = np.random.default_rng(0).choice(["app", "web"], 600)
    rows = [
        f"{user},{country}-{'old' if age > 45 else 'young'}-{device},{device}"
        for (user, country, age), device in zip(people, devices, strict=True)
    ]
    users = [
        "id,country,age",
        *(",".join(map(str, person)) for person in people),
        "new,fr,66",
        "vague,,",
    ]
    (tmp_path / "users.csv").write_text("\n".join(users))

    def train(rows, *more):
        (tmp_path / "log.csv").write_text("\n".join(["user_id,item_id,device", *rows]))
        files = tmp_path / "log.csv", "--users", tmp_path / "users.csv", "--home", tmp_path
        result = cli("train", *files, "--context-cols", "device", *more)
        assert result.status == 0, result.err
        engine = Engine.open(tmp_path)
        for device in ("app", "web"):
            answer = engine.retrieve(user="new", context={"device": device}, sources=["ann"], k=1)
            assert ids(answer) == [f"fr-old-{device}"]
        assert engine.retrieve(user="vague", context={"device": "tv"}, k=1).flags == []
        return engine

    train(rows, "--dim", 16, "--layers", "32,16", "--epochs", 40)
    assert "novel" in ids(train([*rows, "u1,novel,app"], "--incremental").retrieve(k=9))


def test_the_same_seed_gives_the_same_release(cli, tmp_path):
    items = np.random.default_rng(0).integers(50, size=(300, 5))
    rows = [
        f"u{user},i{item},{step}" for user, own in enumerate(items) for step, item in enumerate(own)
    ]
    (tmp_path / "log.csv").write_text("\n".join(["user_id,item_id,timestamp", *rows]))
    checksums = []
    # The second starts a trainer of its own, where the first shares that of the other tests.
    for name, context in [("a", copy_context()), ("b", Context())]:
        context.run(
            cli, "train", tmp_path / "log.csv", "--home", tmp_path, "--name", name, "--dim", 8
        )
        checksums.append(read_manifest(tmp_path / "releases" / name).checksums)
    assert checksums[0] == checksums[1]


def test_a_blend_fitted_without_times_keeps_its_features_when_live_events_bring_times(
    cli, tmp_path
):
    items = np.random.default_rng(0).integers(50, size=(300, 5))
    rows = [f"u{user},i{item}" for user, own in enumerate(items) for item in own]
    (tmp_path / "log.csv").write_text("\n".join(["user_id,item_id", *rows]))

    def priors(*command):
        assert cli(*command, "--home", tmp_path).status == 0
        with Engine.open(tmp_path) as engine:
            post(engine, ("u0", "i0"))
            return np.load(engine.view.release.folder / "priors.npy")

    first = priors("train", tmp_path / "log.csv", "--dim", 8, "--epochs", 1)
    for command in (["releases", "reindex"], ["train", "--incremental"]):
        np.testing.assert_allclose(priors(*command), first, atol=0.05)
    refused = cli("train", "--incremental", "--tower", "attention", "--home", tmp_path)
    assert (refused.status, "Drop --tower" in refused.err) == (2, True)


def test_an_imported_release_cannot_be_trained_further(cli, tmp_path):
    home = import_release(tmp_path / "home", "abc", fan(3), [])
    (tmp_path / "log.csv").write_text("user_id,item_id\nu,a\n")
    result = cli("train", tmp_path / "log.csv", "--home", home, "--incremental")
    assert result.status == 2
    assert "has no checkpoint" in result.err


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (None, [], "events.csv"),
        ("", [], "empty"),
        ("user_id,item_id\n", [], "events.csv"),
        ("user_id,item_id\nu,a\n", ["--time-col", "when"], "when"),
        ("user_id,item_id\nu,a\n", ["--name", "../up"], "--name"),
        ("user_id,item_id\nu,a\n", ["--layers", "64,x"], "--layers"),
        ("user_id,item_id\nu,a\n", ["--context-cols", "device"], "device"),
    ],
)
def test_bad_input_exits_2_and_names_the_cause(cli, tmp_path, content, options, cause):
    if content is not None:
        (tmp_path / "events.csv").write_text(content)
    result = cli("train", tmp_path / "events.csv", "--home", tmp_path / "home", *options)
    assert result.status == 2
    assert cause in result.err.rpartition("Error:")[2]


def test_help_loads_no_heavy_library():
    script = "import sys, shortlist.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"numpy", "numba", "faiss", "onnxruntime", "torch", "fastapi"} & set(loaded)


def test_a_retrain_keeps_an_own_tower_or_stops(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    home = tmp_path / "home"
    Path("mean.py").write_text(MEAN_TOWER)
    Path("log.csv").write_text("user,item\nu,a\nu,b\nv,a\nv,c\n")

    def run(*command):
        return cli(*command, "--home", home)

    def live():
        return Engine.open(home).view.release

    small = "--dim", 4, "--epochs", 1
    assert run("train", "log.csv", *small, "--tower", "mean.py:MeanTower").status == 0
    assert "mean.py" not in (live().folder / "about.json").read_text()
    post(Engine.open(home), ("w", "a"), ("w", "b"))
    assert run("releases", "reindex").status == 0

    monkeypatch.setattr("os.nice", lambda _: 0)
    automatic = "releases", "upkeep", "--retrain"
    for command in (automatic, ("train", "--incremental"), ("train", "log.csv")):
        result = run(*command)
        assert result.status == 2 and "your tower MeanTower, but none is named" in result.err

    shutil.move("mean.py", home)
    (home / "shortlist.toml").write_text('tower = "mean.py:MeanTower"')
    assert run(*automatic).status == 0
    assert live().id.endswith("-auto") and live().metadata.tower_class == "MeanTower"
    assert run("train", *small, "--tower", "builtin").status == 0
    assert live().metadata.tower_class is None

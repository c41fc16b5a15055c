import json
import subprocess
import sys

import pytest

from shortlist.engine import Engine
from tests.shops import ids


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


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (None, [], "events.csv"),
        ("", [], "empty"),
        ("user_id,item_id\n", [], "events.csv"),
        ("user_id,item_id\nu,a\n", ["--time-col", "when"], "when"),
        ("user_id,item_id\nu,a\n", ["--name", "../up"], "--name"),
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

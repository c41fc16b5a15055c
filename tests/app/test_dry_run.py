"""What `train` says about the files before it trains."""

import json
import subprocess
import sys

import numpy as np
import pytest

from shortlist.engine import Engine


@pytest.fixture
def dry_run(cli, tmp_path):
    def dry_run(log, *options, config=""):
        (tmp_path / "log.csv").write_text(log)
        (tmp_path / "shortlist.toml").write_text(config)
        arguments = tmp_path / "log.csv", "--home", tmp_path, "--dry-run", "--json", *options
        result = cli("train", *arguments)
        assert result.status == 0, result.err
        return json.loads(result.out)["read"], " ".join(result.err.split())

    return dry_run


def test_types_come_with_weights_and_repeats_are_of_purchases(dry_run):
    rows = ["x,view", "x,view", "x,buy", "x,cancel", "x,buy", "y,buy", "z,buy", "z,zoom"]
    log = "user,item,type\n" + "".join(f"a,{row}\n" for row in rows)
    report, said = dry_run(log, config="events = { zoom = 2 }")
    assert report["meanings"] == {"buy": 5, "view": 1, "cancel": "undo", "zoom": 2}
    assert "buy (4; weight 5), view (2; weight 1), cancel (1; undo), zoom (1; weight 2)" in said
    assert "25% of purchases return to an item" in said


@pytest.mark.parametrize(
    ("column", "cells", "advice", "options", "config"),
    [
        ("type", ("buy", "buy"), '"intent": "again"', [], 'scenarios.repeat.intent = "again"'),
        ("type", ("buy", "buy"), '"intent": "again"', [], "defaults = { exclude_seen = false }"),
        ("type", ("buy", "marked_as_spam"), '"undo"', [], "events = { marked_as_spam = 0 }"),
        ("type", ("click", "ad_impression"), '"shown"', [], "events = { ad_impression = 0 }"),
    ],
)
def test_advice_is_given_until_it_is_taken(dry_run, column, cells, advice, options, config):
    log = f"user,item,{column}\n" + "".join(f"a,x,{cell}\n" for cell in cells)
    report, said = dry_run(log)
    assert advice in said
    assert advice in " ".join(report["advice"])
    assert advice not in dry_run(log, *options, config=config)[1]


def test_a_sound_log_gets_no_advice(dry_run):
    log = "user,item,date,type,quantity\n" + "".join(
        f"a,x,2024-01-25,{name},1\n" for name in ("view", "view", "unlock", "buy", "refund")
    )
    assert dry_run(log)[0]["advice"] == []


def test_a_log_without_users_is_refused(cli, tmp_path):
    (tmp_path / "log.csv").write_text("timestamp,item_id,click,user_feature_0\n1,x,0,a\n")
    result = cli("train", tmp_path / "log.csv", "--dry-run")
    assert result.status == 2
    assert "no user column" in result.err


def test_a_dry_run_writes_nothing_and_loads_no_model_library(tmp_path):
    (tmp_path / "log.csv").write_text("user,item\na,x\n")
    command = [sys.executable, "-X", "importtime", "-m", "shortlist", "train", "log.csv"]
    result = subprocess.run(
        [*command, "--dry-run"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "duckdb" in imported
    assert not imported & {"faiss", "torch", "onnxruntime", "numba"}
    assert [path.name for path in tmp_path.iterdir()] == ["log.csv"]


def test_a_field_keeps_its_name_when_an_export_respells_its_header(cli, tmp_path):
    np.save(tmp_path / "vectors.npy", np.eye(2, dtype=np.float32))
    files = "--items", tmp_path / "items.csv", "--vectors", tmp_path / "vectors.npy"
    for name, items in [("v1", "id,in_stock\nx,no\ny,yes"), ("v2", "ID,In Stock\nx,yes\ny,no")]:
        (tmp_path / "items.csv").write_text(items)
        assert cli("import", *files, "--home", tmp_path, "--name", name).status == 0
    answer = Engine.open(tmp_path).retrieve(filter={"in_stock": True})
    assert [item.id for item in answer.items] == ["x"]

import csv
import json
from datetime import UTC, datetime

import numpy as np
import pyarrow.parquet as pq
import pytest

from shortlist.engine import Engine, export
from tests.shops import fan, ids, import_release

USERS = [f"{number:03}" for number in range(70)]
FORMULAS = ["=1+1", "+1", "-1+1", "@SUM(A1)", "'quoted"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    rng = np.random.default_rng(0)
    added = datetime(2024, 1, 1, tzinfo=UTC)
    items = [
        {"id": f"i{n}", "title": f"[red]é, \x1b{n}", "rank": n, "tags": ["a", "b"], "added": added}
        for n in range(40)
    ]
    events = [(user, f"i{n}") for user in USERS for n in rng.integers(40, size=4)]
    folder = tmp_path_factory.mktemp("shop")
    (folder / "users.csv").write_text("id\nnewcomer\n")
    vectors = rng.normal(size=(40, 4))
    return import_release(folder / "home", items, vectors, events, "--users", folder / "users.csv")


def read(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_one_user_gets_the_engines_answer(cli, home):
    expected = ids(Engine.open(home).retrieve(user="007", k=5))
    command = "recommend", "--home", home, "--user", "007", "-k", 5
    assert [item["id"] for item in json.loads(cli(*command, "--json").out)["items"]] == expected
    table = cli(*command, "--fields", "title").out
    assert [line.split()[0] for line in table.splitlines()[1:]] == expected
    assert "[red]é" in table
    assert "\x1b" not in table


@pytest.mark.parametrize("name", ["all.parquet", "all.csv"])
def test_everyone_gets_the_engines_answer(cli, home, tmp_path, monkeypatch, name):
    monkeypatch.setattr(export, "_ROWS_AT_ONCE", 200)
    wanted = {"rank": {"$lt": 30}}
    options = "-k", 5, "--filter", json.dumps(wanted), "--fields", "title,rank,tags,added", "--json"
    result = cli("recommend", "--home", home, "--all", "--output", tmp_path / name, *options)
    assert json.loads(result.out)["rows"] == 5 * 71
    engine, expected = Engine.open(home), {}
    for user in [*USERS, "newcomer"]:
        answer = engine.retrieve(user=user, k=5, filter=wanted, fields=["title"])
        for rank, item in enumerate(answer.items, 1):
            score, flags = pytest.approx(item.score, abs=1e-4), "|".join(answer.flags)
            expected[user, rank] = (
                item.id,
                score,
                "|".join(item.sources),
                flags,
                item.fields["title"],
            )
    assert expected["newcomer", 1][3] == "cold_start"
    assert expected == {
        (row["user"], int(row["rank"])): (
            (row["item"], float(row["score"]), row["sources"], row["flags"], row["title"])
        )
        for row in read(tmp_path / name)
    }
    if name == "all.parquet":
        assert pq.ParquetFile(tmp_path / name).num_row_groups == 2


def test_spreadsheet_runs_no_text_and_parquet_changes_none(cli, tmp_path):
    items = [{"id": text, "=note": text, "tags": [text, "b"]} for text in FORMULAS]
    home = import_release(tmp_path / "home", [*items, {"id": "x"}], fan(6), [("=u", "x")])
    for name, mark in [("all.csv", "'"), ("all.parquet", "")]:
        options = "--all", "--output", tmp_path / name, "--fields", "=note,tags"
        assert cli("recommend", "--home", home, *options).status == 0
        rows = read(tmp_path / name)
        assert {(row["user"], row["item"], row[f"{mark}=note"]) for row in rows} == {
            (f"{mark}=u", mark + text, mark + text) for text in FORMULAS
        }
    assert {row["tags"] for row in read(tmp_path / "all.csv")} == {
        f"'{formula}|b" for formula in FORMULAS
    }


@pytest.mark.parametrize("name", ["all.parquet", "all.csv"])
def test_filter_that_matches_nothing_gives_an_empty_file(cli, home, tmp_path, name):
    options = "--output", tmp_path / name, "--filter", '{"rank": -1}', "--fields", "tags"
    assert cli("recommend", "--home", home, "--all", *options).status == 0
    assert read(tmp_path / name) == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "either --user"),
        ("--all", "either --user"),
        ("--user a --output old.csv", "either --user"),
        ("--all --output all.xlsx", ".parquet or .csv"),
        ("--all --output nowhere/all.csv", "no folder nowhere"),
        ("--all --output old.csv --fields colour", "Unknown field 'colour'"),
        ("--all --output old.csv --filter rank<3", "--filter takes a JSON object"),
    ],
)
def test_bad_options_leave_the_old_file(cli, home, tmp_path, monkeypatch, options, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.csv").write_text("old")
    result = cli("recommend", "--home", home, *options.split())
    assert result.status == 2
    assert cause in result.err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]

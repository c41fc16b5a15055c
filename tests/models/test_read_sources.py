"""Databases and object stores, in place of files."""

import gzip
import sqlite3
import zipfile
from contextlib import closing

import fsspec
import numpy as np
import psycopg
import pytest

from shortlist.release import Release
from shortlist_index.errors import InputError
from shortlist_index.store.location import open_store
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import read_dataset
from tests.models.logs import pairs
from tests.services import PASSWORD
from tests.shops import fan

SHOP = """
    CREATE TYPE kind AS ENUM ('view', 'purchase');
    CREATE TABLE items AS SELECT n AS item_id, 'A "' || n || E'",\\nred' AS title,
        (n / 4.0)::numeric(8, 2) AS price, (n / 2.0)::money AS cost, n % 2 = 0 AS in_stock,
        DATE '2024-01-01' + n AS added, ARRAY['a b', 'c"' || n, 'd'] AS tags,
        nullif(n, 3)::real / 10 AS weight, md5(n::text)::uuid AS key
        FROM generate_series(1, 9) n;
    CREATE TABLE users AS SELECT md5(n::text)::uuid AS user_id, 20 + n AS age
        FROM generate_series(0, 4) n;
    CREATE TABLE events AS SELECT md5((n % 7)::text)::uuid AS user_id, 1 + n * n % 9 AS item_id,
        TIMESTAMPTZ '2024-01-25 10:00+08' + n / 3 * INTERVAL '1.25 seconds' AS created_at,
        (ARRAY['view', 'purchase'])[1 + n % 2]::kind AS event_type, nullif(n % 6, 0) AS rating
        FROM generate_series(1, 200) n"""


@pytest.fixture(scope="module")
def url(postgres):
    with psycopg.connect(url := postgres.new_url()) as connection:
        connection.execute(SHOP)
    return url


@pytest.fixture
def build(cli, tmp_path):
    def build(home, *options):
        np.save(tmp_path / "vectors.npy", fan(9))
        return cli(
            "import", "--vectors", tmp_path / "vectors.npy", "--home", tmp_path / home, *options
        )

    return build


def live(home):
    return Release.open(open_store(home).live_folder())


def test_a_table_and_its_csv_export_give_the_same_release(url, build, tmp_path):
    files, queries = [], []
    with psycopg.connect(url) as connection:
        for table, option in [("events", "sql"), ("items", "items-sql"), ("users", "users-sql")]:
            with connection.cursor().copy(f"COPY {table} TO STDOUT (FORMAT csv, HEADER)") as copy:
                (tmp_path / f"{table}.csv").write_bytes(b"".join(copy))
            files += [f"--{table}", tmp_path / f"{table}.csv"]
            queries += [f"--{option}", f"SELECT * FROM {table};"]
    assert build("csv", *files).status == 0
    result = build("sql", "--events", url, "--items", url, *queries, "--json")
    assert result.status == 0, result.err

    exported, queried = (live(tmp_path / home) for home in ("csv", "sql"))
    assert queried.items.table().to_pylist() == exported.items.table().to_pylist()
    assert queried.users.table().to_pylist() == exported.users.table().to_pylist()
    for one, other in zip(
        (*queried.histories, queried.ratings), (*exported.histories, exported.ratings), strict=True
    ):
        np.testing.assert_array_equal(one, other)
    first = queried.dataset().items.to_pylist()[0]
    assert (first["cost"], first["tags"]) == (0.5, ["a b", 'c"1', "d"])
    assert len(queried.histories.item) == 200

    stored = [path.read_bytes() for path in (tmp_path / "sql").rglob("*") if path.is_file()]
    assert PASSWORD not in result.out + result.err
    assert not any(PASSWORD.encode() in content for content in stored)


@pytest.mark.parametrize(
    ("failure", "message"),
    [("1 / (n - n)", "division by zero"), ("pg_terminate_backend(pg_backend_pid())::int", "")],
)
def test_a_query_that_fails_midway_leaves_the_live_release(url, build, tmp_path, failure, message):
    source = "--events", url, "--items", url, "--items-sql", "TABLE items", "--sql"
    assert build("home", *source, "TABLE events", "--name", "good").status == 0
    sql = f"""SELECT repeat('u', 200) || n % 50 AS user_id,
        CASE WHEN n < 120000 THEN 1 + n % 9 ELSE {failure} END AS item_id
        FROM generate_series(1, 130000) n"""
    result = build("home", *source, sql)
    assert result.status == 2
    assert "Cannot read postgresql://127.0.0.1" in result.err
    assert message in " ".join(result.err.split())
    assert PASSWORD not in result.out + result.err
    assert open_store(tmp_path / "home").ids() == ["good"]


@pytest.mark.parametrize("start", ["wrong-", "a%zz", "a@", "a/", "a?b=", "a%40"])
def test_no_error_quotes_the_password(url, start):
    for sql in ("TABLE events", None):
        with pytest.raises(InputError) as caught:
            read_dataset(
                [url.replace(PASSWORD, start + PASSWORD)], None, None, ReadOptions(sql=sql)
            )
        assert PASSWORD not in str(caught.value)
        assert f":{start}" not in str(caught.value)


@pytest.mark.parametrize(
    "place",
    [
        f"jdbc:postgresql://reader:{PASSWORD}@127.0.0.1/shop",
        f"jdbc:postgresql://127.0.0.1/shop?password={PASSWORD}",
        f"postgresql:/reader:{PASSWORD}@127.0.0.1/shop",
        f"host=127.0.0.1 password={PASSWORD}",
    ],
)
def test_a_mistyped_url_is_quoted_without_its_password(place):
    for log, items, sql in [([place], None, None), ([], place, None), ([], place, "TABLE items")]:
        with pytest.raises(InputError, match=r"\*\*\*") as caught:
            read_dataset(log, items, None, ReadOptions(items_sql=sql))
        assert PASSWORD not in str(caught.value)


def test_sqlite_columns_may_change_type_late(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a shop.db")) as db, db:
        db.execute("CREATE TABLE log (user_id, sku, session_id)")
        rows = [(None, n, "s") for n in range(3000)] + [("u", "007", None)]
        db.executemany("INSERT INTO log VALUES (?, ?, ?)", rows)
    options = ReadOptions(sql="SELECT * FROM log -- all", items_sql="SELECT DISTINCT sku FROM log")
    for slashes in ("//", "///"):
        dataset, report = read_dataset(
            [f"sqlite:{slashes}{tmp_path}/a shop.db"], None, None, options
        )
        assert (report.events, report.items.count) == (3001, 3001)
        assert dataset.items["id"][dataset.events.item[0]].as_py() == "007"


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        ("sqlite:///nowhere.db", {"sql": "SELECT 1"}, "no file at sqlite:///nowhere.db"),
        ("sqlite:///nowhere.db", {}, "pass --sql"),
        ("log.csv", {"sql": "SELECT 1"}, "--sql needs a database URL"),
        ("log.csv", {"items_sql": "SELECT 1"}, "--items-sql needs a database URL"),
        ("nosuchdb://127.0.0.1/shop", {"sql": "SELECT 1"}, "pip install adbc-driver-nosuchdb"),
    ],
)
def test_a_source_that_lacks_a_part_says_which(log, options, message):
    with pytest.raises(InputError, match=message):
        read_dataset([log], None, None, ReadOptions(**options))


def test_files_come_from_an_archive(tmp_path):
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        archive.writestr("2024/log.csv", "user,item\na,x\n")
    place = f"zip://*/log.csv::{tmp_path}/logs.zip"
    assert pairs(read_dataset([place], None, None, ReadOptions())[0]) == [("a", "x")]


@pytest.mark.xdist_group("s3")
def test_files_come_from_an_object_store(s3):
    store = fsspec.filesystem("s3")
    for part in (10, 2):
        store.pipe(f"{s3}/logs/part-{part}.csv.gz", gzip.compress(b"user,item\na,x%d\n" % part))
    store.pipe(f"{s3}/items.json", b'{"id": "x10"}\n{"id": "x2"}')
    dataset, report = read_dataset([f"{s3}/logs/*.gz"], f"{s3}/items.json", None, ReadOptions())
    assert pairs(dataset) == [("a", "x2"), ("a", "x10")]
    assert report.files == [f"{s3}/logs/part-2.csv.gz", f"{s3}/logs/part-10.csv.gz"]
    for missing in (f"{s3}/none.csv", f"{s3}/none/*"):
        with pytest.raises(InputError, match=r"no (such )?file"):
            read_dataset([missing], None, None, ReadOptions())

"""Nothing rests on a sample of a file, or on the order in which threads finish."""

import duckdb
import numpy as np
import pytest

from shortlist_index.errors import InputError
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import read_dataset

ROWS = 300_000
"""Three of DuckDB's row groups. With PADDING, a text file is also read in parallel."""
PADDING = "repeat('x', 100) AS padding"
LINE = np.arange(ROWS)


def write(path, columns, rows=ROWS):
    duckdb.sql(f"COPY (SELECT {columns} FROM range({rows}) _(n) ORDER BY n) TO '{path}'")
    return path


def numbers(table, column="id"):
    return table[column].cast("int64").to_numpy()


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_ties_in_time_and_latest_values_follow_the_file(tmp_path, suffix):
    columns = "(n % 7)::DOUBLE AS user, n % 1000 AS item, n % 3 AS time, n AS line"
    log = write(tmp_path / f"log.{suffix}", f"{columns}, {PADDING}")
    options = ReadOptions(
        where="item NOT IN ('1', '2', '3', '4', '5', '6', '7')",
        weight_col="line",
        item_fields=("line",),
        context_cols=("line",),
    )
    dataset, _ = read_dataset([str(log)], None, None, options)

    kept = LINE[~np.isin(LINE % 1000, range(1, 8))]
    expected = kept[np.lexsort((kept % 3, kept % 7))]
    assert np.array_equal(dataset.events.weight, expected)
    assert np.array_equal(numbers(dataset.events.context, "line"), expected)
    assert np.array_equal(numbers(dataset.users)[dataset.events.user], expected % 7)
    latest = {line % 1000: line for line in kept[np.argsort(kept % 3, kind="stable")].tolist()}
    assert dict(zip(numbers(dataset.items), numbers(dataset.items, "line"), strict=True)) == latest


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_items_and_users_keep_their_lines(tmp_path, suffix):
    """Row i of imported vectors, or of a tower's table of users, is row i of the file."""
    table = write(tmp_path / f"table.{suffix}", f"{ROWS} - n AS id, n % 9 AS size, {PADDING}")
    log = write(tmp_path / "log.csv", "n + 1 AS user, n + 1 AS item", 10)
    dataset, _ = read_dataset([str(log)], table, table, ReadOptions())
    assert np.array_equal(numbers(dataset.items), ROWS - LINE)
    assert np.array_equal(numbers(dataset.users), ROWS - LINE)
    assert np.array_equal(numbers(dataset.items, "size"), LINE % 9)
    assert dataset.events.item.tolist() == dataset.events.user.tolist() == LINE[-10:].tolist()


def read_ending(tmp_path, header, row, last, is_log):
    """Read a file whose last row, on line 30,002, is unlike all the others."""
    path = tmp_path / "file"
    path.write_text("\n".join([header, *(row.format(n) for n in range(30_000)), last]))
    return read_dataset([str(path)] * is_log, None if is_log else path, None, ReadOptions())[0]


@pytest.mark.parametrize(
    ("row", "last", "users"),
    [
        ("7,x", "7.0,x", ["7"]),
        ("7.0,x", "7,x", ["7"]),
        ("7.0,x", "7.1,x", ["7.0", "7.1"]),
        ("7.0,x", "v7.0,x", ["7.0", "v7.0"]),
    ],
)
def test_the_whole_column_decides_whether_ids_are_floats(tmp_path, row, last, users):
    assert read_ending(tmp_path, "user,item", row, last, True).users["id"].to_pylist() == users


def test_a_new_form_of_time_may_come_last(tmp_path):
    row, last = "a,x,2024-01-25 13:30:00", "a,x,25.01.2024 13:30"
    assert {*read_ending(tmp_path, "user,item,time", row, last, True).events.time} == {1706189400e6}


@pytest.mark.parametrize(
    ("header", "row", "last", "message"),
    [
        ("id,price", "{},1.5", "z,ask", "line 30002.*not a number"),
        ("id,price", "{},1.5", "z,1,5", "line 30002.*this row has 3"),
        ("id\tstock\tprice", "{}\t1.200\t2", "z\t3\t1,5", 'column "stock".*--decimal'),
        ("user,item", "{},x", "1.23457E+15,x", "line 30002.*rounded"),
        ("user,item,time", "{},x,25/01/2024", "a,x,01/25/2024", "line 30002.*one way"),
    ],
)
def test_doubt_in_the_last_row_is_noticed(tmp_path, header, row, last, message):
    with pytest.raises(InputError, match=message):
        read_ending(tmp_path, header, row, last, header.startswith("user"))

"""However a file was saved, it reads as the clean one does."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime, timedelta, timezone

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shortlist_index.errors import InputError
from shortlist_models.data.encoding import BLOCK_BYTES
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import read_dataset

EARLY, LATE = datetime(2024, 1, 2, 8, tzinfo=UTC), datetime(2024, 1, 25, 14, 5, tzinfo=UTC)
EAST = timezone(timedelta(hours=8))
EVENTS = [
    {"user_id": 17850, "item_id": "café", "timestamp": LATE, "event_type": "buy"},
    {"user_id": 17850, "item_id": "007", "timestamp": EARLY, "event_type": "view"},
    {"user_id": 12, "item_id": "7", "timestamp": LATE, "event_type": "view"},
]
ITEMS = [
    {"id": "7", "title": 'A "hat",\nred; 5 €', "price": 19.99, "new": True, "tags": ["a", "b"]},
    {"id": "café", "title": "Crème", "price": 1200.5, "new": False, "tags": ["b"]},
    {"id": "007", "title": None, "price": None, "new": None, "tags": None},
]


def delimited(rows, separator=",", quoting=csv.QUOTE_MINIMAL, **spell):
    spell = {"list": "|".join, "NoneType": lambda _: "", **spell}
    out = io.StringIO()
    writer = csv.writer(out, delimiter=separator, lineterminator="\n", quoting=quoting)
    writer.writerow(rows[0])
    writer.writerows([spell.get(type(v).__name__, str)(v) for v in row.values()] for row in rows)
    return out.getvalue()


def parquet(rows):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), out)
    return out.getvalue()


def json_lines(rows):
    return "".join(json.dumps(row, default=str) + "\n" for row in rows)


def with_floats(rows):
    return [{key: float(v) if type(v) is int else v for key, v in row.items()} for row in rows]


FORMS = {
    "tabs": lambda rows: delimited(rows, "\t"),
    "pipes": lambda rows: delimited(rows, "|"),
    "all quoted": lambda rows: delimited(rows, quoting=csv.QUOTE_ALL),
    "european": lambda rows: "sep=;\n" + delimited(
        rows, ";", float=lambda n: str(n).replace(".", ","), datetime="{:%d.%m.%Y %H:%M}".format
    ),
    "american": lambda rows: delimited(
        rows, float="${:,.2f}".format, datetime="{:%m/%d/%y %I:%M %p}".format,
        bool=lambda flag: "Yes" if flag else "No",
    ),
    "epoch": lambda rows: delimited(rows, datetime=lambda time: f"{time.timestamp() * 1e9:.0f}"),
    "zones": lambda rows: delimited(rows, datetime=lambda time: time.astimezone(EAST).isoformat()),
    "crlf": lambda rows: delimited(rows).replace("\n", "\r\n"),
    "json cells": lambda rows: delimited(rows, list=json.dumps),
    "bom": lambda rows: delimited(rows).encode("utf-8-sig"),
    "utf-16": lambda rows: delimited(rows, "\t").replace("\n", "\r\n").encode("utf-16"),
    "windows-1252": lambda rows: delimited(rows).encode("cp1252"),
    "mixed line ends": lambda rows: delimited(rows).replace("\n", "\r\n", 2),
    "old mac": lambda rows: delimited(rows).replace("\n", "\r"),
    "title": lambda rows: 'Export\n\n"Made on\nMonday"\nUser:,ana\n' + delimited(rows),
    "padded title": lambda rows: "Items, all;;;;\n;;;;\n" + delimited(rows, ";"),
    "empty rows": lambda rows: "\n" + delimited(rows).replace("\n", "\n\n,,\n  \n", 1) + ",,,,\n",
    "repeated header": lambda rows: delimited(rows[:1]) + delimited(rows[1:]),
    "spaces": lambda rows: delimited(rows, "\t", int=" {} ".format).replace("\t", "\t "),
    "header case": lambda rows: delimited(rows).replace("user_id,item_id", " User ID ,ITEM-ID"),
    "pandas": lambda rows: delimited([{"": str(n), **r} for n, r in enumerate(with_floats(rows))]),
    "gzip": lambda rows: gzip.compress(delimited(rows).encode("utf-16")),
    "json lines": json_lines,
    "json floats": lambda rows: gzip.compress(json_lines(with_floats(rows)).encode()),
    "json array": lambda rows: json.dumps(rows, default=str, indent=2),
    "parquet": parquet,
    "decimal ids": lambda rows: delimited(rows, int="{:.2f}".format),
    "parquet floats": lambda rows: parquet(with_floats(rows)),
}  # fmt: skip


def save(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("form", [delimited, *FORMS.values()], ids=["clean", *FORMS])
def test_every_form_gives_the_clean_result(tmp_path, form):
    log = save(tmp_path / "ana's log [1]", form(EVENTS))
    items = save(tmp_path / "items", form(ITEMS))
    dataset, _ = read_dataset([str(log)], items, None, ReadOptions())
    events = dataset.events
    assert dataset.items.to_pylist() == ITEMS
    assert dataset.users["id"].to_pylist() == ["12", "17850"]
    assert (events.user.tolist(), events.item.tolist()) == ([0, 1, 1], [0, 2, 1])
    assert events.time.tolist() == [time.timestamp() * 1e6 for time in (LATE, EARLY, LATE)]
    assert [events.type_names[code] for code in events.type] == ["view", "view", "buy"]


def test_files_of_one_log_may_differ_in_format_and_time_order(tmp_path):
    save(tmp_path / "a", parquet(with_floats(EVENTS[:1])))
    save(tmp_path / "b", "Time;Type;SKU;userId\n2024-01-02;view;007;17850\n")
    dataset, _ = read_dataset([str(tmp_path / "*")], None, None, ReadOptions())
    assert dataset.users["id"].to_pylist() == ["17850"]
    assert dataset.items["id"].take(dataset.events.item).to_pylist() == ["007", "café"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_first_accent_may_come_late_in_a_file(tmp_path, encoding):
    text = "user,item\n" + f"a,{'x' * 500}\n" * (BLOCK_BYTES // 400) + "a,é€\n"
    log = save(tmp_path / "log", text.encode(encoding))
    dataset, _ = read_dataset([str(log)], None, None, ReadOptions())
    assert dataset.items["id"][-1].as_py() == "é€"


@pytest.mark.parametrize("encodings", [("cp1252", "utf-8"), ("utf-8", "cp1252")])
@pytest.mark.parametrize("gap", [0, BLOCK_BYTES // 400])
def test_a_file_in_two_encodings_is_refused(tmp_path, encodings, gap):
    first, last = ("a,café\n".encode(encoding) for encoding in encodings)
    log = save(tmp_path / "log", b"user,item\n" + first + b"a,%s\n" % (b"x" * 500) * gap + last)
    with pytest.raises(InputError, match=r"log.* as UTF-8"):
        read_dataset([str(log)], None, None, ReadOptions())


@pytest.mark.parametrize("id", ["™", "×", "ł", "Ñ"])  # noqa: RUF001
def test_valid_utf8_is_never_taken_for_another_encoding(tmp_path, id):
    log = save(tmp_path / "log", f"user,item\na,{id}\n")
    assert read_dataset([str(log)], None, None, ReadOptions())[0].items["id"].to_pylist() == [id]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (gzip.compress(delimited(EVENTS).encode())[:-20], "Cannot read .*log"),
        (parquet(EVENTS)[:-20], "Cannot read .*log"),
        (json_lines(EVENTS) + "{oops\n", "Cannot read .*log.*Malformed JSON"),
        (b"PK\x03\x04", "Save or unpack it as CSV"),
        (parquet([{"user": 2.0**53 + 2, "item": "x"}]), "row 1.*rounded"),
        (delimited(EVENTS).encode("utf-16-le"), "Save it as UTF-8"),
    ],
    ids=["gzip", "parquet", "json", "workbook", "float id", "no byte-order mark"],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_dataset([str(save(tmp_path / "log", content))], None, None, ReadOptions())


def test_a_missing_file_is_refused_by_name(tmp_path):
    with pytest.raises(InputError, match=r"no file .*logs/\*"):
        read_dataset([str(tmp_path / "logs/*")], None, None, ReadOptions())
    with pytest.raises(InputError, match=r"items\.csv: No such file"):
        read_dataset([], tmp_path / "items.csv", None, ReadOptions())

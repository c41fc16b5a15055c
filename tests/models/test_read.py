"""The reader's output: order, counts, and the tables."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import msgspec
import numpy as np
import pytest
from rich.console import Console

from shortlist.cli.read_report import print_understood
from shortlist_index.errors import InputError
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import read_dataset
from shortlist_models.data.report import ReadReport
from tests.models.logs import pairs


@pytest.mark.parametrize("seed", range(3))
def test_a_random_log_matches_a_plain_reading(read, seed):
    rng = np.random.default_rng(seed)
    cells = (["", *"abcdefg"], ["", *"tuvwxyz"], range(20), ["View", " buy", "view"], range(-1, 4))
    rows = list(zip(*(rng.choice(values, 5000).tolist() for values in cells), strict=True))
    text = "user,item,time,type,n\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)
    dataset, report = read(text, "id\nz\ny\nx\nw\nv\n", where="n > 0", weight_col="n")

    def reason(user, item, _time, _type, n):
        tests = [n <= 0, not user, not item, item in "tu"]
        names = ["left out by --where", "no user", "no item", "item not in the items file"]
        return next((name for name, test in zip(names, tests, strict=True) if test), None)

    kept = sorted((row for row in rows if not reason(*row)), key=lambda row: (row[0], row[2]))
    events = dataset.events
    assert pairs(dataset) == [row[:2] for row in kept]
    assert events.time.tolist() == [row[2] * 10**6 for row in kept]
    assert [events.type_names[t] for t in events.type] == [row[3].strip().lower() for row in kept]
    assert events.weight.tolist() == [row[4] for row in kept]
    assert report.skipped == Counter(reason(*row) for row in rows if reason(*row))
    assert report.rows_read == len(rows)
    bought = [row[:2] for row in kept if row[3] == " buy"]
    assert report.repeat_share == pytest.approx(1 - len(set(bought)) / len(bought))


def test_ids_survive_as_written(read):
    ids = ["007", "7", "a/b", "NA", "1E2", "7.0", "null"]
    dataset, _ = read("user,item\n" + "".join(f"a,{id}\n" for id in ids))
    assert pairs(dataset) == [("a", id) for id in ids]
    users = [id for id in ids if id not in ("NA", "null")]
    dataset, _ = read("user,item\n" + "".join(f"{id},x\n" for id in users))
    assert pairs(dataset) == [(id, "x") for id in sorted(users)]


def test_without_times_each_user_keeps_the_order_of_the_files(tmp_path):
    for part in (10, 2):
        (tmp_path / f"part-{part}.csv").write_text(f"user,item\nb,z{part}\na,y{part}\nb,x{part}\n")
    patterns = [str(tmp_path / "part-*.csv"), str(tmp_path / "part-2.csv")]
    dataset, _ = read_dataset(patterns, None, None, ReadOptions())
    assert [item for _, item in pairs(dataset)] == ["y2", "y10", "z2", "x2", "z10", "x10"]
    assert dataset.events.time is None
    assert dataset.events.type_names == ("event",)


def test_tables_keep_the_order_of_their_files(read):
    dataset, _ = read("user,item\na,x\nc,y\n", "id\nz\ny\nx\n", "user_id,age\nd,30\nc,\n")
    assert dataset.items["id"].to_pylist() == ["z", "y", "x"]
    assert dataset.users.to_pydict() == {"id": ["d", "c", "a"], "age": [30, None, None]}
    assert pairs(dataset) == [("c", "y"), ("a", "x")]


def test_items_alone_make_a_dataset_with_no_events(read):
    dataset, report = read(items="sku,price\nb,1.5\n,\na,2\nTotal,\n")
    assert dataset.items.to_pydict() == {"id": ["b", "a"], "price": [1.5, 2]}
    assert (len(dataset.events), len(dataset.users)) == (0, 0)
    assert report.items.skipped == {"empty row": 1, "total row": 1}


def test_a_row_with_no_user_belongs_to_its_session(read):
    dataset, report = read("user_id,item_id,session_id\n,x,s2\na,x,s1\n,y,s1\n,y,s2\n,y,\n")
    assert dataset.users["id"].to_pylist() == ["a"]
    assert dataset.events.user.tolist() == [0, 1, 2, 2]
    assert (report.anonymous_sessions, report.skipped) == (2, {"no user": 1})


def test_item_fields_take_their_latest_value(read):
    log = "user,item,time,Price,Name\na,x,9,2.5,\nb,x,1,1,Hat\n"
    dataset, _ = read(log, item_fields=("price", "Name"))
    assert dataset.items.to_pylist() == [{"id": "x", "Price": 2.5, "Name": "Hat"}]


@pytest.mark.parametrize(
    ("where", "items"),
    [
        ('"Unit Price" > 9', "x"),
        ("time >= '2024-02-01' -- a comment", "y"),
        ("type = 'buy' AND gift", "x"),
        ("user = '007'", "y"),
        ("place LIKE 'C%'", "y"),
    ],
)
def test_where_sees_typed_columns_under_their_own_names(read, where, items):
    log = """user;item;time;type;Unit Price;gift;place
        7;x;25.01.2024;Buy;10,5;yes;Bonn
        007;y;01.02.2024;view;2;no;Celle"""
    assert read(log, where=where)[0].items["id"].to_pylist() == [items]


def test_a_random_where_still_accounts_for_every_row(read):
    log = "user,item\n" + "".join(f"{n},{n}\n" for n in range(500))
    dataset, report = read(log, where="random() < 0.5")
    assert report.rows_read == 500
    assert pairs(dataset) == [(id, id) for id in dataset.users["id"].to_pylist()]


@pytest.mark.parametrize(
    ("cell", "time_format"),
    [
        *((cell, None) for cell in [
            "2024-01-25T13:30:00Z", "2024-01-25 13:30", "2024-01-25T21:30:00+08:00",
            "2024-01-25 08:00:00.000 -0530", "2024-01-25 13:30:00 UTC", "2024-01-25 01:30 PM",
            "2024-01-25 21:30:00 +0800 CST",
            "2024-01-25T13:30Z", "2024/1/25 13:30", "1706189400", "1706189400.0", "1706189400000",
            "1706189400000000", "1706189400000000000", "20240125133000", "1/25/24 1:30 pm",
            "25/01/2024 13:30:00", "25.1.2024 13:30", "25-Jan-24 13:30", "January 25, 2024 1:30 PM",
        ]),
        ("45316.5625", "excel"),
        ("24/01/25 13:30", "%y/%m/%d %H:%M"),
        ("25.01.24 13:30", "%d.%m.%y"),
        ("24-01-25 13h30", "%y-%m-%d %Hh%M"),
        ("25/01/24 13:30", "%d/%m/%Y %H:%M"),
    ],
)  # fmt: skip
def test_every_spelling_of_a_time_is_the_same_instant(read, cell, time_format):
    _, report = read(f'user,item,time\na,x,"{cell}"\n', time_format=time_format)
    assert report.time_span[0] == datetime(2024, 1, 25, 13, 30, tzinfo=UTC)


def test_one_late_row_or_the_option_settles_day_and_month(read):
    log = "user,item,time\n" + "a,x,03/04/2024 12:05 AM\n" * 30_000
    march = datetime(2024, 3, 4, 0, 5, tzinfo=UTC)
    assert read(log + "a,x,04/25/2024\n")[1].time_span[0] == march
    assert read(log, time_format="%d/%m/%Y")[1].time_span[0] == march + timedelta(days=30)


def test_a_short_year_needs_the_option_unless_it_cannot_come_first(read):
    def log(*days):
        return "user,item,time\n" + "".join(f"a,x,{day}\n" for day in days)

    for days in (["24/02/04"], ["23.12.31 9:00", "24.01.02 9:00"], ["15/01/01", "24/01/01"]):
        with pytest.raises(InputError, match=r"line 2.*year first or last.*--time-format"):
            read(log(*days))
    for other in ("1/03/04", "25/02/2004", "24/02/99"):
        assert datetime(2004, 2, 24, tzinfo=UTC) in read(log("24/02/04", other))[1].time_span


@pytest.mark.parametrize(
    ("cells", "values", "options"),
    [
        (["1", "2.0", "N/A"], [1, 2, None], {}),
        (["1.234,5", "1.234", "3 €"], [1234.5, 1234.0, 3.0], {}),
        (["$1,234.50", "1,234", "1e-3"], [1234.5, 1234.0, 0.001], {}),
        (["199.00 USD", "EUR 5", "1 200,50 SEK"], [199.0, 5.0, 1200.5], {}),
        (["US$5", "R$ 1.200,50", "15 kr.", "12 zł", "Rs. 7"], [5.0, 1200.5, 15.0, 12.0, 7.0], {}),
        (["'012", "'345"], ["'012", "'345"], {}),
        (['"Large, Small"', "Yes", "No", "No"], ["Large, Small", "Yes", "No", "No"], {}),
        (["{x} and {y}", '"{""a"":1}"'], ["{x} and {y}", '{"a":1}'], {}),
        (["{a,b}", "{c,NULL}", "{}"], [["a", "b"], ["c"], None], {}),
        (["1,234", "5"], [1.234, 5.0], {"decimal": ","}),
        (["1,234", "5"], [1234, 5], {"decimal": "."}),
        (["TRUE", "yes", "false", "0"], [True, True, False, False], {}),
        (["F", "M", "F"], ["F", "M", "F"], {}),
        (["10115", "01067", "80331"], ["10115", "01067", "80331"], {}),
        (["38", "40", "XL"], ["38", "40", "XL"], {"text_cols": ("value",)}),
        (["a | b", "c", ""], [["a", "b"], ["c"], None], {}),
        (['["a,b", 1]', "['c', 'd']", "[]"], [["a,b", "1"], ["c", "d"], None], {}),
        (["25/01/2024", ""], [datetime(2024, 1, 25, tzinfo=UTC), None], {}),
    ],
)
def test_attributes_get_the_type_that_they_mean(read, cells, values, options):
    items = "id;value\n" + "".join(f"i{n};{cell}\n" for n, cell in enumerate(cells))
    found = read(items=items, **options)[0].items["value"].to_pylist()
    assert found == values
    assert list(map(type, found)) == list(map(type, values))


@pytest.mark.parametrize("cell", ["45316", "1706140800", "1706140800000000000", "20240125"])
def test_a_number_is_a_time_only_in_a_column_that_is_named_for_one(read, cell):
    items = read(items=f"id,Created At,created_by,release_date\nx,{cell},{cell},1999\ny,NA,,\n")[
        0
    ].items
    _, created_at, created_by, year = items.to_pylist()[0].values()
    assert (created_at, str(created_by), year) == (datetime(2024, 1, 25, tzinfo=UTC), cell, 1999)


@pytest.mark.parametrize(
    ("header", "cells", "time_col"),
    [
        ("Date,Time", "25/01/2024,1:30 PM", None),
        ("order_time,order_date", "13:30:00,2024-01-25 00:00:00", None),
        ("InvoiceDate,Time", "1/25/24,13:30", None),
        ("event_date,event_time", "2024-01-25,2024-01-25T13:30:00Z", None),
        ("Datum,Uhrzeit", "25.01.2024,13:30", "datum, uhrzeit"),
        ("timestamp,date,time", "1706189400,a,b", None),
    ],
)
def test_a_date_and_a_time_of_day_may_be_two_columns(read, header, cells, time_col):
    _, report = read(f"user,item,{header}\na,x,{cells}\n" * 2, time_col=time_col)
    assert report.time_span == (datetime(2024, 1, 25, 13, 30, tzinfo=UTC),) * 2
    assert report.skipped == {"repeated header": 1}


def test_a_time_or_weight_that_is_written_as_missing_is_counted(read):
    _, report = read("user,item,time,n\na,x,1,1\na,y,NA,1\na,z,2,NaN\n", weight_col="n")
    assert (report.events, report.skipped) == (1, {"no time": 1, "no weight": 1})


LOG = "user,item\na,x\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"events": "user,item,time\na,x,03-04-2024\n"}, 'line 2, column "time".*--time-format'),
        ({"events": "user,item,time\na,x,25/1/24\na,x,1/25/24\n"}, "line 3.*one way"),
        ({"events": "user,item,time\na,x,1/25/24\n", "time_format": "%d/%m/%y"}, "not a time"),
        ({"events": "user,item,time\na,x,1\n\nb,x,soon\n"}, "line 4.*'soon' is not a time"),
        ({"events": "user,item,date,time\na,x,2024-01-25,35\n"}, "line 2.*time of day.*--time-col"),
        ({"events": "user,item,time\na,x,45316\n" * 2 + "a,x,NA\n"}, "--time-format excel"),
        ({"events": "user,item,time\na,x,45316.5\n"}, "--time-format excel"),
        ({"events": "user,item,time\na,x,1\n", "time_format": "DD/MM"}, "no % field"),
        ({"events": "user,item,n\na,x,inf\n", "weight_col": "n"}, "line 2.*not a number"),
        ({"events": "user_id,customer_id,sku\na,b,x\n"}, "'user_id' or 'customer_id'.*--user-col"),
        ({"events": "time,item\n1,x\n"}, "no user column.*time, item.*--user-col"),
        ({"events": LOG, "time_col": "when"}, "no column 'when'"),
        ({"events": 'Title\n\nuser,item\na,"x\ny"\nb,x,y\n'}, "line 6: .* has 2 .* has 3"),
        ({"events": LOG + "b\n"}, "line 3: .* has 2 .* has 1"),
        ({"events": LOG + 'b,"x\nc,y\n'}, "line 3: a quoted cell"),
        ({"events": LOG + "1.23457E+15,x\n"}, 'line 3, column "user".*rounded'),
        *(
            ({"events": f'{LOG}b,"{cell}"'}, "line 3.*is an object or a list, not an id")
            for cell in ('[{""id"": 1}]', "[{'id': 1}]", "[1, 2]", "[3]", "{1,2}")
        ),
        ({"events": "A17,B20\nA18,B21\n"}, "no user column.*--no-header"),
        ({"events": LOG + "b," + "é" * 257}, "line 3.*512 bytes"),
        ({"events": LOG, "items": "id\ny\n"}, "'x' is not in the items file.*'y'"),
        ({"events": "user,item\n"}, "no usable rows"),
        ({"events": "\n"}, "is empty"),
        ({"events": LOG, "where": "user = 'b'"}, "no usable rows.*--where: 1"),
        ({"events": LOG, "where": "rating > 3"}, "--where.*rating"),
        ({"events": LOG, "where": "user >"}, "--where.*syntax"),
        ({"events": "user,item,type\n" + "".join(f"a,x,{n}\n" for n in range(257))}, "--type-col"),
        ({"items": "id,n\nx,1\ny,2\nx,3\n"}, "line 4.*'x' is also the id"),
        ({"items": "id,n\nx,1\n,2\n"}, "line 3.*is empty"),
        ({"items": "id,n,n\nx,1,2\n"}, "two columns named 'n'"),
        ({"items": "id,sku\n1,x\n"}, "--item-id-col"),
        ({"items": "id,price\nx,1.5\ny,2\nz,ask\n"}, "line 4.*'ask' is not a number.*--text-cols"),
        ({"items": "id,price\nx,1.5\ny,ask\n"}, "line 3.*'ask' is not a number"),
        ({"items": "id,Unit Price\nx,ask\ny,2\nz,ask\n"}, "line 2.*'ask' is not a number"),
        ({"items": f"id,{','.join(f'c{n}' for n in range(501))}\nx{',1' * 501}\n"}, "501 columns"),
        ({"items": "id,price\nx,1.5\ny,2\nz,05\n"}, "line 4.*'05'"),
        ({"items": "id;price\nx;1.234\n"}, "line 2.*--decimal"),
        ({"items": "id\tprice\tstock\nx\t1,5\t1.200\n"}, 'column "stock".*--decimal'),
    ],
)
def test_what_is_in_doubt_is_refused_with_its_place_and_fix(read, arguments, message):
    with pytest.raises(InputError, match=message):
        read(**arguments)


def test_the_report_survives_json_and_prints_the_users_words_as_they_are(read):
    _, report = read("user,item,type\na,x,[/bold]\n,x,view\n", "id,[red]\x1bsize\nx,1\n")
    assert msgspec.json.decode(msgspec.json.encode(report), type=ReadReport) == report
    console = Console(width=200, record=True)
    print_understood(report, console)
    text = console.export_text()
    for words in (
        "[/bold] (1; weight 1)",
        "[red] size (integer)",
        "no user (1)",
        "With no time column",
    ):
        assert words in text

"""Nested, headerless and oddly quoted files, workbooks, and the exports of well-known products."""

import io
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from shortlist_index.errors import InputError
from shortlist_models.data.event_weights import weighed
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import read_dataset
from tests.models.logs import pairs
from tests.models.test_read_forms import EVENTS, ITEMS, delimited, json_lines, parquet, save

START = datetime(2024, 1, 25, tzinfo=UTC)


def workbook(**sheets):
    out = io.BytesIO()
    settings = {"default_date_format": "yyyy-mm-dd hh:mm", "remove_timezone": True}
    with xlsxwriter.Workbook(out, settings) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for line, cells in enumerate(
                [rows[0], *(row.values() for row in rows)] if rows else []
            ):
                sheet.write_row(line, 0, ["|".join(c) if type(c) is list else c for c in cells])
    return out.getvalue()


def random_actions(seed):
    """A user, a time, 0 to 3 for a view, cart, purchase or refund, and the items."""
    rng = np.random.default_rng(seed)
    return [
        (
            f"u{rng.integers(6)}",
            START + timedelta(seconds=int(rng.integers(10**6))),
            (kind := int(rng.integers(4))),
            [f"sku-{n}" for n in rng.choice(12, rng.integers(1, 4) if kind > 1 else 1, False)],
        )
        for _ in range(80)
    ]


def flat(actions, names, time=lambda time: time, kinds="view cart purchase refund"):
    return [
        dict(zip(names.split(), (user, item, time(when), kinds.split()[kind]), strict=True))
        for user, when, kind, items in actions
        for item in items
    ]


def ga4(actions):
    kinds = ["view_item", "add_to_cart", "purchase", "refund"]
    return [
        {
            "event_date": f"{when:%Y%m%d}",
            "event_timestamp": int(when.timestamp() * 1e6),
            "event_name": kinds[kind],
            "event_params": [{"key": "ga_session_id", "value": {"int_value": 7}}],
            "user_id": user if user < "u3" else None,
            "user_pseudo_id": "123.456" if user < "u3" else user,
            "items": [{"item_id": item, "quantity": 1} for item in items],
        }
        for user, when, kind, items in actions
    ]


def segment(actions):
    kinds = ["Product Viewed", "Product Added", "Order Completed", "Order Refunded"]
    return [
        {
            "type": "track",
            "event": kinds[kind],
            "userId" if user < "u3" else "anonymousId": user,
            "timestamp": when.isoformat(),
            "properties": {"products": [{"product_id": item} for item in items]}
            if kind > 1
            else {"product_id": items[0]},
        }
        for user, when, kind, items in actions
    ]


def listed(actions):
    kinds = ["view", "cart", "purchase", "refund"]
    return [
        {"user": {"id": user}, "time": when, "what": kinds[kind], "basket": {"skus": items}}
        for user, when, kind, items in actions
    ]


def seconds(time):
    return int(time.timestamp())


def headerless(actions):
    return delimited(flat(actions, "a b c d", seconds)).partition("\n")[2]


def sqlite(actions):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE log (user, item, time, type)")
        db.executemany("INSERT INTO log VALUES (:a, :b, :c, :d)", flat(actions, "a b c d", seconds))
        return db.serialize()


NUMBERED = {"no_header": True, "user_col": "1", "item_col": "2", "time_col": "3", "type_col": "4"}
RECBOLE = "user_id:token item_id:token timestamp:float type:token"
LAYOUTS = {
    "ga4 json": (lambda log: json_lines(ga4(log)), {}),
    "ga4 parquet": (lambda log: parquet(ga4(log)), {}),
    "segment": (lambda log: json_lines(segment(log)), {}),
    "listed json": (lambda log: json_lines(listed(log)), {"item_col": "basket.skus"}),
    "listed parquet": (lambda log: parquet(listed(log)), {"item_col": "basket.skus"}),
    "json in a text": (
        lambda log: parquet([row | {"basket": json.dumps(row["basket"])} for row in listed(log)]),
        {"item_col": "basket.skus"},
    ),
    "json in a cell": (
        lambda log: delimited(
            [row | {"user": row["user"]["id"]} for row in listed(log)], dict=json.dumps
        ),
        {"item_col": "basket.skus"},
    ),
    "personalize": (
        lambda log: delimited(flat(log, "USER_ID ITEM_ID TIMESTAMP EVENT_TYPE", seconds)),
        {},
    ),
    "gorse": (
        lambda log: json_lines(
            flat(log, "UserId ItemId Timestamp FeedbackType", kinds="read star buy cancel")
        ),
        {},
    ),
    "recbole": (lambda log: delimited(flat(log, RECBOLE, seconds), "\t"), {}),
    "sqlite": (sqlite, {"sql": "SELECT * FROM log"}),
    "no header": (headerless, NUMBERED),
    "colons": (lambda log: headerless(log).replace(",", "::"), NUMBERED),
    "spaces": (lambda log: headerless(log).replace(",", " "), NUMBERED | {"delimiter": " "}),
    "workbook": (
        lambda log: workbook(Notes=[{"a": 1}], Empty=[], Log=flat(log, "user item time type")),
        {},
    ),
}


@pytest.fixture
def histories(tmp_path):
    def histories(content, **options):
        path = str(save(tmp_path / "log", content))
        place = f"sqlite:///{path}" if "sql" in options else path
        dataset, _ = read_dataset([place], None, None, ReadOptions(**options))
        weights = weighed(dataset.events, {}).weight.tolist()
        return [*zip(pairs(dataset), dataset.events.time.tolist(), weights, strict=True)]

    return histories


@pytest.mark.parametrize(("seed", "layout"), [*enumerate(LAYOUTS)], ids=LAYOUTS)
def test_the_same_log_in_each_layout_gives_the_same_histories(histories, seed, layout):
    actions, (form, options) = random_actions(seed), LAYOUTS[layout]
    expected = histories(delimited(flat(actions, "user item time type")))
    assert len(expected) == sum(len(items) for *_, items in actions)
    assert histories(form(actions), **options) == expected


def shopify(orders):
    return delimited(
        [
            {
                "Name": f"#{number}",
                "Email": user,
                "Financial Status": None if line else "refunded" if kind == 3 else "paid",
                "Created at": f"{when:%Y-%m-%d %H:%M:%S %z}",
                "Lineitem quantity": 1,
                "Lineitem sku": item,
            }
            for number, (user, when, kind, items) in enumerate(orders)
            for line, item in enumerate(items)
        ]
    )


def woocommerce(orders):
    return [
        {
            "id": number,
            "status": "refunded" if kind == 3 else "completed",
            "date_created_gmt": f"{when:%Y-%m-%dT%H:%M:%S}",
            "customer_id": user,
            "line_items": [{"product_id": item, "quantity": 1} for item in items],
        }
        for number, (user, when, kind, items) in enumerate(orders)
    ]


def test_the_same_orders_in_each_shops_layout_give_the_same_histories(histories):
    orders = random_actions(0)
    paid = flat([order for order in orders if order[2] != 3], "user item time type")
    expected = histories(delimited(paid), type_col="")
    assert histories(shopify(orders)) == expected
    assert histories(json.dumps(woocommerce(orders))) == expected
    columns = {"user_col": "orders.customer_id", "time_col": "orders.date_created_gmt"}
    assert histories(json.dumps({"orders": woocommerce(orders)}), **columns) == expected


def test_a_visitor_counts_though_the_first_file_has_no_user_ids(tmp_path):
    rows = ga4([(user, START, 0, ["x"]) for user in ("u4", "u1", "u5")])
    del rows[0]["user_id"]  # BigQuery's JSON leaves out what is null.
    save(tmp_path / "day-1", json_lines(rows[:1]))
    save(tmp_path / "day-2", json_lines(rows[1:]))
    dataset, report = read_dataset([str(tmp_path / "day-*")], None, None, ReadOptions())
    assert pairs(dataset) == [("u1", "x"), ("u4", "x"), ("u5", "x")]
    assert report.columns["user"] == "user_pseudo_id or user_id"


def test_nested_rows_are_counted_filtered_and_traced(read):
    rows = [
        {"user_id": "u", "geo": {"city": "Bonn"}, "items": []},
        {
            "user_id": "u",
            "geo": {"city": "Bonn"},
            "items": [{"item_id": "A", "n": 2}, {"item_id": 7, "n": 1}],
        },
        {"user_id": "v", "geo": {"city": "Ulm"}, "items": [{"item_id": "A", "n": "many"}]},
    ]
    log = json_lines(rows)
    dataset, report = read(log)
    assert pairs(dataset) == [("u", "A"), ("u", "7"), ("v", "A")]
    assert report.skipped == {"no item": 1}
    for where in ("geo.city = 'Ulm'", """"geo.city" = 'Ulm'""", "geo ->> 'city' = 'Ulm'"):
        assert pairs(read(log, where=where)[0]) == [("v", "A")]
    with pytest.raises(InputError, match=r"""row 3, column "items.n": 'many'"""):
        read(log, weight_col="items.n")
    with pytest.raises(InputError, match=r"'items' holds objects.*--item-col: items.item_id"):
        read(log, item_col="items")


@pytest.mark.parametrize("form", [json_lines, parquet])
def test_an_items_nested_fields_are_attributes(tmp_path, form):
    rows = [
        {
            "id": "a",
            "brand": {"name": "Acme", "since": 1950},
            "variants": [{"size": "S"}, {"size": "M"}],
        },
        {"id": "b", "brand": None, "variants": []},
    ]
    items = read_dataset([], save(tmp_path / "items", form(rows)), None, ReadOptions())[0].items
    assert items.to_pylist() == [
        {"id": "a", "brand.name": "Acme", "brand.since": 1950, "variants.size": ["S", "M"]},
        {"id": "b", "brand.name": None, "brand.since": None, "variants.size": None},
    ]


def test_a_dotted_name_reaches_into_a_map(tmp_path):
    properties = pa.array(
        [[("product_id", "A")], [("page", "/")]], pa.map_(pa.string(), pa.string())
    )
    pq.write_table(pa.table({"user": ["u", "u"], "properties": properties}), tmp_path / "log")
    options = ReadOptions(item_col="properties.product_id")
    assert pairs(read_dataset([str(tmp_path / "log")], None, None, options)[0]) == [("u", "A")]


def test_a_column_that_misses_the_listed_items_gets_a_note(read):
    log = json_lines(segment(random_actions(0)))
    note = read(log, item_col="properties.product_id")[1].advice[0]
    assert "--item-col properties.products.product_id" in note


def test_odd_keys_elsewhere_in_json_do_no_harm(read):
    log = '{"user": 12345678901234567890123, "item": "x", "a": {"Id": 1, "id": 2, "": {}}, "b": []}'
    assert pairs(read(log + '\n{"user": 1.5, "item": "y", "a": 3}')[0]) == [
        ("1.5", "y"),
        ("12345678901234567890123", "x"),
    ]


def test_no_row_of_a_headerless_file_is_taken_for_its_header(read):
    log, columns = "7\t40\t5\n8\t41\t4\n2\t9\t1\n9\t42\t5\n", {"user_col": "1", "item_col": "2"}
    for options in (columns, {}):
        with pytest.raises(InputError, match="--no-header"):
            read(log, **options)
    assert len(read(log, no_header=True, **columns)[0].events) == 4
    with pytest.raises(InputError, match="Remove any title"):
        read("Export\n" + log, no_header=True, **columns)
    assert pairs(read("1,2\n", no_header=True, **columns)[0]) == [("1", "2")]
    assert pairs(read("0,1,2\na,b,x\n", **columns)[0]) == [("b", "x")]
    for items, title in [
        ("40::Up, Up::A|B\n9::It::C\n", "2"),
        ("id,title\n40,Up\n9,It\n", "title"),
    ]:
        assert read(log, items, no_header=True, **columns)[0].items[title][1].as_py() == "It"


@pytest.mark.parametrize(
    ("items", "options", "titles"),
    [
        (
            'id\ttitle\n1\t"Best mug\n2\tCup\n3\tMonitor 27"\n',
            {"quote": ""},
            ['"Best mug', "Cup", 'Monitor 27"'],
        ),
        ('id,title\n1,"Best mug\n2,Monitor 27"\n', {"quote": ""}, ['"Best mug', 'Monitor 27"']),
        ('id,title\n1,"Hats,\nred, all"\n', None, ["Hats,\nred, all"]),
        ('id\ttitle\n1\t"Big Jo" Smith\n', {"quote": ""}, ['"Big Jo" Smith']),
        ('"id";"title"\n"1";"The \\"Blue\\" House"\n', {"escape": "\\"}, ['The "Blue" House']),
        ("id,title\n1,'a, b'\n", {"quote": "'"}, ["a, b"]),
        ("id~title\n1~a\n", {"delimiter": "~"}, ["a"]),
    ],
)
def test_a_dialect_in_doubt_is_refused_with_the_option_that_reads_it(read, items, options, titles):
    if options:
        with pytest.raises(InputError, match=f"--{next(iter(options))}"):
            read(items=items)
    assert read(items=items, **options or {})[0].items["title"].to_pylist() == titles


def test_a_workbook_reads_as_its_csv_does(tmp_path):
    book = str(save(tmp_path / "shop.xlsx", workbook(Log=EVENTS, Items=ITEMS)))
    dataset, _ = read_dataset([book], f"{book}#Items", None, ReadOptions())
    assert dataset.items.to_pylist() == ITEMS
    assert pairs(dataset) == [("12", "7"), ("17850", "007"), ("17850", "café")]
    with pytest.raises(InputError, match=r"'Log', 'Items'.*shop.xlsx#Log"):
        read_dataset([], book, None, ReadOptions())
    with pytest.raises(InputError, match="no sheet 'Users'"):
        read_dataset([f"{book}#Users"], None, None, ReadOptions())
    save(tmp_path / "shop.xlsx", workbook(Log=[{"user": 1234567890123456789, "item": "x"}]))
    with pytest.raises(InputError, match=r"#Log, line 2.*rounded"):
        read_dataset([book], None, None, ReadOptions())


def test_a_shopify_product_is_one_item_that_its_variants_orders_reach(read):
    products = """Handle,Title,Tags,Option1 Value,Variant SKU,Variant Inventory Qty,Variant Price
        tee,Tee,"cotton, sale",S,T-S,0,19.00
        tee,,,M,'0042,3,19.00
        tee,,,,,,
        mug,Mug,,Default Title,MUG,1,8.50"""
    orders = """Name,Email,Financial Status,Created at,Lineitem quantity,Lineitem sku,Cancelled at
        #1,a@example.com,paid,2024-01-25 10:00:00 -0500,1,0042,
        #1,,,,1,MUG,
        #2,b@example.com,paid,2024-01-26 10:00:00 -0500,1,T-S,2024-01-27 10:00:00 -0500
        #2,b@example.com,,2024-01-26 10:00:00 -0500,1,MUG,
        #3,b@example.com,refunded,2024-01-26 10:00:00 -0500,1,MUG,"""
    dataset, report = read(orders, products)
    tee = ["tee", "Tee", ["cotton", "sale"], ["M", "S"], ["0042", "T-S"], 3, 19]
    assert [*dataset.items.to_pylist()[0].values()] == tee
    assert pairs(dataset) == [("a@example.com", "tee"), ("a@example.com", "mug")]
    assert (report.skipped, report.items.skipped) == (
        {"cancelled order": 3},
        {"further variant": 2},
    )


def test_recbole_lists_are_lists(read):
    items = (
        "item_id:token\tmovie_title:token_seq\tclass:token_seq\n1\tToy Story\tAnimation Comedy\n"
    )
    assert read(items=items)[0].items.to_pylist() == [
        {"id": "1", "movie_title": "Toy Story", "class": ["Animation", "Comedy"]}
    ]


def test_a_column_of_event_types_is_never_passed_over_in_silence(read):
    assert read("user,item,how\na,x,like\na,y,Dislike\n")[1].meanings == {
        "like": 3,
        "dislike": "hide",
    }
    assert read("user,item,type,how\na,x,shoes,like\n")[1].columns["type"] == "how"
    assert read("user,item,status\na,x,buy\na,x,cancelled\n")[1].meanings["cancelled"] == "undo"
    rare = "user,item,how\na,x,zoom\na,y,zoom\na,z,dislike\n"
    assert "--type-col 'how'" in read(rare)[1].advice[0]
    with pytest.raises(InputError, match=r"'how' or 'page'.*--type-col"):
        read("user,item,how,page\na,x,like,cart\n")


def test_the_items_of_a_list_that_was_shown_are_impressions(read):
    log = "user,item,event_name\na,x,view_item_list\na,y,Product List Viewed\n"
    assert read(log)[1].event_types == {"impression": 2}

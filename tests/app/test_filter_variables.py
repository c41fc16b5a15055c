"""`$seed` and `$user` in filters and boosts."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shortlist import Engine, InputError
from shortlist.api.schema import Request
from shortlist.config import CONFIG_FILE
from tests import generated, oracle
from tests.servers import demo_home
from tests.shops import ids, import_release
from tests.test_docs import ROOT, blocks

ITEMS = {item["id"]: item for item in generated.items(120)}
FIELDS = [*ITEMS["i0"]]
OPERATORS = ["$eq", "$ne", "$in", "$nin", "$gt", "$gte", "$lt", "$lte"]
CONFIG = """
[scenarios.cheaper]
filter = { price = { "$lt" = { "$seed" = "price" } } }

[scenarios.favourite]
boost = [{ filter = { colour = { "$user" = "colour" } }, by = 1e6 }]
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """Each user has the id and the fields of an item. Half of them are in the release."""
    home, rows = tmp_path_factory.mktemp("home"), [*ITEMS.values()]
    users = home.with_suffix(".parquet")
    pq.write_table(pa.Table.from_pylist(rows[:60]), users)
    vectors = np.random.default_rng(0).normal(size=(len(rows), 4))
    import_release(home, rows, vectors, [("i0", "i1")], "--users", users)
    (home / CONFIG_FILE).write_text(CONFIG)
    with Engine.open(home) as engine:
        written = [{"id": row["id"], "fields": dict([*row.items()][1:])} for row in rows[60:]]
        engine.put_users(written)
        engine.put_items(written[:30])
        yield engine


def plain_condition(field, operator, held):
    """Any of the values will do, so a missing one matches nothing."""
    values = [] if held is None else held if isinstance(held, list) else [held]
    values = [value.isoformat() if isinstance(value, datetime) else value for value in values]
    if operator in ("$ne", "$nin"):
        return {field: {"$nin": values}}
    return {"$or": [{field: {"$eq" if operator == "$in" else operator: one}} for one in values]}


@settings(max_examples=300)
@given(
    st.sampled_from([*zip(FIELDS, FIELDS, strict=True), ("tags", "colour"), ("colour", "tags")]),
    st.sampled_from(OPERATORS),
    st.sampled_from(["$seed", "$user"]),
    st.sampled_from([*ITEMS]),
)
def test_a_variable_matches_as_its_value_would(engine, fields, operator, owner, owner_id):
    field, name = fields
    request = {"seed": ["i7", owner_id]} if owner == "$seed" else {"user": owner_id}
    filter = {field: {operator: {owner: name}}}
    answer = engine.retrieve(k=200, exclude_seen=False, filter=filter, **request)
    plain = plain_condition(field, operator, ITEMS[owner_id][name])
    expected = {item_id for item_id, item in ITEMS.items() if oracle.matches(item, plain)}
    assert {*ids(answer)} == expected - {*request.get("seed", ())}


@pytest.mark.parametrize("asked", [{}, {"seed": ["i1", "unknown"], "user": "stranger"}], ids=str)
@pytest.mark.parametrize("owner", ["$seed", "$user"])
def test_a_missing_value_matches_as_an_item_without_the_field_does(engine, asked, owner):
    for operator in OPERATORS:
        filter = {"colour": {operator: {owner: "colour"}}}
        found = engine.retrieve(filter=filter, **asked).items
        assert bool(found) == (operator in ("$ne", "$nin"))


def test_a_variable_may_stand_among_plain_values(engine):
    filter = {"id": {"$in": ["i5", {"$user": "id"}]}}
    assert {*ids(engine.retrieve(user="i9", filter=filter))} == {"i5", "i9"}


def test_seeds_with_one_value_share_one_bitmap(engine):
    def allowed(seed):
        request = Request(seed=seed, filter={"colour": {"$seed": "colour"}})
        return engine.pipeline.decoder.decode(request).eligible.allowed

    first, second, *_ = (item["id"] for item in ITEMS.values() if item["colour"] == "red")
    assert allowed(first) is allowed(second) is engine.view.items.filters.allowed({"colour": "red"})


def test_a_scenario_follows_the_values_as_they_are_written(engine):
    for colour, price in (("red", 1), ("blue", 3)):
        engine.put_users([{"id": "ana", "fields": {"colour": colour}}])
        engine.put_items([{"id": "new", "fields": {"price": price}}])
        favourite = engine.retrieve(user="ana", scenario="favourite", k=5)
        cheaper = engine.retrieve(seed="new", scenario="cheaper", k=200)
        engine.delete_item("new")
        assert {ITEMS[item_id]["colour"] for item_id in ids(favourite)} == {colour}
        assert max(ITEMS[item_id]["price"] for item_id in ids(cheaper)) == price - 0.5
    assert not engine.retrieve(seed="new", scenario="cheaper").items


def test_the_scenarios_of_the_manual_do_as_it_says(tmp_path):
    home = demo_home(tmp_path)
    (home / CONFIG_FILE).write_text("".join(blocks(ROOT / "docs/pages.md", "toml")))
    with Engine.open(home) as engine:

        def values(name, **request):
            return [item.fields[name] for item in engine.retrieve(fields=[name], **request).items]

        assert {*values("brand", scenario="same-brand", seed="sku-0148")} == {"Loperun"}
        asked = {"scenario": "for-you", "user": "u1", "k": 100}
        brands, shoes = values("brand", **asked), values("category", **asked).count("shoes")
        engine.put_users([{"id": "u1", "fields": {"favourite": "shoes"}}])
        assert values("category", **asked).count("shoes") > shoes
        engine.put_users([{"id": "u1", "fields": {"blocked_brands": brands[:2]}}])
        assert {*brands[:2]}.isdisjoint(values("brand", **asked))


@pytest.mark.parametrize(
    ("filter", "cause"),
    [
        ({"colour": {"$seed": "color"}}, "no such field"),
        ({"colour": {"$seed": 3}}, "takes the name of a field"),
        ({"price": {"$seed": "colour"}}, "cannot be compared"),
        ({"price": {"$user": "id"}}, "'price' takes a number"),
        ({"price": {"$exists": {"$seed": "price"}}}, "exists"),
    ],
)
def test_a_bad_variable_is_refused_by_name(engine, filter, cause):
    with pytest.raises(InputError, match=cause):
        engine.retrieve(user="i1", filter=filter)

import tracemalloc
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings

from shortlist_index.catalogue.catalogue import Catalogue
from shortlist_index.catalogue.filters import parse_filter
from shortlist_index.catalogue.matcher import Matcher
from shortlist_index.errors import InputError
from shortlist_index.times import from_datetime
from tests import generated, oracle

ITEMS = generated.items(200)


@pytest.fixture(scope="module")
def catalogue(tmp_path_factory):
    stem = tmp_path_factory.mktemp("catalogue") / "items"
    Catalogue.save(stem, generated.table(200))
    return Catalogue(stem)


@pytest.fixture(scope="module")
def matching(catalogue):
    matcher = Matcher(catalogue)

    def rows(filter, now=0):
        return matcher.match(parse_filter(filter, catalogue.fields), now).bitmap.rows().tolist()

    return rows


@settings(max_examples=400)
@given(generated.filters)
def test_a_filter_matches_what_plain_python_does(matching, filter):
    assert matching(filter) == [
        row for row, item in enumerate(ITEMS) if oracle.matches(item, filter)
    ]


def test_an_empty_set_matches_nothing(matching):
    assert matching({"id": {"$in": []}}) == matching({"$or": []}) == []


def test_a_cached_filter_follows_the_clock_to_the_microsecond(matching):
    third_day = from_datetime(generated.START + timedelta(days=2))
    recent = {"added": {"$gte": "now-24h"}}
    assert matching(recent, third_day - 5) == matching({"added": {"$gte": "2024-01-02"}})
    assert matching(recent, third_day) == matching({"added": {"$gte": "2024-01-02"}})
    assert matching(recent, third_day + 1) == matching({"added": {"$gte": "2024-01-03"}})


def test_integers_too_large_for_a_float_compare_exactly(tmp_path):
    Catalogue.save(tmp_path / "items", pa.table({"id": ["a", "b"], "shop": [2**60, 2**60 + 1]}))
    catalogue = Catalogue(tmp_path / "items")
    for condition in (2**60 + 1, {"$gt": 2**60}, {"$gt": float(2**60)}):
        clause = parse_filter({"shop": condition}, catalogue.fields)
        assert Matcher(catalogue).match(clause, 0).bitmap.rows().tolist() == [1]


@pytest.mark.parametrize(
    "draw",
    [
        lambda random: random.lognormal(sigma=2, size=5000).round(2),
        lambda random: random.choice([-1e308, 0, 1e308, 1.5], 5000) * random.random(5000),
        lambda random: 2**60 + random.integers(100_000, size=5000),
        lambda random: random.integers(3, size=5000),
    ],
    ids=["prices", "extremes", "long integers", "ties"],
)
def test_a_coarse_copy_of_a_column_changes_no_comparison(tmp_path, monkeypatch, draw):
    monkeypatch.setattr("shortlist_index.catalogue.matcher.COARSE_FROM_ROWS", 0)
    random = np.random.default_rng(0)
    values, known = draw(random), random.random(5000) < 0.9
    columns = {"id": np.arange(5000).astype(str), "x": pa.array(values, mask=~known)}
    Catalogue.save(tmp_path / "items", pa.table(columns))
    catalogue = Catalogue(tmp_path / "items")
    matches = Matcher(catalogue, cache_bytes=0)
    tests = {"$lt": np.less, "$lte": np.less_equal, "$gt": np.greater, "$gte": np.greater_equal}
    for bound in [*values[:30].tolist(), values.min().item(), values.max().item(), -1, 2**62]:
        for operator, test in tests.items():
            found = matches.match(parse_filter({"x": {operator: bound}}, catalogue.fields), 0)
            np.testing.assert_array_equal(
                found.bitmap.rows(), np.flatnonzero(test(values, bound) & known)
            )


def nested(depth):
    return {"price": 1} if depth == 1 else {"$not": nested(depth - 1)}


@pytest.mark.parametrize(
    ("filter", "cause"),
    [
        ({"color": "red"}, "no field 'color'. The fields are: id (text), colour (text), price"),
        ({"price": "5"}, "'price' takes a number, not '5'"),
        ({"price": True}, "'price' takes a number, not true"),
        ({"colour": 5}, "'colour' takes text, not 5"),
        ({"colour": None}, "use $exists"),
        ({"colour": ["red"]}, "use $in"),
        ({"in_stock": 1}, "takes true or false"),
        ({"added": {"$gt": "yesterday"}}, "ISO 8601"),
        ({"price": {"$near": 1}}, "'$near' on 'price' is not one of"),
        ({"price": {}}, "needs a value"),
        ({"price": {"$in": 1}}, "$in takes a list"),
        ({"$or": [1]}, "expected an object"),
        ({"price": {"$in": [1] * 10_001}}, "limit of 10,000 values"),
        ({"$and": [{}] * 10_001}, "limit of 10,000 values"),
        (nested(17), "limit of depth 16"),
    ],
)
def test_a_bad_filter_is_refused_by_name(matching, filter, cause):
    with pytest.raises(InputError) as refusal:
        matching(filter)
    assert cause in str(refusal.value)


def test_the_limits_themselves_are_allowed(matching):
    assert matching(nested(16)) == matching({"price": {"$ne": 1}})
    assert matching({"price": {"$in": [1] * 10_000}}) == matching({"price": 1})


def test_the_cache_keeps_to_its_bytes(catalogue):
    matcher = Matcher(catalogue, cache_bytes=100_000)
    tracemalloc.start()
    for price in range(2000):
        matcher.match(parse_filter({"price": {"$lt": price}}, catalogue.fields), 0)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 200_000

"""Filters and the count of an answer hold as items are put, changed and deleted at random."""

import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shortlist.engine import Engine
from tests import generated, oracle
from tests.conftest import DATABASES, journal_on
from tests.shops import ids, import_release, put_items


@pytest.fixture(scope="module", params=DATABASES)
def changing(request, tmp_path_factory):
    items = generated.items(700)
    vectors = np.random.default_rng(0).normal(size=(700, 4))
    with journal_on(request):
        home = import_release(
            tmp_path_factory.mktemp("home"), items, vectors, (), "--index", "ivf-sq"
        )
        with Engine.open(home) as engine:
            yield engine, {item["id"]: item for item in items}


@settings(max_examples=60)
@given(
    st.integers().map(random.Random),
    st.sampled_from([0, 1, 5, 300]),
    st.lists(generated.filters, max_size=2),
)
def test_the_guarantee_holds_as_items_change(changing, rng, count, filters):
    engine, truth = changing
    donors = generated.items(50)
    changes = [
        {
            "id": f"i{rng.randrange(1000)}",
            "fields": dict(rng.sample([*rng.choice(donors).items()][1:], 2)),
        }
        for _ in range(count)
    ]
    put_items(
        engine,
        *[
            change | ({"vector": [1, 2, 3, number]} if number % 3 else {})
            for number, change in enumerate(changes)
        ],
    )
    for change in changes:
        truth[change["id"]] = truth.get(change["id"], {"id": change["id"]}) | change["fields"]
    engine.delete_item(gone := rng.choice(sorted(truth)))
    del truth[gone]
    for filter in [{"price": {"$lt": 5}}, *filters]:
        eligible = {id for id, item in truth.items() if oracle.matches(item, filter)}
        for sources in (None, ["ann"], ["fresh"]):
            found = ids(
                engine.retrieve(vector=[1, 0, 0, 1], filter=filter, k=2000, sources=sources)
            )
            assert sorted(found) == sorted(eligible)

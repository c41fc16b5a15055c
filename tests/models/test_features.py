from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from shortlist_models.features import NUMBER_BUCKETS, item_features


def token_sets(column):
    features = item_features(pa.table({"id": ["same"] * len(column), "value": column}))
    return [set(features.select(np.array([row])).tokens.tolist()) for row in range(len(column))]


@pytest.mark.parametrize(
    ("value", "alike", "other"),
    [
        ("Red mug", "Teapot, RED!", "blue cup"),
        (["a", "b"], ["b", None], []),
        (7, 7, 8),
        (0.5, 0.5, float("nan")),
        (True, True, False),
        (*[datetime(2024, 1, 1, tzinfo=UTC)] * 2, datetime(2020, 1, 1, tzinfo=UTC)),
    ],
)
def test_only_items_with_something_in_common_share_a_token(value, alike, other):
    assert token_sets(pa.chunked_array([[other, value], [None, alike]])) == [set(), {0}, set(), {0}]


def test_close_prices_share_a_bucket():
    buckets = [token for (token,) in token_sets(np.geomspace(1, 1e6, 10 * NUMBER_BUCKETS))]
    assert buckets == np.repeat(range(NUMBER_BUCKETS), 10).tolist()


@pytest.mark.parametrize("kind", [pa.string(), pa.float64(), pa.list_(pa.string())])
def test_an_empty_column_gives_no_tokens(kind):
    assert token_sets(pa.nulls(2, kind)) == [set(), set()]

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest

from shortlist_models.tokens import KNOTS, Vocabulary


def vocabulary_of(column):
    return Vocabulary().grown(pa.table({"value": column}))


def dense(vocabulary, column):
    bags = vocabulary.encode(pa.table({"value": column}))
    matrix = np.zeros((len(column), vocabulary.starts()[-1]))
    owners = np.repeat(range(len(column)), np.diff(bags.offsets))
    np.add.at(matrix, (owners, bags.tokens), bags.weights)
    return matrix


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
    column = pa.chunked_array([[other, value], [None, alike]])
    bags = dense(vocabulary_of(column), column)
    assert (bags @ bags[1] > 0).tolist() == [False, True, False, True]


def test_a_number_lies_between_its_quantiles_whatever_the_scale():
    prices = np.geomspace(1, 1e6, 1000)
    bags = dense(vocabulary_of(prices), [-5, *prices, 1e300])
    np.testing.assert_allclose(bags.sum(axis=1), 1, rtol=1e-6)
    np.testing.assert_allclose(bags @ np.arange(KNOTS), np.linspace(0, KNOTS - 1, 1002), atol=0.15)


def test_an_unknown_word_is_hashed_but_is_nothing_to_go_on_alone():
    vocabulary = vocabulary_of([f"mug rare{number}" for number in range(100)])
    one, again, other, alone = dense(vocabulary, ["mug acme", "ACME mug", "mug zeta", "acme"])
    assert one.tolist() == again.tolist() != other.tolist()
    assert not alone.any()


def test_a_grown_vocabulary_keeps_every_token_that_it_had():
    table = pa.table({"tags": [["a"], ["a", "b"]], "size": [1, 2]})
    old = Vocabulary().grown(table)
    new = old.grown(pa.table({"colour": ["red"] * 2, "tags": [["c"]] * 2}))
    assert new.starts()[-1] == old.starts()[-1] + 2
    assert (
        old.places_in(new)[old.encode(table).tokens].tolist() == new.encode(table).tokens.tolist()
    )


@pytest.mark.parametrize("kind", [pa.string(), pa.float64(), pa.list_(pa.string())])
def test_an_empty_column_gives_no_tokens(kind):
    assert vocabulary_of(pa.nulls(2, kind)).columns == []

"""A seeded catalogue with every kind of attribute, and Hypothesis's filters over it."""

import random
from datetime import UTC, datetime, timedelta

import pyarrow as pa
from hypothesis import strategies as st

START = datetime(2024, 1, 1, tzinfo=UTC)
WORDS = ["red", "green", "blue", "Émeraude", "a/b"]
HUGE = 10**9


def items(count):
    rng = random.Random(0)

    def mostly(value):
        return value if rng.random() < 0.8 else None

    return [
        {
            "id": f"i{row}",
            "colour": mostly(rng.choice(WORDS)),
            "price": mostly(rng.randrange(20) / 2),
            "seller": mostly(rng.choice([1, 2, 3, HUGE, HUGE + 1])),
            "in_stock": mostly(rng.random() < 0.7),
            "added": mostly(START + timedelta(days=rng.randrange(5))),
            "tags": mostly(rng.sample(WORDS, rng.randint(1, 3))),
        }
        for row in range(count)
    ]


def table(count):
    return pa.Table.from_pylist(items(count))


_words = st.sampled_from([*WORDS, "unused", ""])
_numbers = st.sampled_from([-1, 0, 1, 2.0, 2.5, 3, 7.25, HUGE, HUGE + 1, 1e30, -(10**30)])
_VALUES = {
    "id": st.integers(0, 400).map("i{}".format),
    "colour": _words,
    "tags": _words,
    "price": _numbers,
    "seller": _numbers,
    "in_stock": st.booleans(),
    "added": st.sampled_from(["2024-01-02", "2024-01-03T08:00:00+08:00", "2024-01-03T12:00:00Z"]),
}


def _conditions(values):
    operators = st.sampled_from(["$eq", "$ne", "$gt", "$gte", "$lt", "$lte"])
    plain = (
        values
        | st.dictionaries(operators, values, min_size=1, max_size=2)
        | st.dictionaries(st.sampled_from(["$in", "$nin"]), st.lists(values), min_size=1)
        | st.fixed_dictionaries({"$exists": st.booleans()})
    )
    return plain | st.fixed_dictionaries({"$not": plain})


filters = st.recursive(
    st.one_of(
        st.fixed_dictionaries({name: _conditions(values)}) for name, values in _VALUES.items()
    ),
    lambda inner: (
        st.dictionaries(st.sampled_from(["$and", "$or"]), st.lists(inner, max_size=3))
        | st.fixed_dictionaries({"$not": inner})
    ),
    max_leaves=5,
)

"""Whatever our parsers are given, they take it or refuse it by name. FUZZ_EXAMPLES runs longer."""

import json
import os
from collections import Counter
from contextlib import suppress
from functools import partial
from time import perf_counter
from urllib.parse import urlencode

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from xxhash import xxh3_128_hexdigest

from shortlist.api.page import PageAnswer, PageRequest
from shortlist.api.schema import Answer, Request, parse
from shortlist.api.writes import Events, ItemChanges, UserChanges
from shortlist.config import CONFIG_FILE, Scenario
from shortlist.engine import Engine, Job
from shortlist.retrieval.pipeline import Stopwatch
from shortlist.server.bodies import request_from_body, request_from_query
from shortlist_index.errors import InputError, ReleaseError
from shortlist_index.store.manifest import MANIFEST, seal, verify
from tests.servers import demo_home
from tests.shops import to_toml

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 100))
DEMO_WIDTH = 16

FIELDS = ["id", "category", "price", "in_stock", "tags", "added"]
OPERATORS = ["$eq", "$ne", "$in", "$nin", "$gt", "$gte", "$lt", "$lte", "$exists", "$not"]
WORDS = ["u1", "sku-0001", "shoes", "ann", "again", "following", "fresh", "view", "24h", "undo"]
TIMES = ["now", "now-48h", f"now+{10**20}w", f"now-{10**7}d", "now-nanh", f"{10**400}h"]
TIMES += ["0001-01-01T00:00+23:00", "9999-12-31T23:59-23:00", "2024-02-30"]
ODD = ["", "\0", "a\0b", "../x", "/", "\ud800", "é" * 300, "²"]
NUMBERS = [0, -1, 2**31, 2**63, -(2**63) - 1, 2**64, 10**400, 1e39, 1e308, -1e308, 5e-324]

texts = st.sampled_from(WORDS + FIELDS + TIMES + ODD) | st.text(max_size=5)
scalars = texts | st.sampled_from([*NUMBERS, True, False, None]) | st.integers(1, 99) | st.floats()
values = scalars | st.lists(scalars, max_size=3) | st.dictionaries(texts, scalars, max_size=2)


def objects(keys, held, most=2):
    return st.dictionaries(st.sampled_from(keys), held, min_size=1, max_size=most)


def either(*strategies):
    """Each as often as the others. `|` would flatten them, and favour the one with most parts."""
    return st.sampled_from(strategies).flatmap(lambda strategy: strategy)


# Arbitrary values are nearly always refused, so some inputs are drawn with the right types.
comparisons = objects(["$eq", "$ne", "$gt", "$lte"], st.integers(-9, 99) | st.floats(-1e30, 1e30))
typed_filters = objects(["price"], comparisons) | objects(["category", "tags"], st.text(max_size=5))
variables = objects(["$seed", "$user"], st.sampled_from(FIELDS) | scalars, 1)
operands = either(values, variables, st.lists(variables | scalars, max_size=2))
any_filters = st.recursive(
    objects(FIELDS, scalars | variables | objects(OPERATORS, operands, 1), 1) | typed_filters,
    lambda inner: objects(["$and", "$or", "$not"], inner | st.lists(inner, max_size=3), 1),
    max_leaves=3,
)
filters = either(typed_filters, any_filters)
vectors = st.sampled_from(NUMBERS).map(lambda number: [number] * DEMO_WIDTH)
typed_requests = st.fixed_dictionaries(
    {"k": st.integers(1, 10_000)},
    optional={"seed": st.sampled_from(WORDS), "filter": typed_filters, "explain": st.booleans()},
)
any_requests = objects(Request.__struct_fields__, values) | objects(["vector"], vectors)
requests = either(typed_requests, any_requests)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return Engine.open(demo_home(tmp_path_factory.mktemp("fuzz")))


def fuzz(is_accepted, *strategies, count=2 * EXAMPLES):
    """Call `is_accepted` on seeded inputs. Some must be accepted, and some refused."""
    outcomes = Counter()

    def run(arguments):
        outcomes[is_accepted(*arguments)] += 1

    settings(max_examples=count)(given(st.tuples(*strategies))(run))()
    assert min(outcomes[True], outcomes[False]) >= count // 20, outcomes


def is_answered(engine, read, text, kind=Answer):
    try:
        request = read(text)
    except InputError:
        return False
    (outcome,) = engine.answer([Job(request, perf_counter())], Stopwatch())
    if isinstance(outcome, InputError):
        return False
    parse(outcome.body, kind)  # A score of NaN would be a null, and fail the test.
    return True


def is_body_answered(engine, fields):
    return is_answered(engine, request_from_body, json.dumps({"user": "u1"} | fields).encode())


def test_any_filter_is_answered_or_refused(engine):
    fuzz(lambda filter: is_body_answered(engine, {"seed": "sku-0001", "filter": filter}), filters)


def test_any_page_is_answered_or_refused(engine):
    def is_accepted(shared, rows):
        text = json.dumps({"user": "u1", "cursor": ""} | shared | {"rows": rows}).encode()
        return is_answered(engine, partial(request_from_body, kind=PageRequest), text, PageAnswer)

    rows = st.lists(either(requests, typed_requests, objects(["filter"], filters)), max_size=3)
    fuzz(is_accepted, either(st.just({}), requests), rows)


def test_any_body_is_answered_or_refused(engine):
    assert is_body_answered(engine, {"vector": [1] * DEMO_WIDTH})
    fuzz(lambda fields: is_body_answered(engine, fields), requests)


def test_any_query_string_is_answered_or_refused(engine):
    def is_accepted(fields, noise):
        pairs = {
            name: value if isinstance(value, str) else json.dumps(value)
            for name, value in fields.items()
        }
        text = urlencode(pairs, errors="surrogatepass").encode() + noise
        return is_answered(engine, request_from_query, text)

    fuzz(is_accepted, requests, st.just(b"") | st.binary(max_size=4))


def test_no_accepted_write_breaks_a_later_read(engine):
    def are_all_accepted(event, name, fields, vector):
        writes = [
            (engine.write_events, Events, {"events": [{"user": "u1", "item": "sku-0001"} | event]}),
            (engine.write_items, ItemChanges, {"items": [{"id": name, "fields": fields}]}),
            (engine.write_items, ItemChanges, {"items": [{"id": name, "vector": vector}]}),
            (engine.write_users, UserChanges, {"users": [{"id": name, "fields": fields}]}),
        ]
        accepted = 0
        for write, kind, body in writes:
            with suppress(InputError):
                write(parse(json.dumps(body).encode(), kind))
                accepted += 1
        assert len(engine.retrieve(user="u1", k=2000, fields=FIELDS[1:]).items) > 100
        assert engine.get_user("u1").history
        return accepted == len(writes)

    event_keys = ["user", "item", "type", "time", "weight", "id", "position"]
    fuzz(
        are_all_accepted,
        either(objects(event_keys, scalars, 1), objects(["weight"], st.floats(0, 1e9))),
        st.sampled_from(["u1", "sku-0001"]) | scalars,
        either(objects([*FIELDS, "new", *ODD], values, 1), objects(["price"], st.floats(0, 1e9))),
        st.none() | vectors,
        count=EXAMPLES,
    )


def as_toml_file(tables):
    return "\n".join(f"{name} = {to_toml(table)}" for name, table in tables.items()).encode()


def test_no_config_stops_a_server_from_answering(engine):
    def is_loaded(text):
        (engine.home / CONFIG_FILE).write_bytes(text)
        try:
            engine.refresh()
            assert is_body_answered(engine, {})
            return engine.status().load_error is None
        finally:
            (engine.home / CONFIG_FILE).unlink()
            engine.refresh()

    tables = objects(Scenario.__struct_fields__, values, 1) | objects(["filter"], filters)
    sections = ["events", "scenarios", "experiments"]
    configs = either(
        objects(["defaults"], typed_requests),
        objects(["defaults"], tables),
        objects(sections, objects(WORDS, scalars | tables, 1), 1),
    )
    fuzz(is_loaded, configs.map(as_toml_file) | st.binary(max_size=20), count=EXAMPLES)


@settings(max_examples=EXAMPLES)
@given(objects(["format", "id", "created", "checksums"], values, 1) | st.binary(max_size=20))
@example({"checksums": {"a\0b": "1"}})
@example({"checksums": {"../outside": xxh3_128_hexdigest(b"1")}})
@example(b'{"unknown":' + b"[" * 100_000)
def test_any_manifest_is_read_or_called_damaged(tmp_path_factory, change):
    folder = tmp_path_factory.mktemp("release")
    for path in (folder / "vectors.npy", folder.with_name("outside")):
        path.write_bytes(b"1")
    seal(folder, "v1")
    if isinstance(change, dict):
        change = json.dumps(json.loads((folder / MANIFEST).read_bytes()) | change).encode()
    (folder / MANIFEST).write_bytes(change)
    with suppress(ReleaseError):
        assert verify(folder).checksums.keys() <= {"vectors.npy"}

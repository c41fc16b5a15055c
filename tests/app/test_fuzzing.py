"""Whatever our parsers are given, they take it or refuse it by name. FUZZ_EXAMPLES runs longer."""

import json
import os
from contextlib import suppress
from time import perf_counter
from urllib.parse import urlencode

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from xxhash import xxh3_128_hexdigest

from shortlist.api.schema import Answer, Events, ItemChanges, Request, UserChanges, parse
from shortlist.config import CONFIG_FILE, Scenario
from shortlist.engine import Engine, Job
from shortlist.retrieval.pipeline import Stopwatch
from shortlist.server.bodies import request_from_body, request_from_query
from shortlist_index.errors import InputError, ReleaseError
from shortlist_index.store.manifest import MANIFEST, seal, verify
from tests.servers import demo_home

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 100)))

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


filters = st.recursive(
    objects(FIELDS, scalars | objects(OPERATORS, values, 1), 1),
    lambda inner: objects(["$and", "$or", "$not"], inner | st.lists(inner, max_size=3), 1),
    max_leaves=3,
)
vectors = st.sampled_from(NUMBERS).map(lambda it: [it] * 24)
requests = objects(Request.__struct_fields__, values) | st.fixed_dictionaries({"vector": vectors})


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return Engine.open(demo_home(tmp_path_factory.mktemp("fuzz")))


def answer(engine, request):
    (outcome,) = engine.answer([Job(request, perf_counter())], Stopwatch())
    if not isinstance(outcome, InputError):
        parse(outcome.body, Answer)  # A score of NaN would be a null, and fail the test.


def ask(engine, read, text):
    try:
        request = read(text)
    except InputError:
        return
    answer(engine, request)


@fuzz
@given(filters)
def test_any_filter_is_answered_or_refused(engine, source):
    ask(engine, request_from_body, json.dumps({"user": "u1", "filter": source}).encode())


@fuzz
@given(requests)
def test_any_body_is_answered_or_refused(engine, fields):
    ask(engine, request_from_body, json.dumps({"user": "u1"} | fields).encode())


@fuzz
@given(requests, st.just(b"") | st.binary(max_size=4))
def test_any_query_string_is_answered_or_refused(engine, fields, noise):
    pairs = {name: it if isinstance(it, str) else json.dumps(it) for name, it in fields.items()}
    ask(engine, request_from_query, urlencode(pairs, errors="surrogatepass").encode() + noise)


@fuzz
@given(
    objects(["user", "item", "type", "time", "weight", "id", "position"], scalars, 1),
    st.sampled_from(["u1", "sku-0001"]) | scalars,
    objects([*FIELDS, "new", *ODD], values, 1),
    st.none() | vectors,
)
def test_no_accepted_write_breaks_a_later_read(engine, event, name, fields, vector):
    for write, kind, body in [
        (engine.write_events, Events, {"events": [{"user": "u1", "item": "sku-0001"} | event]}),
        (engine.write_items, ItemChanges, {"items": [{"id": name, "fields": fields}]}),
        (engine.write_items, ItemChanges, {"items": [{"id": name, "vector": vector}]}),
        (engine.write_users, UserChanges, {"users": [{"id": name, "fields": fields}]}),
    ]:
        with suppress(InputError):
            write(parse(json.dumps(body).encode(), kind))
    assert len(engine.retrieve(user="u1", k=2000, fields=FIELDS[1:]).items) > 100
    assert engine.get_user("u1").history


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(it)}" for key, it in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


tables = objects(Scenario.__struct_fields__, values, 1) | objects(["filter"], filters)
configs = (
    objects(["defaults"], tables)
    | objects(["events", "scenarios", "experiments"], objects(WORDS, scalars | tables, 1), 1)
).map(lambda it: "\n".join(f"{name} = {toml(table)}" for name, table in it.items()).encode())


@fuzz
@given(configs | st.binary(max_size=20))
def test_no_config_stops_a_server_from_answering(engine, text):
    (engine.home / CONFIG_FILE).write_bytes(text)
    try:
        engine.refresh()
        answer(engine, Request(user="u1"))
    finally:
        (engine.home / CONFIG_FILE).unlink()
        engine.refresh()


@fuzz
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

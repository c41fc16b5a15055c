"""Small releases, built through the command line."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.conftest import run_cli


def import_release(home, items, vectors, events=(), *options):
    """`items` are ids or dicts; `events` are (user, item), then perhaps a type and a time."""
    files = home.with_name(f"{home.name}-files")
    files.mkdir(exist_ok=True)
    rows = [item if isinstance(item, dict) else {"id": item} for item in items]
    pq.write_table(pa.Table.from_pylist(rows), files / "items.parquet")
    np.save(files / "vectors.npy", np.array(vectors, np.float32))
    options = ["--items", files / "items.parquet", "--vectors", files / "vectors.npy", *options]
    if events:
        names = ("user_id", "item_id", "event_type", "timestamp")
        log = pa.Table.from_pylist([dict(zip(names, event, strict=False)) for event in events])
        pq.write_table(log, files / "events.parquet")
        options += ["--events", files / "events.parquet"]
    result = run_cli("import", "--home", home, *options)
    assert result.status == 0, result.err
    return home


def keep_shoppers(folder, count):
    """Cut the demo shop's log down to its first shoppers, who take less time to train on."""
    header, *rows = (folder / "events.csv").read_text().splitlines(keepends=True)
    kept = {f"u{number + 1}" for number in range(count)}
    rows = [row for row in rows if row.partition(",")[0] in kept]
    (folder / "events.csv").write_text("".join([header, *rows]))


def to_toml(value):
    """As an inline value."""
    if isinstance(value, dict):
        pairs = (f"{to_toml(key)} = {to_toml(held)}" for key, held in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(to_toml, value))}]"
    return repr(value) if isinstance(value, float) else json.dumps(value)


def fan(count):
    """Unit vectors, each a little further from the first."""
    angles = np.linspace(0, 1.5, count)
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def ids(answer):
    return [item.id for item in answer.items]


def post(engine, *events):
    """Each is a dict, or (user, item) and perhaps a type."""
    names = ("user", "item", "type")
    rows = [
        event if isinstance(event, dict) else dict(zip(names, event, strict=False))
        for event in events
    ]
    engine.add_events(rows)


def put_items(engine, *items):
    engine.put_items(items)


def put_users(engine, *users):
    engine.put_users(users)

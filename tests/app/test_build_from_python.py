from datetime import UTC, datetime

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from shortlist import (
    Engine,
    InputError,
    ReadOptions,
    ReleaseOptions,
    TrainOptions,
    import_vectors,
    train,
)
from tests.shops import fan, import_release

NAMES = ["007", "7", "a/b", "NA", "1E2"]
ITEMS = [{"id": name, "price": 1.5 * row, "tags": ["x", name]} for row, name in enumerate(NAMES)]
EVENTS = [
    (f"u{user}", NAMES[(user + step) % 5], "view", datetime(2026, 1, 1 + step, tzinfo=UTC))
    for user in range(8)
    for step in range(2)
]
LOG = pa.table([*zip(*EVENTS, strict=True)], ["user_id", "item_id", "event_type", "timestamp"])


def answers(home):
    with Engine.open(home) as engine:
        asked = [{"user": f"u{user}", "fields": ["price", "tags"]} for user in range(9)]
        return [answer.items for answer in engine.retrieve_batch(asked)]


def test_frames_and_arrays_give_the_release_that_the_command_line_gives(tmp_path, capfd):
    expected = answers(import_release(tmp_path / "cli", ITEMS, fan(5), EVENTS))
    items = pa.Table.from_pylist(ITEMS).append_column("__index_level_0__", [[9, 8, 7, 6, 5]])
    events = [LOG[:5], duckdb.from_arrow(LOG[5:])]
    built = import_vectors(
        items, fan(5).astype(np.float32), events=events, home=tmp_path / "frames"
    )
    assert built.live and built.read.events == 16
    assert [*built.read.items.attributes] == ["price", "tags"]
    files = tmp_path / "cli-files"
    import_vectors(
        files / "items.parquet",
        str(files / "vectors.npy"),
        events=f"{files}/ev*.parquet",
        home=str(tmp_path / "paths"),
    )
    assert answers(tmp_path / "frames") == answers(tmp_path / "paths") == expected
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda home: train(LOG, home=home, reading=ReadOptions(user_col="who")), "who"),
        (lambda home: train({"user": [1, "a"], "item": [1, 2]}, home=home), "one type"),
        (lambda home: train(42, home=home), "data frame"),
        (lambda home: train(LOG, home=home, release=ReleaseOptions(index="flat")), "hnsw"),
        (lambda home: train(LOG, home=home, training=TrainOptions(dim=0)), "dim"),
        (lambda home: import_vectors(LOG, fan(5), home=home, metric="l2"), "cosine"),
        (lambda home: import_vectors(pa.table({"id": NAMES}), fan(4), home=home), "4 rows"),
    ],
)
def test_bad_input_names_its_cause_and_publishes_nothing(tmp_path, build, words):
    with pytest.raises(InputError, match=words):
        build(tmp_path)
    assert not [*tmp_path.glob("releases/*")]

"""A list means the same in a file, in a write and in a filter."""

import json

import numpy as np
import pytest

from shortlist.engine import Engine
from tests.shops import fan, ids

CATS = {"a": [12, 15], "b": [], "c": "12|x", "d": "x", "e": [" 15", ""]}


@pytest.mark.parametrize("is_written", [False, True])
def test_a_list_means_the_same_in_a_file_and_in_a_write(cli, tmp_path, is_written):
    rows = [{"id": id, "cats": ["old"] if is_written else cats} for id, cats in CATS.items()]
    (tmp_path / "items.json").write_text(json.dumps(rows))
    np.save(tmp_path / "vectors.npy", fan(len(rows)))
    files = "--items", tmp_path / "items.json", "--vectors", tmp_path / "vectors.npy"
    assert cli("import", *files, "--home", tmp_path).status == 0
    if is_written:
        with Engine.open(tmp_path) as engine:
            engine.put_items({"id": id, "fields": {"cats": cats}} for id, cats in CATS.items())

    for _ in ("before", "after a re-index"):
        with Engine.open(tmp_path) as engine:
            assert engine.get_item("a").fields == {"cats": ["12", "15"]}
            for condition, found in [
                (12, "ac"),
                ("12", "ac"),
                ({"$in": [15, "x"]}, "acde"),
                ({"$exists": False}, "b"),
            ]:
                assert sorted(ids(engine.retrieve(filter={"cats": condition}))) == [*found]
        assert cli("releases", "reindex", "--home", tmp_path).status == 0

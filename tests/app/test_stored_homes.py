"""A home that an earlier version wrote still opens, takes writes and rebuilds."""

import shutil

import pytest

from shortlist.engine import Engine
from shortlist_index.errors import NotFoundError
from tests.shops import ids, post, put_items
from tests.stored_home import CURRENT, FIXTURES


@pytest.mark.parametrize(
    "archive", sorted({CURRENT, *FIXTURES.glob("home-*.zip")}), ids=lambda it: it.stem
)
def test_a_stored_home_holds_all_that_was_written(archive, tmp_path, cli):
    assert archive.stat().st_size < 100_000
    shutil.unpack_archive(archive, tmp_path)
    engine = Engine.open(tmp_path)
    post(engine, {"user": "u0", "item": "d", "id": "order-1"})
    put_items(engine, {"id": "new", "fields": {"author": "w0"}})
    for _ in range(2):
        assert [it.item for it in engine.get_user("u0").history] == [*"abcde"]
        answer = engine.retrieve(user="u0", exclude_seen=False, k=6)
        assert (sorted(ids(answer)), answer.flags) == ([*"acdfn", "new"], [])
        assert ids(engine.retrieve(vector=[1, 0], sources=["ann"], k=1)) == ["n"]
        assert sorted(ids(engine.retrieve(user="visitor", sources=["following"]))) == [*"dfn"]
        assert engine.get_user("m").fields == {"age": 30}
        assert engine.get_item("new").has_vector
        with pytest.raises(NotFoundError):
            engine.get_user("u1")
        assert cli("releases", "reindex", "--home", tmp_path).status == 0
        engine.refresh()

"""A lost journal is never taken for a new one, and a backup is a whole home."""

import shutil
import threading

import pytest

from shortlist.api.errors import NotFoundError
from shortlist.engine import Engine
from shortlist_index.errors import ShortlistError
from tests.shops import fan, ids, import_release, post

ITEMS = [{"id": id, "in_stock": id != "c"} for id in "abcd"]
EVENTS = [("old", "a", "view", 1704067200), ("kept", "a", "view", 1704067200)]


def build(home, name):
    return import_release(home, ITEMS, fan(4), EVENTS, "--name", name)


def written_home(folder):
    home = build(build(folder / "home", "v1"), "v2")
    (home / "shortlist.toml").write_text("defaults.filter = { in_stock = true }")
    with Engine.open(home) as engine:
        engine.erase_user("old")
        engine.delete_item("b")
    return home


@pytest.mark.parametrize("damage", ["truncated", "deleted"])
def test_a_lost_journal_is_refused_until_it_is_reset_on_purpose(tmp_path, cli, damage):
    home = written_home(tmp_path)
    assert cli("journal", "reset", "--home", home).status == 2
    for path in home.glob("journal*"):
        path.write_bytes(b"") if damage == "truncated" else path.unlink()
    for _ in range(2):
        with pytest.raises(ShortlistError, match="shortlist journal reset"):
            Engine.open(home)
        assert "shortlist journal reset" in cli("releases", "reindex", "--home", home).err
    assert cli("journal", "reset", "--home", home).status == 0
    assert sorted(ids(Engine.open(home).retrieve())) == [*"abd"]


def test_a_release_that_is_copied_to_a_new_home_starts(tmp_path, cli):
    home = written_home(tmp_path)
    assert cli("releases", "reindex", "--home", home).status == 0
    shutil.copytree(home / "releases", tmp_path / "new" / "releases")
    assert sorted(ids(Engine.open(tmp_path / "new").retrieve())) == [*"acd"]


def test_a_home_on_postgres_refuses_to_start_without_its_journal(tmp_path, postgres, monkeypatch):
    monkeypatch.setenv("SHORTLIST_JOURNAL", postgres.new_url())
    home = written_home(tmp_path)
    for url, cause in ((postgres.new_url(), "empty"), ("", "SHORTLIST_JOURNAL is not set")):
        monkeypatch.setenv("SHORTLIST_JOURNAL", url)
        with pytest.raises(ShortlistError, match=f"{cause}.*shortlist journal reset"):
            Engine.open(home)


@pytest.mark.parametrize("is_shared", [False, True], ids=["one machine", "several machines"])
def test_a_backup_of_a_running_home_is_a_whole_home(tmp_path, cli, request, monkeypatch, is_shared):
    if is_shared:
        monkeypatch.setenv("SHORTLIST_JOURNAL", request.getfixturevalue("postgres").new_url())
        monkeypatch.setenv("SHORTLIST_RELEASES", f"file://{tmp_path}/store")
    engine, backup = Engine.open(written_home(tmp_path)), tmp_path / "backups" / "monday"
    is_done = threading.Event()

    def write():
        while not is_done.wait(0.001):
            post(engine, *[("busy", "a")] * 3)

    post(engine, *[("busy", "a")] * 3)
    (writer := threading.Thread(target=write)).start()
    result = cli("backup", backup, "--home", engine.home)
    is_done.set()
    writer.join()
    assert result.status == 0, result.err
    assert "not empty" in cli("backup", backup, "--home", engine.home).err

    for name in ("SHORTLIST_JOURNAL", "SHORTLIST_RELEASES"):
        monkeypatch.delenv(name, raising=False)
    for release in ("v2", "v1"):
        restored = Engine.open(backup)
        answer = restored.retrieve()
        assert (answer.release, sorted(ids(answer))) == (release, ["a", "d"])
        assert len(restored.get_user("busy").history) % 3 == 0
        with pytest.raises(NotFoundError):
            restored.get_user("old")
        cli("releases", "rollback", "--home", backup)


def test_a_backup_that_fails_leaves_nothing_that_looks_like_a_home(tmp_path, cli):
    home = written_home(tmp_path)
    (home / "releases" / "v2" / "vectors.npy").write_bytes(b"")
    result = cli("backup", tmp_path / "backups" / "monday", "--home", home)
    assert (result.status, "damaged" in result.err) == (2, True)
    assert not [*(tmp_path / "backups").iterdir()]

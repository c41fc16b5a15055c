"""Releases at an fsspec URL: on a real S3 server, and on a plain folder."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("fsspec")  # `make test-gpu` has none.

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shortlist.engine import Engine
from shortlist_index.errors import InputError, ReleaseError
from shortlist_index.store import shared
from shortlist_index.store.bucket import Bucket
from shortlist_index.store.disk import Hold
from shortlist_index.store.shared import SharedStore
from tests.shops import fan, import_release

pytestmark = pytest.mark.xdist_group("s3")  # Its server is slow to start, so they share one.


@pytest.fixture(params=["s3", "file"])
def url(request, tmp_path):
    if request.param == "file":
        return f"file://{tmp_path}/shared"
    return f"{request.getfixturevalue('s3')}/{secrets.token_hex(4)}"


@pytest.fixture
def machine(url, tmp_path):
    return lambda: SharedStore(tmp_path / secrets.token_hex(4), url)


def publish(store, name, text="weights"):
    with store.building(name) as folder:
        (folder / "items").mkdir()
        (folder / "items" / "ids[0]").write_text(name)
        (folder / "tower").write_text(text)


def test_every_machine_follows_a_promotion_and_a_rollback(machine):
    builder, replica = machine(), machine()
    for name in ("z", "a"):
        publish(builder, name)
        builder.promote(name)
        assert (replica.live_folder() / "items" / "ids[0]").read_text() == name
    assert replica.ids() == ["z", "a"]
    assert machine().rollback() == "z"
    assert builder.promoted() == replica.promoted() == ["z"]
    with pytest.raises(InputError, match="exists already"):
        publish(machine(), "a")


def test_of_rival_builds_one_goes_live(machine):
    stores = {f"v{number}": machine() for number in range(4)}
    for name, store in stores.items():
        publish(store, name)
    with ThreadPoolExecutor(4) as threads:
        won = [*threads.map(lambda name: stores[name].promote(name, only_from=[]), stores)]
    assert sum(won) == 1
    assert machine().promoted() == [f"v{won.index(True)}"]


def test_the_store_refuses_to_create_an_object_twice(url):
    assert [Bucket(url).create("pointer", text) for text in (b"1", b"2")] == [True, False]
    assert Bucket(url).read("pointer") == b"1"


def test_a_folder_refuses_a_rival_that_looked_before_the_winner_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(LocalFileSystem, "exists", lambda *_: False)
    bucket = Bucket(f"file://{tmp_path}")
    assert [bucket.create("pointer", text) for text in (b"1", b"2")] == [True, False]


def test_an_upload_that_was_killed_is_no_release_and_is_pruned_later(machine, url, monkeypatch):
    def half(self, source, folder, names):
        upload(self, source, folder, [*names][:1])
        raise KeyboardInterrupt

    upload, replica = Bucket.upload, machine()
    with monkeypatch.context() as killed, pytest.raises(KeyboardInterrupt):
        killed.setattr(Bucket, "upload", half)
        killed.setattr(SharedStore, "_drop_claim", lambda *_: None)
        publish(machine(), "v1")
    assert replica.ids() == []
    for use in (replica.folder, replica.promote):
        with pytest.raises(ReleaseError, match="no release named"):
            use("v1")
    replica.prune([])
    assert Bucket(url).read("v1/items/ids[0]")  # It may still be under way.
    monkeypatch.setattr(shared, "_ABANDONED_SECONDS", -1)
    replica.prune([])
    assert Bucket(url).read("v1/items/ids[0]") is None
    publish(machine(), "v1")


@pytest.mark.parametrize("damage", ["missing", "changed"])
def test_a_damaged_release_never_reaches_the_cache(machine, url, damage):
    builder, replica = machine(), machine()
    publish(builder, "v1")
    fs, root = fsspec.url_to_fs(url)
    fs.rm(f"{root}/v1/tower") if damage == "missing" else fs.pipe(f"{root}/v1/tower", b"weigh")
    for use in (replica.folder, builder.verify):
        with pytest.raises(ReleaseError, match="v1 is damaged: tower"):
            use("v1")
    assert not [*replica.home.rglob("manifest.json")]


def test_a_name_that_is_used_again_is_not_served_from_the_cache(machine):
    builder, replica = machine(), machine()
    for text in ("old", "new"):
        publish(builder, "v1", text)
        assert (replica.folder("v1") / "tower").read_text() == text
        assert builder.prune(["v1"]) == ["v1"]


def test_the_cache_keeps_only_what_is_in_use(machine, monkeypatch):
    builder, replica = machine(), machine()
    for name in ("held", "dropped", "new"):
        publish(builder, name)
    _hold = Hold(replica.folder("held"))
    replica.folder("dropped")
    monkeypatch.setattr(shared, "_UNUSED_SECONDS", -1)
    replica.folder("new")
    assert {path.parent.name for path in replica.home.rglob("tower")} == {"held", "new"}


def test_an_outage_of_the_store_leaves_the_release_serving(tmp_path, monkeypatch):
    def fail(*_):
        raise ConnectionError("unplugged")

    monkeypatch.setenv("SHORTLIST_RELEASES", f"file://{tmp_path}/shared")
    monkeypatch.setattr(shared, "_POLL_SECONDS", 0)
    import_release(tmp_path / "builder", [*"ab"], fan(2))
    with Engine.open(tmp_path / "replica") as engine:
        with monkeypatch.context() as outage:
            outage.setattr(LocalFileSystem, "cat_file", fail)
            engine.refresh()
            assert "unplugged" in engine.status().load_error
            assert len(engine.retrieve().items) == 2
        engine.refresh()
        assert engine.status().load_error is None


def test_a_pointer_that_a_crash_left_empty_is_passed_over(machine, url):
    store = machine()
    for name in ("v1", "v2"):
        publish(store, name)
    store.promote("v1")
    assert Bucket(url).create("_live/0000000002", b"")
    assert machine().promoted() == ["v1"]
    store.promote("v2")
    assert machine().promoted() == ["v2", "v1"]

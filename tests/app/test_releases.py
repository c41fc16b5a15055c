"""The release store's commands, the gate, and the builds that need no files."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from shortlist.api.errors import NotFoundError
from shortlist.build import inputs
from shortlist.engine import Engine
from shortlist.release import Release
from shortlist.server.supervisor import RebuildScheduler
from shortlist_index.errors import InputError
from shortlist_index.store.releases import ReleaseStore
from tests.conftest import run_cli
from tests.servers import FULL, demo_home, eventually, serving
from tests.shops import fan, ids, import_release, post
from tests.towers import node, save_tower

EVENTS = [("old", "a", "view", 1704067200), ("x", "b", "view", 1704067201)]


def build(home, name, *options):
    return import_release(home, [*"abc"], fan(3), EVENTS, "--name", name, *options)


def releases(home, *arguments):
    return run_cli("releases", *arguments, "--home", home)


def states(home):
    return {
        release["id"]: release["state"]
        for release in json.loads(releases(home, "list", "--json").out)
    }


def two_releases(home):
    build(build(home, "v1"), "v2")


@pytest.fixture
def home(built_once, tmp_path):
    return built_once(two_releases, tmp_path / "home")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    assert run_cli("demo", "--write-data", folder).status == 0
    return folder


def test_releases_are_listed_promoted_and_rolled_back(home):
    build(home, "v3", "--no-promote")
    assert states(home) == {"v1": "previous", "v2": "live", "v3": ""}
    assert (home / "releases" / "v3").stat().st_mode == (home / "releases").stat().st_mode
    assert releases(home, "promote", "v3").status == 0
    assert "v3  live" in releases(home, "list").out
    assert [releases(home, "rollback").out.split()[1] for _ in range(2)] == ["v2", "v1"]
    for arguments in (["rollback"], ["promote", "v9"], ["verify", ".."]):
        assert releases(home, *arguments).status == 2
    assert states(home) == {"v1": "live", "v2": "", "v3": ""}


def test_each_change_to_the_store_can_be_reported_as_json(home):
    build(home, "v3", "--no-promote")
    commands = ["promote", "v3"], ["rollback"], ["prune"]
    reports = [json.loads(releases(home, *command, "--json").out) for command in commands]
    assert reports == [{"live": "v3"}, {"live": "v2"}, {"pruned": ["v3"]}]
    assert json.loads(releases(home, "reindex", "--json").out)["live"] is True


def test_a_damaged_release_is_named_never_returned_to_and_can_be_replaced(home):
    for name in ("v1", "v2"):
        (home / "releases" / name / "about.json").write_text("{")
    assert "about.json does not match" in releases(home, "rollback").err
    build(home, "v3")
    result = releases(home, "verify", "--json")
    assert (result.status, [*map(bool, json.loads(result.out).values())]) == (
        1,
        [True, True, False],
    )
    assert states(home) == {"v1": "unreadable", "v2": "previous unreadable", "v3": "live"}
    post(Engine.open(home), ("u", "a"))
    assert releases(home, "prune", "--events-older-than", "1d").out == "Pruned v1.\n"


def test_another_releases_tower_of_the_same_shapes_is_refused_by_checksum(tmp_path):
    home, nodes = tmp_path / "home", [node("Gather", "table context.slot", "query")]
    for name, value in (("v1", 1), ("v2", 2)):
        inputs, table = {"context.slot": (np.int64,)}, np.full((1, 2), value, np.float32)
        tower = save_tower(tmp_path / "tower.onnx", inputs, nodes, table=table)
        build(home, name, "--tower", tower)
    engine, store = Engine.open(home), ReleaseStore(home)
    shutil.copy(store.folder("v2") / "user_tower.onnx", store.folder("v1"))
    store.promote("v1")
    engine.refresh()
    assert "user_tower.onnx does not match" in engine.status().load_error
    assert engine.retrieve(user="old").release == "v2"


def test_a_build_cannot_undo_a_rollback(home, monkeypatch):
    read = inputs.read

    def read_during_a_rollback(*arguments):
        assert ReleaseStore(home).rollback() == "v1"
        return read(*arguments)

    monkeypatch.setattr(inputs, "read", read_during_a_rollback)
    with pytest.raises(AssertionError, match="changed while it was being built"):
        build(home, "v3")
    assert states(home) == {"v1": "live", "v2": "", "v3": ""}


def test_prune_spares_the_live_the_previous_and_those_in_use(home):
    engine, held = Engine.open(home), Release.open(home / "releases" / "v1")
    build(build(home, "v3"), "v4")
    build(home, "v5", "--no-promote")
    engine.refresh()
    assert releases(home, "prune", "--keep", 1).out == "Pruned v2.\n"
    del held
    assert releases(home, "prune").out == "Pruned v1, v5.\n"
    assert states(home) == {"v3": "previous", "v4": "live"}


def test_retention_drops_only_events_that_every_release_holds(home):
    engine = Engine.open(home)
    post(engine, {"user": "u", "item": "a", "time": "2024-01-01"})
    for journalled, *options in ([1], [1], [0, "--previous"]):
        assert releases(home, "prune", "--events-older-than", "90d", *options).status == 0
        with closing(sqlite3.connect(home / "journal.sqlite")) as journal:
            assert journal.execute("SELECT count(*) FROM events").fetchone() == (journalled,)
        assert releases(home, "reindex").status == 0
        engine.refresh()
        assert [event.item for event in engine.get_user("u").history] == ["a"]


def test_erasure_takes_an_event_that_a_fast_clock_dated_later(home):
    engine, later = Engine.open(home), datetime.now(UTC) + timedelta(hours=8)
    post(engine, {"user": "u", "item": "a", "time": later.isoformat()})
    assert releases(home, "reindex").status == 0
    engine.erase_user("u")
    assert releases(home, "reindex").status == 0
    with pytest.raises(NotFoundError):
        Engine.open(home).get_user("u")


def test_erasure_takes_a_users_events_out_of_every_workers_trends(home):
    engine = Engine.open(home)
    post(engine, ("u", "c"), ("v", "c"))
    assert engine.retrieve(sources=["trending"], k=1).items[0].score == 2
    Engine.open(home).erase_user("u")
    assert engine.retrieve(sources=["trending"], k=1).items[0].score == 1


def test_a_wipe_that_a_reader_held_up_fails_and_stays_owed(home, monkeypatch):
    monkeypatch.setattr("shortlist.journal.sqlite._BUSY_SECONDS", 0.01)
    post(engine := Engine.open(home), ("erased-user", "a"))
    with closing(sqlite3.connect(home / "journal.sqlite")) as reader:
        reader.executescript("BEGIN; SELECT * FROM events")
        engine.erase_user("erased-user")
        result = releases(home, "prune")
        assert (result.status != 0, "still reading" in result.err) == (True, True)
    assert releases(home, "prune").status == 0
    assert not any(b"erased-user" in path.read_bytes() for path in home.glob("journal*"))


def test_a_newer_journal_is_refused_by_name(home):
    post(Engine.open(home), ("u", "a"))
    with closing(sqlite3.connect(home / "journal.sqlite")) as journal, journal:
        journal.execute("UPDATE head SET format = 99")
    with pytest.raises(InputError, match="journal has format 99"):
        Engine.open(home)
    for command in ("reindex", "prune"):
        result = releases(home, command)
        assert (result.status, "format 99" in result.err) == (2, True)


def test_a_release_that_no_server_could_start_with_is_held_back(home):
    import_release(home, [{"id": "a", "stock": 1}], fan(1), (), "--name", "v3")
    (home / "shortlist.toml").write_text("defaults.filter = { stock = 1 }")
    with pytest.raises(AssertionError, match="`defaults` does not suit release v4"):
        build(home, "v4")
    assert Engine.open(home).retrieve().release == "v3"


STOCKED = [{"id": "a", "in_stock": True}, {"id": "b", "in_stock": False}]
IN_STOCK = '[defaults]\nfilter = { in_stock = { "$ne" = false } }\n'


@pytest.mark.parametrize("bad_edit", ["", 'fields = ["typo"]'])
def test_a_release_that_cannot_be_served_is_not_promoted_or_returned_to(home, bad_edit):
    import_release(home, STOCKED, fan(2), (), "--name", "v3")
    (home / "shortlist.toml").write_text(IN_STOCK + bad_edit)
    for command in (["rollback"], ["promote", "v1"]):
        result = releases(home, *command)
        assert (result.status, "in_stock" in result.err) == (2, True)
    with pytest.raises(AssertionError, match="in_stock"):
        build(home, "v4")
    assert ReleaseStore(home).promoted() == ["v3", "v2", "v1"]


def test_a_bad_edit_holds_back_no_build_and_no_rollback(home):
    (home / "shortlist.toml").write_text(IN_STOCK)
    build(home, "v3")
    assert releases(home, "rollback").status == 0


def test_a_first_release_that_cannot_be_served_is_held_back(tmp_path):
    (home := tmp_path / "home").mkdir()
    (home / "shortlist.toml").write_text(IN_STOCK)
    with pytest.raises(AssertionError, match="does not suit release v1"):
        build(home, "v1")


def test_a_field_that_was_written_later_lets_an_old_release_be_served(home):
    Engine.open(home).put_items([{"id": "b", "fields": {"in_stock": False}}])
    build(home, "v3")
    (home / "shortlist.toml").write_text(IN_STOCK)
    assert releases(home, "rollback").status == 0
    assert {*ids(Engine.open(home).retrieve())} == {"a", "c"}


def test_a_filter_takes_hold_once_an_item_has_its_field(home):
    engine, other_worker = Engine.open(home), Engine.open(home)
    (home / "shortlist.toml").write_text(IN_STOCK)
    engine.refresh()
    assert "in_stock" in engine.status().load_error
    other_worker.put_items([{"id": "b", "fields": {"in_stock": False}}])
    engine.refresh()
    assert ({*ids(engine.retrieve())}, engine.status().load_error) == ({"a", "c"}, None)


def reindex(home, command="upkeep"):
    """As a server would, after a write. Returns the new release."""
    with Engine.open(home) as engine:
        post(engine, ("u", "a"))
    with mock.patch("os.nice"):
        assert releases(home, command).status == 0
    return ReleaseStore(home).promoted()[0]


@pytest.mark.parametrize("command", ["upkeep", "reindex"])
def test_a_rollback_returns_to_the_previous_model_as_it_was_last_indexed(home, command):
    good = reindex(home, command)
    build(home, "bad")
    for _ in range(4):
        latest = reindex(home, command)
    assert releases(home, "prune").status == 0
    assert states(home) == {good: "previous", latest: "live"}
    assert releases(home, "rollback").out.split()[1] == good
    assert len(Engine.open(home).get_user("u").history) == 5


def test_with_one_model_a_rollback_undoes_the_latest_reindex(tmp_path):
    home = build(tmp_path / "home", "v1")
    first, second = reindex(home), reindex(home)
    assert releases(home, "prune").out == "Pruned v1.\n"
    assert states(home) == {first: "previous", second: "live"}
    build(home, "v2")
    assert ReleaseStore(home).promoted() == ["v2", second]


def during_the_next_build(monkeypatch, *actions):
    read = inputs.read

    def interrupted(*arguments):
        for action in actions:
            action()
        return read(*arguments)

    monkeypatch.setattr(inputs, "read", interrupted)


def test_an_automatic_build_that_ends_first_does_not_hold_back_the_operators(home, monkeypatch):
    during_the_next_build(monkeypatch, lambda: reindex(home))
    assert states(build(home, "v3"))["v3"] == "live"


def test_a_reindex_does_not_hide_a_rollback_from_a_build(home, monkeypatch):
    during_the_next_build(monkeypatch, lambda: releases(home, "rollback"), lambda: reindex(home))
    with pytest.raises(AssertionError, match="changed while it was being built"):
        build(home, "v3")


def test_a_server_ends_its_own_build_for_the_operators(home, tmp_path, monkeypatch):
    endless = """
import pathlib, signal, sys
from shortlist_index.store.releases import ReleaseStore
store = ReleaseStore(pathlib.Path(sys.argv[1]))
with store.building(store.new_id() + "-auto"):
    print(flush=True)
    signal.pause()
"""
    with subprocess.Popen([sys.executable, "-c", endless, home], stdout=subprocess.PIPE) as own:
        try:
            own.stdout.readline()
            assert states(build(home, "v3"))["v3"] == "live"
            upkeep = RebuildScheduler(SimpleNamespace(home=home, retrain_seconds=1e-9), tmp_path)
            with monkeypatch.context() as patch:
                patch.setattr(subprocess, "Popen", lambda *_, **__: own)
                upkeep.tick()
            upkeep.tick()
            assert own.poll() is None
            with ReleaseStore(home).building("v4"):
                upkeep.tick()
                assert own.poll() == -signal.SIGTERM
        finally:
            own.kill()


FULL_DISK = """
mount -t tmpfs -o size=4m none "$1" && cp -a "$2/." "$1" || exit 77
fill() { cat /dev/zero >> "$1/filler" 2> /dev/null; }
fill "$1"; "$0" -m shortlist releases rollback --home "$1"
fill "$1"; "$0" -m shortlist releases prune --home "$1"
"""


def test_rollback_and_prune_work_on_a_full_disk(home, tmp_path):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("A small disk needs a mount namespace.")
    build(build(home, "v3"), "v4")
    with Engine.open(home) as engine:
        post(engine, ("u", "a"))
    (disk := tmp_path / "disk").mkdir()
    command = ["unshare", "-rm", "sh", "-c", FULL_DISK, sys.executable, disk, home]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("A small disk cannot be mounted here.")
    assert result.stdout == "Release v3 is live.\nPruned v1, v4.\n", result.stderr


def test_prune_names_what_an_interrupted_prune_or_build_left(home):
    (home / "releases" / "_pruned.v0").mkdir()
    (home / "releases" / "_building").mkdir()
    assert releases(home, "prune").out == "Pruned v0, an unfinished build.\n"


def test_the_gate_holds_back_shuffled_vectors_and_passes_the_same_ones_turned(shop, tmp_path):
    trained = Engine.open(demo_home(tmp_path)).view.release
    vectors, home = trained.vectors[np.argsort(trained.item_lines)], tmp_path / "imported"

    def imported(name, vectors):
        np.save(tmp_path / "vectors.npy", vectors)
        files = "--items", shop / "items.csv", "--events", shop / "events.csv"
        options = "--vectors", tmp_path / "vectors.npy", "--name", name, "--home", home
        return run_cli("import", *files, *options)

    assert imported("v1", vectors).status == imported("v2", -vectors).status == 0
    result = imported("shuffled", np.random.default_rng(0).permutation(vectors))
    assert (result.status, "measurably worse than v2" in result.err) == (1, True)
    assert states(home) == {"v1": "previous", "v2": "live", "shuffled": ""}


@pytest.mark.skipif(not FULL, reason="The next test retrains on the same events, from no file.")
def test_the_gate_passes_a_retrain_on_the_same_file(shop, tmp_path):
    files = shop / "events.csv", "--items", shop / "items.csv"
    options = "--dim", 24, "--layers", 64, "--seed", 1, "--home", demo_home(tmp_path)
    result = run_cli("train", *files, *options)
    assert result.status == 0, result.err


def test_train_with_no_files_learns_what_was_written_and_forgets_who_was_erased(tmp_path):
    engine = Engine.open(home := demo_home(tmp_path))
    before = engine.get_user("u1").history
    erased = max(engine.sample(10_000).users, key=lambda user: (len(user), user))
    post(engine, ("u1", "sku-0001"), ("newcomer", "sku-0002"), ("erased-user", "sku-0002"))
    for user in (erased, "erased-user"):
        engine.erase_user(user)
    engine.delete_item("sku-0003")
    result = run_cli("train", "--dim", 24, "--layers", 64, "--name", "v2", "--home", home)
    assert result.status == 0, result.err
    assert releases(home, "reindex").status == 0
    engine.refresh()
    assert releases(home, "prune", "--previous").out == "Pruned demo, v2.\n"
    assert not any(
        b"erased-user" in path.read_bytes() for path in home.rglob("*") if path.is_file()
    )

    # The release alone must now hold it all.
    shutil.copytree(home / "releases", tmp_path / "alone" / "releases")
    alone = Engine.open(tmp_path / "alone")
    assert alone.get_user("u1").history[:-1] == before
    assert [event.item for event in alone.get_user("newcomer").history] == ["sku-0002"]
    assert ids(alone.retrieve(filter={"id": "sku-0003"})) == []
    assert erased not in alone.sample(10_000).users


def test_an_empty_home_gets_a_trained_release_from_writes_alone(tmp_path):
    tastes = {f"{taste}-{n}": taste for taste in ("tea", "golf") for n in range(10)}
    dice = np.random.default_rng(0)
    events = [
        {"user": f"u{user}", "item": f"{['tea', 'golf'][user % 2]}-{n}"}
        for user in range(40)
        for n in dice.permutation(10)[:5]
    ]
    items = [{"id": id, "fields": {"taste": taste}} for id, taste in tastes.items()]
    with serving(tmp_path / "home", "--retrain-every", "2s") as server:
        assert server.ids(user="u0") == []
        assert server.put("/v1/items", json={"items": items}).status_code == 200
        assert server.post("/v1/events", json={"events": events}).status_code == 200
        assert len(server.ids(user="u0", k=20, filter={"taste": "tea"})) == 5
        eventually(lambda: server.get("/v1/status").json()["items_without_vector"] == 0, 120)
        assert {tastes[item] for item in server.ids(user="u0", k=3)} == {"tea"}


def test_upkeep_builds_only_what_is_new_and_prunes_only_its_own(home, monkeypatch):
    monkeypatch.setattr("os.nice", int)
    for count in (3, 4, 5, 5):
        post(Engine.open(home), ("u", "a"))
        for _ in range(2):
            assert releases(home, "upkeep", "--retrain").status == 0
            assert len(states(home)) == count
    assert [*states(home)][:2] == ["v1", "v2"]


def test_a_server_reindexes_by_itself_once_many_items_have_changed(home):
    with serving(home) as server:
        for start in (0, 10_000):
            items = [{"id": row, "vector": [-1, -row]} for row in range(start, start + 10_000)]
            assert server.put("/v1/items", json={"items": items}).status_code == 200
        # No request arrives meanwhile.
        eventually(lambda: ReleaseStore(home).promoted()[0] != "v2", 120)
        eventually(lambda: server.get("/v1/status").json()["journal"]["changed_items"] == 0)
        assert server.ids(vector=[0, -1], k=1, sources=["ann"]) == ["19999"]

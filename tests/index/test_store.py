import ast
import gc
import json
import subprocess
import sys

import numpy as np
import pytest

from shortlist_index.errors import InputError, ReleaseError, UnavailableError
from shortlist_index.store.files import load_array
from shortlist_index.store.manifest import FORMAT, verify
from shortlist_index.store.releases import ReleaseStore


@pytest.fixture
def store(tmp_path):
    store = ReleaseStore(tmp_path)
    with store.building("v1") as folder:
        (folder / "tower").write_text("one")
    store.promote("v1")
    return store


def test_a_failed_build_leaves_no_trace(store):
    before = sorted(store.root.rglob("*"))
    with pytest.raises(ZeroDivisionError), store.building("v2") as folder:
        (folder / "tower").write_text(str(1 / 0))
    assert sorted(store.root.rglob("*")) == before


def test_a_killed_build_leaves_the_live_release_and_blocks_no_other(store):
    script = """
import os, pathlib, sys
from shortlist_index.store.releases import ReleaseStore
with ReleaseStore(pathlib.Path(sys.argv[1])).building("v2") as folder:
    (folder / "half").write_text("written")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", script, store.home]).returncode == -9
    assert verify(store.live_folder()).id == "v1"
    with store.building("v2"):
        pass
    assert verify(store.folder("v2")).checksums == {}


def test_builds_do_not_overlap(store):
    with store.building("v2"), pytest.raises(UnavailableError, match="Another build"):  # noqa: SIM117
        with store.building("v3"):
            pass


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: (folder / "tower").write_text("two"), "tower does not match its checksum"),
        (lambda folder: (folder / "tower").unlink(), "tower cannot be read"),
        (lambda folder: (folder / "manifest.json").write_text("{"), "manifest.json cannot be read"),
        (
            lambda folder: (folder / "manifest.json").write_text(json.dumps({"format": 99})),
            f"has format 99, and this Shortlist reads formats up to {FORMAT}",
        ),
    ],
)
def test_a_damaged_release_is_refused_by_name(store, damage, cause):
    damage(store.live_folder())
    with pytest.raises(ReleaseError, match=cause):
        verify(store.live_folder())


@pytest.mark.parametrize("name", ["../v2", "_live", "", "a b", "v1"])
def test_a_name_must_be_new_and_plain(store, name):
    with pytest.raises(InputError, match="--name"):
        store.new_id(name)


def test_an_array_loads_although_other_code_is_parsed_in_the_middle_of_its_header(tmp_path):
    np.save(tmp_path / "array.npy", np.arange(3))
    interrupted = []

    def parse_during_the_first_parse(*_):
        frame = sys._getframe(1)
        if frame.f_code is ast.parse.__code__ and frame in (interrupted or [frame]):
            interrupted.append(frame)
            ast.parse("0")

    thresholds = gc.get_threshold()
    gc.callbacks.append(parse_during_the_first_parse)
    gc.set_threshold(1)
    try:
        assert load_array(tmp_path / "array.npy").tolist() == [0, 1, 2]
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(parse_during_the_first_parse)

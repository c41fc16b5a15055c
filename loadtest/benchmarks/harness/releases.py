"""Building a release from a workload, through the command line."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness.processes import Command, python, run
from benchmarks.harness.workload import QUERIES, Workload, cached_folder, run_tower
from shortlist_index.search.builder import VECTORS
from shortlist_index.store.releases import ReleaseStore
from shortlist_models.onnx.feeds import TOWER_FILE


def import_command(home: Path, workload: Workload) -> Command:
    return python(
        *("shortlist", "import", "--items", workload.items, "--vectors", workload.vectors),
        *("--tower", workload.tower, "--events", workload.events, "--home", home),
    )


def import_release(home: Path, workload: Workload) -> None:
    run(import_command(home, workload))


def imported_home(workload: Workload, reuse: bool) -> Path:
    """The workload's cached Shortlist home. Unless `reuse` is set, it is imported afresh."""
    home = workload.folder / "shortlist"
    if home.exists() and not reuse:
        shutil.rmtree(home)
    return cached_folder(home, partial(import_release, workload=workload))


def train_on(folder: Path, source: Workload) -> None:
    """Write a workload with the same log, but the vectors and tower of a trained release."""
    workload, home = Workload(folder), folder / "shortlist"
    shutil.copy(source.items, workload.items)
    shutil.copy(source.events, workload.events)
    run(python("shortlist", "train", workload.events, "--items", workload.items, "--home", home))
    release = ReleaseStore(home).live_folder()
    rows = np.argsort(np.load(release / "item_lines.npy"))
    np.save(workload.vectors, np.load(release / VECTORS)[rows])
    shutil.copy(release / TOWER_FILE, workload.tower)
    np.save(workload.queries, run_tower(workload, workload.histories()[:QUERIES]))

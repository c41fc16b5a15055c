"""The frame of every build: take the lock, merge with the journal, assemble, judge and promote."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from shortlist.api.schema import encode_json
from shortlist.build.assemble import Model, Plan, assemble
from shortlist.build.gate import promote_if_fit
from shortlist.build.merge import RECORD_FILE, Files, merge
from shortlist.build.written_vectors import with_written_vectors
from shortlist.journal.journal import take_snapshot
from shortlist.journal.snapshot import Snapshot
from shortlist.release import Lineage, Release, live_release
from shortlist.state.view import View
from shortlist_index.store.location import open_store
from shortlist_models.data.dataset import Dataset, no_events


@dataclass(frozen=True)
class Build:
    home: Path
    plan: Plan
    files: Files
    name: str | None = None
    promote: bool = True
    promoted: list[str] | None = None
    """What was live before the files were read. A rollback since then must stand."""


class Workshop(NamedTuple):
    """What a model is made from."""

    files: Path
    """An empty folder for its files."""
    dataset: Dataset
    plan: Plan
    snapshot: Snapshot
    live: Release | None


class Published(NamedTuple):
    release: Release
    is_live: bool
    held_back: str | None = None
    """Why it was not promoted, although that was asked for."""


def publish(
    build: Build, make: Callable[[Workshop], Model], check: Callable[[View], None] = lambda _: None
) -> Published:
    store = open_store(build.home)
    release_id = store.new_id(build.name)
    with store.building(release_id) as folder, TemporaryDirectory(dir=folder) as files:
        shutil.copymode(folder, files)  # Or the release would inherit a mode for its owner alone.
        promoted = store.promoted() if build.promoted is None else build.promoted
        live = live_release(store, is_needed=build.files.dataset is None)
        snapshot, plan = take_snapshot(build.home), build.plan
        merged = merge(build.files, snapshot, live, plan.event_weights)
        dataset, field_types, columns, record, _ = merged
        (folder / RECORD_FILE).write_bytes(encode_json(record))
        journal = snapshot.identity, snapshot.position
        lineage = Lineage(dataset.listed_items, *journal, plan.index, plan.recall, 0, True, columns)
        plan = replace(plan, lineage=lineage, field_types=field_types)
        model = make(Workshop(Path(files), dataset, plan, snapshot, live))
        is_reused = live and model.space == live.metadata.space and model.origin != "import"
        modelled = (
            live.metadata.lineage.modelled_position if live and is_reused else snapshot.position
        )
        lineage = msgspec.structs.replace(lineage, modelled_position=modelled)
        assemble(folder, dataset, model, replace(plan, lineage=lineage), check)

    release = Release.open(store.folder(release_id))
    if not build.promote:
        return Published(release, False)
    asked_about = live.dataset() if live and not len(dataset.events) else dataset
    held_back = promote_if_fit(store, release, live, asked_about, merged.snapshot, promoted)
    return Published(release, held_back is None, held_back)


def publish_empty(home: Path) -> None:
    """Give a new home a release with nothing in it, so that it can take writes."""
    nothing = pa.table({"id": pa.array([], pa.string())})

    def make(workshop: Workshop) -> Model:
        model = Model(
            np.empty((0, 1), np.float32), None, workshop.files, origin="empty", space="none"
        )
        return with_written_vectors(model, workshop.dataset, workshop.snapshot)

    publish(Build(home, Plan(), Files(Dataset(nothing, nothing, no_events()))), make)

"""A release: one immutable folder with everything that answers need, opened eagerly and mapped."""

from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec
import numpy as np
import pyarrow as pa

from shortlist.reports import Quality, ReleaseSummary
from shortlist_index.arrays import Floats, Matrix, Offsets, Rows, Times, Types
from shortlist_index.catalogue.catalogue import Catalogue
from shortlist_index.catalogue.values import FieldType, Subject, column_types
from shortlist_index.errors import ReleaseError
from shortlist_index.store.disk import Hold
from shortlist_index.store.files import load_array, load_arrays, load_json, load_table
from shortlist_index.store.manifest import FORMAT, MANIFEST, Manifest, read_manifest, verify
from shortlist_index.store.releases import ReleaseStore
from shortlist_index.vectors.approximate import IndexKind
from shortlist_index.vectors.building import INDEX_SETTINGS, VECTORS
from shortlist_index.vectors.effort import IndexSettings
from shortlist_models.contents import Contents
from shortlist_models.cooccurrence import Neighbours
from shortlist_models.data.dataset import Dataset, Events
from shortlist_models.network import Network
from shortlist_models.popularity import Clock, Ordering
from shortlist_models.ranking.impressions import NO_SHOWINGS, Showings, usual_rate
from shortlist_models.ranking.serving import RANKER_FILE, Ranker, RankerSettings, Verdict
from shortlist_models.runtime.feeds import TOWER_FILE, TowerSettings
from shortlist_models.runtime.item_tower import ITEM_TOWER_FILE, ItemTower
from shortlist_models.runtime.user_tower import MeanTower, OnnxTower, UserTower
from shortlist_models.training.options import TrainOptions

CONTEXT_FILE, EXPOSURE_FILE = "context.arrow", "exposure.arrow"

Metric = Literal["dot", "cosine"]
Origin = Literal["train", "import", "empty"]


class Lineage(msgspec.Struct, frozen=True):
    """What a release was made from."""

    listed_items: int = 0
    """How many lines an items file gave. With none, any item that an event names is served."""
    journal: str | None = None
    """That journal's identity."""
    journal_position: int = 0
    index: IndexKind | Literal["auto"] = "auto"
    recall: float = 0.95
    """With `index`, what the build was asked for, which a server's own rebuilds ask for again."""

    modelled_position: int = 0
    """How much of the journal there was when the model was made. Re-indexing keeps it."""

    is_complete: bool = False
    """Whether it holds every write up to `journal_position`. Format 1 left out the events on
    unknown items, and the users' values that did not suit their fields."""
    file_columns: tuple[str, ...] = ()
    """The items' fields that the files gave, rather than writes alone."""

    def absorbed_of(self, journal: str | None) -> int:
        return self.journal_position if journal == self.journal else 0

    def wholly_absorbed_of(self, journal: str | None) -> int:
        return self.absorbed_of(journal) if self.is_complete else 0


class About(msgspec.Struct, frozen=True):
    origin: Origin
    space: str
    """Names the embedding space. Vectors of two spaces cannot be compared."""
    metric: Metric
    tower: TowerSettings | None
    event_types: tuple[str, ...]
    listed_users: int
    """How many users, from the first, came from a users file."""
    clock: Clock | None
    """None for a log without times."""
    fresh_fields: tuple[str, ...]
    """The time attributes. `fresh.N` orders by the Nth, and the next by an item's first event."""
    lineage: Lineage
    model_files: tuple[str, ...]
    training: TrainOptions | None = None
    blend: Network | None = None
    """None for fixed weights."""
    quality: Quality | None = None
    ranker: RankerSettings | None = None
    verdict: Verdict | None = None
    """On the ranker that was fitted, if the log has impressions."""
    field_types: dict[Subject, dict[str, FieldType]] | None = None
    """Of every field that has ever had a value. Format 1 has only its columns to go by."""


class Histories(NamedTuple):
    """User u's events, oldest first, are those from offsets[u] up to offsets[u + 1].

    They are as the log had them, and anonymous sessions follow the last user.
    """

    offsets: Offsets
    item: Rows
    time: Times
    type: Types
    weight: Floats


def embedder(folder: Path, width: int) -> Callable[[pa.Table], Matrix]:
    """Vectors for items that came with none: zeros, where there is nothing to go on."""
    if (folder / ITEM_TOWER_FILE).exists():
        return ItemTower(folder).embed
    return lambda items: np.zeros((len(items), width), np.float32)


class Release:
    _hold: Hold

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest, self.id = folder, manifest, manifest.id
        self.about = read_about(folder)
        self.items = Catalogue(folder / "items")
        self.users = Catalogue(folder / "users")
        self.field_types = self.about.field_types or {
            "items": column_types(self.items.columns),
            "users": column_types(self.users.columns),
        }
        self.item_lines: Rows = load_array(folder / "item_lines.npy")
        """Where each row was in the items file."""
        self.vectors: Matrix = load_array(folder / VECTORS)
        self.vectorless: Rows = load_array(folder / "vectorless.npy")
        self.absent: Rows = load_array(folder / "absent.npy")
        """Items that were deleted, dropped or never put. A put finds their events waiting."""
        self.index = load_json(folder / INDEX_SETTINGS, IndexSettings)
        self.histories = load_arrays(folder / "histories", Histories)
        self.neighbours = load_arrays(folder / "neighbours", Neighbours)
        self.popular = load_arrays(folder / "popular", Ordering)
        self.trending = load_arrays(folder / "trending", Ordering)
        self.fresh = {
            name: load_arrays(folder / f"fresh.{at}", Ordering)
            for at, name in enumerate([*self.about.fresh_fields, None])
        }
        self.priors: Matrix = load_array(folder / "priors.npy")
        """What the blend knows of each item, whoever asks: [items, priors]."""
        self.contents: Contents = load_array(folder / "contents.npy")
        self.tower: UserTower = MeanTower()
        if self.about.tower:
            self.tower = OnnxTower(folder / TOWER_FILE, self.about.tower)
        self.ranker = Ranker(folder / RANKER_FILE, self.about.ranker) if self.about.ranker else None
        has_showings = (folder / "showings.shown.npy").exists()
        self.showings = load_arrays(folder / "showings", Showings) if has_showings else NO_SHOWINGS
        self.click_rate = usual_rate(self.showings.clicks.sum(), self.showings.shown.sum())

        self.embed = embedder(folder, self.vectors.shape[1])

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Raises ReleaseError unless every file is the one that was published."""
        hold = Hold(folder)
        release = cls(folder, verify(folder))
        release._hold = hold
        return release

    def dataset(self) -> Dataset:
        """Its own items, users and events, as its build was given them."""
        offsets, item, time, type_, weight = self.histories
        lines, about = self.item_lines, self.about
        context, exposure = self.folder / CONTEXT_FILE, self.folder / EXPOSURE_FILE
        events = Events(
            np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets)),
            lines[item],
            np.array(time) if about.clock else None,
            np.array(type_),
            np.array(weight),
            about.event_types,
            load_table(context) if context.exists() else None,
            load_table(exposure) if exposure.exists() else None,
        )
        items, absent = self.items.table().take(np.argsort(lines)), lines[self.absent]
        listed_items = about.lineage.listed_items
        return Dataset(items, self.users.table(), events, about.listed_users, absent, listed_items)

    @classmethod
    def draft(cls, folder: Path) -> Self:
        """Open a folder that is still being built, to tune and check it as it will be served."""
        return cls(folder, Manifest(FORMAT, "draft", datetime.now(UTC), {}))


def live_release(store: ReleaseStore, is_needed: bool = False) -> Release | None:
    """None if it is missing or damaged, since a build from files must be able to replace it."""
    try:
        return Release.open(store.live_folder())
    except ReleaseError:
        if is_needed:
            raise
        return None


def read_about(folder: Path) -> About:
    return load_json(folder / "about.json", About)


def absorbed_by_all(store: ReleaseStore, journal: str) -> int:
    """One that cannot be read may yet be restored, and counts as holding nothing."""

    def absorbed(release_id: str) -> int:
        with store.peek(release_id, "about.json") as folder:
            return read_about(folder).lineage.wholly_absorbed_of(journal)

    try:
        return min(map(absorbed, store.ids()))
    except (OSError, ValueError):
        return 0


def summaries(store: ReleaseStore) -> list[ReleaseSummary]:
    states = dict(zip(store.promoted(), ("live", "previous"), strict=False))
    found = []
    for release_id in store.ids():
        with store.peek(release_id, MANIFEST, "about.json", INDEX_SETTINGS) as folder:
            found.append(_summary(folder, states.get(release_id, "")))
    return found


def _summary(folder: Path, state: str) -> ReleaseSummary:
    try:
        created, about = read_manifest(folder).created, read_about(folder)
        index = load_json(folder / INDEX_SETTINGS, IndexSettings)
    except (ReleaseError, OSError, ValueError):
        return ReleaseSummary(folder.name, f"{state} unreadable".strip())
    recall = min((point.recall for point in index.efforts.get(index.kind, [])), default=1.0)
    return ReleaseSummary(
        folder.name, state, created, about.origin, index.kind, recall, about.quality
    )

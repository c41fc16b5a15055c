"""A release: one immutable folder with everything that answers need, opened eagerly and mapped."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple, Self

import msgspec

from shortlist.schema import Quality
from shortlist_index.arrays import Floats, Matrix, Offsets, Rows, Times, Types
from shortlist_index.catalogue.catalogue import Catalogue
from shortlist_index.store.files import load_array, load_arrays, load_json
from shortlist_index.store.manifest import FORMAT, Manifest, verify
from shortlist_index.vectors.building import INDEX_SETTINGS, VECTORS
from shortlist_index.vectors.effort import IndexSettings
from shortlist_models.cooccurrence import Neighbours
from shortlist_models.network import Network
from shortlist_models.popularity import Clock, Ordering
from shortlist_models.runtime.feeds import TowerSettings
from shortlist_models.runtime.user_tower import MeanTower, OnnxTower, UserTower
from shortlist_models.training.launch import TOWER_FILE

Metric = Literal["dot", "cosine"]


class About(msgspec.Struct, frozen=True):
    metric: Metric
    tower: TowerSettings | None
    event_types: tuple[str, ...]
    listed_users: int
    """How many users, from the first, came from a users file."""
    clock: Clock | None
    """None for a log without times."""
    fresh_fields: tuple[str, ...]
    """The time attributes. `fresh.N` orders by the Nth, and the next by an item's first event."""
    blend: Network | None = None
    """None for fixed weights."""
    quality: Quality | None = None


class Histories(NamedTuple):
    """User u's events, oldest first, are those from offsets[u] up to offsets[u + 1].

    They are as the log had them, and anonymous sessions follow the last user.
    """

    offsets: Offsets
    item: Rows
    time: Times
    type: Types
    weight: Floats


class Release:
    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.folder, self.manifest, self.id = folder, manifest, manifest.id
        self.about = load_json(folder / "about.json", About)
        self.items = Catalogue(folder / "items")
        self.users = Catalogue(folder / "users")
        self.item_lines: Rows = load_array(folder / "item_lines.npy")
        """Where each row was in the items file."""
        self.vectors: Matrix = load_array(folder / VECTORS)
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
        self.tower: UserTower = MeanTower()
        if self.about.tower:
            self.tower = OnnxTower(folder / TOWER_FILE, self.about.tower)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Raises ReleaseError unless every file is the one that was published."""
        return cls(folder, verify(folder))

    @classmethod
    def draft(cls, folder: Path) -> Self:
        """Open a folder that is still being built, to tune and check it as it will be served."""
        return cls(folder, Manifest(FORMAT, "draft", datetime.now(UTC), {}))

"""A release: one immutable folder with everything that answers need, opened eagerly and mapped.

manifest.json       the format's version, and an XXH3-128 checksum of every other file
about.json          the embedding space, feeds, blends, quality, and position in the journal
user_tower.onnx, item_tower.*, checkpoint.*    the model, and what --incremental continues from
vectors.npy, index.json and the index's files  item vectors, and their index with its recall
items.*, users.*    attributes in Arrow, and the maps from ids to rows
histories.*         every user's events
neighbours.*, baskets.*, tfidf*, repeat_rates.npy, popular.*, trending.*, fresh.*  sources' lists
words.*             the inverted index that a `query` searches
text_model.*, text/ the text model and its vectors of the items, if there is one
ranker.onnx         the ranker, if there is one
sources/NAME/       what each of a user's own sources saved
source.txt          in a rebuild, the id of the release that it was built from
merge.json          what the next build needs to merge its files with the journal
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, NamedTuple, Self, TypeVar

import msgspec
import numpy as np

from shortlist.api.reports import Quality, ReleaseSummary
from shortlist_index.arrays import NO_HITS, Floats, Mask, Matrix, Offsets, Rows, Times, Types
from shortlist_index.catalogue.catalogue import Catalogue
from shortlist_index.catalogue.values import FieldType, Subject, column_types
from shortlist_index.errors import ReleaseError
from shortlist_index.search.approximate import IndexKind
from shortlist_index.search.builder import INDEX_SETTINGS, VECTORS
from shortlist_index.search.params import IndexSettings
from shortlist_index.store.disk import Hold
from shortlist_index.store.files import load_array, load_arrays, load_json, load_table
from shortlist_index.store.manifest import FORMAT, MANIFEST, Manifest, read_manifest, verify
from shortlist_index.store.releases import ReleaseStore
from shortlist_index.text.inverted import InvertedIndex
from shortlist_models.blend.model import BlendModel
from shortlist_models.counts.content import ContentIndex
from shortlist_models.counts.neighbours import NO_NEIGHBOURS, Neighbours
from shortlist_models.counts.popularity import SortedScores, TrendClock
from shortlist_models.data.dataset import IMPRESSION, Dataset, Events
from shortlist_models.data.options import RatingScale
from shortlist_models.onnx.feeds import TowerSettings
from shortlist_models.onnx.item_tower import Contents
from shortlist_models.onnx.text_model import Hashes, TextModel
from shortlist_models.ranker.impressions import NO_IMPRESSIONS, ImpressionCounts
from shortlist_models.ranker.model import RankerReport, RankerSettings
from shortlist_models.tokens import Bags
from shortlist_models.two_tower.options import TrainOptions

CONTEXT_FILE, EXPOSURE_FILE = "context.arrow", "exposure.arrow"
RATING_FILE, VALUE_FILE = "histories.rating.npy", "histories.value.npy"
IMPRESSIONS_STEM = "showings"
WORDS_STEM, TEXT_FOLDER = "words", "text"

Arrays = TypeVar("Arrays", Neighbours, Bags, ImpressionCounts)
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
    """The recall that was asked for. A server's rebuilds reuse it, and `index`."""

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


class ReleaseMetadata(msgspec.Struct, frozen=True):
    """The settings and small models of a release, as about.json holds them."""

    origin: Origin
    space: str
    """Names the embedding space. Vectors of two spaces cannot be compared."""
    metric: Metric
    tower: TowerSettings | None
    event_types: tuple[str, ...]
    listed_users: int
    """How many users, from the first, came from a users file."""
    clock: TrendClock | None
    """None for a log without times."""
    fresh_fields: tuple[str, ...]
    """The time attributes. `fresh.N` orders by the Nth, and the next by an item's first event."""
    lineage: Lineage
    model_files: tuple[str, ...]
    training: TrainOptions | None = None
    blends: dict[str, BlendModel] = {}
    """By intent. One that is missing has fixed weights."""
    is_fitted_without_times: bool = False
    """The blends then go on reading priors by order, even once live events have brought times."""
    only_blend: BlendModel | None = msgspec.field(default=None, name="blend")
    """That of `next`, in a release that stored no `blends`."""
    quality: Quality | None = None
    ranker: RankerSettings | None = None
    verdict: RankerReport | None = None
    """How the fitted ranker compared with the blend, if the log has impressions."""
    field_types: dict[Subject, dict[str, FieldType]] | None = None
    """The type of every field that has ever had a value. Format 1 has only its columns to go by."""
    fitted_sources: tuple[str, ...] = ()
    """The user's sources that have files in it. Only shortlist.toml says what code they are."""
    tower_class: str | None = None
    """The bare class name of a user's own trained tower. It is a label, and is never imported."""
    rating_scale: RatingScale = msgspec.field(default_factory=RatingScale)
    """It also holds for live events."""

    def __post_init__(self) -> None:
        if self.only_blend:
            self.blends.setdefault("next", self.only_blend)

    @property
    def own_ranker(self) -> RankerSettings | None:
        """The ranker, if it is a user's ONNX file. A fitted one always has a verdict."""
        return None if self.verdict else self.ranker


class Histories(NamedTuple):
    """User u's events, oldest first, are those from offsets[u] up to offsets[u + 1].

    They are as the log had them, and anonymous sessions follow the last user.
    """

    offsets: Offsets
    item: Rows
    time: Times
    type: Types
    weight: Floats

    def users(self) -> Offsets:
        """The user row of each event."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))


@dataclass(frozen=True, eq=False)
class TextVectors:
    """A release's text model and its vectors of the items. Their index gives each a *position*."""

    model: TextModel
    fields: list[str]
    """Those that make up an item's text."""
    folder: Path
    vectors: Matrix
    vectorless: Rows
    hashes: Hashes
    """Of each position's text."""
    rows: Rows
    """By position."""
    positions: Rows
    """By row."""

    @classmethod
    def load(cls, release: Path) -> Self | None:
        if not (model := TextModel.of(release)):
            return None
        folder, arrays = (
            release / TEXT_FOLDER,
            ("vectors", "vectorless", "hashes", "rows", "positions"),
        )
        return cls(
            model,
            load_json(folder / "fields.json", list[str]),
            folder,
            *(load_array(folder / f"{name}.npy") for name in arrays),
        )


@dataclass(frozen=True, eq=False)
class Release:
    """The files of one release, mapped into memory. Many Views and threads may share it."""

    folder: Path
    manifest: Manifest
    metadata: ReleaseMetadata
    items: Catalogue
    users: Catalogue
    field_types: Mapping[Subject, Mapping[str, FieldType]]
    item_lines: Rows
    """Where each row was in the items file."""
    absent: Rows
    """Items that were deleted, dropped or never put. A put finds their events waiting."""
    vectors: Matrix
    vectorless: Rows
    index: IndexSettings
    histories: Histories
    ratings: Floats | None
    """Of the events of `histories`, with NaN for the unrated. None if no event is rated."""
    neighbours: Neighbours
    baskets: Neighbours
    content_index: ContentIndex
    repeat_rates: Floats
    popular: SortedScores
    trending: SortedScores
    fresh: Mapping[str | None, SortedScores]
    """By time attribute, and under None by each item's first event."""
    priors: Matrix
    """What the blend knows of each item, whoever asks: [items, priors]."""
    contents: Contents
    impressions: ImpressionCounts
    words: InvertedIndex | None
    """None in a release that is older than text search."""
    texts: TextVectors | None
    hold: Hold | None

    @property
    def id(self) -> str:
        return self.manifest.id

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Raises ReleaseError unless every file is the one that was published."""
        hold = Hold(folder)
        return cls._load(folder, verify(folder), hold)

    @classmethod
    def draft(cls, folder: Path) -> Self:
        """Open a folder that is still being built, to tune and check it as it will be served."""
        return cls._load(folder, Manifest(FORMAT, "draft", datetime.now(UTC), {}), None)

    @classmethod
    def _load(cls, folder: Path, manifest: Manifest, hold: Hold | None) -> Self:
        metadata = read_metadata(folder)
        items, users = Catalogue(folder / "items"), Catalogue(folder / "users")
        rates = folder / "repeat_rates.npy"
        return cls(
            folder,
            manifest,
            metadata,
            items,
            users,
            field_types=metadata.field_types
            or {"items": column_types(items.columns), "users": column_types(users.columns)},
            item_lines=load_array(folder / "item_lines.npy"),
            absent=load_array(folder / "absent.npy"),
            vectors=load_array(folder / VECTORS),
            vectorless=load_array(folder / "vectorless.npy"),
            index=load_json(folder / INDEX_SETTINGS, IndexSettings),
            histories=load_arrays(folder / "histories", Histories),
            ratings=load_array(folder / RATING_FILE) if (folder / RATING_FILE).exists() else None,
            neighbours=load_arrays(folder / "neighbours", Neighbours),
            baskets=_optional(folder / "baskets", NO_NEIGHBOURS),
            content_index=ContentIndex(
                _optional(folder / "tfidf", Bags(*NO_NEIGHBOURS)),
                _optional(folder / "tfidf_postings", NO_NEIGHBOURS),
            ),
            repeat_rates=load_array(rates) if rates.exists() else NO_HITS.scores,
            popular=load_arrays(folder / "popular", SortedScores),
            trending=load_arrays(folder / "trending", SortedScores),
            fresh={
                name: load_arrays(folder / f"fresh.{number}", SortedScores)
                for number, name in enumerate([*metadata.fresh_fields, None])
            },
            priors=load_array(folder / "priors.npy"),
            contents=load_array(folder / "contents.npy"),
            impressions=_optional(folder / IMPRESSIONS_STEM, NO_IMPRESSIONS),
            words=InvertedIndex.load(folder / WORDS_STEM),
            texts=TextVectors.load(folder),
            hold=hold,
        )

    def is_action(self) -> Mask:
        """Mark the events of `histories` that are not impressions."""
        by_type = np.array([name != IMPRESSION for name in self.metadata.event_types], np.bool_)
        return by_type[self.histories.type]

    def dataset(self) -> Dataset:
        """The release's own items, users and events, in the order that its build had them."""
        offsets, item, time, type_, weight = self.histories
        lines, metadata = self.item_lines, self.metadata
        context, exposure = self.folder / CONTEXT_FILE, self.folder / EXPOSURE_FILE
        events = Events(
            np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets)),
            lines[item],
            np.array(time) if metadata.clock else None,
            np.array(type_),
            np.array(weight),
            metadata.event_types,
            load_table(context) if context.exists() else None,
            load_table(exposure) if exposure.exists() else None,
            rating=self.ratings,
            value=load_array(values) if (values := self.folder / VALUE_FILE).exists() else None,
        )
        items, absent = self.items.table().take(np.argsort(lines)), lines[self.absent]
        listed_items = metadata.lineage.listed_items
        dataset = Dataset(
            items, self.users.table(), events, metadata.listed_users, absent, listed_items
        )
        return replace(dataset, rating_scale=metadata.rating_scale)


def _optional(stem: Path, empty: Arrays) -> Arrays:
    """The arrays of that stem, or `empty` if the release has none."""
    is_stored = Path(f"{stem}.{empty._fields[0]}.npy").exists()
    return load_arrays(stem, type(empty)) if is_stored else empty


def live_release(store: ReleaseStore, is_needed: bool = False) -> Release | None:
    """Open the live release. Unless it is needed, a missing or damaged one gives None."""
    try:
        return Release.open(store.live_folder())
    except ReleaseError:
        if is_needed:
            raise
        return None


def read_metadata(folder: Path) -> ReleaseMetadata:
    return load_json(folder / "about.json", ReleaseMetadata)


def absorbed_by_all(store: ReleaseStore, journal: str) -> int:
    """The journal position that every release holds. An unreadable release counts as 0."""

    def absorbed(release_id: str) -> int:
        with store.peek(release_id, "about.json") as folder:
            return read_metadata(folder).lineage.wholly_absorbed_of(journal)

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
        created, metadata = read_manifest(folder).created, read_metadata(folder)
        index = load_json(folder / INDEX_SETTINGS, IndexSettings)
    except (ReleaseError, OSError, ValueError):
        return ReleaseSummary(folder.name, f"{state} unreadable".strip())
    recall = min((point.recall for point in index.efforts.get(index.kind, [])), default=1.0)
    return ReleaseSummary(
        folder.name, state, created, metadata.origin, index.kind, recall, metadata.quality
    )

"""From a dataset and its vectors to the files of a release, for `train` and `import` alike."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import xxhash

from shortlist.api.reports import Quality
from shortlist.api.schema import Request
from shortlist.build.counts import time_fields, write_counts
from shortlist.config import Config, SourceConfig
from shortlist.release import (
    CONTEXT_FILE,
    EXPOSURE_FILE,
    Lineage,
    Metric,
    Origin,
    Release,
    ReleaseMetadata,
)
from shortlist.retrieval.pipeline import Pipeline
from shortlist.retrieval.sources.plugins import fit_plugins
from shortlist.retrieval.sources.protocol import Interactions
from shortlist.state.view import View
from shortlist_index.arrays import NO_ROWS, Matrix, Rows
from shortlist_index.catalogue.catalogue import Catalogue
from shortlist_index.catalogue.values import FieldType, Subject
from shortlist_index.search.approximate import IndexKind
from shortlist_index.search.builder import IndexBuilder
from shortlist_index.search.partition import CHUNK_ROWS, sample_rows
from shortlist_index.store.files import save_json, save_table
from shortlist_models.blend.model import BlendModel
from shortlist_models.data.dataset import Dataset, Events
from shortlist_models.data.event_weights import EventWeight, weighed
from shortlist_models.onnx.feeds import TowerSettings
from shortlist_models.onnx.item_tower import ITEM_TOWER_FILE, NO_CONTENTS, ItemTower, contents_of
from shortlist_models.ranker.model import RankerReport, RankerSettings
from shortlist_models.two_tower.options import TrainOptions

_TUNING_QUERIES = 1000

Announce = Callable[[str], None]
"""Told what a build is about to do."""
Advance = Callable[[int, int, float | None], None]
"""Told the steps done, the steps in all, and any loss."""


@dataclass(frozen=True)
class Plan:
    """What every build is told, beyond its data."""

    event_weights: Mapping[str, EventWeight] = field(default_factory=dict)
    index: IndexKind | Literal["auto"] = "auto"
    recall: float = 0.95
    lineage: Lineage = field(default_factory=Lineage)
    field_types: dict[Subject, dict[str, FieldType]] | None = None
    sources: Mapping[str, SourceConfig] = field(default_factory=dict)
    announce: Announce = lambda _: None
    advance: Advance = lambda *_: None


@dataclass(frozen=True)
class Model:
    vectors: Matrix
    """In the order of the dataset's items."""
    tower: TowerSettings | None
    files: Path
    """A folder with the towers' and the ranker's files, and nothing else."""
    metric: Metric = "dot"
    blend: BlendModel | None = None
    quality: Quality | None = None
    origin: Origin = "train"
    training: TrainOptions | None = None
    space: str | None = None
    """By default it is named after the vectors."""
    vectorless: Rows = field(default_factory=lambda: NO_ROWS)
    ranker: RankerSettings | None = None
    verdict: RankerReport | None = None


def space_of(vectors: Matrix) -> str:
    digest = xxhash.xxh3_64()
    for start in range(0, len(vectors), CHUNK_ROWS):
        digest.update(np.ascontiguousarray(vectors[start : start + CHUNK_ROWS]).data)
    return digest.hexdigest()


def assemble(
    folder: Path,
    dataset: Dataset,
    model: Model,
    plan: Plan,
    check: Callable[[View], None] = lambda _: None,
) -> None:
    """`check` is given the release before its index is built, and may refuse it."""
    shutil.copytree(model.files, folder, dirs_exist_ok=True)
    plan.announce("Arranging the vectors")
    index = IndexBuilder(folder, plan.index, plan.recall)
    lines = index.write_vectors(model.vectors, normalise=model.metric == "cosine")
    np.save(folder / "item_lines.npy", lines)
    items = dataset.items.take(lines)
    Catalogue.save(folder / "items", items)
    Catalogue.save(folder / "users", dataset.users)
    has_tower = (folder / ITEM_TOWER_FILE).exists()
    contents = contents_of(items, ItemTower(folder).embed) if has_tower else NO_CONTENTS
    np.save(folder / "contents.npy", contents)

    plan.announce("Counting neighbours and trends")
    rows = np.argsort(lines).astype(np.int32)
    events = replace(dataset.events, item=rows[dataset.events.item])
    np.save(folder / "absent.npy", rows[dataset.absent])
    np.save(folder / "vectorless.npy", rows[model.vectorless])
    for name, table in ((CONTEXT_FILE, events.context), (EXPOSURE_FILE, events.exposure)):
        if table is not None:
            save_table(folder / name, table)
    fitted_sources: tuple[str, ...] = ()
    if plan.sources:
        plan.announce("Fitting your sources")
        interactions = _interactions(weighed(events, plan.event_weights), items)
        fitted_sources = fit_plugins(plan.sources, interactions, folder)
    metadata = ReleaseMetadata(
        fitted_sources=fitted_sources,
        origin=model.origin,
        training=model.training,
        space=model.space or space_of(model.vectors),
        lineage=plan.lineage,
        model_files=tuple(sorted(path.name for path in model.files.iterdir())),
        metric=model.metric,
        tower=model.tower,
        event_types=events.type_names,
        listed_users=dataset.listed_users,
        clock=write_counts(folder, items, events, len(dataset.users), plan.event_weights),
        fresh_fields=time_fields(items),
        blend=model.blend,
        quality=model.quality,
        ranker=model.ranker,
        verdict=model.verdict,
        field_types=plan.field_types,
    )
    save_json(folder / "about.json", metadata)

    plan.announce("Building and tuning the index")
    view = draft_view(folder, plan)
    check(view)
    index.write_index(_queries(view))


def _interactions(events: Events, items: pa.Table) -> Interactions:
    user_count = int(events.user.max(initial=-1)) + 1
    kept = events.where(events.is_positive())
    return Interactions(kept.user, kept.item, kept.time, kept.weight, user_count, len(items), items)


def draft_view(folder: Path, plan: Plan) -> View:
    """With no default filter or sources, which would tie what is measured to today's settings."""
    return View(Release.draft(folder), Config(dict(plan.event_weights), sources=dict(plan.sources)))


def sample_requests(view: View, count: int) -> list[Request]:
    """Those of the release's own users or, where it has too few, of visitors to one item."""
    users = view.users.ids.ids(sample_rows(len(view.users.ids), count))
    items = view.items.ids.ids(sample_rows(len(view.items.ids), count - len(users)))
    requests = [Request(user=user) for user in users] + [Request(history=[it]) for it in items]
    return [requests[at] for at in np.random.default_rng(0).permutation(len(requests))]


def _queries(view: View) -> Matrix:
    pipeline, requests = Pipeline(view), sample_requests(view, _TUNING_QUERIES)
    batches = (requests[start : start + 100] for start in range(0, len(requests), 100))
    decoded = ([*map(pipeline.decoder.decode, batch)] for batch in batches)
    queries = [query for batch in decoded for query in pipeline.tower.embed(batch)]
    vectors = [query.vector for query in queries if query.vector is not None]
    vectors = [*{vector.tobytes(): vector for vector in vectors}.values()]
    if len(vectors) < _TUNING_QUERIES // 2:  # Few users have a history, or the tower ignores it.
        vectors += list(view.items.vectors.take(sample_rows(len(view.items.ids), _TUNING_QUERIES)))
    return np.array(vectors)

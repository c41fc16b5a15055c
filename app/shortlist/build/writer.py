"""The write step: a dataset and a model in, the files of a release out."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import xxhash

from shortlist.api.schema import Request
from shortlist.build.context import SILENT, BuildContext, Model
from shortlist.build.text import write_text
from shortlist.release import (
    CONTEXT_FILE,
    EXPOSURE_FILE,
    IMPRESSIONS_STEM,
    RATING_FILE,
    VALUE_FILE,
    Histories,
    Lineage,
    Release,
    ReleaseMetadata,
)
from shortlist.retrieval.pipeline import Pipeline
from shortlist.retrieval.sources.plugins import fit_plugins
from shortlist.retrieval.sources.protocol import Interactions
from shortlist.state.view import View
from shortlist_index import times
from shortlist_index.arrays import Matrix
from shortlist_index.catalogue.catalogue import Catalogue
from shortlist_index.catalogue.values import FieldType, Subject
from shortlist_index.search.builder import VECTORS, IndexBuilder
from shortlist_index.search.partition import CHUNK_ROWS, sample_rows
from shortlist_index.store.files import load_array, save_arrays, save_json, save_table
from shortlist_models.counts.baskets import basket_neighbours, is_in_basket
from shortlist_models.counts.content import ContentIndex
from shortlist_models.counts.neighbours import item_neighbours
from shortlist_models.counts.popularity import (
    TIMELESS,
    SortedScores,
    TrendClock,
    TrendCounts,
    popularity,
    priors_by_order,
)
from shortlist_models.counts.repeats import repeat_rates
from shortlist_models.data.dataset import Dataset, Events
from shortlist_models.data.event_weights import weighed
from shortlist_models.data.options import RatingScale
from shortlist_models.onnx.item_tower import ITEM_TOWER_FILE, NO_CONTENTS, ItemTower, contents_of
from shortlist_models.ranker.impressions import ImpressionCounts, impressions_of

_TUNING_QUERIES = 1000
_MOST_SCANNED_ITEMS = 300_000


def space_of(vectors: Matrix) -> str:
    digest = xxhash.xxh3_64()
    for start in range(0, len(vectors), CHUNK_ROWS):
        digest.update(np.ascontiguousarray(vectors[start : start + CHUNK_ROWS]).data)
    return digest.hexdigest()


def write_release(
    folder: Path,
    dataset: Dataset,
    model: Model,
    context: BuildContext,
    lineage: Lineage,
    field_types: dict[Subject, dict[str, FieldType]] | None = None,
) -> IndexBuilder:
    """Write everything but the index, and return the builder that will write that.

    The index comes last because it is tuned on queries from the rest of the release.
    """
    model_files = sorted(context.model_folder.iterdir())
    for file in model_files:
        shutil.copy(file, folder)
    context.progress.announce("Arranging the vectors")
    index = IndexBuilder(folder, lineage.index, lineage.recall)
    lines = index.write_vectors(model.vectors, normalise=model.metric == "cosine")
    np.save(folder / "item_lines.npy", lines)
    items = dataset.items.take(lines)
    Catalogue.save(folder / "items", items)
    Catalogue.save(folder / "users", dataset.users)
    described = write_text(folder, items, context)
    has_tower = (folder / ITEM_TOWER_FILE).exists()
    contents = contents_of(described, ItemTower(folder).embed) if has_tower else NO_CONTENTS
    np.save(folder / "contents.npy", contents)

    context.progress.announce("Counting neighbours and trends")
    rows = np.argsort(lines).astype(np.int32)
    events = replace(dataset.events, item=rows[dataset.events.item])
    np.save(folder / "absent.npy", rows[dataset.absent])
    np.save(folder / "vectorless.npy", rows[model.vectorless])
    for name, table in ((CONTEXT_FILE, events.context), (EXPOSURE_FILE, events.exposure)):
        if table is not None:
            save_table(folder / name, table)
    for name, amounts in ((RATING_FILE, events.rating), (VALUE_FILE, events.value)):
        if amounts is not None:
            np.save(folder / name, amounts)
    fitted_sources: tuple[str, ...] = ()
    if context.config.sources and model.origin != "empty":
        context.progress.announce("Fitting your sources")
        interactions = _interactions(weighed(events, context.config.events), items, folder)
        fitted_sources = fit_plugins(context.config.sources, interactions, folder)
    metadata = ReleaseMetadata(
        fitted_sources=fitted_sources,
        origin=model.origin,
        training=model.training,
        tower_class=model.tower_class,
        space=model.space or space_of(model.vectors),
        lineage=lineage,
        model_files=tuple(file.name for file in model_files),
        metric=model.metric,
        tower=model.tower,
        event_types=events.type_names,
        listed_users=dataset.listed_users,
        clock=_write_counts(folder, items, events, len(dataset.users), context, model),
        fresh_fields=_time_fields(items),
        blends=model.blends,
        is_fitted_without_times=model.is_fitted_without_times,
        quality=model.quality,
        ranker=model.ranker,
        verdict=model.verdict,
        field_types=field_types,
        rating_scale=dataset.rating_scale or RatingScale(),
    )
    save_json(folder / "about.json", metadata)
    return index


@contextmanager
def trial_release(dataset: Dataset, model: Model, context: BuildContext) -> Iterator[View]:
    """A temporary release, to fit or measure on. It searches exactly, unless it is large."""
    is_large = len(dataset.items) > _MOST_SCANNED_ITEMS
    lineage = Lineage(dataset.listed_items, index="ivf-sq" if is_large else "exact")
    with TemporaryDirectory(dir=context.model_folder.parent) as scratch:
        folder, quiet = Path(scratch), replace(context, progress=SILENT)
        index = write_release(folder, dataset, model, quiet, lineage)
        index.write_index(tuning_queries(context.view(Release.draft(folder))))
        yield context.view(Release.draft(folder))


def _interactions(events: Events, items: pa.Table, folder: Path) -> Interactions:
    user_count = int(events.user.max(initial=-1)) + 1
    kept = events.where(events.is_positive())
    columns = kept.user, kept.item, kept.time, kept.weight
    return Interactions(*columns, user_count, len(items), items, load_array(folder / VECTORS))


def sample_requests(view: View, count: int) -> list[Request]:
    """Requests for the release's own users, topped up with one-item histories if they are few."""
    users = view.users.ids.ids(sample_rows(len(view.users.ids), count))
    items = view.items.ids.ids(sample_rows(len(view.items.ids), count - len(users)))
    requests = [Request(user=user) for user in users] + [Request(history=[item]) for item in items]
    return [requests[index] for index in np.random.default_rng(0).permutation(len(requests))]


def tuning_queries(view: View) -> Matrix:
    """Realistic query vectors, on which the index is tuned to its target recall."""
    pipeline, requests = Pipeline(view), sample_requests(view, _TUNING_QUERIES)
    batches = (requests[start : start + 100] for start in range(0, len(requests), 100))
    decoded = ([*map(pipeline.decoder.decode, batch)] for batch in batches)
    queries = [query for batch in decoded for query in pipeline.tower.embed(batch)]
    vectors = [query.vector for query in queries if query.vector is not None]
    vectors = [*{vector.tobytes(): vector for vector in vectors}.values()]
    if len(vectors) < _TUNING_QUERIES // 2:  # Few users have a history, or the tower ignores it.
        vectors += list(view.items.vectors.take(sample_rows(len(view.items.ids), _TUNING_QUERIES)))
    return np.array(vectors)


def _time_fields(items: pa.Table) -> tuple[str, ...]:
    return tuple(field.name for field in items.schema if pa.types.is_timestamp(field.type))


def _write_counts(
    folder: Path,
    items: pa.Table,
    events: Events,
    user_count: int,
    context: BuildContext,
    model: Model,
) -> TrendClock | None:
    """Write histories, neighbours, popularity and freshness. The arguments use release rows."""
    histories = Histories(
        events.offsets(max(user_count, int(events.user.max(initial=-1)) + 1)),
        events.item,
        np.zeros(len(events), np.int64) if events.time is None else events.time,
        events.type.astype(np.uint16),
        events.weight,
    )
    save_arrays(folder / "histories", histories)

    event_weights = context.config.events
    events, count = weighed(events, event_weights), len(items)
    trends = TrendCounts.of(events, count)
    save_arrays(folder / "neighbours", item_neighbours(events, count))
    in_basket = is_in_basket(events, event_weights, user_count)
    baskets = basket_neighbours(events, in_basket, count, user_count, trends.clock)
    save_arrays(folder / "baskets", baskets)
    np.save(folder / "repeat_rates.npy", repeat_rates(events, count, trends.clock))
    users_by_item = popularity(events, count)
    save_arrays(folder / "popular", SortedScores.of(users_by_item))
    content_index = ContentIndex.of(items, users_by_item)
    save_arrays(folder / "tfidf", content_index.vectors)
    save_arrays(folder / "tfidf_postings", content_index.postings)
    save_arrays(folder / "trending", SortedScores.of(trends.trend))
    priors = priors_by_order(events, count) if model.is_fitted_without_times else trends.priors
    np.save(folder / "priors.npy", priors)
    if events.is_impression().any():
        save_arrays(
            folder / IMPRESSIONS_STEM, ImpressionCounts.of(_one_impression_each(events), count)
        )

    dates = [
        items[name].cast(pa.int64()).fill_null(times.NEVER).to_numpy()
        for name in _time_fields(items)
    ]
    for number, dated in enumerate([*dates, trends.first_seen]):
        freshness = (trends.clock or TIMELESS).freshness(dated)
        save_arrays(folder / f"fresh.{number}", SortedScores.of(freshness))
    return trends.clock


def _one_impression_each(events: Events) -> Events:
    """Of a user's impressions of an item, keep the first that was clicked, or else the first."""
    shown = impressions_of(events)
    event = shown.event[np.argsort(~shown.clicked, kind="stable")]
    pairs = events.pairs(event)
    is_kept = ~events.is_impression()
    is_kept[event[np.unique(pairs, return_index=True)[1]]] = True
    return events.where(is_kept)

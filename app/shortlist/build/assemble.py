"""From a dataset and its vectors to the files of a release, for `train` and `import` alike."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from shortlist.release import About, Histories, Metric, Release
from shortlist.retrieval.query import decode
from shortlist.retrieval.tower import embed
from shortlist.schema import Request
from shortlist.state.view import View
from shortlist_index.arrays import Hits, Matrix, Rows
from shortlist_index.catalogue.catalogue import Catalogue
from shortlist_index.store.files import save_arrays, save_json
from shortlist_index.vectors.approximate import IndexKind
from shortlist_index.vectors.building import IndexBuilder
from shortlist_index.vectors.partition import sample_rows
from shortlist_models.cooccurrence import item_neighbours
from shortlist_models.data.dataset import Dataset, Events
from shortlist_models.popularity import popularity
from shortlist_models.runtime.feeds import TowerSettings

_TUNING_QUERIES = 1000

Announce = Callable[[str], None]
"""Told what a build is about to do."""


@dataclass(frozen=True)
class IndexOptions:
    kind: IndexKind | Literal["auto"] = "auto"
    recall: float = 0.95


@dataclass(frozen=True)
class Model:
    """Its tower, if any, is in the release's folder already."""

    vectors: Matrix
    """In the order of the dataset's items."""
    tower: TowerSettings | None
    metric: Metric = "dot"


def assemble(
    folder: Path,
    dataset: Dataset,
    model: Model,
    options: IndexOptions,
    announce: Announce,
    check: Callable[[View], None] = lambda _: None,
) -> None:
    """`check` is given the release before its index is built, and may refuse it."""
    announce("Arranging the vectors")
    index = IndexBuilder(folder, options.kind, options.recall)
    lines = index.write_vectors(model.vectors, normalise=model.metric == "cosine")
    np.save(folder / "item_lines.npy", lines)
    Catalogue.save(folder / "items", dataset.items.take(lines))
    Catalogue.save(folder / "users", dataset.users)

    announce("Counting neighbours and popularity")
    rows = np.argsort(lines).astype(np.int32)
    events = replace(dataset.events, item=rows[dataset.events.item])
    _write_counts(folder, events, len(rows), len(dataset.users))
    about = About(model.metric, model.tower, events.type_names, dataset.listed_users)
    save_json(folder / "about.json", about)

    announce("Building and tuning the index")
    view = View(Release.draft(folder))
    check(view)
    index.write_index(_queries(view))


def sample_requests(view: View, count: int) -> list[Request]:
    """Those of the release's own users or, where it has too few, of visitors to one item."""
    users = view.users.ids.ids(sample_rows(len(view.users.ids), count))
    items = view.items.ids.ids(sample_rows(len(view.items.ids), count - len(users)))
    requests = [Request(user=user) for user in users] + [Request(history=[it]) for it in items]
    return [requests[at] for at in np.random.default_rng(0).permutation(len(requests))]


def _write_counts(folder: Path, events: Events, item_count: int, user_count: int) -> None:
    histories = Histories(
        events.offsets(user_count),
        events.item,
        np.zeros(len(events), np.int64) if events.time is None else events.time,
        events.type,
        np.where(events.is_positive(), events.weight, np.float32(0)),
    )
    save_arrays(folder / "histories", histories)
    save_arrays(folder / "neighbours", item_neighbours(events, item_count))
    scores = popularity(events, item_count)
    np.save(folder / "popularity.npy", scores)
    order: Rows = np.argsort(-scores, kind="stable").astype(np.int32)
    save_arrays(folder / "by_popularity", Hits(order, scores[order]))


def _queries(view: View) -> Matrix:
    queries = [decode(view, request) for request in sample_requests(view, _TUNING_QUERIES)]
    for at in range(0, len(queries), 100):
        embed(view, queries[at : at + 100])
    vectors = [query.vector for query in queries if query.vector is not None]
    vectors = [*{vector.tobytes(): vector for vector in vectors}.values()]
    if len(vectors) < _TUNING_QUERIES // 2:  # Few users have a history, or the tower ignores it.
        vectors += list(view.items.vectors(sample_rows(len(view.items.ids), _TUNING_QUERIES)))
    return np.array(vectors)

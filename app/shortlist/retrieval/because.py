"""`because`: the history items or seeds that did most for each item of an answer."""

from itertools import compress

import numpy as np

from shortlist.retrieval.query import Query
from shortlist.retrieval.ranked import FIRST_SOURCE, Ranked
from shortlist.retrieval.sources.registry import SourceRegistry
from shortlist_index.arrays import Floats, Rows

_MOST_CAUSES = 3
_LATEST_ITEMS = 50
_LEAST_SHARE = 0.2
"""Of the first cause's influence. A weaker one is not named."""
_FOR_PROPOSING = 0.05
"""In log-odds: what a source did for an item by proposing it, even if it lowered its score."""
_HISTORY_BESIDE_SEEDS = 0.02


def because(query: Query, ranked: Ranked, sources: SourceRegistry) -> tuple[Rows, list[list[int]]]:
    """The items that may be causes, and for each row the positions among them of its own.

    Each source's part of a score is shared among the items that led that source to the row.
    """
    assert ranked.parts is not None
    causes, priors = _causes(query, ranked.rows)
    influence = np.zeros((len(causes), len(ranked.rows)), np.float32)
    bits = FIRST_SOURCE << np.arange(len(sources.names))[:, None]
    parts = ranked.parts.T[: len(bits)].clip(0) + _FOR_PROPOSING * (ranked.origins & bits > 0)
    for source, part, counts in zip(sources.by_name.values(), parts, parts.any(1), strict=True):
        if counts and len(causes):
            affinity = source.affinity(causes, ranked.rows) * priors[:, None]
            influence += part * affinity / np.maximum(affinity.sum(axis=0), 1e-30)
    strongest = np.argsort(-influence, axis=0, kind="stable")[:_MOST_CAUSES]
    shares = np.take_along_axis(influence, strongest, axis=0)
    is_named = shares > _LEAST_SHARE * shares[:1]
    return causes, [*map(list, map(compress, strongest.T.tolist(), is_named.T.tolist()))]


def _causes(query: Query, rows: Rows) -> tuple[Rows, Floats]:
    """The distinct seeds and latest items, and any of `rows` that the user had, with weights."""
    history, seeds = query.history, query.seeds[-_LATEST_ITEMS:]
    ages = np.arange(len(history))[::-1]
    is_kept = ages < _LATEST_ITEMS
    if len(history) > _LATEST_ITEMS:
        is_kept |= np.isin(history, rows)
    priors = query.user.weights[is_kept] / (1 + ages[is_kept] / 3)
    priors *= _HISTORY_BESIDE_SEEDS if query.intent.subject == "seed" else 1
    causes, places = np.unique(np.append(history[is_kept], seeds), return_inverse=True)
    summed = np.bincount(places, np.append(priors, np.ones(len(seeds))), len(causes))
    return causes, summed.astype(np.float32)

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.search.backend import HOST
from shortlist_index.search.batched_exact import BatchedExactSearch, SearchRequest, upload
from shortlist_index.search.partition import sample_rows
from tests.devices import BACKENDS


def sweep_of(vectors, backend):
    return BatchedExactSearch(upload(vectors, backend), replace(backend, scores_at_once=1 << 13))


@pytest.mark.parametrize("open_backend", [lambda: HOST, *BACKENDS])
@settings(max_examples=25)
@given(
    size=st.sampled_from([1, 63, 64, 5000]),
    scale=st.sampled_from([1e-9, 1, 1e9]),
    wants=st.lists(
        st.tuples(st.sampled_from([1, 40, 10_000]), st.sampled_from([0.002, 0.1, 1])),
        min_size=1,
        max_size=20,
    ),
)
def test_a_batch_differs_from_brute_force_only_by_rounding(open_backend, size, scale, wants):
    random = np.random.default_rng(size)
    vectors = (scale * random.normal(size=(size, 8))).astype(np.float32)
    masks = [random.random(size) < share for _, share in wants]
    queries = (scale * random.normal(size=(len(wants), 8))).astype(np.float32)
    asks = [
        SearchRequest(q, k, Bitmap.of(m))
        for q, (k, _), m in zip(queries, wants, masks, strict=True)
    ]
    found = sweep_of(vectors, open_backend()).candidates(asks)
    for ask, mask, rows in zip(asks, masks, found, strict=True):
        assert mask[rows].all()
        assert (np.diff(rows) > 0).all()
        assert len(rows) >= min(ask.count, mask.sum())
        scores, missed = vectors @ ask.query, np.setdiff1d(np.flatnonzero(mask), rows)
        rounding = 2e-3 * np.linalg.norm(ask.query) * np.linalg.norm(vectors, axis=1).max()
        assert scores[missed].max(initial=-np.inf) <= scores[rows].min(initial=np.inf) + rounding


@pytest.mark.parametrize("open_backend", BACKENDS)
def test_a_sample_that_holds_all_the_best_rows_does_not_mislead(open_backend):
    vectors = np.random.default_rng(0).random((8192, 1), np.float32)
    sampled = sample_rows(8192, 1024)
    vectors[sampled] += 1
    ask = SearchRequest(np.ones(1, np.float32), 2000, Bitmap.of(np.ones(8192, bool)))
    (rows,) = sweep_of(vectors, open_backend()).candidates([ask])
    assert np.isin(np.argsort(-vectors[:, 0])[:1950], rows).all()


@pytest.mark.parametrize("open_backend", BACKENDS)
def test_a_catalogue_of_ties_is_not_all_held(open_backend):
    ask = SearchRequest(np.ones(2, np.float32), 5, Bitmap.of(np.ones(50_000, bool)))
    (rows,) = sweep_of(np.ones((50_000, 2), np.float32), open_backend()).candidates([ask])
    assert rows.tolist() == [0, 1, 2, 3, 4]

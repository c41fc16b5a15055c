import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.search.batched_exact import BatchedExactSearch, SearchRequest
from shortlist_index.search.partition import sample_rows


def search_on(vectors):
    return BatchedExactSearch(vectors, scores_at_once=1 << 13)


@settings(max_examples=25)
@given(
    size=st.sampled_from([1, 63, 64, 5000]),
    scale=st.sampled_from([1e-9, 1, 1e9]),
    ks_and_shares=st.lists(
        st.tuples(st.sampled_from([1, 40, 10_000]), st.sampled_from([0.002, 0.1, 1])),
        min_size=1,
        max_size=20,
    ),
)
def test_a_batch_differs_from_brute_force_only_by_rounding(size, scale, ks_and_shares):
    random = np.random.default_rng(size)
    vectors = (scale * random.normal(size=(size, 8))).astype(np.float32)
    masks = [random.random(size) < share for _, share in ks_and_shares]
    queries = (scale * random.normal(size=(len(ks_and_shares), 8))).astype(np.float32)
    requests = [
        SearchRequest(query, k, Bitmap.of(mask))
        for query, (k, _), mask in zip(queries, ks_and_shares, masks, strict=True)
    ]
    found = search_on(vectors).candidates(requests)
    for request, mask, rows in zip(requests, masks, found, strict=True):
        assert mask[rows].all()
        assert (np.diff(rows) > 0).all()
        assert len(rows) >= min(request.count, mask.sum())
        scores, missed = vectors @ request.query, np.setdiff1d(np.flatnonzero(mask), rows)
        rounding = 1e-6 * np.linalg.norm(request.query) * np.linalg.norm(vectors, axis=1).max()
        assert scores[missed].max(initial=-np.inf) <= scores[rows].min(initial=np.inf) + rounding


def test_a_sample_that_holds_all_the_best_rows_does_not_mislead():
    vectors = np.random.default_rng(0).random((8192, 1), np.float32)
    sampled = sample_rows(8192, 1024)
    vectors[sampled] += 1
    request = SearchRequest(np.ones(1, np.float32), 2000, Bitmap.of(np.ones(8192, bool)))
    (rows,) = search_on(vectors).candidates([request])
    assert np.isin(np.argsort(-vectors[:, 0])[:1950], rows).all()


def test_a_catalogue_of_ties_is_not_all_held():
    request = SearchRequest(np.ones(2, np.float32), 5, Bitmap.of(np.ones(50_000, bool)))
    (rows,) = search_on(np.ones((50_000, 2), np.float32)).candidates([request])
    assert rows.tolist() == [0, 1, 2, 3, 4]

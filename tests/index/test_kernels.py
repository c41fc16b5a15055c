"""Each compiled loop beside the plain NumPy that it stands for."""

import numba
import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from shortlist_index.arrays import Hits
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.catalogue.ids import IdMap
from shortlist_index.kernels.blocks import LANES
from shortlist_index.kernels.compiler import copy_bytes
from shortlist_index.kernels.dot import dot_codes, dot_rows, take_rows
from shortlist_index.kernels.four_bit import decode, dot_cells, encode
from shortlist_index.kernels.magnitude import is_usable
from shortlist_index.kernels.top_k import best_positions, positions_between
from shortlist_index.search.tuner import highest_scores

scores = st.lists(st.floats(-(2.0**100), 2.0**100, width=32) | st.sampled_from([0.0, 1.0]))
masks = st.lists(st.booleans(), max_size=300).map(lambda flags: np.array(flags, bool))


@given(scores, st.integers(1, 40))
def test_best_positions_is_a_stable_sort(values, k):
    values = np.array(values, np.float32) + np.float32(0)
    assert best_positions(values, k).tolist() == np.argsort(-values, kind="stable")[:k].tolist()


@given(st.integers(0, 3000), st.integers(1, 600), st.integers(1, 5000))
def test_selection_holds_among_many_scores_with_ties(count, k, distinct):
    values = (
        np.random.default_rng(count).integers(-distinct, distinct, size=count).astype(np.float32)
    )
    assert best_positions(values, k).tolist() == np.argsort(-values, kind="stable")[:k].tolist()
    between = np.flatnonzero((values >= k) & (values < 9 * k))
    assert positions_between(values, k, 9 * k).tolist() == between.tolist()


@given(st.integers(1, 200), st.integers(0, 40))
def test_integer_scores_of_codes_equal_those_in_floats(width, count):
    random = np.random.default_rng(count)
    codes = random.integers(256, size=LANES + 50 * width, dtype=np.uint8)
    steps, query = random.normal(size=(2, width)).astype(np.float32)
    rows = random.integers(50, size=count, dtype=np.int32)
    counts, bases = np.array([count // 3, count - count // 3], np.int32), np.float32([900, -900])
    cells, origins = np.arange(2, dtype=np.int32), np.array([LANES, LANES])
    found = dot_codes(codes, origins, steps, bases, counts, cells, rows, query)
    expected = bases.repeat(counts) + (codes[LANES:].reshape(50, width)[rows] * steps) @ query
    np.testing.assert_allclose(found, expected, atol=2)


@given(st.integers(1, 200), st.lists(st.integers(0, 49)))
def test_prefetching_loops_equal_plain_indexing(width, rows):
    vectors = np.random.default_rng(width).normal(size=(50, width)).astype(np.float32)
    rows, query = np.array(rows, np.int32), vectors[0]
    np.testing.assert_array_equal(take_rows(vectors, rows), vectors[rows])
    np.testing.assert_allclose(dot_rows(vectors, rows, query), vectors[rows] @ query, atol=1e-3)
    alone = dot_rows(vectors, np.arange(50, dtype=np.int32), query)
    np.testing.assert_array_equal(dot_rows(vectors, rows, query), alone[rows])


@given(st.integers(1, 200), st.lists(st.integers(1, 40), min_size=1, max_size=6))
def test_four_bit_scores_are_near_the_truth_and_can_bound_it(width, sizes):
    random, boundaries = np.random.default_rng(width), np.cumsum([0, *sizes])
    centroids = random.normal(size=(len(sizes), width)).astype(np.float32)
    residuals = random.normal(size=(sum(sizes), width)).astype(np.float32)
    vectors, query = centroids.repeat(sizes, axis=0) + residuals, centroids[0]
    codes = encode(vectors, np.arange(len(vectors), dtype=np.int32), centroids, boundaries)
    cells = np.arange(0, len(sizes), 2, dtype=np.int32)
    truth = np.concatenate([vectors[boundaries[c] : boundaries[c + 1]] @ query for c in cells])
    estimates, bounds = (dot_cells(*codes, cells, centroids @ query, query, m) for m in (0, 1e9))
    assert (np.abs(estimates - truth) <= bounds - estimates + 1e-4).all()
    assert np.abs(estimates - truth).mean() < 0.5 * np.linalg.norm(query)


@given(st.integers(1, 200), st.integers(1, 40))
def test_four_bit_scores_are_those_of_the_decoded_rows(width, count):
    vectors = np.random.default_rng(count).normal(size=(count, width)).astype(np.float32)
    rows, zeros = np.arange(count, dtype=np.int32), np.zeros((1, width), np.float32)
    codes = encode(vectors, rows, zeros, np.array([0, count]))
    assert (
        np.abs(decode(codes) - vectors) <= 0.501 * np.outer(codes.scales[:count], codes.steps)
    ).all()
    found = dot_cells(*codes, rows[:1], zeros[0], vectors[0], 0)
    np.testing.assert_allclose(found, decode(codes) @ vectors[0], atol=0.3)


@given(st.lists(st.floats() | st.sampled_from([1e15, -1e15, 1.001e15])))
def test_a_usable_vector_has_only_values_within_the_limit(values):
    assert is_usable(np.array(values)) == all(abs(value) <= 1.0000001e15 for value in values)


def test_copy_bytes_equals_a_slice_assignment():
    source, target, expected = np.arange(20, dtype=np.uint8), *np.zeros((2, 20), np.uint8)
    expected[3:10] = source[5:12]
    copy = numba.njit(lambda target, source: copy_bytes(target, 3, source, 5, 7))
    assert (copy(target, source), target.tolist()) == (10, expected.tolist())


def test_the_tuner_knows_the_true_highest_scores():
    vectors = np.random.default_rng(0).normal(size=(40_000, 8)).astype(np.float32)
    expected = -np.sort(-vectors[:5] @ vectors.T)[:, :300]
    np.testing.assert_allclose(highest_scores(vectors[:5], vectors, 300), expected, rtol=1e-5)


@given(masks, st.lists(st.integers(0, 300)))
def test_a_bitmap_lists_and_counts_its_rows(mask, cuts):
    bitmap, boundaries = Bitmap.of(mask), np.sort(np.minimum([0, *cuts], len(mask)))
    assert bitmap.rows().tolist() == np.flatnonzero(mask).tolist()
    assert (~bitmap).rows().tolist() == np.flatnonzero(~mask).tolist()
    assert bitmap.counts(boundaries).tolist() == np.diff(np.cumsum([0, *mask])[boundaries]).tolist()


@given(masks.filter(len), st.lists(st.integers(0, 300)))
def test_eligible_is_allowed_less_blocked(mask, blocked):
    blocked = np.array(blocked, np.int32) % len(mask)
    eligible = Eligible(Bitmap.of(mask), blocked)
    every = Hits(np.arange(len(mask), dtype=np.int32), np.zeros(len(mask), np.float32))
    expected = np.setdiff1d(np.flatnonzero(mask), blocked).tolist()
    assert eligible.count == len(expected)
    assert eligible.first(every, 5).rows.tolist() == expected[:5]


@given(st.lists(st.text(), unique=True), st.lists(st.text()))
def test_ids_map_to_rows_as_a_dict_would(known, others):
    ids = IdMap.of(pa.chunked_array([known], pa.string()))
    rows = {key: row for row, key in enumerate(known)}
    assert ids.rows(known + others).tolist() == [rows.get(key, -1) for key in known + others]
    assert ids.ids(range(len(known))) == ids.to_arrow().to_pylist() == known

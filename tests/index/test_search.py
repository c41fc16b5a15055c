"""One suite for every index kind, against brute force."""

import faiss
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.search.accelerated import accelerated, searcher_for
from shortlist_index.search.batched_exact import BatchedExactSearch
from shortlist_index.search.builder import INDEX_SETTINGS, VECTORS, IndexBuilder
from shortlist_index.search.gpu_ivf_pq import GpuIvfPq, unpacked
from shortlist_index.search.ivf_sq import IvfSqIndex
from shortlist_index.search.packed_filters import PACK_AT_USE, PackedFilters, PackedRows
from shortlist_index.search.params import IndexSettings
from shortlist_index.search.planner import Planner, Search
from shortlist_index.store.files import load_array, load_json
from tests.devices import GPUS

ITEMS, WIDTH, TOPICS = 12_000, 24, 40
KINDS = ["exact", "ivf-sq", "ivf-sq4", "ivf-pq", "hnsw"]


class BuiltIndex:
    """An index of clustered vectors of unequal length, with brute-force answers to compare."""

    def __init__(self, folder, kind, items=ITEMS, normalise=False):
        random = np.random.default_rng(1)
        centres = random.normal(size=(TOPICS, WIDTH))
        topics = random.integers(TOPICS, size=items)
        given = centres[topics] + 0.7 * random.normal(size=(items, WIDTH))
        given *= random.lognormal(sigma=0.2, size=(items, 1))
        queries = centres[random.integers(TOPICS, size=400)] + random.normal(size=(400, WIDTH))
        queries = queries.astype(np.float32)

        builder = IndexBuilder(folder, kind, 0.95)
        order = builder.write_vectors(given, normalise)
        builder.write_index(queries[:300])
        self.folder, self.given, self.topics = folder, given[order], topics[order]
        self.queries = queries[300:]
        self.vectors = load_array(folder / VECTORS)
        self.settings = load_json(folder / INDEX_SETTINGS, IndexSettings)
        self.searcher = Planner(folder, self.vectors, self.settings)

    def search(self, query, k, mask, blocked=()):
        eligible = Eligible(Bitmap.of(mask), np.array(blocked, np.int32))
        return self.searcher.search([Search(query, k, eligible)])[0]

    def truth(self, query, k, mask, blocked=()):
        rows = np.setdiff1d(np.flatnonzero(mask), blocked)
        return rows[np.argsort(-(self.vectors[rows] @ query))[:k]]

    def recall(self, k, mask_for, blocked_for=lambda query: ()):
        shares = []
        for query in self.queries:
            request = query, k, mask_for(query), blocked_for(query)
            found, truth = self.search(*request).hits.rows, self.truth(*request)
            assert len(found) == len(truth)
            shares.append(np.isin(truth, found).mean())
        return np.mean(shares)


ACCELERATED = [
    pytest.param((gpu.values[0], kind), id=f"{gpu.id}-{name}", marks=gpu.marks)
    for gpu in GPUS
    for name, kind in [("scan", "ivf-sq"), ("ivf-pq", "ivf-pq")]
]


@pytest.fixture(scope="module", params=[*KINDS, *ACCELERATED])
def built(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    if request.param in KINDS:
        return BuiltIndex(folder, request.param)
    open_gpu, kind = request.param
    gpu, built = open_gpu(), BuiltIndex(folder, kind)
    if kind != "ivf-pq":
        from shortlist_index.search.fused_scan import FusedScan

        accelerator = FusedScan(built.vectors, gpu)
    elif gpu.runs_faiss():
        accelerator = GpuIvfPq(folder, built.settings, gpu)
    else:
        pytest.skip("This Faiss is built for CPUs only.")
    everything = Eligible(Bitmap.of(share_of_rows(1)))
    searches = [Search(query, 100, everything) for query in built.queries]
    assert all(accelerated(accelerator, built.vectors, searches))  # And not by the CPU instead.
    built.searcher = searcher_for(folder, built.vectors, built.settings, accelerator)
    return built


def share_of_rows(share):
    return np.random.default_rng(2).random(ITEMS) < share


@pytest.mark.parametrize("k", [10, 100, 1000])
@pytest.mark.parametrize("share", [1, 0.9, 0.3, 0.01])
def test_recall_holds_under_a_random_filter(built, k, share):
    mask = share_of_rows(share)
    assert built.recall(k, lambda query: mask) >= 0.94


@pytest.mark.parametrize("removed", [0.1, 0.6])
def test_recall_holds_when_the_filter_removes_the_neighbourhood(built, removed):
    def far_topics(query):
        similarity = np.bincount(built.topics, built.vectors @ query) / np.bincount(built.topics)
        return (similarity < np.quantile(similarity, 1 - removed))[built.topics]

    assert built.recall(50, far_topics) >= 0.94


@pytest.mark.parametrize("seen", [100, 3000])
def test_recall_holds_for_a_user_who_has_seen_the_nearest_items(built, seen):
    everything = share_of_rows(1)
    recall = built.recall(
        50, lambda _: everything, lambda query: built.truth(query, seen, everything)
    )
    assert recall >= 0.94


def test_a_long_history_needs_the_slower_plan_only_if_it_is_near_the_query(tmp_path):
    built, everything = BuiltIndex(tmp_path, "ivf-sq4"), share_of_rows(1)
    query, anywhere = built.queries[0], np.flatnonzero(share_of_rows(0.08))
    histories = anywhere, built.truth(query, len(anywhere), everything)
    plans = [built.search(query, 50, everything, seen).plan for seen in histories]
    assert plans == ["overfetch", "probe"]
    assert built.recall(50, lambda _: everything, lambda _: anywhere) >= 0.94


def test_recall_holds_where_the_best_scores_are_closer_than_the_codes_can_tell(tmp_path):
    built = BuiltIndex(tmp_path, "ivf-sq4", items=90_000)

    def lower_scores(query):
        scores = built.vectors @ query
        return scores < np.quantile(scores, 0.7)

    assert built.recall(10, lower_scores) >= 0.94
    some = np.arange(90_000) % 25 < 6  # Too few for `overfetch`, and enough for `probe` to stop.
    assert built.recall(100, lambda query: some) >= 0.94
    assert built.search(built.queries[0], 100, some).rounds > 1


@pytest.mark.parametrize("removed", [0, 100, 300, 1000])
def test_recall_holds_under_a_wide_filter_that_also_removes_the_nearest(tmp_path, removed):
    built, third = BuiltIndex(tmp_path, "ivf-sq4", items=66_000), np.arange(66_000) % 3 == 0

    def without_nearest(query):
        return third & ((scores := built.vectors @ query) <= np.sort(scores)[-1 - removed])

    assert built.recall(100, without_nearest) >= 0.94
    if not removed:
        assert built.search(built.queries[0], 100, third).plan == "overfetch"


def test_only_the_second_nearest_is_allowed(built):
    second = built.truth(built.queries[0], 2, share_of_rows(1))[1]
    found = built.search(built.queries[0], 1, np.arange(ITEMS) == second)
    assert found.hits.rows.tolist() == [second]


@settings(max_examples=60)
@given(
    k=st.sampled_from([1, 7, 300, 10_000]),
    share=st.sampled_from([0, 0.0005, 0.05, 0.5, 0.8, 1]),
    blocked=st.sampled_from([0, 5, 500, 40_000]),
    scale=st.sampled_from([0, 1e-12, 1, 1e12]),
    seed=st.integers(0, 99),
)
def test_an_answer_is_min_k_eligible_rows_with_exact_scores(built, k, share, blocked, scale, seed):
    mask, query = share_of_rows(share), built.queries[seed] * np.float32(scale)
    blocked = np.random.default_rng(seed).integers(ITEMS, size=blocked)
    rows, scores = built.search(query, k, mask, blocked).hits
    eligible = np.setdiff1d(np.flatnonzero(mask), blocked)
    assert len(set(rows.tolist())) == len(rows) == min(k, len(eligible))
    assert np.isin(rows, eligible).all()
    np.testing.assert_allclose(scores, built.vectors[rows] @ query, atol=1e-4 * scale)
    assert (np.diff(scores) <= 0).all()


def test_the_build_records_the_recall_that_it_reached(built):
    if built.settings.kind == "exact":
        assert built.recall(100, lambda query: share_of_rows(1)) == 1
    else:
        curve = built.settings.efforts[built.settings.kind]
        assert [point.k for point in curve[:2]] == [10, 40]
        assert all(point.recall >= 0.95 for point in curve)


def test_each_plan_serves_the_requests_that_it_suits(tmp_path):
    built = BuiltIndex(tmp_path, "ivf-sq")
    plans = [
        built.search(built.queries[0], 10, share_of_rows(share)).plan for share in (1, 0.4, 0.001)
    ]
    assert plans == ["overfetch", "probe", "scan"]


@pytest.mark.parametrize("share", [1, 0.15])
def test_a_repeated_filter_gives_the_answers_of_its_first_use(built, share):
    mask = share_of_rows(share)
    repeated = Bitmap.of(mask)
    for query in built.queries[: 3 * PACK_AT_USE]:
        seen = built.truth(query, 5, mask).astype(np.int32)
        found = built.searcher.search([Search(query, 20, Eligible(repeated, seen))])[0]
        assert found.hits.rows.tolist() == built.search(query, 20, mask, seen).hits.rows.tolist()


AWKWARD_VECTORS = {
    "normal": lambda random, shape: random.normal(size=shape),
    "ties": lambda random, shape: random.integers(2, size=shape),
    "sparse": lambda random, shape: random.random(shape) < 0.002,
    "heavy tails": lambda random, shape: random.standard_cauchy(shape),
    "far from zero": lambda random, shape: 1000 + random.normal(size=shape) / 1000,
    "zeros": lambda random, shape: np.zeros(shape),
}


@settings(max_examples=40)
@given(
    kind=st.sampled_from(sorted(AWKWARD_VECTORS)),
    width=st.sampled_from([1, 7, 50, 128]),
    scale=st.sampled_from([1e-12, 1, 1e9]),
    seed=st.integers(0, 99),
)
def test_packing_changes_no_answer_of_an_exact_index(kind, width, scale, seed):
    random = np.random.default_rng(seed)
    vectors = (scale * AWKWARD_VECTORS[kind](random, (1300, width))).astype(np.float32)
    planner, mask = Planner(None, vectors, IndexSettings("exact", 0.95)), np.arange(1300) % 9 > 0
    repeated = Eligible(Bitmap.of(mask))
    for query in [*random.normal(size=(PACK_AT_USE, width)).astype(np.float32), *vectors[:5]]:
        searches = [
            Search(query, 10, eligible) for eligible in (repeated, Eligible(Bitmap.of(mask)))
        ]
        packed, plain = planner.search(searches)
        np.testing.assert_array_equal(packed.hits, plain.hits)


def test_packing_keeps_the_best_of_sparse_vectors_whose_errors_share_a_sign():
    random, vectors = np.random.default_rng(0), np.zeros((3000, 512), np.float32)
    np.put_along_axis(vectors, random.integers(512, size=(3000, 4)), 0.5, axis=1)
    packed = PackedRows.of(vectors, np.arange(3000, dtype=np.int32))
    for query in vectors[random.integers(3000, size=(10, 20))].mean(axis=1):
        kept = vectors[packed.contenders(vectors, query, 100, 5)]
        np.testing.assert_allclose(np.sort(kept @ query)[-100:], np.sort(vectors @ query)[-100:])


def test_auto_passes_over_a_kind_that_cannot_tell_close_variants_apart(tmp_path):
    random = np.random.default_rng(0)
    families = random.normal(size=(120, 32)).repeat(100, axis=0)
    vectors = (families + 0.02 * random.normal(size=families.shape)).astype(np.float32)
    builder = IndexBuilder(tmp_path, "auto", 0.95)
    builder.write_vectors(vectors, normalise=True)
    builder.write_index(random.normal(size=(200, 32)).astype(np.float32))
    settings = load_json(tmp_path / INDEX_SETTINGS, IndexSettings)
    assert [point.k for point in settings.efforts[settings.kind]][:3] == [10, 40, 100]


def test_packed_rows_rule_out_most_rows_and_keep_to_their_memory():
    vectors = np.random.default_rng(0).normal(size=(2000, 32)).astype(np.float32)
    filters = PackedFilters(vectors, cache_bytes=60_000)
    first, second = (Bitmap.of(np.arange(2000) >= start) for start in (0, 1))
    *early, packed = (filters.use(first) for _ in range(PACK_AT_USE))
    assert not any(early) and filters.use(first) is packed
    assert len(packed.contenders(vectors, vectors[0], 10, 5)) < 100
    assert [filters.use(second) for _ in range(PACK_AT_USE)][-1]
    assert filters.use(first) is None


def test_a_filter_of_very_few_rows_is_not_worth_a_pass_over_all(tmp_path):
    built = BuiltIndex(tmp_path, "exact")
    filters = [Eligible(Bitmap.of(np.arange(ITEMS) < count)) for count in (5, 50)]
    searches = [Search(built.queries[0], 3, eligible) for eligible in filters]
    few, more = accelerated(BatchedExactSearch(built.vectors), built.vectors, searches)
    assert (few, more.plan) == (None, "sweep")


def test_our_scan_of_the_codes_agrees_with_faiss(tmp_path):
    built = BuiltIndex(tmp_path, "ivf-sq", items=3000)
    cells = IvfSqIndex(tmp_path)
    every_cell = faiss.SearchParametersIVF(nprobe=cells.faiss_index.nlist)
    theirs = cells.faiss_index.search(built.queries, 20, params=every_cell)[1]
    for query, expected in zip(built.queries, theirs, strict=True):
        assert np.isin(expected, cells.candidates(query, 21, 3000)).all()


def test_faiss_decodes_each_row_that_we_put_in_its_lists(tmp_path):
    built = BuiltIndex(tmp_path, "ivf-sq", items=500)
    decoded = IvfSqIndex(tmp_path).faiss_index.reconstruct_n(0, 500)
    np.testing.assert_allclose(decoded, built.vectors, atol=0.1)


def test_the_codes_that_go_to_a_gpu_are_those_of_the_fast_scan_index(tmp_path):
    built = BuiltIndex(tmp_path, "ivf-pq", items=500)
    decoded = unpacked(tmp_path / "ivf-pq.faiss").reconstruct_n(0, 500)
    assert np.abs(decoded - built.vectors).mean() < 0.1


def test_cosine_stores_unit_vectors(tmp_path):
    built = BuiltIndex(tmp_path, "ivf-sq", items=500, normalise=True)
    unit = built.given / np.linalg.norm(built.given, axis=1, keepdims=True)
    np.testing.assert_allclose(built.vectors, unit, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("items", [1, 3, 100])
def test_a_tiny_catalogue_takes_any_kind(tmp_path, kind, items):
    built = BuiltIndex(tmp_path, kind, items)
    request = built.queries[0], 5, np.ones(items, bool)
    assert built.search(*request).hits.rows.tolist() == built.truth(*request).tolist()


def test_auto_keeps_the_kind_that_measured_fastest(tmp_path):
    settings = BuiltIndex(tmp_path, "auto", items=10_001).settings
    assert settings.microseconds.keys() >= {"ivf-sq", "ivf-sq4"}
    assert settings.microseconds[settings.kind] <= 1.2 * min(settings.microseconds.values())
    assert {path.name.split(".")[0] for path in tmp_path.glob("ivf*")} == {"ivf-sq", settings.kind}

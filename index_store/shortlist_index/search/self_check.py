"""The self-check: before a GPU serves a release, its searches must agree with the CPU's."""

import numpy as np

from shortlist_index.arrays import Hits, Matrix
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.search.accelerated import Accelerator, accelerated
from shortlist_index.search.planner import Planner, Search

_SEARCHES = 36
_KS = (10, 100, 1000, 30)
_EXACT_RECALL = 0.99
_APPROXIMATE_SLACK = 0.1
"""The index was tuned on users' queries, and may do worse on those made up here."""


def disagreement(
    accelerator: Accelerator, planner: Planner, vectors: Matrix, recall_target: float
) -> str | None:
    """How the accelerator's answers differ from the planner's, or None if they agree.

    The first search runs alone and the rest as one batch, so this also warms both up.
    """
    searches = _sample_searches(vectors)
    found = accelerated(accelerator, vectors, searches[:1])
    found += accelerated(accelerator, vectors, searches[1:])
    # The CPU takes over what is left unanswered: ties, or for an index, narrow filters and large k.
    answered = [(search, result) for search, result in zip(searches, found, strict=True) if result]
    if len(answered) < len(searches) * (0.75 if accelerator.exact else 0.1):
        return f"It answered only {len(answered)} of {len(searches)} sample searches in full."
    expected = planner.search([search for search, _ in answered])
    recalls = [
        _recall(result.hits, reference.hits)
        for (_, result), reference in zip(answered, expected, strict=True)
    ]
    floor = _EXACT_RECALL if accelerator.exact else recall_target - _APPROXIMATE_SLACK
    if recalls and (recall := sum(recalls) / len(recalls)) < floor:
        return f"Its recall against the CPU is {recall:.3f}, and must be at least {floor:.2f}."
    return None


def _sample_searches(vectors: Matrix) -> list[Search]:
    """Queries between a few items, with no filter, a wide one and a narrow one."""
    count, random = len(vectors), np.random.default_rng(0)
    if not count:
        return []

    def half_of_rows() -> Bitmap:
        return Bitmap.of_packed(np.frombuffer(random.bytes(count // 8 + 1), np.uint8), count)

    everything = Bitmap.of(np.ones(count, np.bool_))
    filters = [everything, half_of_rows(), half_of_rows() & half_of_rows() & half_of_rows()]
    queries = vectors[random.integers(count, size=(_SEARCHES, 3))].mean(axis=1)
    # An item with no vector holds zeros, and a query of zeros would tie every row.
    noise = random.standard_normal(queries.shape, np.float32)
    queries = np.where(queries.any(axis=1, keepdims=True), queries, noise)
    searches = [
        Search(query, _KS[number % len(_KS)], Eligible(filters[number % len(filters)]))
        for number, query in enumerate(queries)
    ]
    return [search for search in searches if search.eligible.count]


def _recall(found: Hits, reference: Hits) -> float:
    """One less the share of the reference's rows that were missed and beat the last one found.

    The CPU's search may be approximate, so finding better rows than it did is no fault.
    """
    is_missed = ~np.isin(reference.rows, found.rows) & (reference.scores > found.scores[-1])
    return 1 - float(is_missed.mean())

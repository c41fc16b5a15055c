"""Cutting ranking work in steps for a request that has waited, but never eligibility or count."""

from shortlist.retrieval.query import USUAL_SOURCES, Query
from shortlist.schema import Source

HURRIED_FROM = 0.35
"""The share of its budget that a request may wait before anything is cut."""

_STEPS: tuple[tuple[float, tuple[Source, ...]], ...] = (
    (0.5, ("ann",)),
    (HURRIED_FROM, ("ann", "related")),
)


def cut_to_budget(query: Query, share_spent: float) -> None:
    if share_spent < HURRIED_FROM:
        return
    query.is_hurried = True
    if query.is_ranked:
        query.set_ranked(False)
        query.flag("degraded")
    has_lead = len(query.history) or len(query.seeds) or query.vector is not None
    # Sources beyond the usual ones were asked for by name, and say what the answer is about.
    if has_lead and "ann" in query.sources and {*query.sources} <= {*USUAL_SOURCES}:
        kept = next(sources for spent, sources in _STEPS if share_spent >= spent)
        if len(fewer := tuple(it for it in query.sources if it in kept)) < len(query.sources):
            query.sources = fewer
            query.flag("degraded")

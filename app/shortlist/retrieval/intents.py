"""Intents: the questions that a shop's placements ask, and what answers each.

An intent names its sources and the features of its blend. A build makes cases for it from the log
(see `build/cases.py`) and fits that blend. Without one, its fixed weights apply.
"""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from shortlist.config import ResolvedRequest

CANDIDATES_PER_SOURCE = 100
"""What each source brings to a blend at least, so that k = 10 gives the start of k = 100."""
TIER_GAP = 128
"""Between the scores of two tiers. A blend moves a score by 32 at most, and boosts by 30."""


class Intent(Struct, frozen=True):
    """One question, with the sources and the blend that answer it."""

    name: str
    sources: tuple[str, ...]
    features: tuple[str, ...]
    """What its blend is fitted on. A name that ends in . or _ stands for all that start so."""
    baseline: str
    """The source that is the classic answer to its question."""
    case: str
    """What a log must hold to teach or test it, in words for an error."""
    subject: Literal["user", "seed"] = "user"
    """What its sources follow. Beside a seed, the user counts only in the blend."""
    exclude_seen: bool = True
    """The default."""
    takes_own_sources: bool = False
    """Whether the sources of shortlist.toml join its own."""
    candidates_per_source: int = CANDIDATES_PER_SOURCE
    fixed_weights: Mapping[str, float] = {}
    """By feature, in place of the sources' own, for a release that has learned no blend."""
    only_for_new: tuple[str, ...] = ()
    """Features that are not used for the user's own items. The tower and the neighbours overrate
    those if they learned from that history, and a blend must also suit histories that are new."""
    tilt: Mapping[str, float] = {}
    """Weights that are added to any blend. They state what a log cannot teach."""
    tier: str | None = None
    """A feature that numbers the candidates' tiers from 0. The blend orders only within a tier."""


_SEARCH = ("ann.lead", "ann.score", "ann.gap", "ann.like_latest", "ann.like_content")
TARGET_ATTENTION = ("ann.vector_", "ann.content_", "content.tfidf_")
_COUNTS = (
    *("popular.damped_share", "trending.damped_share", "trending.quick", "trending.slow"),
    "fresh.first_event",
)

NEXT = Intent(
    "next",
    ("ann", "related", "popular", "trending"),
    (*_SEARCH, *TARGET_ATTENTION, "related.", *_COUNTS, "base.history"),
    baseline="popular",
    case="a new item of a user who has earlier events",
    takes_own_sources=True,
)
REPEATS = Intent(
    "repeats",
    (*NEXT.sources, "history"),
    (*NEXT.features, "history."),
    only_for_new=("ann.", "related.", "content."),
    baseline="history",
    case="an event of a user who has earlier ones",
    takes_own_sources=True,
)
"""`next`, when seen items may come back. Those compete with new items, so it has its own blend."""
SIMILAR = Intent(
    "similar",
    ("ann", "related", "basket", "content"),
    (
        *_SEARCH,
        "related.",
        "basket.",
        "content.cosine",
        "content.near_match",
        "content.when_unknown",
        "popular.damped_share",
        "base.evidence",
    ),
    baseline="related",
    case="two items that were looked at in one visit",
    subject="seed",
    fixed_weights={"basket.lead": 0},
    tilt={"ann.relative_taste": 0.3, "content.near_match": 6, "content.when_unknown": 14},
)
TOGETHER = Intent(
    "together",
    ("ann", "related", "trending", "basket", "history"),
    (
        *(*_SEARCH, "ann.taste", "related.", "basket.", "content.cosine", "history.", *_COUNTS),
        *("base.history", "base.seeds", "base.evidence"),
    ),
    baseline="basket",
    case="a basket of two items or more",
    subject="seed",
    exclude_seen=False,
    fixed_weights={"ann.lead": 1, "ann.relative_taste": 0.2, "history.rank": 0.5},
)
AGAIN = Intent(
    "again",
    ("again",),
    ("history.", *_COUNTS, "base.history"),
    baseline="again",
    case="a repeated purchase",
    exclude_seen=False,
    candidates_per_source=200,
)
SEARCH = Intent(
    "search",
    ("query",),
    (
        *("query.coverage", "ann.taste", "ann.like_latest", "ann.like_content", "history."),
        *(*_COUNTS, "base.history"),
    ),
    baseline="query",
    case="an event on an item with a title",
    exclude_seen=False,
    fixed_weights={
        "ann.relative_taste": 0.5,
        "history.had": 1.5,
        "popular.damped_share": 2,
        "trending.damped_share": 4,
    },
    tilt={"query.as_typed": 2.5},
    tier="query.tier",
)
"""That of any request with a `query`."""

INTENTS = {intent.name: intent for intent in (NEXT, REPEATS, SIMILAR, TOGETHER, AGAIN, SEARCH)}


def intent_of(request: ResolvedRequest, has_seeds: bool) -> Intent:
    """The one that is named, or else the default. With no known seed, `next` answers for all."""
    if request.query.strip():
        return SEARCH
    name = request.intent or ("similar" if has_seeds and not request.sources else "next")
    intent = INTENTS[name]
    if intent.subject == "seed" and not has_seeds:
        intent = NEXT
    if intent is NEXT and request.exclude_seen not in (None, True) and not request.sources:
        return REPEATS
    return intent

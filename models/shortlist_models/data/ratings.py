"""Ratings: their scale, and which of them show interest, in logs and live events alike."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Floats, Mask
from shortlist_models.data.dataset import DEFAULT_TYPE, Events
from shortlist_models.data.event_weights import PURCHASE, EventWeight, is_purchase, type_weights
from shortlist_models.data.options import RatingScale, ReadOptions

USUAL_TOPS = (5.0, 10.0, 100.0)
_NEARLY_ALL = 0.9
_RATING_TYPE = re.compile(f"rat(e|ing)|review|star|^{DEFAULT_TYPE}$")


def usual_top(counts: Mapping[float, int]) -> float:
    """The lowest usual top that fits nearly all ratings, given how often each occurs."""
    enough = _NEARLY_ALL * sum(counts.values())
    fitting = (
        top for top in USUAL_TOPS if sum(n for value, n in counts.items() if value <= top) >= enough
    )
    return next(fitting, USUAL_TOPS[-1])


def is_low(rating: Floats | np.float32, scale: RatingScale) -> Mask:
    """Mark the ratings that show no interest. NaN is unrated."""
    is_rated = np.logical_or(rating > 0, not scale.zero_is_unrated)
    return np.logical_and(rating < np.float32(scale.min_positive), is_rated)


def yields_to_rating(names: Sequence[str], table: Mapping[str, EventWeight]) -> Mask:
    """Mark the event types that a low rating can cancel: every positive but a purchase."""
    return np.array(
        [
            weight > 0
            and not is_purchase(name)
            and (weight < PURCHASE or bool(_RATING_TYPE.search(name)))
            for name, weight in zip(names, type_weights(names, table).tolist(), strict=True)
        ],
        np.bool_,
    )


def is_cancelled(keys: NDArray[np.integer], rating: Floats, scale: RatingScale) -> Mask:
    """Mark each low rating, and the earlier ratings with its key. Events are oldest first."""
    is_rated = rating > 0 if scale.zero_is_unrated else rating >= 0
    rated = np.flatnonzero(is_rated)
    rated = rated[np.argsort(keys[rated], kind="stable")]
    places, sorted_keys = np.arange(len(rated)), keys[rated]
    low_places = np.where(is_low(rating[rated], scale), places, len(rated))
    next_low = np.minimum.accumulate(low_places[::-1])[::-1]
    has_next = next_low < len(rated)
    cancelled = np.zeros(len(keys), np.bool_)
    cancelled[rated[has_next]] = sorted_keys[next_low[has_next]] == sorted_keys[has_next]
    return cancelled


def rescaled(scale: RatingScale, options: ReadOptions) -> RatingScale:
    """The scale, with whatever --min-rating and --max-rating change."""
    if options.max_rating is None and options.min_rating is None:
        return scale
    return RatingScale.of(
        options.max_rating or scale.top, options.min_rating, scale.zero_is_unrated
    )


def with_ratings_applied(
    events: Events,
    scale: RatingScale,
    table: Mapping[str, EventWeight],
    applied_before: RatingScale | None = None,
) -> Events:
    """Give a weight of 0, which means seen and no interest, to the events that ratings cancel.

    Those that an earlier scale cancelled, and this one does not, weigh 1 again.
    """
    if events.rating is None:
        return events
    pairs, weight = events.pairs(), events.weight.copy()
    yields = yields_to_rating(events.type_names, table)[events.type]
    if applied_before and applied_before != scale:
        weight[yields & (weight == 0) & is_cancelled(pairs, events.rating, applied_before)] = 1
    weight[yields & is_cancelled(pairs, events.rating, scale)] = 0
    return replace(events, weight=weight)

"""Repeats: how often and how lately a user has had each item of their history."""

import numpy as np

from shortlist.retrieval.neighbourhood import MOST_SEEDS
from shortlist_index.arrays import Floats, Matrix, Rows, Times
from shortlist_index.kernels.compiler import kernel
from shortlist_index.kernels.hash_table import hash_table, insert
from shortlist_index.times import DAY
from shortlist_models.data.timeline import LONGEST_PAUSE_IN_A_VISIT
from shortlist_models.onnx.feeds import UserState

REPEAT_FEATURES = (
    *("had", "latest", "days_since", "heaviest", "events", "quick_count", "slow_count"),
    *("visits", "recent_visits", "recent_months", "share_of_visits", "share_since_first"),
    *("item_repeat_rate", "user_repeat_share", "user_visits", "with_seeds", "user_had_seeds"),
)
_COUNT = len(REPEAT_FEATURES)
_HAD, _LATEST, _DAYS_SINCE, _HEAVIEST, _EVENTS, _QUICK, _SLOW = range(7)
_VISITS, _RECENT_VISITS, _RECENT_MONTHS, _SHARE, _SHARE_SINCE_FIRST = range(7, 12)
_REPEAT_RATE, _REPEAT_SHARE, _USER_VISITS, _WITH_SEEDS, _HAD_SEEDS = range(12, _COUNT)

_LATEST_EVENTS = 2000
"""How much of a history is read, so that a crawler's costs no more than a regular's."""
_HALF_LIFE_EVENTS = 100
_HALF_LIFE_DAYS = 60
_NEGLIGIBLE = 1e-9
"""Decay stops here, before numbers become slow subnormals."""


def repeat_features(rows: Rows, user: UserState, rates: Floats) -> Matrix:
    """REPEAT_FEATURES of those rows."""
    latest = slice(-_LATEST_EVENTS, None)
    past = user.history[latest], user.weights[latest], user.times[latest]
    return _features(rows, *past, user.seeds[-MOST_SEEDS:], rates)


@kernel
def recency_weighted_counts(history: Rows) -> tuple[Rows, Floats]:
    """Each distinct row, and its count, in which an event halves with every 100 after it."""
    slots, rows, count = hash_table(history[:0], len(history)), np.empty_like(history), 0
    scores, weight = np.zeros(len(history), np.float32), 1.0
    for event in range(len(history) - 1, -1, -1):
        position = insert(slots, rows, count, history[event])
        count += position == count
        scores[position] += weight
        weight = max(weight * 0.5 ** (1 / _HALF_LIFE_EVENTS), _NEGLIGIBLE)
    return rows[:count], scores[:count]


@kernel
def _positions(known: Rows, history: Rows) -> Rows:
    """Where each event's item is in `known`. Other items get the numbers after those."""
    met, count = np.concatenate((known, history)), len(known)
    slots, positions = hash_table(known, len(met)), np.empty_like(history)
    for event, row in enumerate(history):
        positions[event] = insert(slots, met, count, row)
        count += positions[event] == count
    return positions


@kernel
def _features(
    rows: Rows, history: Rows, weights: Floats, times: Times, seeds: Rows, rates: Floats
) -> Matrix:
    """It walks back from the latest event, and counts days from there, since a log may be old.

    A time of 0 is none, and counts as the latest visit's. An item counts once in each visit.
    """
    features = np.zeros((_COUNT, len(rows)), np.float32)
    if not len(history):
        return features
    columns, seeds_end = _positions(np.concatenate((rows, seeds)), history), len(rows) + len(seeds)
    earliest_visit = np.full(seeds_end + len(history), -1, np.int32)
    visit_of, seeds_in = np.full(len(history), -1, np.int32), np.zeros(len(history), np.float32)
    now = later = times.max()
    instant = visit = repeats = 0
    quick = slow = by_visit = by_day = 1.0
    log_days = 0.0
    for event in range(len(history) - 1, -1, -1):
        time, column = times[event] or now, columns[event]
        if event < len(history) - 1 and (time != later or not times[event]):
            instant += 1
            quick, slow = max(quick * 0.6, _NEGLIGIBLE), max(slow * 0.95, _NEGLIGIBLE)
        if later - time > LONGEST_PAUSE_IN_A_VISIT:
            visit, by_visit, days = visit + 1, max(by_visit * 0.7, _NEGLIGIBLE), (now - time) / DAY
            by_day, log_days = max(0.5 ** (days / _HALF_LIFE_DAYS), _NEGLIGIBLE), np.log1p(days)
        is_first, is_first_of_visit = earliest_visit[column] < 0, earliest_visit[column] != visit
        later, earliest_visit[column], repeats = time, visit, repeats + (not is_first)
        if column >= len(rows):
            seeds_in[visit] += is_first_of_visit and column < seeds_end
            continue
        if is_first:
            features[_HAD, column], features[_LATEST, column] = 1, 1 / (1 + instant)
            features[_DAYS_SINCE, column] = log_days
        features[_HEAVIEST, column] = max(features[_HEAVIEST, column], weights[event])
        features[_EVENTS, column] += 1
        features[_QUICK, column] += quick
        features[_SLOW, column] += slow
        if is_first_of_visit:
            visit_of[event] = visit
            features[_VISITS, column] += 1
            features[_RECENT_VISITS, column] += by_visit
            features[_RECENT_MONTHS, column] += by_day

    per_seed = 1 / (seeds_in.sum() + 1)
    for event in range(len(history) if len(seeds) else 0):
        if visit_of[event] >= 0:
            features[_WITH_SEEDS, columns[event]] += seeds_in[visit_of[event]] * per_seed
    for column, row in enumerate(rows):
        visits = features[_VISITS, column]
        if visits:
            features[_SHARE, column] = visits / (visit + 2)
            features[_SHARE_SINCE_FIRST, column] = (visits - 1) / (earliest_visit[column] + 1)
            features[_REPEAT_RATE, column] = rates[row] if row < len(rates) else 0
            for counted in (_EVENTS, _SLOW, _VISITS, _RECENT_MONTHS):  # Much as a log would.
                features[counted, column] = np.sqrt(np.sqrt(features[counted, column])) - 1
    features[_REPEAT_SHARE], features[_USER_VISITS] = repeats / (len(history) + 1), np.log1p(visit)
    features[_HAD_SEEDS] = (earliest_visit[len(rows) : seeds_end] >= 0).sum() / max(len(seeds), 1)
    return features

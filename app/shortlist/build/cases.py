"""Cases: held-out events as requests with their right answers. Each intent makes its own kind."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shortlist.api.schema import Request, Scalar
from shortlist_index.arrays import Mask, Offsets, Rows
from shortlist_index.text.fields import kinds_of, title_field
from shortlist_index.text.words import query_words
from shortlist_models.counts.baskets import is_bought, is_in_basket
from shortlist_models.data.dataset import Dataset, Events
from shortlist_models.data.event_weights import EventWeight, weighed
from shortlist_models.data.timeline import (
    Split,
    is_discovery,
    starts_instant,
    starts_visit,
)

DEPTH = 100
_MOST_SEEDS = 4
_TYPED_FROM = 120
"""A made-up query has words from this many of a title's first characters."""
_RARE_SHARE = 0.2
"""`similar` draws its targets evenly, whatever their popularity, but for this rarest share."""


class Case(NamedTuple):
    """A request at some moment of a log, and the items that answered it. All are the log's rows."""

    request: Request
    user: int
    past: Offsets | slice | None
    """The user's events until then. None stands for the history that a release holds."""
    targets: Rows


class Log:
    """A dataset, with what its events mean under a table of event weights."""

    def __init__(self, dataset: Dataset, event_weights: Mapping[str, EventWeight]) -> None:
        self.dataset, self.event_weights = dataset, event_weights
        self.events = weighed(dataset.events, event_weights)
        self.is_positive = self.events.is_positive()
        self.offsets = self.events.offsets(int(self.events.user.max(initial=0)) + 1)

    @cached_property
    def instant(self) -> Rows:
        """Each event's, numbered in order."""
        return np.cumsum(starts_instant(self.events), dtype=np.int32)

    @cached_property
    def visit(self) -> Rows:
        return np.cumsum(starts_visit(self.events, len(self.dataset.users)), dtype=np.int32)

    @cached_property
    def in_basket(self) -> Mask:
        return is_in_basket(self.events, self.event_weights, len(self.dataset.users))

    def item_ids(self, rows: Rows) -> list[Any]:
        ids = self.dataset.items["id"]
        return [ids[row].as_py() for row in rows.tolist()]

    def case(self, event: int, past: Offsets | slice, targets: Rows, **fields: Any) -> Case:
        """The case of the user of that event, who had that past."""
        user, users = int(self.events.user[event]), self.dataset.users["id"]
        name = users[user].as_py() if user < len(users) else None
        request = Request(user=name, context=context_of(self.events, event), k=DEPTH, **fields)
        return Case(request, user, past, targets)

    def before(self, event: int) -> slice:
        """Its user's events of earlier instants."""
        end = self.instant.searchsorted(self.instant[event])
        return slice(int(self.offsets[self.events.user[event]]), int(end))


class Sampling(NamedTuple):
    """Which events of a log to make cases of."""

    held: Mask
    split: Split
    per_user: int = 1
    """The most cases of one user. With one, the cases are independent, as an interval needs."""


def new_items(log: Log, sampling: Sampling, needs_past: bool = True) -> Iterator[Case]:
    """`next`: a user's past, and all the later items that are new to them.

    Without `needs_past`, held-out events alone are enough.
    """
    events, held, is_seen = log.events, sampling.held, ~log.events.is_impression()
    users = np.unique(events.user[held & log.is_positive])
    if needs_past:
        users = np.intersect1d(users, events.user[~held & log.is_positive])
    for user in np.random.default_rng(0).permutation(users).tolist():
        own = np.arange(log.offsets[user], log.offsets[user + 1])
        past, later = own[~held[own]], own[held[own] & log.is_positive[own]]
        seen = {*events.item[past[is_seen[past]]].tolist()}
        if targets := {*events.item[later].tolist()} - seen:
            yield log.case(int(later[0]), past, np.array(sorted(targets), np.int32))


def next_events(log: Log, sampling: Sampling) -> Iterator[Case]:
    """`next` with repeats: a user's past, and the items of their very next instant, new or not."""
    for first, lines in _occasions(log, sampling, log.instant, log.is_positive):
        if log.is_positive[past := log.before(first)].any():
            yield log.case(first, past, np.unique(log.events.item[lines]), exclude_seen=False)


def repurchases(log: Log, sampling: Sampling) -> Iterator[Case]:
    """`again`: a user's past, and what they bought once more on their next visit."""
    events, bought = log.events, is_bought(log.events, log.event_weights)
    if not (bought & ~is_discovery(events, len(log.dataset.items))).any():
        return
    occasion = log.instant if events.time is None else log.visit
    for first, lines in _occasions(log, sampling, occasion, bought):
        past, lines = log.before(first), lines[sampling.held[lines]]
        if len(targets := np.intersect1d(events.item[lines], events.item[past][bought[past]])):
            yield log.case(first, past, targets, intent="again")


def basket_lines(log: Log, sampling: Sampling) -> Iterator[Case]:
    """`together`: a few lines of a basket, and the rest. Every other case withholds its user."""
    events, held, random = log.events, sampling.held, np.random.default_rng(0)
    baskets = [*_occasions(log, sampling, log.visit, log.in_basket, least_lines=2)]
    drawn = np.zeros(len(log.offsets), np.int32)
    for _ in range(min(sampling.per_user, _MOST_SEEDS)):  # A basket gives several, if they are few.
        for _, lines in baskets:
            user, order = events.user[lines[0]], random.permutation(lines)
            order = order[np.argsort(held[order], kind="stable")]  # No target has been learned.
            items = np.array([*dict.fromkeys(events.item[order].tolist())], np.int32)
            if len(items) < 2 or drawn[user] == sampling.per_user:
                continue
            drawn[user] += 1
            count = random.integers(1, min(_MOST_SEEDS, len(items) - 1) + 1)
            targets = np.setdiff1d(items[count:], events.item[lines[~held[lines]]])
            if len(targets):
                seed, past = log.item_ids(items[:count]), log.before(lines[0])
                case = log.case(lines[0], past, targets, intent="together", seed=seed)
                yield case if random.random() < 0.5 else _without_user(case)


def compared_items(log: Log, sampling: Sampling) -> Iterator[Case]:
    """`similar`: an item, and the one that its visitor turned to next.

    Where the log tells looking from buying, nothing was bought between the two. Popular targets
    are thinned out, since they follow every item and stand in for none.
    """
    events, random = log.events, np.random.default_rng(0)
    lines = np.flatnonzero(log.is_positive)
    lines = lines[np.isin(log.visit[lines], log.visit[sampling.held])]
    # A basket has no order, so its lines are shuffled.
    lines = lines[np.lexsort((random.random(len(lines)), log.instant[lines]))]
    is_looked_at = ~log.in_basket if (log.is_positive & ~log.in_basket).any() else log.is_positive
    seeds, targets = lines[:-1], lines[1:]
    is_pair = (log.visit[seeds] == log.visit[targets]) & is_looked_at[seeds] & is_looked_at[targets]
    is_pair &= (sampling.held & is_discovery(events, len(log.dataset.items)))[targets]
    seeds, targets = seeds[is_pair], targets[is_pair]
    if not len(targets):
        return
    popularity = np.bincount(events.item[log.is_positive])[events.item[targets]]
    kept = np.flatnonzero(
        random.random(len(seeds)) * popularity < np.quantile(popularity, _RARE_SHARE)
    )
    for pair in kept[_drawn(events.user[targets[kept]], sampling.per_user)].tolist():
        seed, target = (
            log.item_ids(events.item[seeds[pair], None]),
            events.item[targets[pair], None],
        )
        yield _without_user(log.case(targets[pair], slice(0), target, intent="similar", seed=seed))


def searches(log: Log, sampling: Sampling) -> Iterator[Case]:
    """`search`: a user's past and a word or two of a title, and the item with that title."""
    events, items, random = log.events, log.dataset.items, np.random.default_rng(0)
    if (title := title_field(kinds_of(items))) == "id":
        return
    lines = np.flatnonzero(sampling.held & log.is_positive)
    if sampling.split == "last":  # As in `_occasions`.
        final = lines[lines.searchsorted(log.offsets[events.user[lines] + 1]) - 1]
        lines = lines[log.instant[lines] == log.instant[final]]
    for line in lines[_drawn(events.user[lines], sampling.per_user)].tolist():
        words = query_words((items[title][events.item[line]].as_py() or "")[:_TYPED_FROM])
        if words and log.is_positive[past := log.before(line)].any():
            typed = random.permutation([word for word in words if len(word) > 2] or words)
            query = " ".join(typed[: random.integers(1, 3)])
            yield log.case(line, past, events.item[line, None], query=query)


CASES: Mapping[str, Callable[[Log, Sampling], Iterator[Case]]] = {
    "next": new_items,
    "repeats": next_events,
    "similar": compared_items,
    "together": basket_lines,
    "again": repurchases,
    "search": searches,
}
"""By intent. Each yields its cases in a seeded random order."""


def context_of(events: Events, event: int) -> dict[str, Scalar] | None:
    if events.context is None:
        return None
    (values,) = events.context.slice(event, 1).to_pylist()
    return {name: value for name, value in values.items() if isinstance(value, Scalar)}


def _occasions(
    log: Log, sampling: Sampling, occasion: Rows, is_counted: Mask, least_lines: int = 1
) -> Iterator[tuple[int, Offsets]]:
    """The instants or visits that end in a held-out event: each one's start, and counted events.

    A split by `last` starts with a new item, so only a user's final occasion is a fair sample.
    """
    lines = np.flatnonzero(is_counted)
    ends = np.flatnonzero(np.diff(occasion[lines], append=-1)) + 1
    starts = np.append(0, ends[:-1])[: len(ends)]
    users = log.events.user[lines[starts]]
    is_usable = sampling.held[lines[ends - 1]] & (ends - starts >= least_lines)
    if sampling.split == "last":
        is_usable &= np.diff(users, append=-1) != 0
    usable = np.flatnonzero(is_usable)
    for number in usable[_drawn(users[usable], sampling.per_user)].tolist():
        own = lines[starts[number] : ends[number]]
        yield int(occasion.searchsorted(occasion[own[0]])), own


def _drawn(users: Rows, per_user: int) -> Offsets:
    """Positions in a seeded random order, with at most that many of any one user."""
    order = np.random.default_rng(0).permutation(len(users))
    by_user = np.argsort(users[order], kind="stable")
    grouped = users[order][by_user]
    return order[np.sort(by_user[np.arange(len(users)) - grouped.searchsorted(grouped) < per_user])]


def _without_user(case: Case) -> Case:
    request = case.request
    return case._replace(
        request=Request(intent=request.intent, seed=request.seed, k=request.k), past=slice(0)
    )

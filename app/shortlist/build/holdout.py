"""The holdout: the events that a build sets aside, to fit its blends and measure them on."""

from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.build.cases import Case, Log, Sampling, new_items
from shortlist.release import Release
from shortlist_index.arrays import Mask, Offsets
from shortlist_index.catalogue.catalogue import Catalogue
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.timeline import Split, hold_out

LEAST_CASES, MOST_CASES = 50, 25_000
_ENOUGH_CASES_BY_TIME = 300


class Holdout(NamedTuple):
    """A split of a log into events to learn from and events to test on."""

    log: Log
    split: Split
    held: Mask
    cases: list[Case]
    """Those of `next`."""

    @classmethod
    def of(cls, log: Log, split: Split, held: Mask) -> "Holdout":
        return cls(log, split, held, [*islice(new_items(log, Sampling(held, split)), MOST_CASES)])


def without(dataset: Dataset, held: Mask) -> Dataset:
    return replace(dataset, events=dataset.events.where(~held))


def choose_holdout(log: Log, split: Split | None = None) -> Holdout | None:
    """Hold out the latest events if enough users also have earlier ones, or else users' last ones.

    Returns None if the log is too small to hold anything out.
    """
    events, item_count = log.events, len(log.dataset.items)
    if events.time is not None and split != "last":
        holdout = Holdout.of(log, "time", hold_out(events, item_count, "time"))
        if len(holdout.cases) >= _ENOUGH_CASES_BY_TIME:
            return holdout
    held = hold_out(events, item_count, "last")
    # The tower learns from the last events of the users that no case needs.
    users = np.random.default_rng(0).permutation(np.unique(events.user[held]))[:MOST_CASES]
    holdout = Holdout.of(log, "last", held & np.isin(events.user, users))
    return holdout if len(holdout.cases) >= LEAST_CASES else None


def holdout_after(log: Log, cut_off: int) -> Holdout:
    """Hold out the events after a time."""
    if log.events.time is None:
        raise InputError("--trained-until needs --events with times.")
    holdout = Holdout.of(log, "time", log.events.time > cut_off)
    if len(holdout.cases) < LEAST_CASES:
        raise InputError(
            f"Only {len(holdout.cases)} users have events on both sides of --trained-until, and "
            f"fitting needs {LEAST_CASES}. Pass newer events, or drop the option for fixed weights."
        )
    return holdout


def new_to(live: Release, dataset: Dataset) -> Mask:
    """Mark the events whose pair of user and item is not in the release's log.

    Anonymous sessions have no ids to compare, so theirs are new if they are later than its log.
    """
    events, known = dataset.events, live.histories
    is_named = events.user < len(dataset.users)
    user = rows_by_id(live.users, dataset.users["id"])[events.user[is_named]]
    item = rows_by_id(live.items, dataset.items["id"])[events.item[is_named]]
    new = np.ones(len(events), np.bool_)
    if events.time is not None and live.metadata.clock:
        new = events.time > live.metadata.clock.newest
    # An unknown user or item makes a negative pair, which matches none.
    new[is_named] = ~np.isin(
        user << 32 | item, (known.users() << 32 | known.item)[live.is_action()]
    )
    return new


def rows_by_id(catalogue: Catalogue, ids: pa.Array | pa.ChunkedArray) -> Offsets:
    """The catalogue's row for each id, or -1."""
    rows = pc.index_in(ids.cast(pa.large_string()), catalogue.column("id"))
    return rows.fill_null(-1).to_numpy().astype(np.int64)

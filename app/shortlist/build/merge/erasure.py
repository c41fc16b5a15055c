"""Removing erased users' data from the files, the live release and the journal's events."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.api.schema import ERASED_PREFIX
from shortlist.build.merge.rows import owners_of, with_users
from shortlist.journal.records import fingerprint
from shortlist.journal.snapshot import Snapshot
from shortlist_index import times
from shortlist_index.arrays import Mask, Offsets, Times
from shortlist_models.data.dataset import Dataset, Events
from shortlist_models.data.duplicates import FURTHEST_ZONE, HOUR

_WIDEST_ZONE_GAP = 26 * HOUR


class Cleaned(NamedTuple):
    """A dataset with erased users' data removed."""

    dataset: Dataset
    erased_rows: set[int]
    """The fingerprints of erased rows whose dates lie so far ahead that they would pass as new."""


def standing_events(snapshot: Snapshot) -> pa.Table:
    """The journal's events, with aliases resolved and without those of erased users."""
    events = snapshot.events
    coded = pc.dictionary_encode(events["user"].combine_chunks())
    erased = _erasures(coded.dictionary, snapshot, "erased_position")
    events = events.set_column(1, "user", owners_of(coded.dictionary, snapshot).take(coded.indices))
    return events.filter(events["position"].to_numpy() > erased[coded.indices.to_numpy()])


def release_without_erased(held: Dataset, snapshot: Snapshot, absorbed: int) -> Cleaned:
    """Remove all of a release's data on the users who were erased after it was built."""
    erased = _erasures(held.users["id"], snapshot, "erased_time", after=absorbed)
    if not erased.any():
        return Cleaned(held, set())
    erased_time = _of_each_event(erased, held.events)
    misdated = _row_fingerprints(held, _dated_later(held, erased_time), erased_time)
    return Cleaned(_without_erased(held, erased > 0, erased_time == 0), {*misdated})


def files_without_erased(given: Dataset, snapshot: Snapshot, erased_rows: set[int]) -> Cleaned:
    """Remove an erased user's rows, except those that are surely from a later visit."""
    erased = _erasures(given.users["id"], snapshot, "erased_time")
    if not erased.any():
        return Cleaned(given, set())
    erased_time = _of_each_event(erased, given.events)
    is_kept, misdated = erased_time == 0, list[int]()
    if (time := given.events.time) is not None:
        later, now = _dated_later(given, erased_time), times.now()
        misdated = _row_fingerprints(given, later[time[later] > now + FURTHEST_ZONE], erased_time)
        is_kept[later] = time[later] <= now
        for days in (-1, 0, 1):  # Another export may give the row in another zone.
            fingerprints = _row_fingerprints(given, later, erased_time, days)
            is_kept[later] &= np.array([row not in erased_rows for row in fingerprints], np.bool_)
    return Cleaned(_without_erased(given, erased > 0, is_kept), {*misdated})


def _erasures(user_ids: pa.Array, snapshot: Snapshot, column: str, after: int = 0) -> Times:
    """That column of each user's tombstone, or 0 if there is none after that position."""
    people = (person for person in snapshot.people if person.erased_position > after)
    if not (erased := {person.digest: getattr(person, column) for person in people}):
        return np.zeros(len(user_ids), np.int64)
    found = (erased.get(snapshot.digest(user_id), 0) for user_id in user_ids.to_pylist())
    return np.fromiter(found, np.int64, len(user_ids))


def _of_each_event(by_user: Times, events: Events) -> Times:
    return np.append(by_user, 0).take(events.user, mode="clip")  # A session has no user.


def _dated_later(dataset: Dataset, erased_time: Times) -> Offsets:
    """The events of erased users that are after the erasure, whatever zone they are in."""
    time = 0 if dataset.events.time is None else dataset.events.time
    return np.flatnonzero((erased_time > 0) & (time > erased_time + _WIDEST_ZONE_GAP))


def _row_fingerprints(
    dataset: Dataset, rows: Offsets, erased_time: Times, days: int = 0
) -> list[int]:
    """Hash each row's erasure time, item and day. That time identifies a user and its aliases."""
    events = dataset.events.where(rows)
    day = [] if events.time is None else (events.time // times.DAY + days).tolist()
    item_ids = dataset.items["id"].take(events.item).to_pylist()
    return [*map(fingerprint, erased_time[rows].tolist(), item_ids, day)]


def _without_erased(dataset: Dataset, is_erased: Mask, is_kept: Mask) -> Dataset:
    """A users file's lines stay, blank, since a tower may know the other users by their lines."""
    ids, lines = dataset.users["id"].combine_chunks(), np.arange(len(is_erased))
    blanks = pa.array([f"{ERASED_PREFIX}{line}" for line in lines[is_erased]], pa.string())
    users = dataset.users.take(pa.array(lines, mask=is_erased))
    users = users.set_column(0, "id", pc.replace_with_mask(ids, is_erased, blanks))
    users = users.filter((lines < dataset.listed_users) | ~is_erased)
    return with_users(replace(dataset, events=dataset.events.where(is_kept)), users, ids)

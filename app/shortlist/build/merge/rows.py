"""Deciding which items and users a release has, and which user each event belongs to."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.journal.fields import FieldTypes
from shortlist.journal.snapshot import Snapshot
from shortlist_index.arrays import Rows
from shortlist_index.catalogue.values import Subject
from shortlist_models.data.dataset import Dataset, Events, with_ids
from shortlist_models.data.names import spelled


def with_known_spellings(given: Dataset, types: Mapping[Subject, FieldTypes]) -> Dataset:
    """An export's `In Stock` stays the `in_stock` that filters and writes already name."""

    def renamed(table: pa.Table, known: FieldTypes) -> pa.Table:
        names, unused = [], known.keys() - {*table.column_names}
        for title in table.column_names:
            names.append(title if title in known or title == "id" else spelled(title, unused))
            unused.discard(names[-1])
        return table.rename_columns(names)

    items, users = renamed(given.items, types["items"]), renamed(given.users, types["users"])
    return replace(given, items=items, users=users)


def with_known_sessions(given: Dataset, snapshot: Snapshot) -> Dataset:
    """Make a user of each anonymous session that the API was sent under the same id."""
    sessions, events, first = given.sessions, given.events, len(given.users)
    given = replace(given, sessions=None)
    if sessions is None or not snapshot.position:
        return given
    marked = {
        user.digest for user in snapshot.people if user.erased_position or user.owner != user.digest
    }
    is_known = np.zeros(len(sessions), np.bool_)
    if marked:
        is_known[:] = [snapshot.digest(id) in marked for id in sessions["id"].to_pylist()]
    # Sessions and users may both be numbered, so to share an id is not enough.
    posted = rows_in(sessions, snapshot.events["user"]).astype(np.int64)
    posted = posted << 32 | rows_in(given.items, snapshot.events["item"])
    logged = (events.user.astype(np.int64) - first) << 32 | events.item
    is_known[logged[np.isin(logged, posted[posted >= 0])] >> 32] = True
    is_known &= rows_in(given.users, sessions["id"]) < 0

    rows = first + np.argsort(np.argsort(~is_known, kind="stable")).astype(np.int32)
    moved = np.concatenate([np.arange(first, dtype=np.int32), rows])[events.user]
    users = with_ids(given.users, sessions["id"].filter(is_known))
    return replace(given, users=users, events=_in_order(replace(events, user=moved)))


def files_or_release(given: Dataset | None, held: Dataset | None) -> Dataset:
    """With no log, the release's events stand in, and its users too unless there is a file."""
    if given is None:
        assert held
        return held
    if held and not len(given.events):
        ids = held.items["id"].combine_chunks()
        items = with_ids(given.items, ids.take(np.unique(held.events.item)))
        events = replace(held.events, item=rows_in(items, ids)[held.events.item])
        held = replace(held, items=items, events=events, listed_items=given.listed_items)
        if given.listed_users:
            held = with_users(held, given.users, held.users["id"].combine_chunks())
            held = replace(held, listed_users=given.listed_users)
        given = held
    unlisted = np.arange(given.listed_items or len(given.items), len(given.items), dtype=np.int32)
    return replace(given, absent=unlisted)


def with_owners(base: Dataset, snapshot: Snapshot) -> Dataset:
    """Give each alias's events to its user."""
    ids = base.users["id"].combine_chunks()
    owners = owners_of(ids, snapshot)
    is_alias = np.asarray(pc.not_equal(ids, owners))
    if not is_alias.any():
        return base
    is_listed = np.arange(len(ids)) < base.listed_users
    return with_users(base, base.users.filter(is_listed | ~is_alias), owners)


def owners_of(user_ids: pa.Array, snapshot: Snapshot) -> pa.Array:
    people = {person.digest: person for person in snapshot.people}
    aliases = [person for person in snapshot.people if person.owner != person.digest]
    names = pa.array([alias.id for alias in aliases], pa.string())
    owners = pa.array([people[alias.owner].id for alias in aliases], pa.string())
    user_ids = user_ids.cast(pa.string())
    return pc.coalesce(owners.take(pc.index_in(user_ids, names)), user_ids)


def with_rows_for(base: Dataset, written: pa.Table, snapshot: Snapshot) -> Dataset:
    """Add the items and users that only the journal knows. An items file closes the catalogue."""
    put = pa.array([state.id for state in snapshot.items], pa.string())
    with_events = with_ids(base.items, pc.unique(written["item"]))
    items = with_ids(with_events, put)
    first_absent = len(base.items) if base.listed_items else len(with_events)
    absent = np.concatenate([base.absent, np.arange(first_absent, len(items), dtype=np.int32)])
    owners = sorted(user.id for user in snapshot.people if user.id and user.owner == user.digest)
    users = with_ids(
        with_ids(base.users, pc.unique(written["user"])), pa.array(owners, pa.string())
    )
    if len(users) > len(base.users):
        base = with_users(base, users, base.users["id"].combine_chunks())
    return replace(base, items=items, absent=absent)


def with_users(dataset: Dataset, users: pa.Table, new_ids: pa.Array) -> Dataset:
    """Move the events of each user row to the row of its new id, which is added if need be."""
    events = dataset.events
    is_named = events.user < len(new_ids)
    users = with_ids(users, new_ids.take(np.unique(events.user[is_named])))
    moved = events.user + np.int32(len(users) - len(new_ids))  # Sessions follow the last user.
    moved[is_named] = rows_in(users, new_ids)[events.user[is_named]]
    events = replace(events, user=moved)
    return replace(dataset, users=users, events=_in_order(events) if len(events) else events)


def _in_order(events: Events) -> Events:
    steps = np.diff(events.user)
    if events.time is None:
        return events.where(np.argsort(events.user, kind="stable"))
    is_sorted = ((steps > 0) | ((steps == 0) & (np.diff(events.time) >= 0))).all()
    return events if is_sorted else events.where(np.lexsort((events.time, events.user)))


def rows_in(table: pa.Table, ids: pa.Array | pa.ChunkedArray) -> Rows:
    """The row of each id, or -1."""
    return pc.index_in(ids.cast(pa.string()), table["id"].combine_chunks()).fill_null(-1).to_numpy()

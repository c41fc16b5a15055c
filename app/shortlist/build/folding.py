"""Folding the journal into a build's data, so that no retrain loses a write."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shortlist.build.folding_items import FileValues, fold_items, with_values
from shortlist.journal.entries import Written
from shortlist.journal.snapshot import Snapshot
from shortlist.release import CONTEXT_FILE, EXPOSURE_FILE, Release
from shortlist.schema import ERASED_PREFIX
from shortlist_index.arrays import Rows
from shortlist_index.errors import InputError
from shortlist_index.store.files import load_table
from shortlist_index.times import NEVER
from shortlist_models.data.dataset import EXPOSURE, Dataset, Events
from shortlist_models.data.names import plain

_KEYS = ["user", "item", "type", "time"]


class Folded(NamedTuple):
    dataset: Dataset
    file_values: FileValues


def dataset_of(release: Release) -> Dataset:
    """A release's own items, users and events, as its build was given them."""
    offsets, item, time, type_, weight = release.histories
    lines, about = release.item_lines, release.about
    context, exposure = release.folder / CONTEXT_FILE, release.folder / EXPOSURE_FILE
    events = Events(
        np.repeat(np.arange(len(offsets) - 1, dtype=np.int32), np.diff(offsets)),
        lines[item],
        np.array(time) if about.clock else None,
        type_.astype(np.uint8),
        np.array(weight),
        about.event_types,
        load_table(context) if context.exists() else None,
        load_table(exposure) if exposure.exists() else None,
    )
    items = release.items.table().take(np.argsort(lines))
    return Dataset(items, release.users.table(), events, about.listed_users, lines[release.absent])


def with_events_of(live: Release, given: Dataset) -> Dataset:
    """For items that came with no log. With no users file, the release's users stand in too."""
    own = dataset_of(live)
    lines = _rows_in(own.items["id"], given.items["id"]).fill_null(-1).to_numpy()
    events = replace(own.events, item=lines[own.events.item])
    events = events.where(events.item >= 0)
    if not given.listed_users:
        return Dataset(given.items, own.users, events, own.listed_users)
    users, events = _moved_to(given.users, own.users["id"].combine_chunks(), events, [], {})
    events = events.where(np.argsort(events.user, kind="stable"))
    return Dataset(given.items, users, events, given.listed_users)


def spelled_as(live: Release, given: Dataset) -> Dataset:
    """An export's `In Stock` stays the `in_stock` that filters and writes already name."""

    def renamed(table: pa.Table, fields: Iterable[str]) -> pa.Table:
        names, known = table.column_names, set(fields)
        unused = {plain(it): it for it in sorted(known - {*names})}
        return table.rename_columns(
            [it if it in known else unused.pop(plain(it), it) for it in names]
        )

    items, users = renamed(given.items, live.items.fields), renamed(given.users, live.users.fields)
    return replace(given, items=items, users=users)


def fold(
    base: Dataset,
    snapshot: Snapshot,
    is_closed: bool,
    previous: Release | None,
    is_from_files: bool,
    as_of: int | None = None,
    base_position: int | None = None,
) -> Folded:
    """A closed catalogue takes no item that only events name.

    A base that is a release's own data holds the journal up to `base_position`.
    """
    if not snapshot.position:
        return Folded(base, {})
    written = _standing_events(snapshot)
    named = pa.array([], pa.string()) if is_closed else pc.unique(written["item"])
    items, absent, file_values = fold_items(base, snapshot, named, previous, is_from_files, as_of)
    users, events, written = _fold_people(base, snapshot, written, base_position)
    written = written.set_column(2, "item", _rows_in(written["item"], items["id"]))
    events = _with_events(events, written.filter(written["item"].is_valid()))
    return Folded(Dataset(items, users, events, base.listed_users, absent), file_values)


def _standing_events(snapshot: Snapshot) -> pa.Table:
    """Without those that a tombstone hides, and that are waiting to be purged."""
    events, erased = snapshot.events, {it.digest: it.erased_position for it in snapshot.people}
    if not any(erased.values()):
        return events
    users = pc.unique(events["user"])
    floors = pa.array([erased.get(snapshot.digest(it), 0) for it in users.to_pylist()], pa.int64())
    return events.filter(
        pc.greater(events["position"], floors.take(_rows_in(events["user"], users)))
    )


def _fold_people(
    base: Dataset, snapshot: Snapshot, written: pa.Table, base_position: int | None
) -> tuple[pa.Table, Events, pa.Table]:
    """The users, and the base's events and the journal's by those users' rows."""
    people = {it.digest: it for it in snapshot.people}
    erased_at = _erasure_times(base.users, snapshot, base_position)
    is_erased, is_listed = erased_at > -NEVER, np.arange(len(erased_at)) < base.listed_users
    events = base.events
    if is_erased.any():
        floors = np.append(erased_at, -NEVER).take(events.user, mode="clip")
        events = events.where(floors == -NEVER if events.time is None else events.time > floors)

    aliases = [it for it in people.values() if it.owner != it.digest]
    names = pa.array([it.id for it in aliases], pa.string())
    owners = pa.array([people[it.owner].id for it in aliases], pa.string())

    def resolved(ids: pa.ChunkedArray) -> pa.Array:
        return pc.coalesce(
            owners.take(_rows_in(ids, names)), ids.cast(pa.string())
        ).combine_chunks()

    old_ids, written_ids = resolved(base.users["id"]), resolved(written["user"])
    is_alias = np.asarray(pc.is_in(base.users["id"], names))
    users = _without_erased(base.users, is_erased).filter(is_listed | ~(is_erased | is_alias))
    records = {it.id: it.fields for it in people.values() if it.id and it.owner == it.digest}
    users, events = _moved_to(users, old_ids, events, [written_ids], records)
    return users, events, written.set_column(1, "user", _rows_in(written_ids, users["id"]))


def _moved_to(
    users: pa.Table,
    old_ids: pa.Array,
    events: Events,
    more_ids: Sequence[pa.Array],
    records: Mapping[str, Mapping[str, Written]],
) -> tuple[pa.Table, Events]:
    """`users`, with any that it lacks, and the events by its rows instead of those of `old_ids`."""
    active = old_ids.take(np.unique(events.user[events.user < len(old_ids)])).cast(pa.string())
    needed = pa.concat_arrays([active, *more_ids, pa.array(sorted(records), pa.string())])
    users = with_values(users, needed, records)
    rows: Rows = _rows_in(old_ids, users["id"]).fill_null(-1).to_numpy()
    is_session = events.user >= len(rows)
    moved = np.append(rows, -1).take(events.user, mode="clip")
    moved = np.where(is_session, events.user - len(rows) + len(users), moved).astype(np.int32)
    return users, replace(events, user=moved)


def _erasure_times(users: pa.Table, snapshot: Snapshot, base_position: int | None) -> np.ndarray:
    """All that an earlier release holds goes, even events that a fast clock dated later."""
    erased = {
        it.digest: it.erased_time
        if base_position is None or it.erased_position <= base_position
        else NEVER
        for it in snapshot.people
        if it.erased_position
    }
    if not erased:
        return np.full(len(users), -NEVER)
    times = (erased.get(snapshot.digest(it), -NEVER) for it in users["id"].to_pylist())
    return np.fromiter(times, np.int64, len(users))


def _without_erased(users: pa.Table, is_erased: np.ndarray) -> pa.Table:
    """Their lines stay, blank, since a tower may know the other users by their lines."""
    if not is_erased.any():
        return users
    blanked = users.take(pa.array(np.arange(len(users)), mask=is_erased))
    blanks = pa.array([f"{ERASED_PREFIX}{line}" for line in np.flatnonzero(is_erased)])
    ids = pc.replace_with_mask(users["id"].combine_chunks(), is_erased, blanks)
    return blanked.set_column(0, "id", ids)


def _with_events(base: Events, written: pa.Table) -> Events:
    """An event that is in both counts once."""
    names = tuple(
        dict.fromkeys([*base.type_names, *sorted(pc.unique(written["type"]).to_pylist())])
    )
    if len(names) > 256:
        raise InputError(
            f"The files and the journal hold {len(names)} event types; the limit is 256."
        )
    written = written.set_column(
        3, "type", _rows_in(written["type"], pa.array(names)).cast(pa.uint8())
    )
    # Events with no time come before all others, in their order.
    time = base.time if base.time is not None else np.arange(len(base))
    columns = {"user": base.user, "item": base.item, "type": base.type, "time": time}
    if len(written):
        overlap = pa.table(columns).filter(time >= pc.min(written["time"]).as_py())
        written = written.join(overlap, _KEYS, join_type="left anti").sort_by("position")
    joined = {
        name: np.concatenate([values, written[name].to_numpy()])
        for name, values in (columns | {"weight": base.weight}).items()
    }
    order = np.lexsort((joined["time"], joined["user"]))
    events = Events(**{name: values[order] for name, values in joined.items()}, type_names=names)
    if base.context is not None:
        context = base.context.take(pa.array(order, mask=order >= len(base)))
        events = replace(events, context=context)
    if (exposure := _joined_exposure(base, written)) is not None:
        events = replace(events, exposure=exposure.take(order))
    return events if base.time is not None or len(written) else replace(events, time=None)


def _joined_exposure(base: Events, written: pa.Table) -> pa.Table | None:
    added = pa.table([written["slot"], written["propensity"]], schema=EXPOSURE)
    if base.exposure is not None:
        return pa.concat_tables([base.exposure, added])
    if all(it.null_count == len(added) for it in added.columns):
        return None
    unknown = pa.table([pa.nulls(len(base), it) for it in EXPOSURE.types], schema=EXPOSURE)
    return pa.concat_tables([unknown, added])


def _rows_in(values: pa.Array, ids: pa.Array) -> pa.Array:
    ids = ids.combine_chunks() if isinstance(ids, pa.ChunkedArray) else ids
    return pc.index_in(values.cast(pa.string()), ids.cast(pa.string()))

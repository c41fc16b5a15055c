"""The merge step: combining a build's files with the journal, by the rule in docs/writes.md.

`merge` is the whole sequence, and each module beside this one is one part of the rule.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import msgspec

from shortlist.build.merge.erasure import (
    files_without_erased,
    release_without_erased,
    standing_events,
)
from shortlist.build.merge.events import with_events
from shortlist.build.merge.fields import (
    Comparison,
    TableRecord,
    absent_items,
    item_conflicts,
    standing_writes,
    typed_table,
    user_conflicts,
)
from shortlist.build.merge.rows import (
    files_or_release,
    with_known_sessions,
    with_known_spellings,
    with_owners,
    with_rows_for,
)
from shortlist.journal.fields import NO_RELEASE, ReleaseSchema, current_types
from shortlist.journal.snapshot import Snapshot
from shortlist.release import Release
from shortlist_index.catalogue.values import FieldType, Subject
from shortlist_index.errors import InputError
from shortlist_index.store.files import load_json
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.event_weights import EventWeight
from shortlist_models.data.names import spelled
from shortlist_models.data.options import RatingScale, ReadOptions
from shortlist_models.data.ratings import rescaled, with_ratings_applied
from shortlist_models.data.values import chosen_types

RECORD_FILE = "merge.json"

TypesBySubject = dict[Subject, dict[str, FieldType]]


class MergeRecord(msgspec.Struct, frozen=True):
    """What one build leaves in its release for the next."""

    items: TableRecord = msgspec.field(default_factory=TableRecord)
    users: TableRecord = msgspec.field(default_factory=TableRecord)
    erased_rows: set[int] = set()


class Merged(NamedTuple):
    """All the data that the next release holds."""

    dataset: Dataset
    field_types: TypesBySubject
    file_columns: tuple[str, ...]
    record: MergeRecord
    snapshot: Snapshot
    """With only the events that the journal alone supplied."""


def merge(
    given: Dataset | None,
    snapshot: Snapshot,
    live: Release | None,
    event_weights: Mapping[str, EventWeight],
    reading: ReadOptions,
    as_of: int | None,
) -> Merged:
    """The live release supplies whatever `given` lacks. `as_of` is when the files were exported."""
    earlier, known = _record_of(live, snapshot), known_types(live, snapshot)
    given = given and with_known_sessions(given, snapshot)
    given = given and with_known_spellings(given, known)
    has_log = given is not None and len(given.events) > 0

    held, erased_rows = None, earlier.erased_rows
    absorbed = live.metadata.lineage.absorbed_of(snapshot.identity) if live else 0
    if live and (not has_log or any(user.erased_position > absorbed for user in snapshot.people)):
        held, misdated = release_without_erased(live.dataset(), snapshot, absorbed)
        erased_rows |= misdated
    if given:
        given, misdated = files_without_erased(given, snapshot, erased_rows)
        erased_rows |= misdated

    written = standing_events(snapshot)
    base = with_rows_for(with_owners(files_or_release(given, held), snapshot), written, snapshot)
    events, journal_only = with_events(base, written, has_log, event_weights)
    scale = base.rating_scale if has_log else None
    scale = scale or rescaled(live.metadata.rating_scale if live else RatingScale(), reading)
    events = with_ratings_applied(events, scale, event_weights, base.rating_scale)

    _check_named_fields(reading, base, known)
    chosen = chosen_types(reading)
    conflicts = item_conflicts(snapshot, given, live)
    item_writes, of_items = standing_writes(
        conflicts, earlier.items, snapshot, known["items"], as_of
    )
    items, item_types = typed_table(base.items, item_writes, known["items"], chosen)
    conflicts = user_conflicts(snapshot, given, live)
    user_writes, of_users = standing_writes(
        conflicts, earlier.users, snapshot, known["users"], as_of
    )
    users, user_types = typed_table(base.users, user_writes, known["users"], chosen)

    absent, events = absent_items(base, item_writes), replace(events, origin=None)
    has_users = given is not None and given.listed_users > 0
    live_columns = live.metadata.lineage.file_columns if live else ()
    return Merged(
        replace(base, items=items, users=users, events=events, absent=absent, rating_scale=scale),
        {"items": item_types, "users": user_types},
        tuple(given.items.column_names) if given else live_columns,
        MergeRecord(
            TableRecord(snapshot.position if given else earlier.items.position, of_items),
            TableRecord(snapshot.position if has_users else earlier.users.position, of_users),
            erased_rows,
        ),
        replace(snapshot, events=journal_only),
    )


def known_types(live: Release | None, snapshot: Snapshot) -> TypesBySubject:
    """The type of each field that the live release or the journal has."""
    released = NO_RELEASE
    if live:
        absorbed = live.metadata.lineage.absorbed_of(snapshot.identity)
        released = ReleaseSchema(absorbed, live.field_types, ())
    return {name: current_types(name, released, snapshot.types) for name in released.field_types}


def _record_of(live: Release | None, snapshot: Snapshot) -> MergeRecord:
    if not live or live.metadata.lineage.journal != snapshot.identity:
        return MergeRecord()
    if live.manifest.format == 1:
        items = load_json(live.folder / "file_values.json", dict[str, dict[str, Comparison]])
        return MergeRecord(TableRecord(0, items))
    return load_json(live.folder / RECORD_FILE, MergeRecord)


def _check_named_fields(options: ReadOptions, base: Dataset, known: TypesBySubject) -> None:
    names = {*known["items"], *known["users"], *base.items.column_names, *base.users.column_names}
    for name in options.field_types:
        if spelled(name, names) not in names:
            raise InputError(f"There is no field {name!r} for --field-type to change.")

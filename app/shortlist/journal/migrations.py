"""Migrations of a journal from earlier formats. They all run in one transaction."""

from collections.abc import Iterator
from itertools import chain, islice

from shortlist.journal.database import FORMAT, Database, create_tables, in_slices, marks
from shortlist.journal.records import WrittenValue, fingerprint, unpack_item, unpack_user
from shortlist_index.catalogue.values import FieldType, Subject, fitted, narrowest

_SOME_EVENTS_WITH_IDS = """SELECT position, event_id, user_id, item_id, type FROM events
    WHERE event_id IS NOT NULL AND position > ? ORDER BY position LIMIT 5000"""
_SET_FINGERPRINTS = """WITH new (position, fingerprint) AS (VALUES {})
    UPDATE events SET fingerprint = new.fingerprint FROM new WHERE events.position = new.position"""


def migrate(db: Database) -> None:
    with db.writing():
        ((found,),) = db.run("SELECT format FROM head")  # Another process may have come first.
        if found < 2:
            _add_fingerprints(db)
        if found < 3:
            _add_ratings_and_values(db)
        create_tables(db)
        if found < 2:
            _record_field_types(db)
        db.run("UPDATE head SET format = ?", (FORMAT,))


def _add_fingerprints(db: Database) -> None:
    """They recognise retried events."""
    db.run("DROP INDEX events_by_id")
    db.run("ALTER TABLE event_types ADD COLUMN position BIGINT NOT NULL DEFAULT 0")
    db.run("ALTER TABLE events ADD COLUMN fingerprint BIGINT")
    rows = in_slices(db, _SOME_EVENTS_WITH_IDS, after=0)
    while some := [(position, fingerprint(*key)) for position, *key in islice(rows, 500)]:
        db.run(_SET_FINGERPRINTS.format(marks(len(some), 2)), [*chain(*some)])


def _add_ratings_and_values(db: Database) -> None:
    db.run("DROP INDEX events_by_user")  # It is made again, to cover the rating too.
    db.run("ALTER TABLE events ADD COLUMN rating DOUBLE PRECISION")
    db.run("ALTER TABLE events ADD COLUMN value DOUBLE PRECISION")


def _record_field_types(db: Database) -> None:
    firsts: dict[tuple[Subject, str], WrittenValue] = {}
    types: dict[tuple[Subject, str], FieldType] = {}
    for key, written in _written_fields(db):
        firsts[key] = min(firsts.get(key, written), written, key=lambda write: write.position)
    for key, written in _written_fields(db):
        _, types[key] = fitted(written.value, types.get(key) or narrowest(firsts[key].kind))
    ((position,),) = db.run("SELECT position FROM head")
    for key, field_type in types.items():
        db.run("INSERT INTO fields VALUES (?, ?, ?, ?)", (*key, field_type, position))


def _written_fields(db: Database) -> Iterator[tuple[tuple[Subject, str], WrittenValue]]:
    """Every written field that has a value. A cleared field says nothing of its type."""
    items = in_slices(db, "SELECT id, state FROM items WHERE id > ? ORDER BY id LIMIT 5000")
    users = "SELECT digest, state FROM people WHERE digest > ? ORDER BY digest LIMIT 5000"
    subjects: dict[Subject, Iterator[dict[str, WrittenValue]]] = {
        "items": (unpack_item(state).fields for _, state in items),
        "users": (unpack_user(state).fields for _, state in in_slices(db, users)),
    }
    for subject, records in subjects.items():
        for fields in records:
            for name, written in fields.items():
                if written.value is not None:
                    yield (subject, name), written

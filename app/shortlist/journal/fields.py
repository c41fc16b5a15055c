"""The types of items' and users' fields, which every write must keep to."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from shortlist.journal.database import Database
from shortlist_index.catalogue.values import (
    MAX_FIELDS,
    WIDEST_VECTOR,
    FieldType,
    Subject,
    as_list,
    conformed,
    fitted,
    kind_of,
    type_of,
    widened,
    width_of,
)
from shortlist_index.errors import InputError
from shortlist_models.data.options import RatingScale

FieldTypes = Mapping[str, FieldType]

_EXPECTED: Mapping[FieldType, str] = {
    "text": "text",
    "integer": "a number",
    "number": "a number",
    "long integer": "a whole number, since a fraction would round its long integers",
    "boolean": "true or false",
    "time": "an ISO 8601 time",
    "list": "a list of texts or whole numbers",
}


class ReleaseSchema(NamedTuple):
    """The field types, event types and rating scale that the live release and the config define."""

    position: int
    """How much of the journal the release holds."""
    field_types: Mapping[Subject, FieldTypes]
    event_types: Collection[str]
    rating_scale: RatingScale = RatingScale()


NO_RELEASE = ReleaseSchema(0, {"items": {}, "users": {}}, ())


class WrittenType(NamedTuple):
    """A row of the table `fields`: the type that writes last gave a field."""

    subject: Subject
    name: str
    type: FieldType
    position: int


def read_written_types(db: Database) -> list[WrittenType]:
    return [*map(WrittenType._make, db.run("SELECT subject, name, type, position FROM fields"))]


def current_types(
    subject: Subject, released: ReleaseSchema, written: Iterable[WrittenType]
) -> dict[str, FieldType]:
    """The release's types, as later writes widened them. Only a build changes a field's kind."""
    types = dict(released.field_types[subject])
    for field in written:
        if field.subject == subject:
            settled = types.setdefault(field.name, field.type)
            if field.position > released.position:
                types[field.name] = widened(settled, field.type) or settled
    return types


def check_fields(fields: Mapping[str, Any], types: dict[str, FieldType], place: str) -> None:
    """Raise unless each value suits its field. New and widened fields are noted in `types`."""
    for name, value in fields.items():
        if value is None:
            continue
        if name not in types:
            if len(types) >= MAX_FIELDS:
                raise InputError(
                    f"`{place}.fields.{name}` would pass the limit of {MAX_FIELDS} fields."
                )
            types[name] = type_of(value)
        if kind_of(types[name]) == "vector":
            types[name] = _checked_vector(value, types[name], f"{place}.fields.{name}")
            continue
        if types[name] == "list" and (value := as_list(value)) is None:
            continue
        expected = _EXPECTED[types[name]]
        if conformed(value, kind := kind_of(types[name])) is not None:
            if kind != "number":
                continue
            stored, types[name] = fitted(value, types[name])
            if stored is not None:
                continue
            if types[name] == "number":
                expected = "numbers with fractions, which cannot hold an integer of over 15 digits"
        raise InputError(f"`{place}.fields.{name}` takes {expected}, not {value!r:.60}.")


def _checked_vector(value: Any, field_type: FieldType, place: str) -> FieldType:
    """The field's type, with its width settled."""
    width = width_of(field_type)
    if not isinstance(value, list):
        raise InputError(
            f"`{place}` takes a vector, which is a list of numbers, not {value!r:.60}."
        )
    if not 0 < len(value) <= WIDEST_VECTOR or len(value) != (width or len(value)):
        expected = f"{width:,}" if width and width <= WIDEST_VECTOR else f"1 to {WIDEST_VECTOR:,}"
        raise InputError(f"`{place}` takes a vector of {expected} numbers, not {len(value):,}.")
    if conformed(value, "vector") is None:
        raise InputError(
            f"`{place}` takes finite numbers, but holds NaN, null, text or a huge one."
        )
    return fitted(value, field_type)[1]

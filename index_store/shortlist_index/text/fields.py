"""Which of an item's fields a search reads."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from shortlist_index.catalogue.filters import FieldKind, field_kind
from shortlist_index.errors import InputError

_TITLE_WORDS = ("title", "headline", "name", "description")
_SEARCHABLE = ("text", "list", "number")


def kinds_of(table: pa.Table) -> dict[str, FieldKind]:
    return {field.name: field_kind(field.type) for field in table.schema}


def title_field(fields: Mapping[str, FieldKind]) -> str:
    """The text attribute whose name is most like a title's. Failing that, the id."""
    texts = sorted((name for name, kind in fields.items() if kind == "text"), key=len)
    return next((name for word in _TITLE_WORDS for name in texts if word in name.lower()), "id")


def text_fields(fields: Mapping[str, FieldKind]) -> list[str]:
    """The text and list attributes, the title first."""
    names = [name for name, kind in fields.items() if kind in ("text", "list") and name != "id"]
    return sorted(names, key=title_field(fields).__ne__)


def searchable(names: Iterable[str], fields: Mapping[str, FieldKind]) -> list[str]:
    """Those of the names that a search can read. A number may be a code, such as a barcode."""
    return [name for name in dict.fromkeys(names) if fields.get(name) in _SEARCHABLE]


def check_searchable(names: Iterable[str], fields: Mapping[str, FieldKind]) -> None:
    for name in names:
        if fields.get(name) not in _SEARCHABLE:
            raise InputError(
                f"`search_fields` names {name!r:.80}, but the text, list and number attributes "
                f"are: {', '.join(searchable(fields, fields))}."
            )

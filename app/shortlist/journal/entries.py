"""The journal's records. Items and people are stored as MessagePack arrays: only add at the end."""

from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from shortlist_index.catalogue.filters import FieldKind


class Head(NamedTuple):
    position: int
    """Of the latest write of any kind."""
    item_position: int
    person_position: int


class Event(NamedTuple):
    user: str
    item: str
    type: str
    time: int
    weight: float
    id: str | None = None
    request_id: str | None = None
    slot: int | None = None
    """Where the item was in the answer."""
    propensity: float | None = None


class Exposure(NamedTuple):
    """The first answer that a user got in an experiment."""

    user: str
    experiment: str
    design: str
    variant: str
    position: int
    """Of the journal's head, just then."""
    time: int
    took_ms: float
    is_slow: int
    head: bytes
    """The ids of its first items, packed."""


class Written(Struct, array_like=True, gc=False):
    """One value, and when it was written."""

    value: Any
    position: int
    time: int
    kind: FieldKind = "boolean"


class Vector(Struct, array_like=True, gc=False):
    values: bytes
    """float32."""
    space: str
    """Of the release that was live. In another space its numbers mean nothing."""
    position: int = 0


class ItemState(Struct, array_like=True, gc=False):
    """The sum of all writes to one item."""

    id: str
    created: int
    present: Written
    fields: dict[str, Written] = {}
    vector: Vector | None = None


class ItemWrite(NamedTuple):
    id: str
    present: bool
    fields: dict[str, tuple[Any, FieldKind]]
    vector: Vector | None = None


class PersonState(Struct, array_like=True, gc=False):
    """A user, or an alias of one, or the tombstone of either."""

    digest: str
    owner: str
    """The digest of the user that this is an alias of, or its own."""
    id: str | None = None
    fields: dict[str, Written] = {}
    follows: list[str] = []
    erased_position: int = 0
    erased_time: int = 0


class PersonWrite(NamedTuple):
    id: str
    fields: dict[str, tuple[Any, FieldKind]]
    follow: list[str]
    unfollow: list[str]
    aliases: list[str]


pack = msgspec.msgpack.Encoder().encode
unpack_item = msgspec.msgpack.Decoder(ItemState).decode
unpack_person = msgspec.msgpack.Decoder(PersonState).decode

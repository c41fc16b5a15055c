"""The journal's records. Items and users are MessagePack arrays, so add new fields last."""

import hashlib
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct
from xxhash import xxh3_64_intdigest

from shortlist_index.catalogue.filters import FieldKind
from shortlist_index.catalogue.values import converted
from shortlist_index.times import SECOND


class Head(NamedTuple):
    """The positions of the journal's latest writes: of any kind, to an item, and to a user."""

    position: int
    item_position: int
    person_position: int


class Event(NamedTuple):
    """One thing that a user did to an item. Its fields are in the order of `events`' columns."""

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
    rating: float | None = None
    value: float | None = None
    """Money, for the whole line."""


class Exposure(NamedTuple):
    """The first answer that a user got in an experiment."""

    user: str
    experiment: str
    design: str
    variant: str
    position: int
    """The journal's position when the user was answered."""
    time: int
    took_ms: float
    is_slow: int
    head: bytes
    """The ids of its first items, packed."""


class WrittenValue(Struct, array_like=True, gc=False):
    """One value, and when it was written."""

    value: Any
    position: int
    time: int
    kind: FieldKind = "boolean"
    is_checked: bool = False
    """Whether it was held to its field's type, which format 1 did not always do."""


class Vector(Struct, array_like=True, gc=False):
    """A vector that was written with an item."""

    values: bytes
    """float32."""
    space: str
    """The embedding space of the release that was live. The vector is not used in any other."""
    position: int = 0


class StoredItem(Struct, array_like=True, gc=False):
    """The state of one item, after all the writes to it."""

    id: str
    created: int
    present: WrittenValue
    """True after a put, False after a deletion, and None if it has only been updated."""
    fields: dict[str, WrittenValue] = {}
    vector: Vector | None = None


class ItemWrite(NamedTuple):
    """A put of an item if `present` is True, a deletion if False, and an update if None."""

    id: str
    present: bool | None
    fields: dict[str, Any]
    vector: Vector | None = None


class StoredUser(Struct, array_like=True, gc=False):
    """A user, or an alias of one, or the tombstone of either."""

    digest: str
    owner: str
    """The digest of the user that this is an alias of, or its own."""
    id: str | None = None
    fields: dict[str, WrittenValue] = {}
    follows: list[str] = []
    erased_position: int = 0
    erased_time: int = 0
    salt: str = ""
    """Random. It goes into the hashes of superseded values, so an erasure makes them useless."""


class UserWrite(NamedTuple):
    """A change to a user's fields, follows and aliases."""

    id: str
    fields: dict[str, Any]
    follow: list[str]
    unfollow: list[str]
    aliases: list[str]


class Login(NamedTuple):
    """The moment at which a visitor's id turned out to be a user's."""

    user: str
    alias: str
    time: int


LoginRefusal = Literal["alias_refused", "erased"]

pack = msgspec.msgpack.Encoder().encode
unpack_item = msgspec.msgpack.Decoder(StoredItem).decode
unpack_user = msgspec.msgpack.Decoder(StoredUser).decode


def user_digest(identity: str, user_id: str) -> str:
    """A user's key in the journal. It is a keyed hash, so that a tombstone need not hold the id."""
    return hashlib.blake2s(user_id.encode(), digest_size=16, key=identity.encode()).hexdigest()


def fingerprint(*parts: Any) -> int:
    """A hash that fits a signed 64-bit column."""
    return xxh3_64_intdigest(pack(parts)) - 2**63


def value_fingerprint(owner: str, name: str, value: Any, kind: FieldKind) -> int:
    """A hash that is equal for a written value and for that value read back from an export."""
    value = converted(value, kind)
    if isinstance(value, str):
        value = value.strip() or None
    elif isinstance(value, list):
        value = sorted(filter(None, map(str.strip, value))) or None
    elif isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        value = int(value)
    elif kind == "time" and value is not None:
        value //= SECOND
    return fingerprint(owner, name, value)

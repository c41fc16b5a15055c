"""What `Client`, `AsyncClient` and `Engine` take: the API's bodies, as plain dicts."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, Protocol, Required, TypedDict

import msgspec

from shortlist.api.schema import IntentName, Scalar
from shortlist_index.errors import InputError

Id = str | int


class Array(Protocol):
    """An array, such as NumPy's or PyTorch's."""

    def tolist(self) -> Any: ...


Ids = Sequence[Id] | Array
Vector = Sequence[float] | Array
Fields = Mapping[str, Scalar | datetime | Sequence[str | float] | Vector | None]


class Request(TypedDict, total=False):
    """The arguments of `retrieve`."""

    user: Id | None
    history: Ids | None
    seed: Id | Ids | None
    intent: IntentName | None
    query: str | None
    vector: Vector | None
    context: Mapping[str, Scalar] | None
    k: int | None
    filter: Mapping[str, Any] | None
    exclude: Ids | None
    cursor: str | None
    exclude_seen: bool | Sequence[str] | Mapping[str, bool | str] | None
    sources: Sequence[str] | None
    scenario: str | None
    fields: Sequence[str] | None
    budget_ms: float | None
    explain: bool | None


class AudienceRequest(TypedDict, total=False):
    """The arguments of `audience`."""

    seed: Required[Id | Ids]
    k: int
    filter: Mapping[str, Any] | None
    exclude_seen: bool | Sequence[str]


class Event(TypedDict, total=False):
    """An event for `add_events`."""

    user: Required[Id]
    item: Required[Id]
    type: str
    time: datetime | str | float | None
    weight: float
    id: Id | None
    request_id: str | None
    position: int | None
    propensity: float | None
    rating: float | None
    value: float | None


class ItemChange(TypedDict, total=False):
    """A change to one item."""

    id: Required[Id]
    fields: Fields
    vector: Vector | None


class UserChange(TypedDict, total=False):
    """A change to one user."""

    id: Required[Id]
    fields: Fields
    follow: Ids
    unfollow: Ids
    aliases: Ids


def to_json(arguments: object) -> bytes:
    try:
        return _encode(arguments)
    except (TypeError, UnicodeEncodeError) as error:
        raise InputError(f"The arguments cannot be written as JSON: {error}.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, datetime):  # A subclass, such as pandas's.
        return value.isoformat()
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    raise TypeError(f"a {type(value).__name__} is no text, number, time, list or dict")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode

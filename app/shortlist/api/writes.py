"""The bodies of writes, their receipts, and the records that read back what was written."""

from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct

from shortlist.api.schema import MAX_LIST, Id, Ids, Returned, Scalar, described
from shortlist_index.limits import MAX_ID_BYTES

MAX_VALUE = 1e12

Text = Annotated[str, Meta(min_length=1, max_length=MAX_ID_BYTES)]
FieldValue = Scalar | list[str | int] | None
Fields = Annotated[
    dict[Text, FieldValue], described("Merged in. One may be new, and null clears one.")
]
# A list may hold null only so that a vector with NaN is refused by its field's name.
ItemFields = Annotated[
    dict[Text, Scalar | list[str | int | float | None] | None],
    described("Merged in. One may be new, and null clears one. A list of numbers is a vector."),
]


class Event(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """One thing that a user did to an item."""

    user: Id
    item: Id
    type: Annotated[str, Meta(min_length=1, max_length=64)] = "event"
    time: Annotated[
        str | int | float | None,
        described("ISO 8601, or epoch seconds or milliseconds. Default: now."),
    ] = None
    weight: Annotated[float, Meta(ge=0, le=1e9)] = 1
    id: Annotated[
        Id | None, described("Makes a retry safe: it counts once for its user, item and type.")
    ] = None
    request_id: Annotated[Text | None, described("Of the answer that showed the item.")] = None
    position: Annotated[
        Annotated[int, Meta(ge=0, le=1_000_000)] | None, described("In it, from 1.")
    ] = None
    propensity: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None, described("As the answer gave it, if it did.")
    ] = None
    rating: Annotated[
        Annotated[float, Meta(ge=-1e9, le=1e9)] | None, described("On the scale of your log.")
    ] = None
    value: Annotated[
        Annotated[float, Meta(ge=-MAX_VALUE, le=MAX_VALUE)] | None,
        described("Money, for the whole line, in the one currency that you report in."),
    ] = None


class Events(Struct, forbid_unknown_fields=True):
    """A batch of events to record."""

    events: Annotated[list[Event], Meta(max_length=MAX_LIST)]


class ItemChange(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """A new item, or a change to the fields or the vector of one."""

    id: Id
    fields: ItemFields = {}
    vector: Annotated[list[float] | None, described("In the live release's space.")] = None


class ItemChanges(Struct, forbid_unknown_fields=True):
    """A batch of changes to items."""

    items: Annotated[list[ItemChange], Meta(max_length=MAX_LIST)]
    create: Annotated[bool, described("If false, an unknown item refuses the batch.")] = True


class UserChange(Struct, forbid_unknown_fields=True, omit_defaults=True, gc=False):
    """A change to a user's fields, follows and aliases."""

    id: Id
    fields: Fields = {}
    follow: Ids = []
    unfollow: Ids = []
    aliases: Annotated[Ids, described("Ids whose history becomes this user's, as at a login.")] = []


class UserChanges(Struct, forbid_unknown_fields=True):
    """A batch of changes to users."""

    users: Annotated[list[UserChange], Meta(max_length=MAX_LIST)]


class Accepted(Returned):
    """The receipt of a write. It is on disk, and the next request to any worker reflects it."""

    accepted: int


class AcceptedEvents(Accepted):
    """The receipt of a batch of events. The two counts add up to the size of the batch."""

    duplicates: Annotated[
        int, described("Retries, and events from before their user's erasure.")
    ] = 0


class ItemRecord(Returned):
    """An item's current fields."""

    id: str
    fields: dict[str, Any]
    has_vector: bool


class PastEvent(Struct):
    """One event of a user's history."""

    item: str
    type: str
    time: datetime | None


class UserRecord(Returned):
    """A user's current fields, follows, aliases and history."""

    id: str
    fields: dict[str, Any]
    follows: list[str]
    aliases: list[str]
    history: Annotated[list[PastEvent], described("The latest 10,000 events, oldest first.")]

"""The bodies of `POST /v1/events/segment`, which takes calls in the form of Segment's spec."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from shortlist.api.schema import MAX_LIST, described
from shortlist.api.writes import AcceptedEvents

PATH = "/v1/events/segment"
BATCH_PATH = f"{PATH}/v1/batch"
"""Where Segment's libraries post when they are given PATH as their host."""

SkipReason = Literal[
    "other_call", "no_product", "invalid", "too_many_types", "alias_refused", "erased"
]


class SegmentCall(Struct, rename="camel", omit_defaults=True):
    """A `track`, `identify` or `alias` call. Its other fields are ignored."""

    type: Annotated[str | None, described("By default, `track` if it has an `event`.")] = None
    message_id: Annotated[str | int | None, described("Makes a retry safe.")] = None
    user_id: str | int | None = None
    anonymous_id: str | int | None = None
    previous_id: str | int | None = None
    timestamp: str | float | None = None
    original_timestamp: str | float | None = None
    event: str | None = None
    properties: Annotated[
        dict[str, Any] | None, described("With a `product_id`, or a list of `products`.")
    ] = None


class SegmentCalls(SegmentCall):
    """One call, or a batch of them."""

    batch: Annotated[
        Annotated[list[Any], Meta(max_length=MAX_LIST)] | None,
        described("Calls with the other fields of this body. One that is invalid is skipped."),
    ] = None


class AcceptedCalls(AcceptedEvents, kw_only=True):
    """The receipt of Segment's calls. `accepted` and `duplicates` count events, one per product."""

    aliases: Annotated[int, described("Logins that were recorded, now or before.")]
    skipped: Annotated[int, described("Calls that had no effect.")]
    skipped_for: Annotated[
        dict[SkipReason, int],
        described(
            "Those calls, by their reason. `no_product`: a `track` call names none. `other_call`: "
            "it is neither a `track` call nor a login with both ids. `alias_refused`: the alias is "
            "another user's, or passes a limit. `erased`: the login is from before an erasure. "
            "`too_many_types`: it passes the limit of new event types. `invalid`: it has no user, "
            "an unreadable time, or an id or a name that is too long."
        ),
    ]

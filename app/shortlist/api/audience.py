"""The bodies of `POST /v1/audience`, which finds the users for some items."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from shortlist.api.schema import Id, Returned, described

DEFAULT_USERS, MAX_USERS = 100, 100_000
MAX_SEEDS = 1000


class AudienceRequest(Struct, forbid_unknown_fields=True):
    """Ask who is likeliest to take up some items, and has not yet."""

    seed: Annotated[
        Id | Annotated[list[Id], Meta(min_length=1, max_length=MAX_SEEDS)],
        described("One item, or several."),
    ]
    k: Annotated[int, Meta(ge=1, le=MAX_USERS, description="How many users.")] = DEFAULT_USERS
    filter: Annotated[
        dict[str, Any] | None, described('On users\' fields, such as {"country": "pt"}.')
    ] = None
    exclude_seen: Annotated[
        bool | Annotated[list[str], Meta(max_length=100)],
        described(
            "The types of event on a seed that leave a user out. true is all but impressions."
        ),
    ] = True


class ScoredUser(Returned, gc=False):
    """One user of an audience."""

    id: str
    score: Annotated[float, described("How likely, where the average user has 1.")]


class Audience(Returned):
    """Exactly min(k, eligible) distinct users, likeliest first."""

    users: list[ScoredUser]

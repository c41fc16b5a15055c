"""The bodies of a retrieval, and how any body is decoded, which is when its limits are checked."""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta, Struct

from shortlist_index.errors import InputError
from shortlist_index.limits import MAX_ID_BYTES

Body = TypeVar("Body", bound=Struct)

MAX_BODY_BYTES = 8 << 20
MAX_ANSWER_BYTES = 64 << 20
MAX_LIST = 10_000
MAX_QUERY_CHARACTERS = 256
DEFAULT_BUDGET_MS = 20.0
GENERATED_ID_PREFIX = "generated-"
"""Starts the id that a client gave an event only to retry it safely. No export holds such ids."""
ERASED_PREFIX = "\0"
"""Starts the id of a line of the users file that was erased. No caller's id can."""

Id = Annotated[str, Meta(min_length=1, max_length=MAX_ID_BYTES)] | int
"""An opaque string. An integer stands for its decimal digits."""
Ids = Annotated[list[Id], Meta(max_length=MAX_LIST)]
Scalar = str | int | float | bool
BUILT_IN_SOURCES = (
    *("ann", "related", "popular", "trending", "fresh", "following", "again"),
    *("basket", "content", "history", "query"),
)
PLACEMENTS = ("fill", "pin", "explore")
"""What an item's `sources` says when no source proposed it."""
SCORE_PARTS = ("ranker", "base", "boost")
"""What an item's `parts` has beside the sources."""
ExcludeSeen = bool | list[str] | dict[str, bool | str]
IntentName = Literal["next", "similar", "together", "again"]
Flag = Literal["cold_start", "exhausted", "degraded"]


def described(description: str) -> Meta:
    return Meta(description=description)


class Request(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Ask for the best k items. A field that is left out, or null, takes its default."""

    user: Annotated[Id | None, described("Whose stored history to use.")] = None
    history: Annotated[
        Ids | None, described("Items, oldest first, added to the history for this request only.")
    ] = None
    seed: Annotated[Id | Ids | None, described("The item on screen, or a cart.")] = None
    intent: Annotated[
        IntentName | None, described("The question asked: `similar` with a seed, else `next`.")
    ] = None
    query: Annotated[
        Annotated[str, Meta(max_length=MAX_QUERY_CHARACTERS)] | None,
        described("What a shopper typed. Only items that match it are returned."),
    ] = None
    vector: Annotated[list[float] | None, described("A query vector, in place of the tower's.")] = (
        None
    )
    context: Annotated[dict[str, Scalar] | None, described("Named values for the tower.")] = None
    k: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_LIST)] | None, described("How many items; 10 by default.")
    ] = None
    filter: Annotated[dict[str, Any] | None, described('Such as {"price": {"$lte": 80}}.')] = None
    exclude: Annotated[Ids | None, described("Items to leave out.")] = None
    cursor: Annotated[
        str | None, described('"" for the first page, and then the `cursor` of the last answer.')
    ] = None
    exclude_seen: Annotated[
        ExcludeSeen | None,
        described('true, false, event types, or {"purchase": true, "view": "24h"}.'),
    ] = None
    sources: Annotated[
        Annotated[list[str], Meta(min_length=1, max_length=100)] | None,
        described(
            f"Where candidates come from: {', '.join(BUILT_IN_SOURCES)}, or your own. "
            "With one, its own order and scores come back."
        ),
    ] = None
    scenario: Annotated[str | None, described("A name from shortlist.toml.")] = None
    fields: Annotated[
        Annotated[list[str], Meta(max_length=MAX_LIST)] | None, described("Attributes to return.")
    ] = None
    budget_ms: Annotated[
        Annotated[float, Meta(gt=0, le=60_000)] | None,
        described("In place of the server's budget."),
    ] = None
    explain: Annotated[
        bool | None, described("Add stage timings, the search plan and each score's parts.")
    ] = None


class Returned(Struct):
    """The base of response bodies. A backend's own FastAPI route can return one as it is."""

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        """So `dict(answer)` is its JSON form, which is how FastAPI reads an unknown class."""
        return iter(msgspec.to_builtins(self).items())

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> Any:
        as_json = {"type": "function-plain", "function": msgspec.to_builtins}
        return {"type": "any", "serialization": as_json}

    @property
    def __pydantic_serializer__(self) -> Any:
        """For a route whose annotation is `Any` or `dict`."""
        from pydantic_core import SchemaSerializer  # The clients start faster without it.

        return SchemaSerializer(self.__get_pydantic_core_schema__())


class Item(Returned, omit_defaults=True, gc=False):
    """One item of an answer, with its score and the sources that proposed it."""

    id: str
    score: float
    _sources: tuple[str, ...] = msgspec.field(name="sources")
    fields: dict[str, Any] | None = None
    parts: dict[str, float] | None = None
    """With `explain`: what the score was made of."""
    because: list[str] | None = None
    """With `explain`: up to three history items or seeds that did most for this item."""
    propensity: float | None = None
    """For an item that exploration placed: the chance that it had. Post it with the impression."""

    @property
    def sources(self) -> list[str]:
        """Held as a tuple: the garbage collector's walks over lists slow decoding sixfold."""
        return [*self._sources]


class Plan(Struct):
    """How the vector search ran."""

    name: str
    rounds: int
    eligible: int


class Explanation(Struct):
    """The timings and the search plan that `explain` adds to an answer."""

    stages_ms: dict[str, float]
    """For the whole batch that this request ran in."""
    batch_size: int
    search: Plan | None


class Answer(Returned, omit_defaults=True):
    """Exactly min(k, eligible) distinct items, best first."""

    items: list[Item]
    request_id: str
    release: str
    flags: list[Flag]
    took_ms: float
    budget_ms: float
    explain: Explanation | None = None
    experiment: str | None = None
    variant: str | None = None
    cursor: Annotated[
        str | None, described("If one was sent: the cursor for the next page, or null at the end.")
    ] = None


class Sample(Returned):
    """Random ids from the live release, to try requests with."""

    users: list[str]
    items: list[str]


class Problem(Struct):
    """An error, as RFC 9457 has it."""

    title: str
    status: int
    detail: str
    request_id: str | None = None
    type: str = "about:blank"


encode_json = msgspec.json.Encoder().encode


def parse(text: bytes, kind: type[Body]) -> Body:
    try:
        return msgspec.json.decode(text, type=kind)
    except msgspec.ValidationError as error:
        raise invalid(error, kind) from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        if text.startswith(BOM_UTF8):
            return parse(text.lstrip(BOM_UTF8), kind)
        cause = str(error)
        if text.startswith(b"\x1f\x8b"):
            cause = "it is compressed with gzip. Send it uncompressed"
        elif (encoding := json.detect_encoding(text)) != "utf-8":
            cause = f"it looks like {encoding.upper()}. Send UTF-8"
        elif isinstance(error, UnicodeDecodeError):
            cause = f"it has the byte {error.object[error.start]:#x} out of place. Send UTF-8"
        raise InputError(f"The body is not valid JSON: {cause}.") from None
    except RecursionError:
        raise InputError("The body is nested past the limit of depth 16.") from None


def invalid(error: msgspec.ValidationError, kind: type[Struct]) -> InputError:
    """An InputError with msgspec's message, and the valid fields if one was unknown."""
    cause = str(error).replace("`$.", "`")
    if "unknown field" in cause and " - at " not in cause:
        cause += f". The fields are: {', '.join(kind.__struct_fields__)}"
    return InputError(f"{cause}.")

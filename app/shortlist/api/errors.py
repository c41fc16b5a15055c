"""The errors that only the API raises, and the HTTP status that stands for each error."""

from shortlist_index.errors import InputError, ShortlistError, UnavailableError


class NotFoundError(ShortlistError):
    """There is no item or user with that id."""


class AccessError(ShortlistError):
    """The server needs a key, or another key, for this call."""


class AliasedTokenError(InputError):
    """A browser token's user has become an alias, so the token would reach another's history."""

    def __init__(self, detail: str = "The token's user has logged in. Get a new token.") -> None:
        super().__init__(detail)


class OverloadError(UnavailableError):
    """The request was shed, because the queue ahead of it would use up its budget."""

    def __init__(self) -> None:
        super().__init__("The server is too busy to answer inside its budget. Try again shortly.")


_STATUSES = {AliasedTokenError: 401, NotFoundError: 404, InputError: 422, UnavailableError: 503}
_ERRORS: dict[int, type[ShortlistError]] = {
    **dict.fromkeys(range(400, 500), InputError),
    **dict.fromkeys((401, 403), AccessError),
    404: NotFoundError,
    **dict.fromkeys((408, 429, 502, 503, 504), UnavailableError),
}


def status_of(error: Exception) -> int:
    """The status that a server answers this error with."""
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def error_type(status: int) -> type[ShortlistError]:
    """The error that a client raises for this status, which may also come from a proxy."""
    return _ERRORS.get(status, ShortlistError)

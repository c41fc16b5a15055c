"""The errors that a user can act on. Each message names the cause and the fix."""


class ShortlistError(Exception):
    """Base of them all. The command line prints the message and exits with status 2."""

    status: int | None = None
    """The HTTP status, if a server sent this error."""
    request_id: str | None = None
    """What that server's log knows it by."""

    @property
    def detail(self) -> str:
        return str(self)


class InputError(ShortlistError):
    """A file, an option or a request cannot be used as given."""


class ReleaseError(ShortlistError):
    """A release is missing, damaged, or written in a newer format."""


class NotFoundError(ShortlistError):
    """There is no item or user with that id."""


class AccessError(ShortlistError):
    """The server needs a key, or another key, for this call."""


class UnavailableError(ShortlistError):
    """Nothing is wrong with the request, and it may succeed if it is sent again."""


class OverloadError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("The server is too busy to answer inside its budget. Try again shortly.")


class DeviceError(UnavailableError):
    """The GPU that was asked for is missing, or too full."""

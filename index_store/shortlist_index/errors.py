"""The errors that a user can act on. Each message names the cause and the fix."""


class ShortlistError(Exception):
    """The base of every error. The command line prints its message and exits with status 2."""

    # Only the HTTP client sets these. They are here so that any caught error has them.
    status: int | None = None
    request_id: str | None = None

    @property
    def detail(self) -> str:
        return str(self)


class InputError(ShortlistError):
    """A file, an option or a request cannot be used as given."""


class ReleaseError(ShortlistError):
    """A release is missing, damaged, or written in a newer format."""


class UnavailableError(ShortlistError):
    """Nothing is wrong with the request, and it may succeed if it is sent again."""


class DeviceError(UnavailableError):
    """The GPU that was asked for is missing, too full, or has failed."""

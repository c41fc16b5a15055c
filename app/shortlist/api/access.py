"""What a caller may read. The server gives a request narrower access if it came with a token."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from shortlist_index.errors import InputError


class Access(Struct, frozen=True):
    """The limits that depend on the journal and the release, which only the decoder can apply.

    This class has none, as for a caller with a key.
    """

    readable: frozenset[str] | None = None
    """The only attributes that may be read, if not all may."""

    def check_user(self, asked: str | int, found: str | None) -> None:
        """`found` is the user's own id, which differs if an alias was asked for."""

    def search_fields(
        self, chosen: list[str] | None, searched: Callable[[list[str] | None], Sequence[str]]
    ) -> list[str] | None:
        """The fields that a `query` is matched in. `searched` fills in the default."""
        return chosen

    def filter_error(self, error: InputError) -> InputError:
        """What the caller is told when a filter cannot be applied."""
        return error


FULL_ACCESS = Access()

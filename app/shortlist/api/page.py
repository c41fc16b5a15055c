"""The bodies of a page: several rows of items, asked for and answered together."""

from typing import Annotated

from msgspec import Meta

from shortlist.api.schema import Answer, Request, Returned, described

MAX_ROWS = 20


class PageRequest(Request, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Ask for the rows of a page. Any other field holds for every row."""

    rows: Annotated[
        list[Request],
        Meta(min_length=1, max_length=MAX_ROWS),
        described("From the top. A row's fields win, but filters and exclusions add up."),
    ]


class PageAnswer(Returned):
    """An answer for each row. No item is in two of them: the earlier row gets it."""

    rows: list[Answer]

"""Options that several commands share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from shortlist.api.schema import Request, parse
from shortlist_index.errors import InputError

DEFAULT_HOME = Path("shortlist-data")

Home = Annotated[
    Path,
    Option(envvar="SHORTLIST_HOME", metavar="DIR", help="The folder that holds the releases."),
]
UnusedHome = Annotated[Path | None, Option("--home", hidden=True)]
"""For the commands that need none, so that a script can pass it to every command."""
Json = Annotated[bool, Option("--json", help="Print one JSON document, and nothing else.")]


def parse_filter(text: str) -> dict[str, Any] | None:
    try:
        return parse(b'{"filter":%s}' % text.encode(), Request).filter
    except InputError:
        raise InputError('--filter takes a JSON object, such as {"price": {"$lt": 9}}.') from None


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let a command take a dataclass, whose fields Typer then sees as options of their own."""
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }

    @functools.wraps(command)
    def regrouped(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(
                **{field.name: given.pop(field.name) for field in dataclasses.fields(group)}
            )
        command(**given)

    flat = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, declared in parameters.items()
        for parameter in (
            inspect.signature(groups[name]).parameters.values() if name in groups else [declared]
        )
    ]
    regrouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    regrouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return regrouped

"""The `backup` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from shortlist.cli.options import DEFAULT_HOME, Home, Json
from shortlist.cli.output import print_json


def backup(
    folder: Annotated[Path, Argument(metavar="DIR", help="A new or empty folder.")],
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Copy a home, which may be running, whole and consistently. The copy is itself a home."""
    from shortlist.backup import back_up

    releases = back_up(home, folder)
    if json:
        print_json({"backup": str(folder), "releases": releases})
    else:
        print(f"Backed up {home} to {folder}, with the releases {', '.join(releases)}.")

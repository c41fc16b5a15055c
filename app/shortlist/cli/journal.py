"""The `journal` commands, which move or replace the store of API writes."""

from typing import Annotated

import typer
from typer import Argument

from shortlist.cli.options import DEFAULT_HOME, Home, Json
from shortlist.cli.output import print_json

app = typer.Typer(help="Move the journal, or replace a lost one.", no_args_is_help=True)


@app.command()
def copy(
    url: Annotated[str, Argument(help="An empty database: postgresql://user@host/database.")],
    home: Home = DEFAULT_HOME,
    json: Json = False,
) -> None:
    """Copy the whole journal, for several machines to share. Stop its servers first."""
    from shortlist.journal.transfer import copy_journal

    counts = copy_journal(home, url)
    if json:
        print_json(counts)
    else:
        print(
            f"Copied {counts['events']:,} events, {counts['items']:,} items and "
            f"{counts['people']:,} users. Now set SHORTLIST_JOURNAL to that URL."
        )


@app.command()
def reset(home: Home = DEFAULT_HOME) -> None:
    """Start afresh after the journal was lost, without the writes that no release holds."""
    from shortlist.journal.location import reset_journal

    reset_journal(home)
    print(
        f"{home} will start a new journal. Erase users and delete items again before the next "
        "build, or old files will bring them back."
    )

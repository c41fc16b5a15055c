"""The command line. Each command imports what it needs as it runs, so that --help is instant."""

import sys

import typer

from shortlist.cli import (
    audience,
    backup,
    build,
    evaluate,
    experiments,
    insights,
    journal,
    load,
    recommend,
    releases,
    serve,
)
from shortlist.cli.examples import add_examples
from shortlist_index.errors import ShortlistError

app = typer.Typer(
    help="Low-latency candidate retrieval: an event log in, a top-K API out.",
    epilog="New here? Run `shortlist demo`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(serve.demo)
app.command()(build.train)
app.command("import")(build.import_)
app.command()(evaluate.evaluate)
app.command()(serve.serve)
app.add_typer(releases.app, name="releases")
app.add_typer(journal.app, name="journal")
app.command()(backup.backup)
app.command()(recommend.recommend)
app.command()(audience.audience)
app.command()(load.load)
app.add_typer(experiments.app, name="experiments")
app.command()(insights.insights)
add_examples(app)


def main() -> None:
    """Exit 0 when done, 1 when a check failed, and 2 for bad input."""
    try:
        app(prog_name="shortlist")
    except (ShortlistError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)

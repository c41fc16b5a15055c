"""The examples that end each command's --help."""

from typer import Typer

EXAMPLES = {
    "demo": {
        "shortlist demo": "Serve the shop, with nothing to prepare.",
        "shortlist demo --write-data shop": "Write its files, to train on them yourself.",
    },
    "train": {
        "shortlist train events.csv --items items.csv": "A log needs a user and an item column.",
        "shortlist train sales.csv --dry-run": "See how it would be read.",
        "shortlist train --incremental": "Learn from what the API was sent since the last build.",
        "shortlist train events.csv --tower gru.py:GruTower": "Train your own PyTorch user tower.",
    },
    "import": {
        "shortlist import --items items.csv --vectors items.npy": "Row i of each is one item.",
        "shortlist import --items items.csv --vectors items.npy --tower user.onnx": (
            "Make query vectors with your own model."
        ),
    },
    "evaluate": {
        "shortlist evaluate events.csv --items items.csv": "Train on the past, test on the rest.",
        "shortlist evaluate next-week.csv --release v2": "Test a release that exists.",
    },
    "serve": {
        "shortlist serve": "Then open http://127.0.0.1:8080/docs.",
        "SHORTLIST_ADMIN_KEY=secret shortlist serve --host 0.0.0.0": "Serve other machines too.",
        "shortlist serve --allow-origin https://www.example.com": "Let a site's pages call it.",
    },
    "recommend": {
        "shortlist recommend --user u1 -k 5": "Look at one user's items.",
        "shortlist recommend --all --output all.parquet": "Write everyone's, as for a newsletter.",
    },
    "audience": {
        "shortlist audience sku-0148 -k 5000 --output campaign.csv": "Whom to tell about an item."
    },
    "load": {
        "shortlist load http://127.0.0.1:8080 --rate 500 --seconds 30": "Does p99 hold?",
    },
    "releases list": {"shortlist releases list --json": "For a script."},
    "releases promote": {"shortlist releases promote v2": "Running servers switch by themselves."},
    "releases rollback": {"shortlist releases rollback": "Run it again to go further back."},
    "releases verify": {"shortlist releases verify v2": "Such as after copying it here."},
    "releases prune": {"shortlist releases prune --keep 5": "Keep the five newest as well."},
    "releases reindex": {"shortlist releases reindex": "After putting many new items."},
    "journal copy": {
        "shortlist journal copy postgresql://shortlist@db/shortlist": "For several machines."
    },
    "journal reset": {"shortlist journal reset": "Only if there is no backup to restore."},
    "backup": {"shortlist backup backups/monday": "To restore, serve with --home backups/monday."},
    "insights": {"shortlist insights --days 7 --daily": "What each scenario sold this week."},
    "experiments report": {
        "shortlist experiments report tower2": "The name is the experiment's in shortlist.toml."
    },
}


def add_examples(group: Typer, prefix: str = "") -> None:
    for command in group.registered_commands:
        assert command.callback
        if examples := EXAMPLES.get(prefix + (command.name or command.callback.__name__)):
            lines = [f"[dim]# {why}[/]\n[cyan]{line}[/]" for line, why in examples.items()]
            command.epilog = "\n\n".join(["[bold]Examples[/]", *lines])
    for inner in group.registered_groups:
        assert inner.typer_instance
        add_examples(inner.typer_instance, f"{prefix}{inner.name} ")

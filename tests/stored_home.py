"""Writes the tiny home that later versions must still open: `make fixture-home`."""

import sys
import tempfile
import zipfile
from pathlib import Path

from shortlist.engine import Engine
from shortlist.journal import database
from shortlist.journal.journal import Journal
from shortlist_index.store import manifest
from tests.conftest import run_cli
from tests.shops import post, put_items, put_users

FIXTURES = Path(__file__).parent / "fixtures"
CURRENT = FIXTURES / f"home-release{manifest.FORMAT}-journal{database.FORMAT}.zip"


def write_home(scratch):
    """A trained release, and one of each kind of write after it."""
    home, log, items = scratch / "home", scratch / "log.csv", scratch / "items.csv"
    events = [
        f"u{n},{'abcdef'[(n + step) % 6]},{1704067200 + step}"
        for n in range(6)
        for step in range(3)
    ]
    log.write_text("\n".join(["user_id,item_id,timestamp", *events]))
    items.write_text(
        "\n".join(
            ["id,author", *(f"{item_id},w{number % 2}" for number, item_id in enumerate("abcdef"))]
        )
    )
    (home / "releases").mkdir(parents=True)
    (home / "shortlist.toml").write_text('[events]\nmute = "hide"\n')
    sizes = "--dim", 2, "--layers", 2, "--epochs", 1
    result = run_cli("train", log, "--items", items, *sizes, "--name", "v1", "--home", home)
    assert result.status == 0, result.err

    engine = Engine.open(home)
    post(
        engine, {"user": "u0", "item": "d", "id": "order-1"}, ("u0", "e", "mute"), ("visitor", "a")
    )
    put_items(engine, {"id": "n", "fields": {"author": "w1", "price": 9.5}, "vector": [3, 0]})
    put_users(engine, {"id": "m", "fields": {"age": 30}, "follow": ["w1"], "aliases": ["visitor"]})
    engine.delete_item("b")
    engine.erase_user("u1")
    Journal(home).db.scrub(thoroughly=True)
    return home


def main():
    with tempfile.TemporaryDirectory() as scratch:
        home = write_home(Path(scratch))
        with zipfile.ZipFile(CURRENT, "w", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(home.rglob("*")):
                if path.is_file() and not path.name.endswith((".lock", "-wal", "-shm")):
                    archive.write(path, path.relative_to(home))
    print(f"Wrote {CURRENT} ({CURRENT.stat().st_size:,} bytes).", file=sys.stderr)


if __name__ == "__main__":
    main()

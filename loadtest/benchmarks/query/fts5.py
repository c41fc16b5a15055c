"""The peer: SQLite's FTS5 in memory, which ranks the items with every word by BM25."""

import sqlite3
from collections.abc import Sequence

import pyarrow as pa


class Fts5:
    """An index of a table's `title`, joined to its other columns for a filter to read."""

    def __init__(self, items: pa.Table) -> None:
        self._db = sqlite3.connect(":memory:")
        names = items.column_names
        self._db.execute(f"CREATE TABLE items ({', '.join(names)})")
        lines = zip(*(column.to_pylist() for column in items.columns), strict=True)
        self._db.executemany(f"INSERT INTO items VALUES ({', '.join('?' * len(names))})", lines)
        self._db.executescript("""
            CREATE VIRTUAL TABLE titles USING fts5(title, content = items, prefix = 5);
            INSERT INTO titles (titles) VALUES ('rebuild');
            INSERT INTO titles (titles) VALUES ('optimize');""")

    def search(self, words: Sequence[str], is_cut: bool = False, where: str = "true") -> list[str]:
        """The ten best ids. It is told when the last word is only a start."""
        pattern = " ".join(f'"{word}"' for word in words) + "*" * is_cut
        found = self._db.execute(
            f"""SELECT id FROM titles JOIN items ON items.rowid = titles.rowid
                WHERE titles MATCH ? AND {where} ORDER BY bm25(titles) LIMIT 10""",
            [pattern],
        )
        return [item_id for (item_id,) in found]

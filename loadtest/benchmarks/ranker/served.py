"""Building and asking Shortlist as its users do, for the parts of the ranker's benchmark."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.processes import Server, python, run, serving
from benchmarks.ranker.world import Places
from shortlist import Answer, Item
from shortlist_load.api import Api


def shortlist(home: Path, *arguments: Any) -> str:
    return run(python("shortlist", *arguments, "--home", home))


def served(home: Path, config: str) -> AbstractContextManager[Server]:
    """With a budget so long that a busy machine degrades nothing."""
    (home / "shortlist.toml").write_text(config)
    options = "--workers", "1", "--device", "cpu", "--budget-ms", "10000"
    return serving(python("shortlist", "serve", "--home", home, *options))


def ask(api: Api, **request: Any) -> Answer:
    return api.post("/v1/retrieve", request, Answer)


def pages_for(api: Api, users: Places, **request: Any) -> tuple[Places, list[Item]]:
    """The world's items [users, PAGE], and the same as they were answered, end to end."""
    items = [it for user in users for it in ask(api, user=f"u{user}", **request).items]
    return np.array([int(it.id[1:]) for it in items]).reshape(len(users), -1), items

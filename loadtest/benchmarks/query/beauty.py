"""What a text model adds to recommendations on Beauty, for items with events and with none.

Each user's last event is held out. A tenth of the items also lose all their events. It reads
items-with-titles.csv, which is Beauty's items.csv with a `title` column.
"""

from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

import shortlist
from benchmarks.harness.output import print_table, say
from benchmarks.harness.workload import cached_folder
from shortlist import Engine, TrainOptions
from shortlist.arguments import Request
from shortlist_models.metrics import Estimate, PerCase, ndcg

NEW_SHARE = 0.1


def compare(data: Path, cache: Path, text_model: str, seed: int) -> None:
    items = pyarrow.csv.read_csv(data / "items-with-titles.csv")
    is_new = np.random.default_rng(seed).random(len(items)) < NEW_SHARE
    new = {*map(str, items["item_id"].filter(is_new).to_pylist())}
    histories = defaultdict(list)
    for event in pyarrow.csv.read_csv(data / "events.csv.gz").to_pylist():
        histories[str(event["user_id"])].append(str(event["item_id"]))
    targets = {user: history.pop() for user, history in histories.items()}
    past = [
        {"user_id": user, "item_id": item}
        for user, history in histories.items()
        for item in history
        if item not in new
    ]
    known, unseen = (
        {u: item for u, item in targets.items() if (item in new) == wanted}
        for wanted in (False, True)
    )
    tests: dict[str, tuple[dict[str, str], Request]] = {
        "items with events": (known, {}),
        "the same, by `ann` alone": (known, {"sources": ["ann"]}),
        "items with no events, among themselves": (unseen, {"filter": {"id": {"$in": [*new]}}}),
    }

    def train(model: str | None, home: Path) -> None:
        say(f"Training with {model or 'words alone'}")
        home.joinpath("shortlist.toml").write_text('[defaults]\nsearch_fields = ["title"]\n')
        options = TrainOptions(seed=seed, text_model=model)
        shortlist.train(pa.Table.from_pylist(past), items, home=home, training=options)

    scores = defaultdict(list)
    for name, model in {"words": None, "text-model": text_model}.items():
        home = cached_folder(cache / f"beauty-{name}-seed{seed}", partial(train, model))
        with Engine.open(home) as engine:
            for test, (wanted, request) in tests.items():
                scores[test].append(_ndcg(engine, wanted, request))
    rows = []
    for test, (without, with_model) in scores.items():
        gain = Estimate.of(with_model - without)
        figures = f"{without.mean():.4f}", f"{with_model.mean():.4f}"
        rows.append([test, f"{len(without):,}", *figures, f"{gain.mean:+.4f} ±{gain.margin:.4f}"])
    print_table(["NDCG@10", "users", "words", "with the text model", "difference"], rows)


def _ndcg(engine: Engine, targets: dict[str, str], request: Request) -> PerCase:
    answers = engine.retrieve_batch([{**request, "user": user} for user in targets])
    found = np.array([[item.id for item in answer.items] for answer in answers])
    return ndcg(found == np.array([*targets.values()])[:, None], np.ones(len(targets), np.int32))

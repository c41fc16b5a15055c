"""Quality on Online Retail: finding a later purchase by its words, and items by their meaning."""

import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from datetime import date
from functools import partial
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shortlist
from benchmarks.harness.output import print_table
from benchmarks.harness.workload import cached_folder
from benchmarks.query.fts5 import Fts5
from benchmarks.query.typing_habits import cut, swapped, words_from
from shortlist import Engine, TrainOptions
from shortlist.arguments import Event
from shortlist_models.metrics import Estimate

CASES = 5000
BY_MEANING = {
    "timepiece": "clock",
    "feline": "cats?|kitty|kittens?",
    "canine": "dogs?|doggy|puppy|puppies",
    "rug for the front entrance": "doormat",
    "sofa pillow": "cushion",
    "jewelry for my wrist": "bracelet|bangle",
    "shield from a downpour": "umbrella|parasol|rain",
    "somewhere to keep coins": "money ?box|bank|purse",
    "supplies to draw with": "pencils?|crayons?|chalk",
    "toddler fork and knife": "cutlery",
    "suitcase label": "luggage tags?",
    "weigh ingredients": "scales",
    "diary": "note ?book|journal",
    "cook's smock": "apron",
    "handkerchiefs": "tissues?",
    "band aids": "plasters",
    "serviettes": "napkins?",
    "indoor footwear": "slippers?",
    "horticulture equipment": "garden|gardeners?|watering can",
    "see my reflection": "mirror",
}
"""Model-labelled: each query, and a pattern for the titles that answer it. A title that shares a
word with its query is left out of the answers."""


class Case(NamedTuple):
    """What a customer typed, and what they then bought."""

    user: str
    words: list[str]
    item: str
    day: date


def compare(data: Path, cache: Path, seed: int) -> None:
    folder, random = _split(data, cache), np.random.default_rng(seed)
    items, later = (pq.read_table(folder / f"{name}.parquet") for name in ("items", "later"))
    title_of = {item["id"]: item["title"] for item in items.to_pylist()}
    lines = later.take(random.permutation(len(later))[:CASES]).to_pylist()
    cases = [
        Case(line["user_id"], words, line["item_id"], line["timestamp"].date())
        for line in lines
        if (words := words_from(title_of[line["item_id"]], int(random.integers(1, 3)), random))
    ]
    typings: dict[str, Callable[[list[str]], list[str]]] = {
        "as in the title": list,
        "two letters swapped": partial(swapped, random=random),
        "last word cut to five letters": cut,
    }
    peer, rows, exact = Fts5(items), [], 0.0
    with Engine.open(_trained(folder, None)) as engine:
        for name, typing in typings.items():
            typed = [case._replace(words=typing(case.words)) for case in cases]
            theirs = _mrr(typed, [peer.search(case.words, typing is cut) for case in typed])
            anonymous, ours = (
                _mrr(
                    typed,
                    [
                        _search(engine, case.words, case.user if is_known else None)
                        for case in typed
                    ],
                )
                for is_known in (False, True)
            )
            exact = exact or ours.mean
            figures = (f"{own.mean:.3f} ±{own.margin:.3f}" for own in (theirs, anonymous, ours))
            rows.append(
                [name, *figures, f"{ours.mean / theirs.mean:.2f}", f"{ours.mean / exact:.0%}"]
            )
    header = "FTS5", "Shortlist, no user", "Shortlist", "/ FTS5", "of the first row"
    print_table([f"MRR@10 of {len(cases):,} queries", *header], rows)
    live = _with_live_events(_trained(folder, None), cases, later)
    print(f"\nAs in the title, with each day's events posted at its end: {live.mean:.3f}")


def _with_live_events(trained: Path, cases: Sequence[Case], later: pa.Table) -> Estimate:
    """The model is the same, but histories and trends are those of the evening before."""
    events_by_day = defaultdict(list)
    for user, item, time, kind in zip(*later.to_pydict().values(), strict=True):
        events_by_day[time.date()].append(Event(user=user, item=item, time=time, type=kind))
    cases, answers = sorted(cases, key=attrgetter("day")), []
    with (
        TemporaryDirectory() as scratch,
        Engine.open(shutil.copytree(trained, Path(scratch, "home"))) as engine,
    ):
        for day, events in sorted(events_by_day.items()):
            answers += [_search(engine, own.words, own.user) for own in cases if own.day == day]
            engine.add_events(events)
    return _mrr(cases, answers)


def compare_meaning(data: Path, cache: Path, text_model: str) -> None:
    folder = _split(data, cache)
    items = pq.read_table(folder / "items.parquet").to_pylist()
    title_of = {item["id"]: item["title"].lower() for item in items}
    with (
        Engine.open(_trained(folder, None)) as by_words,
        Engine.open(_trained(folder, text_model)) as by_meaning,
    ):
        rows, totals = [], np.zeros(2, int)
        for query, pattern in BY_MEANING.items():
            answers = {
                item_id
                for item_id, title in title_of.items()
                if re.search(rf"\b({pattern})\b", title) and not _stems(title) & _stems(query)
            }
            found = [_search(engine, [query], None) for engine in (by_words, by_meaning)]
            counts = [len(answers.intersection(ids)) for ids in found]
            totals += np.array(counts) > 0
            rows.append([query, *map(str, counts), title_of[found[1][0]] if found[1] else ""])
    rows.append(["queries with any", *map(str, totals), ""])
    print_table(["right items of the first 10", "words", "text model", "its first item"], rows)


def _stems(text: str) -> set[str]:
    return {word.removesuffix("s") for word in re.findall(r"[a-z]{2,}", text)}


def _search(engine: Engine, words: Sequence[str], user: str | None) -> list[str]:
    return [item.id for item in engine.retrieve(query=" ".join(words), user=user).items]


def _mrr(cases: Sequence[Case], answers: Sequence[list[str]]) -> Estimate:
    pairs = zip(cases, answers, strict=True)
    ranks = [1 / (1 + ids.index(case.item)) if case.item in ids else 0 for case, ids in pairs]
    return Estimate.of(np.array(ranks))


def _split(data: Path, cache: Path) -> Path:
    """The purchases of known customers, cut at 90% by time, and each item's commonest title."""

    def write(folder: Path) -> None:
        db = duckdb.connect()
        db.execute(
            """CREATE TABLE lines AS
            SELECT CustomerID AS user_id, StockCode AS item_id, InvoiceDate::TIMESTAMP AS timestamp,
                'purchase' AS event_type, trim(Description) AS title
            FROM read_csv(?, all_varchar = true) WHERE CustomerID NOT NULL AND Quantity::INT > 0""",
            [str(data / "online_retail.csv.gz")],
        )
        events = "SELECT * EXCLUDE (title) FROM lines WHERE timestamp"
        end = "(SELECT quantile_disc(timestamp, 0.9) FROM lines)"
        queries = {
            "items": """SELECT DISTINCT ON (id) item_id AS id, title FROM lines
                GROUP BY ALL ORDER BY id, count(*) DESC, title""",
            "earlier": f"{events} <= {end} ORDER BY rowid",
            "later": f"{events} > {end} ORDER BY rowid",
        }
        for name, query in queries.items():
            db.sql(query).write_parquet(str(folder / f"{name}.parquet"))

    return cached_folder(cache / "online-retail", write)


def _trained(folder: Path, text_model: str | None) -> Path:
    def train(home: Path) -> None:
        files = folder / "earlier.parquet", folder / "items.parquet"
        shortlist.train(*files, home=home, training=TrainOptions(text_model=text_model))

    return cached_folder(folder / re.sub(r"\W", "-", text_model or "words"), train)

"""Speed on generated titles, with a user and a filter, in one process and on one core."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.random import Generator

import shortlist
from benchmarks.harness.output import print_table, say
from benchmarks.harness.workload import USER_PREFIX, USERS, Workload, cached, cached_folder
from benchmarks.query.fts5 import Fts5
from benchmarks.query.typing_habits import cut, swapped, words_from
from shortlist import Engine
from shortlist.build.text_model import NO_TEXT_MODEL
from shortlist.config import CONFIG_FILE

QUERIES = 3000
WORDS, WORDS_IN_A_TITLE, WORDS_OF_THE_CATEGORY = 100_000, 8, 2
PRICE_LIMITS = (5, 20, 50, 200)
"""With `in_stock`, they let through from 1% to 89% of the items."""

_CONFIG = """
defaults.search_fields = ["kind"]
scenarios.words.search_fields = ["title"]
scenarios.meaning.search_fields = ["title", "kind"]
"""
"""The build encodes only `kind`, a title's first word, since whole titles take 20 minutes more.
A search runs the text model only if it reads that field, so one release serves both timings."""
_SYLLABLES = [*map("".join, product("bcdfghklmnprstvw", "aeiou", ["", "", "n", "r", "s", "l"]))]


class Search(NamedTuple):
    """One shopper's query. FTS5 cannot mend a slip, so it is given the words without one."""

    words: list[str]
    typed: str
    is_cut: bool
    user: str
    price: int


def compare(cache: Path, count: int, text_model: str, seed: int) -> None:
    say("Generating the items")
    workload, random = cached(cache, count, seed), np.random.default_rng(seed)
    items = _with_titles(pq.read_table(workload.items), random)
    titles = items["title"].take(random.integers(count, size=QUERIES)).to_pylist()
    searches = [_search_for(title, random) for title in titles]

    home = workload.folder / re.sub(r"\W", "-", f"query-{text_model}")
    with Engine.open(cached_folder(home, partial(_import, workload, items, text_model))) as engine:
        times = {"SQLite FTS5": _times(partial(_by_fts5, Fts5(items)), searches)}
        times["Shortlist, by words"] = _times(partial(_by_shortlist, engine, "words"), searches)
        if text_model != NO_TEXT_MODEL:
            by_meaning = partial(_by_shortlist, engine, "meaning")
            times["Shortlist, with the text model"] = _times(by_meaning, searches)
    rows = [
        [
            name,
            *(f"{1000 * seconds:.2f}" for seconds in np.percentile(own, [50, 99])),
            f"{len(own) / sum(own):,.0f}",
            f"{sum(times['SQLite FTS5']) / sum(own):.1f}",
        ]
        for name, own in times.items()
    ]
    print_table([f"{count:,} titles", "p50 ms", "p99 ms", "queries a second", "/ FTS5"], rows)


def _with_titles(items: pa.Table, random: Generator) -> pa.Table:
    """Words follow Zipf's law, and the commonest is in a fifth of the titles, as in real ones."""
    lengths = random.integers(2, 5, size=2 * WORDS)
    spelled = (
        "".join(_SYLLABLES[own] for own in random.integers(len(_SYLLABLES), size=n))
        for n in lengths
    )
    words = pa.array([*dict.fromkeys(spelled)][:WORDS])
    shares = 1 / np.arange(3, 3 + len(words))
    drawn = random.choice(len(words), (WORDS_IN_A_TITLE, len(items)), p=shares / shares.sum())
    category = pc.dictionary_encode(items["category"].combine_chunks()).indices.to_numpy()
    drawn[:WORDS_OF_THE_CATEGORY] += 400 * (1 + category)
    titles = pc.binary_join_element_wise(*map(words.take, drawn % len(words)), " ")
    items = items.drop_columns("category").append_column("title", titles)
    return items.append_column("kind", words.take(drawn[0] % len(words)))


def _search_for(title: str, random: Generator) -> Search:
    """One to three words. A quarter of the queries are unfinished, and a tenth have a slip."""
    words, habit = words_from(title, int(random.integers(1, 4)), random), random.random()
    words = cut(words) if habit < 0.25 else words
    typed = " ".join(swapped(words, random) if habit > 0.9 else words)
    user = f"{USER_PREFIX}{random.integers(USERS)}"
    return Search(words, typed, habit < 0.25, user, int(random.choice(PRICE_LIMITS)))


def _import(workload: Workload, items: pa.Table, text_model: str, home: Path) -> None:
    (home / CONFIG_FILE).write_text(_CONFIG)
    say("Building the release")
    shortlist.import_vectors(
        items,
        workload.vectors,
        home=home,
        tower=workload.tower,
        events=workload.events,
        text_model=text_model,
        release=shortlist.ReleaseOptions(index="ivf-sq"),
    )


def _by_shortlist(engine: Engine, scenario: str, search: Search) -> object:
    wanted = {"in_stock": True, "price": {"$lte": search.price}}
    return engine.retrieve(query=search.typed, user=search.user, filter=wanted, scenario=scenario)


def _by_fts5(peer: Fts5, search: Search) -> object:
    return peer.search(search.words, search.is_cut, f"in_stock AND price <= {search.price}")


def _times(answer: Callable[[Search], object], searches: Sequence[Search]) -> list[float]:
    """A first pass over a tenth of them warms the filters and the mapped files."""
    times = []
    for search in [*searches[: len(searches) // 10], *searches]:
        started = perf_counter()
        answer(search)
        times.append(perf_counter() - started)
    return times[-len(searches) :]

"""Repeats, carts, buy-again lists and product pages: a default `train`, asked through `Engine`."""

import gzip
import json
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

import duckdb
import numpy as np
from scipy.sparse import csr_matrix

from shortlist import Engine, TrainOptions, train
from shortlist.arguments import Request
from shortlist_index.arrays import Counts, Mask
from shortlist_models.metrics import Estimate, PerCase, ndcg, recall

COLUMNS = ("log", "placement", "measure", "Shortlist", "beside", "its figure", "ratio")
_EASE_LAMBDA = 1000
_TIMED_REQUESTS = 2000

Answers = Sequence[Sequence[str]]
Measure = Callable[[Mask, Counts], PerCase]


class Published(NamedTuple):
    """The best figure that a paper reports for a log's own test cases."""

    label: str
    measure: Measure
    k: int
    model: str
    figure: float


def reciprocal_rank(hits: Mask, _: Counts) -> PerCase:
    return np.asarray(hits.any(axis=1) / (1 + hits.argmax(axis=1)))


def measured(measure: Measure, answers: Answers, targets: Sequence[set[str]], k: int) -> Estimate:
    hits = np.zeros((len(answers), k), np.bool_)
    for own, answer, wanted in zip(hits, answers, targets, strict=True):
        own[: len(answer)] = [item in wanted for item in answer[:k]]
    return Estimate.of(measure(hits, np.array([*map(len, targets)], np.int32)))


def with_repeats(published: Sequence[Published], folder: Path, seed: int) -> Iterator[list[str]]:
    """`test.jsonl.gz` has a line for each case: its `targets`, and its `user` or `history`."""
    with gzip.open(folder / "test.jsonl.gz") as lines:
        cases = [*map(json.loads, lines)]
    targets = [{*case.pop("targets")} for case in cases]
    with _trained(folder / "events.csv.gz", seed) as engine:
        answers = _answers(engine, [case | {"exclude_seen": False} for case in cases], 20)
    for label, measure, k, model, figure in published:
        ours = measured(measure, answers, targets, k)
        yield _row("`next`, with repeats", label, ours, f"{model}, published", figure)


def shop_pages(folder: Path, seed: int) -> Iterator[list[str]]:
    """Online Retail's rows with a customer and a positive quantity, split at 90% by time."""
    database, rng = duckdb.connect(), random.Random(seed)
    raw = database.read_csv(str(folder / "online_retail.csv.gz"), all_varchar=True)
    lines = raw.filter("CustomerID IS NOT NULL AND Quantity::INTEGER > 0")
    ((cut_off,),) = lines.aggregate("quantile_disc(InvoiceDate, 0.9)").fetchall()
    past, later = (lines.filter(f"InvoiceDate {side} '{cut_off}'") for side in ("<=", ">"))
    old_orders, new_orders = _orders(past), _orders(later)
    bought, bought_later = _by_customer(old_orders), _by_customer(new_orders)

    carts = [(user, rng.sample(items, 2), items) for user, items in new_orders if len(items) >= 4]
    rest = [{*items} - {*seeds} for _, seeds, items in carts]
    customers = [user for user in bought_later if user in bought]
    purchases = [{*bought_later[user]} for user in customers]
    visits = [(rng.choice([*bought]), seeds[0]) for _, seeds, _ in carts]
    requests: dict[str, list[Request]] = {
        "next": [{"user": user} for user in customers],
        "repeats": [{"user": user, "exclude_seen": False} for user in customers],
        "cart": [{"intent": "together", "seed": seeds} for _, seeds, _ in carts],
        "together": [{"intent": "together", "seed": own, "user": user} for user, own, _ in carts],
        "again": [{"intent": "again", "user": user} for user in customers],
        "product": [{"seed": item} for _, item in visits],
        "similar": [{"seed": item, "user": user} for user, item in visits],
    }
    with _trained(past.to_arrow_table(), seed) as engine:
        answers = {name: _answers(engine, own, 30) for name, own in requests.items()}
        timed = ("next", "repeats", "similar", "together", "again")
        seconds = _median_seconds(engine, {name: requests[name] for name in timed})

    by_ease = ease([items for _, items in old_orders], [seeds for _, seeds, _ in carts])
    for name, label in (("cart", "`together`"), ("together", "`together`, with the user")):
        ours, theirs = (measured(ndcg, own, rest, 10) for own in (answers[name], by_ease))
        yield _row(label, "NDCG@10", ours, "EASE", theirs.mean)
    by_count = [[item for item, _ in bought[user].most_common(10)] for user in customers]
    ours, theirs = (measured(ndcg, own, purchases, 10) for own in (answers["again"], by_count))
    yield _row("`again`", "NDCG@10", ours, "most bought", theirs.mean)
    pages = [*zip(answers["similar"], answers["product"], strict=True)]
    on_product = [len({*own[:8]} & {*plain}) / 8 for own, plain in pages]
    reordered = [own[:8] != plain[:8] for own, plain in pages]
    for label, shares in (("of 8 in the seed's own 30", on_product), ("own order", reordered)):
        yield ["`similar`, with a user", label, f"{np.mean(shares):.0%}", "", "", ""]
    for name in timed[1:]:
        times = [f"{1e6 * seconds[own]:.0f}" for own in (name, "next")]
        ratio = f"{seconds[name] / seconds['next']:.2f}"
        yield [f"`{name}`", "µs a request", times[0], "`next`", times[1], ratio]


def ease(baskets: Sequence[Sequence[str]], carts: Sequence[Sequence[str]]) -> Answers:
    """Ten items for each cart, by EASE (Steck 2019) on the baskets."""
    items = sorted({item for basket in baskets for item in basket})
    column = {item: number for number, item in enumerate(items)}
    pairs = [(number, column[item]) for number, basket in enumerate(baskets) for item in basket]
    matrix = csr_matrix((np.ones(len(pairs)), tuple(np.transpose(pairs))))
    inverse = np.linalg.inv((matrix.T @ matrix).toarray() + _EASE_LAMBDA * np.eye(len(items)))
    weights = -inverse / np.diag(inverse)
    np.fill_diagonal(weights, -np.inf)
    scores = (weights[[column[item] for item in own if item in column]].sum(0) for own in carts)
    return [[items[number] for number in np.argsort(-own)[:10]] for own in scores]


def _orders(lines: Any) -> list[tuple[str, list[str]]]:
    orders = lines.aggregate("CustomerID, list(DISTINCT StockCode), InvoiceNo").order("InvoiceNo")
    return [(user, sorted(items)) for user, items, _ in orders.fetchall()]


def _by_customer(orders: Iterable[tuple[str, list[str]]]) -> dict[str, Counter[str]]:
    counts = defaultdict[str, Counter[str]](Counter)
    for user, items in orders:
        counts[user].update(items)
    return counts


@contextmanager
def _trained(events: Any, seed: int) -> Iterator[Engine]:
    with TemporaryDirectory() as home:
        train(events, home=home, training=TrainOptions(seed=seed))
        with Engine.open(home, budget_ms=60_000) as engine:
            yield engine


def _answers(engine: Engine, requests: Sequence[Request], k: int) -> Answers:
    answers = engine.retrieve_batch({**request, "k": k} for request in requests)
    return [[item.id for item in answer.items] for answer in answers]


def _median_seconds(engine: Engine, requests: Mapping[str, list[Request]]) -> dict[str, float]:
    """Of lone requests. The kinds take turns, so that a drift in speed affects them all alike."""
    seconds = defaultdict[str, list[float]](list)
    for number in range(_TIMED_REQUESTS):
        for name, own in requests.items():
            started = perf_counter()
            engine.retrieve(**own[number % len(own)])
            seconds[name].append(perf_counter() - started)
    return {name: float(np.median(own)) for name, own in seconds.items()}


def _row(placement: str, label: str, ours: Estimate, peer: str, theirs: float) -> list[str]:
    figure = f"{ours.mean:.4f} ±{ours.margin:.4f}"
    return [placement, label, figure, peer, f"{theirs:.4f}", f"{ours.mean / theirs:.2f}"]


LOGS: dict[str, Callable[[Path, int], Iterator[list[str]]]] = {
    "diginetica": partial(
        with_repeats,
        [
            Published("Recall@20", recall, 20, "CM-GNN", 0.547),
            Published("MRR@20", reciprocal_rank, 20, "CM-GNN", 0.192),
        ],
    ),
    "tafeng": partial(with_repeats, [Published("Recall@10", recall, 10, "DNNTSP", 0.153)]),
    "online-retail": shop_pages,
}
"""By the name of the folder that holds the files."""

"""The next new item: `shortlist evaluate` with its defaults, against ALS on the same split."""

import json
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from benchmarks.harness.output import say
from benchmarks.quality import sasrec
from shortlist_index.arrays import Mask
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.read import read_dataset
from shortlist_models.data.timeline import Split, hold_out
from shortlist_models.metrics import Estimate, hit_rate, ndcg, recall

COLUMNS = ("log", "model", "HR@10", "NDCG@10", "Recall@100", "seconds")


@dataclass(frozen=True)
class Published:
    """The figures that a paper reports for a log."""

    model: str
    hit_rate_at_10: float
    ndcg_at_10: float


@dataclass(frozen=True)
class Log:
    """A public event log: its files, and how it is read and split."""

    events: str
    split: Split | None
    """None leaves the choice to `evaluate`."""
    items: str | None = None
    where: str | None = None
    item_fields: tuple[str, ...] = ()
    published: Published | None = None
    sasrec: Mapping[str, float] = field(default_factory=dict)
    """RecTools' settings, if it is raced on this log."""

    def arguments(self, folder: Path) -> list[str]:
        """The arguments of `shortlist evaluate` for this log."""
        arguments = [str(folder / self.events)]
        if self.split:
            arguments += ["--split", self.split]
        if self.where:
            arguments += ["--where", self.where]
        if self.items:
            arguments += ["--items", str(folder / self.items)]
        if self.item_fields:
            arguments += ["--item-fields", ",".join(self.item_fields)]
        return arguments

    def split_of(self, dataset: Dataset) -> Split:
        return self.split or ("last" if dataset.events.time is None else "time")

    def read(self, folder: Path) -> Dataset:
        items = folder / self.items if self.items else None
        options = ReadOptions(where=self.where, item_fields=self.item_fields)
        return read_dataset([str(folder / self.events)], items, None, options)[0]


_SASREC = {"n_factors": 64, "n_heads": 2, "lr": 0.002}
"""A small model, which takes many steps in its time. RecTools' defaults are meant for a GPU."""
LOGS = {
    "beauty": Log(
        "events.csv.gz",
        "last",
        "items.csv",
        published=Published("WEARec", 0.1041, 0.0614),
        sasrec=_SASREC | {"session_max_len": 12, "batch_size": 128, "dropout_rate": 0.3},
    ),
    "beauty-with-titles": Log(
        "events.csv.gz", "last", "items.csv", published=Published("ConsRec", 0.1249, 0.0641)
    ),
    "ml-1m": Log(
        "events.csv.gz",
        "last",
        published=Published("HSTU-large", 0.3642, 0.2164),
        sasrec=_SASREC | {"session_max_len": 100, "batch_size": 16, "dropout_rate": 0.1},
    ),
    "toys": Log(
        "events.csv.gz", "last", "items.csv", published=Published("BSARec", 0.1078, 0.0663)
    ),
    "online-retail": Log(
        "online_retail.csv.gz",
        "time",
        where="Quantity > 0 AND CustomerID IS NOT NULL",
        item_fields=("Description", "UnitPrice"),
    ),
    "ml-latest-small": Log("ratings.csv.gz", "last", "movies.csv", where="rating >= 4"),
}
"""By the name of the folder that holds the files."""


def log_in(folder: Path) -> Log:
    """A folder of any other name holds `events.*`, and perhaps `items.*`."""
    items = min((path.name for path in folder.glob("items.*")), default=None)
    return LOGS.get(folder.name) or Log("events.*", None, items)


class Result(NamedTuple):
    """One model's HR@10, NDCG@10 and Recall@100 on the held-out events."""

    cases: int
    figures: list[Estimate]
    seconds: float | None = None

    def cells(self) -> list[str]:
        figures = [f"{figure.mean:.4f} ±{figure.margin:.4f}" for figure in self.figures]
        return [*figures, "" if self.seconds is None else f"{self.seconds:.0f}"]


def ours(arguments: list[str]) -> dict[str, Result]:
    """Shortlist's result for each source. The time is that of the whole command."""
    started = perf_counter()
    with TemporaryDirectory() as home:
        command = [sys.executable, "-m", "shortlist", "evaluate", "--json", "--home", home]
        done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds, (evaluation,) = perf_counter() - started, json.loads(done.stdout)
    return {
        name: Result(
            evaluation["cases"],
            [
                Estimate(**scores[metric])
                for metric in ("hit_rate_at_10", "ndcg_at_10", "recall_at_100")
            ],
            seconds if name == "blend" else None,
        )
        for name, scores in evaluation["scores"].items()
    }


def als(dataset: Dataset, split: Split, seed: int) -> Result:
    """Fit ALS on every event that is not held out, and test it. The time covers only the fit."""
    held = hold_out(dataset.events, len(dataset.items), split)
    past = _matrix(dataset, ~held)
    targets = _matrix(dataset, held) > past
    users = np.flatnonzero(past.getnnz(axis=1) * targets.getnnz(axis=1))
    with threadpool_limits(1):
        model = AlternatingLeastSquares(
            factors=64, regularization=30, alpha=5, num_threads=1, random_state=seed
        )
        started = perf_counter()
        model.fit(past, show_progress=False)
        seconds = perf_counter() - started
        rows, _ = model.recommend(users, past[users], N=min(100, len(dataset.items)))
    hits, relevant = targets[users[:, None], rows].toarray(), targets.getnnz(axis=1)[users]
    figures = hit_rate(hits[:, :10]), ndcg(hits[:, :10], relevant), recall(hits, relevant)
    return Result(len(users), [Estimate.of(values) for values in figures], seconds)


def _matrix(dataset: Dataset, chosen: Mask) -> Any:
    """The user-item matrix, with 1 where there is a positive event."""
    events = dataset.events.where(chosen & dataset.events.is_positive())
    shape = max(len(dataset.users), int(dataset.events.user.max()) + 1), len(dataset.items)
    counts = csr_matrix((np.ones(len(events), np.float32), (events.user, events.item)), shape)
    return counts.sign()


def compare(log: Log, folder: Path, seed: int) -> Iterator[list[str]]:
    results = ours([*log.arguments(folder), "--seed", str(seed)])
    dataset = log.read(folder)
    blend, peer = results["blend"], als(dataset, log.split_of(dataset), seed)
    if blend.cases != peer.cases:
        say(f"Shortlist was tested on {blend.cases:,} users, and ALS on {peer.cases:,}.")
    for name, result in results.items():
        yield ["Shortlist" if name == "blend" else f"its `{name}` alone", *result.cells()]
    yield ["ALS", *peer.cells()]
    yield ["Shortlist / ALS", *_ratios(blend, [figure.mean for figure in peer.figures]), ""]
    if paper := log.published:
        figures = [paper.hit_rate_at_10, paper.ndcg_at_10]
        yield [f"{paper.model}, published", *(f"{figure:.4f}" for figure in figures), "", ""]
        yield [f"Shortlist / {paper.model}", *_ratios(blend, figures), "", ""]


def race(log: Log, folder: Path, python: Path) -> Iterator[list[str]]:
    """RecTools' results as its training goes on, to set beside ours and the time that it took."""
    for seconds, figures in sasrec.progress(log.read(folder), python, log.sasrec):
        yield ["SASRec in RecTools", *Result(0, figures).cells()[:-1], "", f"{seconds:.0f}"]


def _ratios(result: Result, theirs: list[float]) -> list[str]:
    return [f"{a.mean / b:.2f}" if b else "-" for a, b in zip(result.figures, theirs, strict=False)]

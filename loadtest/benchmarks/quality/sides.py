"""The two sides of the race, each measured on the same held-out events."""

import json
import subprocess
import sys
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

from shortlist_index.arrays import Mask
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.timeline import Split, hold_out
from shortlist_models.metrics import Estimate, hit_rate, ndcg, recall


class Result(NamedTuple):
    cases: int
    figures: list[Estimate]
    seconds: float | None = None

    def cells(self) -> list[str]:
        figures = [f"{it.mean:.4f} ±{it.margin:.4f}" for it in self.figures]
        return [*figures, "" if self.seconds is None else f"{self.seconds:.0f}"]


def ours(arguments: list[str]) -> dict[str, Result]:
    """By source. The time is the whole command's: reading, training, fitting and testing."""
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
            [Estimate(**scores[it]) for it in ("hit_rate_at_10", "ndcg_at_10", "recall_at_100")],
            seconds if name == "blend" else None,
        )
        for name, scores in evaluation["scores"].items()
    }


def als(dataset: Dataset, split: Split | None, seed: int) -> Result:
    """It learns from all that is not tested on. The time is that of fitting alone."""
    split = split or ("last" if dataset.events.time is None else "time")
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
    return Result(len(users), [Estimate.of(it) for it in figures], seconds)


def _matrix(dataset: Dataset, chosen: Mask) -> Any:
    """1 where a user took up an item."""
    events = dataset.events.where(chosen & dataset.events.is_positive())
    shape = max(len(dataset.users), int(dataset.events.user.max()) + 1), len(dataset.items)
    counts = csr_matrix((np.ones(len(events), np.float32), (events.user, events.item)), shape)
    return counts.sign()

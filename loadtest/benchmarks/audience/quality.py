"""Audiences against the most active customers, by who goes on to buy an item on Online Retail."""

from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness.output import print_table, say
from benchmarks.harness.processes import python, run
from benchmarks.harness.workload import cached_folder
from shortlist import Engine

K = 100
MIN_LATER_BUYERS = 10

_SALES = """SELECT CustomerID AS user_id, StockCode AS item_id, InvoiceDate::TIMESTAMP AS timestamp
    FROM read_csv(?, all_varchar = true) WHERE CustomerID IS NOT NULL AND Quantity::INT > 0
    ORDER BY timestamp"""


def quality(log: Path, data: Path, percent: int) -> None:
    """Learn from that percentage of the sales by time, and test on the next tenth."""
    sales = pa.table(duckdb.sql(_SALES, params=[str(log)]))
    time = sales["timestamp"].to_numpy()
    start, end = (
        int(time.searchsorted(time[place])) if place < len(time) else len(time)
        for place in (len(time) * percent // 100, len(time) * (percent + 10) // 100)
    )
    say("Training")
    home = cached_folder(data / f"audience-retail-{percent}", partial(_train, sales=sales[:start]))

    users, user = np.unique(sales["user_id"].to_numpy(), return_inverse=True)
    items, item = np.unique(sales["item_id"].to_numpy(), return_inverse=True)
    before, later = np.zeros((2, len(users), len(items)), np.bool_)
    before[user[:start], item[:start]] = later[user[start:end], item[start:end]] = True
    later &= ~before & before.any(axis=1, keepdims=True)
    cases = np.flatnonzero((later.sum(axis=0) >= MIN_LATER_BUYERS) & before.any(axis=0))

    shares: dict[str, list[float]] = {}
    by_activity = {"lines": np.bincount(user[:start], minlength=len(users)), "items": before.sum(1)}
    for unit, activity in by_activity.items():
        order = np.argsort(-activity, kind="stable")
        tops = ((order[~before[order, case]][:K], case) for case in cases)
        shares[f"the most active, by {unit}"] = [later[top, case].mean() for top, case in tops]
    baseline = np.array(max(shares.values(), key=sum))
    with Engine.open(home) as engine:
        shares["Shortlist"] = []
        for case in cases:
            found = [scored.id for scored in engine.audience(seed=items[case], k=K).users]
            shares["Shortlist"].append(later[users.searchsorted(found), case].mean())

    print(f"{len(cases):,} items with {MIN_LATER_BUYERS} or more later first-time buyers.\n")
    rows = [
        [name, f"{np.mean(own):.2%}", _ratio(np.array(own), baseline)]
        for name, own in shares.items()
    ]
    print_table([f"the top {K}", "later buyers", "ratio (95% interval)"], rows)


def _train(home: Path, sales: pa.Table) -> None:
    pq.write_table(sales, home / "sales.parquet")
    run(python("shortlist", "train", home / "sales.parquet", "--home", home))


def _ratio(own: np.ndarray, baseline: np.ndarray) -> str:
    """With a bootstrap over the items."""
    draws = np.random.default_rng(0).integers(len(own), size=(1000, len(own)))
    low, high = np.percentile(own[draws].sum(1) / baseline[draws].sum(1), [2.5, 97.5])
    return f"{own.sum() / baseline.sum():.2f} ({low:.2f} to {high:.2f})"

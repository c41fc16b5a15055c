"""The click model alone on the Open Bandit Dataset, with its metrics checked by scikit-learn.

It reads the sample of the men's campaign: its item file as items-men.csv, and its logs, gzipped,
as bts-men.csv.gz and random-men.csv.gz.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
from msgspec.structs import astuple
from pyarrow import csv
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

from benchmarks.harness.output import print_table
from shortlist_index.arrays import Mask, Matrix, Rows
from shortlist_index.errors import InputError
from shortlist_models.ranker.clicks import fit_clicks
from shortlist_models.ranker.impressions import slots_of, weights_of
from shortlist_models.ranker.metrics import Numbers, click_scores

_USER_FEATURES = [f"user_feature_{number}" for number in range(4)]
_ITEM_CATEGORIES = [f"item_feature_{number}" for number in (1, 2, 3)]


def measure_open_bandit(folder: Path) -> None:
    """Learn from the earlier half of each log, and test on the later."""
    logs, rows = sorted(folder.glob("*-men.csv.gz")), []
    if not logs or not (folder / "items-men.csv").exists():
        raise InputError(f"{folder} needs items-men.csv, and bts-men.csv.gz or random-men.csv.gz.")
    items = csv.read_csv(folder / "items-men.csv").sort_by("item_id")
    for path in logs:
        log = csv.read_csv(path).sort_by("timestamp")
        features, user = _features(log, items), _codes(log, _USER_FEATURES)
        clicked, slot = log["click"].to_numpy() > 0, slots_of(log["position"].to_numpy())
        weight = weights_of(log["propensity_score"].to_numpy())
        past, later = slice(len(log) // 2), slice(len(log) // 2, None)
        ours = fit_clicks(features[:, past], slot[past], clicked[past], weight[past])
        flat = np.vstack([features, _one_hot(slot)]).T
        peer = LogisticRegression(C=0.1).fit(
            flat[past], clicked[past], weight[past] / weight.mean()
        )
        for name, probabilities in (
            ("ranker", ours.probabilities(features[:, later], slot[later])),
            ("logistic regression", peer.predict_proba(flat[later])[:, 1]),
        ):
            scores = astuple(click_scores(probabilities, clicked[later], user[later]))
            theirs = by_scikit_learn(probabilities, clicked[later], user[later])
            gap = max(abs(score.mean - other) for score, other in zip(scores, theirs, strict=True))
            figures = (f"{score.mean:.4f} ±{score.margin:.4f}" for score in scores)
            title = f"{path.name.partition('-')[0]}, {clicked[later].sum()} clicks"
            rows.append([title, name, *figures, f"{gap:.0e}"])
    print_table(["log", "model", "AUC", "GAUC", "LogLoss", "NE", "gap to scikit-learn"], rows)


def by_scikit_learn(probabilities: Numbers, clicked: Mask, user: Rows) -> list[float]:
    probabilities = probabilities.astype(np.float64)
    groups = [user == code for code in np.intersect1d(user[clicked], user[~clicked])]
    areas = [roc_auc_score(clicked[group], probabilities[group]) for group in groups]
    loss, flat = (
        log_loss(clicked, guess) for guess in (probabilities, np.full(len(user), clicked.mean()))
    )
    grouped = np.average(areas, weights=[group.sum() for group in groups])
    return [roc_auc_score(clicked, probabilities), grouped, loss, loss / flat]


def _features(log: pa.Table, items: pa.Table) -> Matrix:
    item = log["item_id"].to_numpy()
    shown = items.take(item)
    affinities = np.array([log[f"user-item_affinity_{row}"] for row in range(len(items))])
    columns = [
        shown["item_feature_0"].to_numpy(),
        np.log1p(affinities[item, np.arange(len(log))]),
        *(_one_hot(_codes(shown, [name])) for name in _ITEM_CATEGORIES),
        *(_one_hot(_codes(log, [name])) for name in _USER_FEATURES),
    ]
    return np.vstack(columns).astype(np.float32)


def _codes(table: pa.Table, names: list[str]) -> Rows:
    """A number for each set of values. The logs have no user ids, so this stands in for them."""
    values = np.array([table[name].to_pylist() for name in names])
    return np.unique(values, axis=1, return_inverse=True)[1].ravel().astype(np.int32)


def _one_hot(codes: Rows) -> Mask:
    return np.unique(codes)[:, None] == codes

"""Whether a build goes live: it can be served, its data is plausible, and it is no worse.

Either model may have learned from any event, so a plain race would favour the one that remembers
more. Each check of quality therefore compares like with like.
"""

from dataclasses import replace

import msgspec
import numpy as np

from shortlist.api.reports import Quality
from shortlist.build.fitting import LEAST_CASES
from shortlist.build.plausibility import lost_column, lost_data
from shortlist.build.replay import Case, cases_of, replay
from shortlist.build.training import new_to
from shortlist.config import Config, read_config
from shortlist.engine.promotion import why_unservable
from shortlist.journal.snapshot import Snapshot
from shortlist.release import Release
from shortlist.retrieval.pipeline import Pipeline
from shortlist.state.view import View
from shortlist_index.arrays import Mask
from shortlist_index.store.releases import ReleaseStore, is_rebuild
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.timeline import each_users_last
from shortlist_models.metrics import Z_95, Estimate, recall

_CASES = 2000
_TOLERATED_SHARE = 0.9
_TOLERATED_SHARE_IF_LEARNED = 0.5
"""A model that was trained on the very events that test it scores up to twice as much."""


def promote_if_fit(
    store: ReleaseStore,
    new: Release,
    live: Release | None,
    dataset: Dataset,
    snapshot: Snapshot,
    promoted: list[str],
) -> str | None:
    """Returns why it was held back, if it was. `promoted` is what was live as the build began."""
    if why := why_unservable(store, new):
        return f"{why} Once that is put right: shortlist releases promote {new.id}"
    why = _objection(store, new, live, dataset, snapshot) if live else None
    if not why and not store.promote(new.id, only_from=promoted):
        why = "The live release was changed while it was being built."
    return why and f"{why} To use it anyway: shortlist releases promote {new.id}"


def _objection(
    store: ReleaseStore, new: Release, live: Release, dataset: Dataset, snapshot: Snapshot
) -> str | None:
    """The figures that speak against `new`, if any do. `dataset` gives the users to ask about."""
    if live.metadata.origin == "empty":
        return None
    why = lost_column(new, live, read_config(store.home))
    if why or (not is_rebuild(new.id) and (why := lost_data(new, live, snapshot))):
        return f"It has lost data, so check that the files are whole and recent. {why}"
    if _model_of(new) == _model_of(live):
        return None
    why = _by_own_holdouts(new.metadata.quality, live.metadata.quality) or _by_search(
        new, live, dataset
    )
    return why and f"It is measurably worse than {live.id}. {why}"


def _model_of(release: Release) -> object:
    metadata, checksums = release.metadata, release.manifest.checksums
    return (
        metadata.space,
        metadata.metric,
        metadata.tower,
        [checksums[it] for it in metadata.model_files],
    )


def _by_own_holdouts(new: Quality | None, live: Quality | None) -> str | None:
    """Each was measured on its own future. A harder period shows in popularity's score too."""
    if not new or not live or new.split != live.split:
        return None
    difficulty = min(new.popular_ndcg_at_10 / (live.popular_ndcg_at_10 or 1), 1)
    highest = new.ndcg_at_10 + _margin(new)
    if highest >= _TOLERATED_SHARE * difficulty * (live.ndcg_at_10 - _margin(live)):
        return None
    return (
        f"On its held-out events, its NDCG@10 was {new.ndcg_at_10:.4f} (popularity: "
        f"{new.popular_ndcg_at_10:.4f}). The live release's was {live.ndcg_at_10:.4f} "
        f"(popularity: {live.popular_ndcg_at_10:.4f})."
    )


def _margin(quality: Quality) -> float:
    """The widest that it can be, for a mean of values from 0 to 1."""
    return float(Z_95 * (quality.ndcg_at_10 * (1 - quality.ndcg_at_10) / quality.cases) ** 0.5)


def _by_search(new: Release, live: Release, dataset: Dataset) -> str | None:
    """Race `ann` alone, on the same users' last items."""
    last = each_users_last(dataset.events, len(dataset.items))
    ours, theirs = View(new, Config()), View(live, Config())
    unlearned = cases_of(dataset, last & _later_than(live, dataset), _CASES)
    if why := _race(ours, [theirs], unlearned, _TOLERATED_SHARE):
        return why
    # A tower can store each user's items, which the mean of their history cannot.
    without_tower = replace(live, metadata=msgspec.structs.replace(live.metadata, tower=None))
    rivals = [theirs, View(without_tower, Config())] if live.metadata.tower else [theirs]
    return _race(ours, rivals, cases_of(dataset, last, _CASES), _TOLERATED_SHARE_IF_LEARNED)


def _later_than(live: Release, dataset: Dataset) -> Mask:
    """Mark the events that its model cannot have learned from. With no log, that is not known."""
    events, clock = dataset.events, live.metadata.clock
    if not len(live.histories.item):
        return np.zeros(len(events), np.bool_)
    if clock and events.time is not None:
        return new_to(live, dataset) & (events.time > clock.newest)
    return new_to(live, dataset) & (events.user < len(dataset.users))


def _race(view: View, rivals: list[View], cases: list[Case], bar: float) -> str | None:
    """The figures, if it falls short of that share of the weakest rival's recall."""
    cases = _on_items_of(view, _on_items_of(rivals[0], cases))
    if len(cases) < LEAST_CASES // 2:
        return None
    outcomes = [replay(Pipeline(racer), cases, ["ann"]) for racer in (view, *rivals)]
    for depth in (10, 100):
        found, *others = (recall(hits[:, :depth], relevant) for _, hits, relevant in outcomes)
        expected = min(others, key=lambda recalls: recalls.mean())
        shortfall = Estimate.of(bar * expected - found)
        if shortfall.mean > 1.5 * shortfall.margin:
            return (
                f"For {len(cases):,} users' last items, its search has Recall@{depth} "
                f"{found.mean():.3f}, and the live release's has {expected.mean():.3f}."
            )
    return None


def _on_items_of(view: View, cases: list[Case]) -> list[Case]:
    """Only the targets that it serves: to have dropped an item is no fault of a model."""
    kept = []
    for request, targets in cases:
        rows = zip(targets, view.items.ids.rows(targets).tolist(), strict=True)
        if served := [target for target, row in rows if view.items.is_present(row)]:
            kept.append(Case(request, served))
    return kept

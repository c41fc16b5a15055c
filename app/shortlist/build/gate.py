"""The gate: a release goes live only if it can be served, has lost no data, and is no worse.

Either model may have been trained on any event, so a direct comparison would favour the one that
memorised more. Each check of quality therefore compares like with like.
"""

from dataclasses import replace
from itertools import islice

import msgspec
import numpy as np

from shortlist.api.reports import Quality
from shortlist.build.cases import Log, Sampling, new_items
from shortlist.build.holdout import LEAST_CASES, new_to
from shortlist.build.merge import Merged
from shortlist.build.plausibility import lost_column, lost_data
from shortlist.build.replay import Replay
from shortlist.config import Config, read_config
from shortlist.engine.promotion import why_unservable
from shortlist.release import Release
from shortlist.state.view import View
from shortlist_index.arrays import Mask
from shortlist_index.store.releases import ReleaseStore, is_rebuild
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.timeline import each_users_last
from shortlist_models.metrics import Estimate, recall, widest_margin

_CASES = 2000
_TOLERATED_SHARE = 0.9
_TOLERATED_SHARE_IF_LEARNED = 0.5
"""A model that was trained on the very events that test it scores up to twice as much."""


def why_held_back(
    store: ReleaseStore, new: Release, live: Release | None, merged: Merged
) -> str | None:
    """The reason not to promote `new`, or None if it passes."""
    if why := why_unservable(store, new):
        return f"{why} Once that is put right: shortlist releases promote {new.id}"
    if not live or live.metadata.origin == "empty":
        return None
    why = lost_column(new, live, read_config(store.home))
    if why or (not is_rebuild(new.id) and (why := lost_data(new, live, merged.snapshot))):
        advice = "It has lost data, so check that the files are whole and recent."
        return with_override_hint(f"{advice} {why}", new)
    if _model_of(new) == _model_of(live):
        return None
    why = _worse_holdout_score(new.metadata.quality, live.metadata.quality)
    why = why or _worse_search(
        new, live, merged.dataset if len(merged.dataset.events) else live.dataset()
    )
    return why and with_override_hint(f"It is measurably worse than {live.id}. {why}", new)


def with_override_hint(reason: str, release: Release) -> str:
    return f"{reason} To use it anyway: shortlist releases promote {release.id}"


def _model_of(release: Release) -> object:
    metadata, checksums = release.metadata, release.manifest.checksums
    return (
        metadata.space,
        metadata.metric,
        metadata.tower,
        [checksums[name] for name in metadata.model_files],
    )


def _worse_holdout_score(new: Quality | None, live: Quality | None) -> str | None:
    """Compare their held-out NDCG. If popularity scores lower too, the threshold drops with it."""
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
    return widest_margin(quality.ndcg_at_10, quality.cases)


def _worse_search(new: Release, live: Release, dataset: Dataset) -> str | None:
    """Compare the recall of `ann` alone, on the same users' last items."""
    last = each_users_last(dataset.events, len(dataset.items))
    log, ours, theirs = Log(dataset, {}), View(new, Config()), View(live, Config())
    unlearned = last & _later_than(live, dataset)
    if why := _recall_shortfall([ours, theirs], log, unlearned, _TOLERATED_SHARE):
        return why
    # A tower can store each user's items, which the mean of their history cannot.
    without_tower = replace(live, metadata=msgspec.structs.replace(live.metadata, tower=None))
    baselines = [theirs, View(without_tower, Config())] if live.metadata.tower else [theirs]
    return _recall_shortfall([ours, *baselines], log, last, _TOLERATED_SHARE_IF_LEARNED)


def _later_than(live: Release, dataset: Dataset) -> Mask:
    """Mark the events that its model cannot have learned from. With no log, that is not known."""
    events, clock = dataset.events, live.metadata.clock
    if not len(live.histories.item):
        return np.zeros(len(events), np.bool_)
    if clock and events.time is not None:
        return new_to(live, dataset) & (events.time > clock.newest)
    return new_to(live, dataset) & (events.user < len(dataset.users))


def _recall_shortfall(views: list[View], log: Log, held: Mask, share: float) -> str | None:
    """Describe the gap, if the first view's recall is below that share of the weakest other's."""
    replays, cases = [Replay(view, log) for view in views], []
    for case in islice(new_items(log, Sampling(held, "last")), _CASES):
        # A dropped item is not the model's fault.
        if served := [target for target in case.targets if _all_serve(replays, target)]:
            cases.append(case._replace(targets=np.array(served)))
    if len(cases) < LEAST_CASES // 2:
        return None
    outcomes = [replay.answers(cases, ["ann"]) for replay in replays]
    for depth in (10, 100):
        found, *others = (recall(hits[:, :depth], relevant) for _, hits, relevant in outcomes)
        expected = min(others, key=lambda recalls: recalls.mean())
        shortfall = Estimate.of(share * expected - found)
        if shortfall.mean > 1.5 * shortfall.margin:
            return (
                f"For {len(cases):,} users' last items, its search has Recall@{depth} "
                f"{found.mean():.3f}, and the live release's has {expected.mean():.3f}."
            )
    return None


def _all_serve(replays: list[Replay], item: int) -> bool:
    return all(replay.pipeline.view.items.is_present(int(replay.rows[item])) for replay in replays)

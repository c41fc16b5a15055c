"""Whether a new release is measurably worse than the live one.

Either may have learned from any event, so a plain race would favour the one that remembers more.
Each check therefore compares like with like.
"""

from shortlist.build.fitting import LEAST_CASES
from shortlist.build.replay import cases_of, replay
from shortlist.config import CONFIG_FILE, Config, read_config
from shortlist.engine.follower import misfit
from shortlist.release import Release
from shortlist.reports import Quality
from shortlist.state.view import View
from shortlist_index.store.releases import ReleaseStore
from shortlist_models.data.dataset import Dataset
from shortlist_models.metrics import Z_95, Estimate
from shortlist_models.splits import each_users_last

_CASES = 2000
_TOLERATED_SHARE = 0.9


def promote_if_fit(
    store: ReleaseStore,
    new: Release,
    live: Release | None,
    dataset: Dataset,
    promoted: list[str],
) -> str | None:
    """Returns why it was held back, if it was. `promoted` is what was live as the build began."""
    config = read_config(store.home)
    # Once live, it would stop every server from starting. A bad edit is not its fault, though.
    why = misfit(config, View(new, config))
    if why and live and not misfit(config, View(live, config)):
        return f"In {CONFIG_FILE}, {why}"
    if live and (why := objection(new, live, dataset)):
        return f"It is measurably worse than {live.id}. {why}"
    if not store.promote(new.id, only_from=promoted):
        return "The live release was changed while it was being built."
    return None


def objection(new: Release, live: Release, dataset: Dataset) -> str | None:
    """The figures that speak against `new`, if any do. `dataset` gives the users to ask about."""
    if live.about.origin == "empty" or _model_of(new) == _model_of(live):
        return None
    return _by_own_holdouts(new.about.quality, live.about.quality) or _by_search(new, live, dataset)


def _model_of(release: Release) -> object:
    about, checksums = release.about, release.manifest.checksums
    return about.space, about.metric, about.tower, [checksums[it] for it in about.model_files]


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
    """Race the vectors alone, on the same users' last items."""
    cases = cases_of(dataset, each_users_last(dataset.events, len(dataset.items)), _CASES)
    if len(cases) < LEAST_CASES // 2:
        return None
    new_view, live_view = View(new, Config()), View(live, Config())
    ours, theirs = (replay(it, cases, ["ann"]) for it in (new_view, live_view))
    bar = _TOLERATED_SHARE
    if "train" in (new.about.origin, live.about.origin):
        bar = 0.5  # A model that was trained on these very events scores up to twice as much.
    for depth in (10, 100):
        found, expected = (it.hits[:, :depth].sum(axis=1) / it.relevant for it in (ours, theirs))
        shortfall = Estimate.of(bar * expected - found)
        if shortfall.mean > 1.5 * shortfall.margin:
            return (
                f"For {len(cases):,} users' last items, its search has Recall@{depth} "
                f"{found.mean():.3f}, and the live release's has {expected.mean():.3f}."
            )
    return None

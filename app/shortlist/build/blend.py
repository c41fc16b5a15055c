"""Fitting each intent's blend, and measuring quality, on held-out events."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import msgspec
import numpy as np

from shortlist.api.reports import Quality
from shortlist.build.cases import CASES, DEPTH, Case, Sampling
from shortlist.build.context import BuildContext, Model
from shortlist.build.holdout import LEAST_CASES, MOST_CASES, Holdout, without
from shortlist.build.replay import Replay, Replayed
from shortlist.build.writer import trial_release
from shortlist.retrieval.features import learned_features
from shortlist.retrieval.intents import INTENTS, NEXT, Intent
from shortlist_index.arrays import Mask, Matrix, Rows
from shortlist_index.kernels.top_k import best_positions
from shortlist_models.blend.model import BlendModel
from shortlist_models.blend.optimiser import Example, fit_blend_model
from shortlist_models.data.dataset import Dataset
from shortlist_models.metrics import Z_95, Estimate

_LEAST_EXAMPLES = 80
_FOLDS = 5
_MEASURED_TO_CHOOSE, _MEASURED_TO_REPORT, _MOST_MEASURED = 150, 600, 5000
"""Held-out cases: to choose among blends, to report the quality of `next`, and at most."""
_CASES_PER_USER = 16
_EVENTS_PER_CASE = 80
_CASES_OF_A_SMALL_LOG = 3000
"""Beside `next`, an intent gets this many cases or one in 80 events, so it keeps to its time."""
_SURE_NEGATIVES = 30
"""The leading candidates of a case are all learned from, and the nth after them 30 times in n."""


class Fitted(NamedTuple):
    """One intent's blend, and how it and each source alone did on cases that it had not seen."""

    blend: BlendModel | None
    """None for fixed weights."""
    served: Replayed
    by_source: dict[str, Replayed]


class _Described(NamedTuple):
    """One case's candidates, as the serving path proposed and described them."""

    case: Case
    rows: Rows
    features: Matrix
    proposed: dict[str, Rows]


def fit_blends(
    dataset: Dataset,
    holdout: Holdout,
    model: Model,
    context: BuildContext,
    intents: Collection[Intent] = INTENTS.values(),
) -> Model:
    """Give the model its quality, and a blend for each intent that its log has cases for."""
    context.progress.announce("Fitting the blends")
    log, sampling = holdout.log, Sampling(holdout.held, holdout.split, _CASES_PER_USER)
    most = min(max(len(log.events) // _EVENTS_PER_CASE, _CASES_OF_A_SMALL_LOG), MOST_CASES)
    fitted: dict[str, Fitted] = {}
    with trial_release(without(dataset, holdout.held), model, context) as view:
        replay = Replay(view, log, is_fitting=True)
        for done, intent in enumerate(intents, 1):
            name, cases = intent.name, holdout.cases
            if name != NEXT.name:
                cases = [*islice(CASES[name](log, sampling), most)]
            if len(cases) >= LEAST_CASES:
                fitted[name] = _fit(replay, intent, cases)
            context.progress.advance(done, len(intents), None)
    blends = {name: own.blend for name, own in fitted.items() if own.blend}
    _, served, by_source = fitted[NEXT.name]
    figures = served.recall_at_100(), served.ndcg_at_10(), by_source["popular"].ndcg_at_10()
    quality = Quality(
        holdout.split, len(served.rows), *(round(float(figure.mean()), 4) for figure in figures)
    )
    is_timeless = dataset.events.time is None
    return replace(model, blends=blends, is_fitted_without_times=is_timeless, quality=quality)


def _fit(replay: Replay, intent: Intent, cases: Sequence[Case]) -> Fitted:
    """The learned blend, unless fixed weights or one source alone are clearly better."""
    sources = replay.pipeline.sources.defaults[intent.name]
    fixed = replay.pipeline.blender.fixed(intent, sources)
    learned = learned_features(intent, sources)
    prior, names = fixed.for_features(learned), [*dict.fromkeys([*learned, *fixed.features])]
    fixed, random = fixed.for_features(names), np.random.default_rng(0)

    examples = [list[Example]() for _ in range(_FOLDS)]
    tested = [list[_Described]() for _ in range(_tested_folds(intent, cases))]
    fold_of: dict[int, int] = {}
    for described in _describe(replay, intent, cases, names):
        fold = fold_of.setdefault(described.case.user, len(fold_of) % _FOLDS)
        if fold < len(tested) and len(tested[fold]) < _MOST_MEASURED:
            tested[fold].append(described._replace(features=described.features.copy()))
        if (is_target := replay.is_target(described.rows, described.case)).any():
            examples[fold].append(
                _thinned(described.features, is_target, fixed, len(learned), random)
            )
    measured = [*chain(*tested)]

    def outcome(answers: list[Rows]) -> Replayed:
        return replay.marked([own.case for own in measured], answers)

    by_source = {name: outcome([own.proposed[name] for own in measured]) for name in sources}
    chosen = Fitted(None, outcome([_ranked(own, fixed) for own in measured]), by_source)
    best = max(sources, key=lambda name: by_source[name].ndcg_at_10().sum())
    if _is_worse(chosen.served, by_source[best]):
        alone = BlendModel.linear_only(dict.fromkeys(learned, 0.0) | {f"{best}.rank": 5})
        chosen = Fitted(alone, by_source[best], by_source)
    if sum(map(len, examples)) - max(map(len, examples)) < _LEAST_EXAMPLES:
        return chosen

    answers = list[Rows]()
    for fold, own in enumerate(tested):
        blend = _fitted([*chain(*examples[:fold], *examples[fold + 1 :])], prior)
        answers += map(partial(_ranked, blend=blend.for_features(names)), own)
    served = outcome(answers)
    if _is_worse(served, chosen.served) or _is_worse(served, by_source[best]):
        return chosen
    return Fitted(_fitted([*chain(*examples)], prior), served, by_source)


def _tested_folds(intent: Intent, cases: Sequence[Case]) -> int:
    """Each is measured by a blend that was fitted on the others. A user is in only one fold."""
    enough = _MEASURED_TO_REPORT if intent.name == NEXT.name else _MEASURED_TO_CHOOSE
    return min(-(-enough * _FOLDS // len(cases)), _FOLDS)


def _describe(
    replay: Replay, intent: Intent, cases: Sequence[Case], names: list[str]
) -> Iterator[_Described]:
    pipeline = replay.pipeline
    for batch, decoded in replay.batches(cases):
        embedded = zip(batch, pipeline.tower.embed(decoded), strict=True)
        if suited := [pair for pair in embedded if pair[1].intent.name == intent.name]:
            kept, queries = zip(*suited, strict=True)
            proposals = pipeline.sources.propose(queries)
            tiers = [intent.tier] if intent.tier else []
            candidates, features = pipeline.blender.describe(queries, proposals, [*names, *tiers])
            for case, (_, proposed, start, end) in zip(kept, candidates.by_query, strict=True):
                lists = {name: proposal.rows for name, proposal in proposed.items()}
                rows, own = candidates.rows[start:end], features[:, start:end]
                if tiers:  # The blend never compares two tiers, so it learns from the best alone.
                    rows, own = rows[own[-1] == 0], own[:-1].compress(own[-1] == 0, axis=1)
                yield _Described(case, rows, own, lists)


def _thinned(
    features: Matrix, is_target: Mask, fixed: BlendModel, count: int, random: np.random.Generator
) -> Example:
    """The first `count` features of the targets, and of a sample of the other candidates."""
    order = np.argsort(-fixed.score(np.ascontiguousarray(features)))
    probability = np.minimum(_SURE_NEGATIVES / np.arange(1, len(order) + 1, dtype=np.float32), 1)
    probability[is_target[order]] = 1
    is_kept = random.random(len(order)) < probability
    kept = order[is_kept]
    return Example(features[:count, kept], is_target[kept], np.log(probability[is_kept]))


def _ranked(described: _Described, blend: BlendModel) -> Rows:
    return described.rows[best_positions(blend.score(described.features), DEPTH)]


def _fitted(examples: list[Example], prior: BlendModel) -> BlendModel:
    # These may hardly vary in a log, and then a new item or a live event is far beyond it.
    is_bounded = [name.startswith(("fresh.", "history.", "base.")) for name in prior.features]
    least_spread = np.float32(0.1) * np.array(is_bounded)
    fitted = fit_blend_model(examples, prior.linear, least_spread=least_spread)
    return msgspec.structs.replace(fitted, features=prior.features)


def _is_worse(ours: Replayed, rival: Replayed) -> bool:
    """Whether NDCG, or the relative changes in it and in recall together, show a clear loss."""
    if not len(ours.rows):
        return False
    changes = [
        (measure(ours) - measure(rival)) / max(measure(rival).mean(), 1e-9)
        for measure in (Replayed.ndcg_at_10, Replayed.recall_at_100)
    ]
    in_ndcg, in_both = Estimate.of(changes[0]), Estimate.of(np.sum(changes, axis=0))
    return in_ndcg.mean < -in_ndcg.margin or in_both.mean < -in_both.margin / Z_95

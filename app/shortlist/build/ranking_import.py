"""`import --ranker`: matching a user's own ranker to its feeds, and running it before it ships."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from shortlist.build.assemble import Model
from shortlist.build.importing import keep_lengths
from shortlist.build.tower_checks import trying_requests
from shortlist.build.towers import TowerOptions, copy_tower, describe_inputs
from shortlist.retrieval.pipeline import Pipeline
from shortlist.state.view import View
from shortlist_index.arrays import Hits
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import Dataset
from shortlist_models.onnx.session import ModelError, open_session
from shortlist_models.ranker.model import CANDIDATE_FEEDS, RANKER_FILE, Features, RankerSettings

_ADVICE = (
    "It is given one request at a time, with any number of candidates on its inputs' second axis, "
    "and its first output must be the probability of a click on each."
)


def options_for(path: Path | None, options: TowerOptions, other: Path | None) -> TowerOptions:
    """One model's share of the options, when a tower and a ranker are imported together."""
    if other is None:
        return options
    if path is None:
        return TowerOptions()
    own, others = (_names(it, options) for it in (path, other))

    def share(given: Mapping[str, str]) -> dict[str, str]:
        return {name: it for name, it in given.items() if name in own or name not in others}

    return replace(options, feeds=share(options.feeds), defaults=share(options.defaults))


def import_ranker(model: Model, path: Path, options: TowerOptions, dataset: Dataset) -> Model:
    inputs = open_session(path).get_inputs()
    feeds = {it.name: options.feeds.get(it.name, it.name) for it in inputs}
    computed = {name: it for name, it in feeds.items() if it in Features._fields}
    listed = {name: CANDIDATE_FEEDS[it] for name, it in feeds.items() if it in CANDIDATE_FEEDS}
    own = [it for it in inputs if it.name not in computed | listed]
    named = {name: it for name, it in options.feeds.items() if name not in computed | listed}
    # Candidates are never padded, so nothing can be taken for padding.
    unpadded = replace(options, feeds=listed, defaults={}, history_length=None)
    unpadded = replace(unpadded, padding_row=options.padding_row or 0)
    try:
        settings = RankerSettings(
            describe_inputs(own, replace(options, feeds=named), dataset),
            describe_inputs([it for it in inputs if it.name in listed], unpadded, dataset),
            computed,
        )
        copy_tower(path, model.files / RANKER_FILE)
    except InputError as error:
        more = ", ".join([*CANDIDATE_FEEDS, *Features._fields])
        raise InputError(f"--ranker is fed as a tower is, and also takes {more}. {error}") from None
    keep_lengths(model, [*settings.fed.feeds.values(), *listed.values()])
    return replace(model, ranker=settings)


def check_ranker(view: View) -> None:
    """Refuse a ranker that fails on real requests, or on the last line of the items file."""
    if not (ranker := view.ranker):
        return
    last = np.array([view.release.item_lines.argmax()], np.int32)
    requests = trying_requests(view, ranker.settings.fed)
    pipeline = Pipeline(view)
    retrievals = pipeline.retrieve([*map(pipeline.decoder.decode, requests)])
    for request, (query, proposals, ranked) in zip(requests, retrievals, strict=True):
        page = Hits(ranked.rows, ranked.scores)
        for hits in (page, Hits(last, np.zeros(1, np.float32))) if len(page.rows) else ():
            try:
                features = pipeline.ranker.features(query, proposals, hits, hits.scores[0])
                ranker.probabilities(query.user, hits.rows, features, view)
            except ModelError as error:
                shown = msgspec.json.encode(request).decode()
                raise InputError(f"--ranker, for {shown}: {error}\n{_ADVICE}") from None


def _names(path: Path, options: TowerOptions) -> set[str]:
    names = {it.name for it in open_session(path).get_inputs()}
    return names | {options.feeds.get(it, it) for it in names}

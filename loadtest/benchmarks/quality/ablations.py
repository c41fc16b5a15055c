"""Ablations: the blend's quality, and a request's time, with one part changed at a time."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import msgspec
import numpy as np

from benchmarks.harness.output import say
from shortlist.build.cases import Case, Sampling, new_items
from shortlist.build.context import BuildContext
from shortlist.build.evaluate import trained_on
from shortlist.build.holdout import without
from shortlist.build.replay import Replay
from shortlist.config import Config, SourceConfig
from shortlist.retrieval.intents import NEXT, TARGET_ATTENTION, Intent
from shortlist_models.data.dataset import Dataset
from shortlist_models.data.timeline import Split, hold_out
from shortlist_models.metrics import Estimate
from shortlist_models.two_tower.choice import choose_tower
from shortlist_models.two_tower.options import TrainOptions

COLUMNS = ("log", "change", "NDCG@10", "against the default", "Recall@100", "µs a request")
_TIMED_CASES = 600


class Variant(NamedTuple):
    """One way to train on a log."""

    options: TrainOptions = TrainOptions()
    intent: Intent = NEXT
    config: Config = Config()
    has_attributes: bool = True


def variants(dataset: Dataset) -> dict[str, Variant]:
    other = "pooled" if choose_tower(dataset.events).tower == "attention" else "attention"
    features = tuple(name for name in NEXT.features if name not in TARGET_ATTENTION)
    return {
        "the default": Variant(),
        "no target attention": Variant(intent=msgspec.structs.replace(NEXT, features=features)),
        f"the {other} tower": Variant(TrainOptions(tower=other)),
        "with `generative`": Variant(config=Config(sources={"generative": SourceConfig()})),
        "no attributes": Variant(has_attributes=False),
        "no logQ": Variant(TrainOptions(logq=False)),
        "no uniform negatives": Variant(TrainOptions(uniform_negatives=0)),
    }


def ablate(dataset: Dataset, split: Split, seed: int) -> Iterator[list[str]]:
    """The changes are paired by user. The variants take turns at each timed request."""
    held = hold_out(dataset.events, len(dataset.items), split)
    past, replays = without(dataset, held), dict[str, Replay]()
    with ExitStack() as stack:
        for name, (options, intent, config, has_attributes) in variants(past).items():
            say(name)
            (folder := Path(stack.enter_context(TemporaryDirectory()), "model")).mkdir()
            context = BuildContext(config, folder)
            own = past if has_attributes else replace(past, items=past.items.select(["id"]))
            view = trained_on(own, split, intent, replace(options, seed=seed), context)
            replays[name] = Replay(stack.enter_context(view), log := context.log(dataset))
        cases = [*new_items(log, Sampling(held, split))]
        outcomes = [replay.answers(cases) for replay in replays.values()]
        seconds = [
            [_seconds(own, case) for own in replays.values()] for case in cases[:_TIMED_CASES]
        ]
    for name, outcome, median in zip(replays, outcomes, np.median(seconds, axis=0), strict=True):
        change = Estimate.of(outcome.ndcg_at_10() - outcomes[0].ndcg_at_10())
        yield [
            name,
            f"{outcome.ndcg_at_10().mean():.4f}",
            f"{change.mean:+.4f} ±{change.margin:.4f}",
            f"{outcome.recall_at_100().mean():.4f}",
            f"{1e6 * median:.0f}",
        ]


def _seconds(replay: Replay, case: Case) -> float:
    """Of one request alone, from its decoding to its ranked rows."""
    started = perf_counter()
    for _, queries in replay.batches([case]):
        replay.pipeline.retrieve(queries)
    return perf_counter() - started

"""The two-tower model, and its loss on one batch."""

from dataclasses import replace

import msgspec
import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.nn import functional

from shortlist_index.arrays import Mask, Rows
from shortlist_models.data.dataset import Dataset
from shortlist_models.tokens import Vocabulary
from shortlist_models.two_tower import loss
from shortlist_models.two_tower.attention import AttentionTower
from shortlist_models.two_tower.context import ContextFeatures
from shortlist_models.two_tower.examples import PADDING, Batch, Examples
from shortlist_models.two_tower.frequency import FrequencyEstimator
from shortlist_models.two_tower.muon import Muon
from shortlist_models.two_tower.options import BuiltInTower, Hyperparameters, TrainOptions
from shortlist_models.two_tower.ranks import SINGLE_RANK, RankGroup
from shortlist_models.two_tower.table import SparseTable
from shortlist_models.two_tower.towers import (
    CustomTower,
    ItemTower,
    PoolingTower,
    Trend,
    UserTower,
    as_query,
)

MAX_SLOTS = 1 << 22


class Layout(msgspec.Struct, frozen=True):
    """A model's sizes and vocabularies, which a checkpoint stores beside the weights."""

    dim: int
    layers: tuple[int, ...]
    items: Vocabulary = Vocabulary()
    context: Vocabulary = msgspec.field(default=Vocabulary(), name="circumstances")
    week_end: int | None = None
    tower: BuiltInTower = "pooled"
    """The built-in tower, unless the user names their own."""


class TwoTowers:
    """The item tower, the user tower and their optimisers."""

    def __init__(
        self,
        dataset: Dataset,
        known: Layout,
        options: TrainOptions,
        hparams: Hyperparameters,
        held: Mask | None = None,
    ) -> None:
        """A model that has learned nothing yet, whose layout is `known`, grown to fit the data."""
        self._options, self._hparams = options, hparams
        dim, item_count = known.dim, len(dataset.items)
        attributes = dataset.items.drop_columns("id")
        vocabulary = known.items.grown(attributes)
        self.context = ContextFeatures(dataset, known.context)
        context = self.context.vocabulary
        events = dataset.events
        if held is not None:  # They keep their places in the log, but are no positives.
            events = replace(events, weight=events.weight * ~held)
        self.examples = Examples(events, item_count, bool(context.columns), known.week_end)
        self.layout = Layout(
            dim,
            known.layers,
            vocabulary,
            context,
            self.examples.week_end,
            known.tower,
        )

        bags, token_count = vocabulary.encode(dataset.items), vocabulary.starts()[-1]
        self.items = ItemTower(bags, token_count, self.examples.has_events, dim, hparams)
        self.history_length = hparams.history_length
        self.users = _user_tower(known, options, hparams)
        self.trend = Trend(self.examples.weekly_users, dim)
        self.context_table = SparseTable(torch.zeros(context.starts()[-1], dim))
        self.dense = nn.ModuleDict({"users": self.users, "trend": self.trend})
        self.tables = {
            "ids": self.items.ids,
            "tokens": self.items.tokens,
            "told": self.context_table,
        }
        """By the names that checkpoints store them under."""
        layers = [own for own in self.users.modules() if isinstance(own, nn.Linear)]
        matrices = [layer.weight for layer in layers if hparams.muon_learning_rate]
        others = [own for own in self.dense.parameters() if own not in {*matrices}]
        decay = hparams.weight_decay
        self.optimiser = torch.optim.AdamW(others, weight_decay=decay, fused=True)
        self._optimisers: list[tuple[torch.optim.Optimizer, float]] = [
            (self.optimiser, hparams.learning_rate)
        ]
        if matrices:
            self._optimisers.append((Muon(matrices, decay), hparams.muon_learning_rate))
        ids = (id.encode() for id in dataset.items["id"].to_pylist())
        self.keys = np.fromiter(map(xxhash.xxh3_64_intdigest, ids), np.uint64, item_count)
        """Hashes of the items' ids. Unlike rows, they hold from one build to the next."""
        self.frequency = FrequencyEstimator.empty(min(4 * item_count, MAX_SLOTS))
        self._place_of = np.zeros(item_count + 1, np.int32)

    def loss(self, batch: Batch, uniform: Rows, group: RankGroup = SINGLE_RANK) -> Tensor:
        """Rank each target among the batch's other targets and the uniformly drawn items.

        Every rank is given the whole batch, and scores its share of the examples against all the
        candidates. The ranks' results add up to the batch's loss.
        """
        size, shard = len(batch.target), group.shard(len(batch.target))
        candidates = np.union1d(batch.target, uniform)
        logits, target = self.logits(self.examples, batch, candidates, shard)
        if self._options.logq:
            share = torch.as_tensor(self.frequency.share(self.keys[candidates]))
            log_q = loss.log_inclusion(share, size, len(uniform), len(self.keys))
            logits = loss.correct_for_sampling(logits, log_q, target)
        losses = functional.cross_entropy(logits, target, reduction="none")
        weight = torch.as_tensor(batch.weight)
        return (losses * weight[shard]).sum() / weight.sum() * (group.rank < size)

    def logits(
        self, examples: Examples, batch: Batch, candidates: Rows, shard: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """[batch, candidates], with each user's own items masked, and each target's column.

        `batch` is of `examples`. All its embeddings are looked up, so that all ranks' gradients
        have one shape.
        """
        rows, places = self._number_rows(candidates, np.column_stack([batch.history, batch.target]))
        vectors = self.items.vectors(rows, self._hparams.id_dropout * self.users.training)
        places, context = places[shard], self._embed_context(batch, shard)
        own = batch.take(shard)._replace(history=places[:, :-1])
        encoded = self.users.encode(vectors, own, context)
        queries = as_query(encoded, self.trend(torch.as_tensor(own.weeks_ago)))
        scale = self.users.confidence(encoded) / self._hparams.temperature
        logits = (queries * scale) @ vectors[: len(candidates)].T
        is_own = torch.as_tensor(examples.own_items(own, candidates))
        return logits.float().add_(is_own, alpha=loss.MASKED), torch.as_tensor(places[:, -1]).long()

    def gradients(self) -> list[Tensor]:
        """What `loss` has left: of the tables, only the rows that the batch used."""
        found = [parameter.grad for parameter in self.dense.parameters()]
        found += [gradient for table in self.tables.values() for gradient in table.gradients()]
        return [gradient for gradient in found if gradient is not None]

    def step(self, lr_scale: float) -> None:
        for optimiser, rate in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = lr_scale * rate
            optimiser.step()
            optimiser.zero_grad()
        for table in self.tables.values():
            table.step(lr_scale * self._hparams.table_learning_rate, self._hparams.weight_decay)

    def _embed_context(self, batch: Batch, shard: slice) -> Tensor | None:
        if not self.layout.context.columns:
            return None
        bags = self.context.bags(batch.event)
        if self.users.training:  # A request may lack any of them.
            draws = torch.rand(len(bags.weights), device="cpu").numpy()
            bags = bags._replace(weights=bags.weights * (draws >= self._hparams.context_dropout))
        return self.context_table.embed(bags)[shard]

    def _number_rows(self, candidates: Rows, own: Rows) -> tuple[Rows, Rows]:
        """List a step's distinct items, candidates first, and find `own` in that list."""
        place_of, flat = self._place_of, own.ravel()
        place_of[flat] = places = np.arange(len(flat), dtype=np.int32)
        place_of[candidates] = place_of[PADDING] = PADDING
        rows = np.concatenate([candidates, flat[place_of[flat] == places]])
        place_of[rows] = np.arange(len(rows))
        return rows, place_of[own]


def _user_tower(layout: Layout, options: TrainOptions, hparams: Hyperparameters) -> UserTower:
    if options.own_tower:
        return CustomTower(options.own_tower, layout.dim, hparams.history_length)
    if layout.tower == "attention":
        return AttentionTower(layout.dim, hparams)
    return PoolingTower(layout.dim, layout.layers, hparams)

"""Both towers together, and their loss on one batch."""

import numpy as np
import torch
from torch import Tensor

from shortlist_index.arrays import Rows
from shortlist_models.examples import PADDING, Batch, Examples
from shortlist_models.features import Features
from shortlist_models.training import loss
from shortlist_models.training.recipe import Recipe
from shortlist_models.training.towers import ItemTower, Trend, UserTower

LENGTH_GROUPS = 4


class TwoTowers:
    def __init__(self, examples: Examples, features: Features, dim: int, recipe: Recipe) -> None:
        self.items = ItemTower(features, examples.has_events, dim, recipe)
        self.users = UserTower(dim, recipe)
        self.trend = Trend(examples.weekly_users, dim)
        self._target_share = examples.target_share
        self._recipe = recipe

    def loss(self, batch: Batch, uniform: Rows) -> Tensor:
        """Rank each target among the batch's other targets and the uniformly drawn items."""
        candidates = np.union1d(batch.target, uniform)
        # The target and the history are no negatives: the user chose them.
        own = np.column_stack([batch.history, batch.target])
        rows, places = _number_rows(candidates, own)
        vectors = self.items.vectors(rows, self._recipe.id_dropout)
        queries = self._queries(vectors, places[:, :-1], batch.weeks_ago)
        logits = (queries / self._recipe.temperature) @ vectors[: len(candidates)].T

        share = torch.from_numpy(self._target_share[candidates])
        log_q = loss.log_inclusion(share, len(own), len(uniform), len(self._target_share))
        negative = loss.mask_own_items(
            loss.correct_for_sampling(logits, log_q), places.where(places < len(candidates), -1)
        )
        return loss.sampled_softmax_loss(logits.gather(1, places[:, -1:])[:, 0], negative).mean()

    def _queries(self, vectors: Tensor, history: Tensor, weeks_ago: Rows) -> Tensor:
        pools = []
        # Histories come sorted by length, so each group can skip most of its padding.
        for group in history.chunk(LENGTH_GROUPS):
            width = max(int((group[-1] != PADDING).sum()), 1)
            places = group[:, -width:]
            gathered = vectors.index_select(0, places.clamp(min=0).flatten())
            pools.append(self.users.pool(gathered.view(*places.shape, -1), places != PADDING))
        return self.users.mix(torch.cat(pools), self.trend(torch.from_numpy(weeks_ago)))

    def prepare_to_serve(self) -> None:
        self.users.current_trend.copy_(self.trend(torch.tensor(0)).detach())
        self.users.eval()


def _number_rows(candidates: Rows, own: Rows) -> tuple[Rows, Tensor]:
    """List a step's distinct items, candidates first, and find `own` in that list."""
    is_real = own != PADDING
    distinct, inverse = np.unique(np.concatenate([candidates, own[is_real]]), return_inverse=True)
    is_other = np.ones(len(distinct), np.bool_)
    is_other[inverse[: len(candidates)]] = False
    order = np.argsort(is_other, kind="stable")
    places = np.full(own.shape, PADDING)
    places[is_real] = np.argsort(order)[inverse[len(candidates) :]]
    return distinct[order], torch.from_numpy(places)

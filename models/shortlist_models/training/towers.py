"""The two towers. The user tower reads the item tower's vectors, so they share embeddings."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shortlist_index.arrays import Floats, Mask, Offsets, Rows
from shortlist_models.features import Features
from shortlist_models.training.recipe import Recipe
from shortlist_models.training.table import SparseTable

ITEMS_PER_CHUNK = 65_536
USERS_FOR_HALF_TRUST = 100


def unit(vectors: Tensor) -> Tensor:
    return vectors.div(torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp(min=1e-9))


class ItemTower:
    """normalise(content + id embedding). An item with no events has only its content."""

    def __init__(self, features: Features, has_events: Mask, dim: int, recipe: Recipe) -> None:
        self._features = features
        self._has_events = torch.from_numpy(has_events)
        self.ids = SparseTable(torch.randn(len(has_events), dim).mul_(recipe.initial_scale))
        self.tokens = SparseTable(torch.randn(features.token_count, dim).mul_(recipe.initial_scale))

    def vectors(self, rows: Rows, id_dropout: float = 0.0) -> Tensor:
        """Unit vectors [rows, dim] of distinct rows.

        Dropping some ids teaches the content to place an item by itself. An item with no
        content always keeps its id, which is all it has.
        """
        bags = self._features.select(rows)
        tokens, places = np.unique(bags.tokens, return_inverse=True)
        content = functional.embedding_bag(
            torch.from_numpy(places),
            self.tokens.look_up(torch.from_numpy(tokens).long()),
            torch.from_numpy(bags.offsets[:-1]),
            mode="sum",
            per_sample_weights=torch.from_numpy(bags.weights),
        )
        indices = torch.from_numpy(rows).long()
        has_content = torch.from_numpy(np.diff(bags.offsets) > 0)
        is_kept = self._has_events[indices] & (torch.rand(len(rows)) >= id_dropout)
        return unit(content + self.ids.look_up(indices) * (is_kept | ~has_content)[:, None])

    @torch.no_grad()
    def all_vectors(self) -> Floats:
        vectors = np.empty(self.ids.weights.shape, np.float32)
        for start in range(0, len(vectors), ITEMS_PER_CHUNK):
            rows = np.arange(start, min(start + ITEMS_PER_CHUNK, len(vectors)), dtype=np.int32)
            vectors[rows] = self.vectors(rows).numpy()
        return vectors


class UserTower(nn.Module):
    """Sums the history at several rates of forgetting, and mixes the sums in a residual MLP."""

    def __init__(self, dim: int, recipe: Recipe) -> None:
        super().__init__()
        self.history_length = recipe.history_length
        steps_back = torch.arange(recipe.history_length).flip(0)
        spans = torch.logspace(math.log10(0.5), math.log10(recipe.history_length), recipe.pools)
        self.log_weights = nn.Parameter(-steps_back / spans[:, None])
        self.dropout = Dropout(recipe.pool_dropout)
        self.direct = nn.Linear(recipe.pools * dim, dim)
        self.mlp = nn.Sequential(
            nn.Linear(recipe.pools * dim, recipe.hidden_units),
            nn.ReLU(),
            Dropout(recipe.hidden_dropout),
            nn.Linear(recipe.hidden_units, dim, bias=False),
        )
        self.current_trend = nn.Buffer(torch.zeros(dim))
        with torch.no_grad():  # Start from the history's own direction.
            self.direct.weight.copy_(torch.eye(dim).repeat(1, recipe.pools) / recipe.pools)

    def forward(self, history_vectors: Tensor, history_mask: Tensor) -> Tensor:
        """Unit queries [batch, dim] from [batch, length, dim] and [batch, length]."""
        return self.mix(self.pool(history_vectors, history_mask), self.current_trend)

    def pool(self, vectors: Tensor, mask: Tensor) -> Tensor:
        """Unit sums [batch, pools, dim]. Padding that all rows share may be left off."""
        weights = self.log_weights.clamp(min=-20).exp()  # Smaller ones become slow subnormals.
        return unit((weights[:, -mask.shape[1] :] * mask[:, None]) @ vectors)

    def mix(self, pools: Tensor, trend: Tensor) -> Tensor:
        summary = self.dropout(pools.flatten(1))
        return unit(unit(self.direct(summary) + self.mlp(summary)) + trend)


class Trend(nn.Module):
    """What everyone leaned towards in each week, as a shift of the query.

    It keeps seasons and fashions apart from tastes, and the newest week's shift is served.
    """

    def __init__(self, weekly_users: Offsets, dim: int) -> None:
        super().__init__()
        self.shifts = nn.Parameter(torch.zeros(len(weekly_users), dim))
        # A week with few users shows their tastes, and not a trend.
        trust = weekly_users / (weekly_users + USERS_FOR_HALF_TRUST)
        self.trust = nn.Buffer(torch.from_numpy(trust).float()[:, None])

    def forward(self, weeks_ago: Tensor) -> Tensor:
        return functional.embedding(weeks_ago, self.shifts * self.trust)


class Dropout(nn.Dropout):
    """Faster on a CPU than the built-in, whose Bernoulli draws are slow."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        return values * torch.rand_like(values).ge_(self.p).div_(1 - self.p)

"""The two towers. The user tower reads the item tower's vectors, so they share embeddings."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shortlist_index.arrays import Floats, Mask, Offsets, Rows
from shortlist_models.tokens import Bags
from shortlist_models.two_tower.options import Hyperparameters
from shortlist_models.two_tower.table import SparseTable

ITEMS_PER_CHUNK = 65_536
USERS_FOR_HALF_TRUST = 100


def unit(vectors: Tensor) -> Tensor:
    return vectors.div(torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp(min=1e-9))


class ItemTower:
    """normalise(content + id embedding). An item with no events has only its content."""

    def __init__(
        self, bags: Bags, token_count: int, has_events: Mask, dim: int, recipe: Hyperparameters
    ) -> None:
        self._bags, self.has_content, self.has_events = bags, bags.is_filled(), has_events
        self.ids = SparseTable(torch.randn(len(has_events), dim).mul_(recipe.initial_scale))
        self.tokens = SparseTable(torch.randn(token_count, dim).mul_(recipe.initial_scale))

    def vectors(self, rows: Rows, id_dropout: float = 0.0) -> Tensor:
        """Unit vectors [rows, dim] of distinct rows.

        Dropping some ids teaches the content to place an item by itself. An item with no
        content always keeps its id, which is all it has.
        """
        content = self.tokens.embed(self._bags.select(rows))
        is_kept = torch.as_tensor(self.has_events[rows]) & (torch.rand(len(rows)) >= id_dropout)
        is_kept |= torch.as_tensor(~self.has_content[rows])
        return unit(content + self.ids.look_up(torch.as_tensor(rows).long()) * is_kept[:, None])

    @torch.no_grad()
    def all_vectors(self) -> Floats:
        vectors = np.empty(self.ids.weights.shape, np.float32)
        for start in range(0, len(vectors), ITEMS_PER_CHUNK):
            rows = np.arange(start, min(start + ITEMS_PER_CHUNK, len(vectors)), dtype=np.int32)
            with self.ids.weights.device:
                vectors[rows] = self.vectors(rows).cpu().numpy()
        return vectors


class UserTower(nn.Module):
    """Sums the history at several rates of forgetting, and mixes the sums in a residual MLP."""

    def __init__(self, dim: int, layers: tuple[int, ...], recipe: Hyperparameters) -> None:
        super().__init__()
        self.history_length = recipe.history_length
        steps_back = torch.arange(recipe.history_length).flip(0)
        spans = torch.logspace(math.log10(0.5), math.log10(recipe.history_length), recipe.pools)
        self.log_weights = nn.Parameter(-steps_back / spans[:, None])
        self.dropout = Dropout(recipe.pool_dropout)
        self.direct = nn.Linear(recipe.pools * dim, dim)
        widths, self.mlp = (recipe.pools * dim, *layers), nn.Sequential()
        for before, after in pairwise(widths):
            self.mlp.extend([nn.Linear(before, after), nn.ReLU(), Dropout(recipe.hidden_dropout)])
        self.mlp.append(nn.Linear(widths[-1], dim, bias=False))
        self.current_trend = nn.Buffer(torch.zeros(dim))
        with torch.no_grad():  # Start from the history's own direction.
            self.direct.weight.copy_(torch.eye(dim).repeat(1, recipe.pools) / recipe.pools)

    def forward(self, vectors: Tensor, mask: Tensor, circumstances: Tensor | None = None) -> Tensor:
        """Unit queries [batch, dim] from [batch, length, dim], [batch, length] and [batch, dim]."""
        return self.mix(self.pool(vectors, mask), circumstances, self.current_trend)

    def pool(self, vectors: Tensor, mask: Tensor) -> Tensor:
        """Unit sums [batch, pools, dim]. Padding that all rows share may be left off."""
        weights = self.log_weights.clamp(min=-20).exp()  # Smaller ones become slow subnormals.
        return unit((weights[:, -mask.shape[1] :] * mask[:, None]) @ vectors)

    def mix(self, pools: Tensor, circumstances: Tensor | None, trend: Tensor) -> Tensor:
        if circumstances is not None:
            pools = pools + circumstances[:, None]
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
        self.trust = nn.Buffer(torch.as_tensor(trust).float()[:, None], persistent=False)

    def forward(self, weeks_ago: Tensor) -> Tensor:
        return functional.embedding(weeks_ago, self.shifts * self.trust)


class Dropout(nn.Dropout):
    """Faster on a CPU than the built-in, whose Bernoulli draws are slow."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        return values * torch.rand_like(values).ge_(self.p).div_(1 - self.p)

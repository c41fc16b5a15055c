"""The two towers. The user tower reads the item tower's vectors, so they share embeddings."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shortlist_index.arrays import Floats, Mask, Rows
from shortlist_models.features import Features
from shortlist_models.training.recipe import Recipe
from shortlist_models.training.table import SparseTable

ITEMS_PER_CHUNK = 65_536


def unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(dim=-1, keepdim=True) + 1e-12).rsqrt()


class ItemTower:
    """normalise(content + id embedding). An item with no events has only its content."""

    def __init__(self, features: Features, has_events: Mask, dim: int, recipe: Recipe) -> None:
        self._features = features
        self._has_events = torch.from_numpy(has_events)
        self.ids = SparseTable(torch.randn(len(has_events), dim).mul_(recipe.initial_scale))
        self.tokens = SparseTable(torch.randn(features.token_count, dim).mul_(recipe.initial_scale))

    def vectors(self, rows: Rows, id_dropout: float = 0.0) -> Tensor:
        """Unit vectors [rows, dim] of distinct rows.

        Dropping some ids teaches the content to place an item by itself.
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
    """Averages the history at several rates of forgetting, and mixes the averages in an MLP."""

    def __init__(self, dim: int, recipe: Recipe) -> None:
        super().__init__()
        self.history_length = recipe.history_length
        steps_back = torch.arange(recipe.history_length).flip(0)
        spans = torch.logspace(-0.3, math.log10(recipe.history_length), recipe.pools)
        self.log_weights = nn.Parameter(-steps_back / spans[:, None])
        self.dropout = nn.Dropout(recipe.dropout)
        self.direct = nn.Linear(recipe.pools * dim, dim)
        self.mlp = nn.Sequential(
            nn.Linear(recipe.pools * dim, recipe.hidden_units),
            nn.ReLU(),
            nn.Dropout(recipe.dropout),
            nn.Linear(recipe.hidden_units, dim, bias=False),
        )
        with torch.no_grad():
            self.direct.weight.copy_(torch.eye(dim).repeat(1, recipe.pools) / recipe.pools)

    def forward(self, history_vectors: Tensor, history_mask: Tensor) -> Tensor:
        """Unit queries [batch, dim] from [batch, length, dim] and [batch, length]."""
        return self.mix(self.pool(history_vectors, history_mask))

    def pool(self, vectors: Tensor, mask: Tensor) -> Tensor:
        """Averages [batch, pools, dim]. Padding that all rows share may be left off."""
        weights = self.log_weights.clamp(min=-20).exp()[:, -mask.shape[1] :] * mask[:, None]
        return weights / (weights.sum(dim=2, keepdim=True) + 1e-6) @ vectors

    def mix(self, pools: Tensor) -> Tensor:
        summary = self.dropout(pools.flatten(1))
        return unit(self.direct(summary) + self.mlp(summary))

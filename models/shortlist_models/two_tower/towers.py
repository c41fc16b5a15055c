"""The two towers. The user tower reads the item tower's vectors, so they share embeddings."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from shortlist_index.arrays import Floats, Mask, Offsets, Rows
from shortlist_index.errors import InputError
from shortlist_models.plugins import describe, load_class
from shortlist_models.tokens import Bags
from shortlist_models.two_tower.bag_sums import bag_sums
from shortlist_models.two_tower.examples import PADDING, Batch
from shortlist_models.two_tower.options import Hyperparameters
from shortlist_models.two_tower.table import SparseTable

ITEMS_PER_CHUNK = 65_536
USERS_FOR_HALF_TRUST = 100


def unit(vectors: Tensor) -> Tensor:
    return vectors.div(torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp(min=1e-9))


class ItemTower:
    """The item tower: normalise(content + id embedding). An item with no events has no id part."""

    def __init__(
        self, bags: Bags, token_count: int, has_events: Mask, dim: int, hparams: Hyperparameters
    ) -> None:
        self._bags, self.has_content, self.has_events = bags, bags.is_filled(), has_events
        self.ids = SparseTable(torch.randn(len(has_events), dim).mul_(hparams.initial_scale))
        # A rare item would keep most of a random start, as noise on top of its content.
        self.ids.weights[torch.as_tensor(self.has_content)] = 0
        self.tokens = SparseTable(torch.randn(token_count, dim).mul_(hparams.initial_scale))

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


def gather(vectors: Tensor, history: Rows) -> tuple[Tensor, Tensor]:
    """The vectors [batch, length, dim] and the mask of histories that index into `vectors`."""
    places = torch.as_tensor(history)
    gathered = vectors.index_select(0, places.clamp(min=0).flatten())
    return gathered.view(*places.shape, -1), places != PADDING


class UserTower(nn.Module):
    """A model that turns each user's history into one vector. Its protocol is `forward`."""

    reads_gaps = False
    """Whether `forward` also takes the times between events."""

    def forward(self, history: Tensor, mask: Tensor, context: Tensor | None) -> Tensor:
        """One vector [batch, dim] for each user, of any length.

        `history` [batch, length, dim] holds unit item vectors, oldest first, padded on the left
        with zeros. `mask` [batch, length] is 1.0 for an item and 0.0 for padding. `context`
        [batch, dim] embeds the user's attributes and the request's context, if training has any.
        """
        raise NotImplementedError

    def encode(self, vectors: Tensor, batch: Batch, context: Tensor | None) -> Tensor:
        """`forward` on a training batch, whose histories index into `vectors`."""
        gathered, mask = gather(vectors, batch.history)
        encoded: Tensor = self(gathered * mask[..., None], mask.float(), context)
        return encoded

    def confidence(self, encoded: Tensor) -> Tensor | float:
        """A factor [batch, 1] on each example's logits in training. It changes no ranking."""
        return 1.0


class PoolingTower(UserTower):
    """The pooled tower: sums of the history at several decay rates, and a residual MLP.

    Its `mask` holds each item's weight in place of 1.
    """

    def __init__(self, dim: int, layers: tuple[int, ...], hparams: Hyperparameters) -> None:
        super().__init__()
        steps_back = torch.arange(hparams.history_length).flip(0)
        spans = torch.logspace(math.log10(0.5), math.log10(hparams.history_length), hparams.pools)
        self.log_weights = nn.Parameter(-steps_back / spans[:, None])
        self.dropout = Dropout(hparams.pool_dropout)
        self.direct = nn.Linear(hparams.pools * dim, dim)
        widths, self.mlp = (hparams.pools * dim, *layers), nn.Sequential()
        for before, after in pairwise(widths):
            self.mlp.extend([nn.Linear(before, after), nn.ReLU(), Dropout(hparams.hidden_dropout)])
        self.mlp.append(nn.Linear(widths[-1], dim, bias=False))
        with torch.no_grad():  # Start from the history's own direction.
            self.direct.weight.copy_(torch.eye(dim).repeat(1, hparams.pools) / hparams.pools)

    def forward(self, history: Tensor, mask: Tensor, context: Tensor | None) -> Tensor:
        return self._mix((self._by_position() * mask[:, None]) @ history, context)

    def encode(self, vectors: Tensor, batch: Batch, context: Tensor | None) -> Tensor:
        """The same sums, without the padding and without a copy of each history's vectors."""
        is_real = batch.history != PADDING
        offsets, positions = np.append(0, is_real.sum(axis=1).cumsum()), is_real.nonzero()[1]
        weights = self._by_position().index_select(1, torch.as_tensor(positions)).T
        weights = weights * torch.as_tensor(batch.history_weights[is_real, None])
        return self._mix(bag_sums(vectors, offsets, batch.history[is_real], weights), context)

    def _by_position(self) -> Tensor:
        """Each pool's weights [pools, length]."""
        return self.log_weights.clamp(min=-20).exp()  # Smaller ones become slow subnormals.

    def _mix(self, sums: Tensor, context: Tensor | None) -> Tensor:
        pools = unit(sums)
        if context is not None:
            pools = pools + context[:, None]
        summary = self.dropout(pools.flatten(1))
        mixed: Tensor = self.direct(summary) + self.mlp(summary)
        return mixed


class CustomTower(UserTower):
    """A user's own `nn.Module` with the same `forward`. Its failures become InputErrors."""

    def __init__(self, path: str, dim: int, history_length: int) -> None:
        super().__init__()
        self.name, self._dim = path.rpartition(":")[2], dim
        with self.blamed("cannot be loaded"):
            kind = load_class(path, Path(), nn.Module)
        with self.blamed(f"cannot be created as {self.name}(dim, length)"):
            self.module = kind(dim, history_length)

    def forward(self, history: Tensor, mask: Tensor, context: Tensor | None) -> Tensor:
        with self.blamed("failed in forward(history, mask, context)"):
            output = self.module(history, mask, context)
        expected = [history.shape[0], self._dim]
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        if found != expected:
            raise self.error(f"returned {found}, but must return [batch, dim], here {expected}.")
        vectors: Tensor = output.float()
        return vectors

    def error(self, problem: str) -> InputError:
        return InputError(f"The user tower {self.name} {problem}")

    @contextmanager
    def blamed(self, problem: str) -> Iterator[None]:
        """Report an exception inside the block as this tower's fault."""
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A user's code can raise anything.
            raise self.error(f"{problem}: {describe(error)}") from error


def as_query(encoded: Tensor, trend: Tensor) -> Tensor:
    """The unit query vectors for a user tower's output."""
    return unit(unit(encoded) + trend)


class Trend(nn.Module):
    """A learned shift of the query for each week, which all users share.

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
    """Dropout by random bytes, which on a CPU are several times as fast as random floats."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training:
            return values
        words = torch.empty(-(-values.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        draws, least = words.view(torch.uint8)[: values.numel()], round(256 * self.p)
        return values * draws.ge_(least).view_as(values).to(values.dtype).mul_(256 / (256 - least))

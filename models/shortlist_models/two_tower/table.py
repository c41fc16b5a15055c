"""An embedding table whose updates cost the same however many rows it has."""

import numpy as np
import torch
from torch import Tensor

from shortlist_models.tokens import Bags
from shortlist_models.two_tower.bag_sums import bag_sums

SQUARE_DECAY = 0.99


class SparseTable:
    """Embeddings trained by row-wise RMSprop, whose state is one scale for each row."""

    def __init__(self, weights: Tensor) -> None:
        self.weights = weights
        self._mean_square = torch.zeros(len(weights))
        self._updates = torch.zeros(len(weights))
        self._looked_up: list[tuple[Tensor, Tensor]] = []

    def state(self) -> dict[str, Tensor]:
        """All that is kept for each row."""
        return {"weights": self.weights, "square": self._mean_square, "updates": self._updates}

    def embed(self, bags: Bags) -> Tensor:
        """The weighted sum of each bag's rows."""
        rows, places = np.unique(bags.tokens, return_inverse=True)
        vectors, weights = self.look_up(torch.as_tensor(rows).long()), torch.as_tensor(bags.weights)
        return bag_sums(vectors, bags.offsets, places.astype(np.int32), weights[:, None])[:, 0]

    def look_up(self, rows: Tensor) -> Tensor:
        """The embeddings of distinct rows. `step` applies the gradient that they gather."""
        values = self.weights.index_select(0, rows)
        if torch.is_grad_enabled():
            self._looked_up.append((rows, values.requires_grad_()))
        return values

    def gradients(self) -> list[Tensor | None]:
        """Of the rows that were looked up since the last step."""
        return [values.grad for _, values in self._looked_up]

    @torch.no_grad()
    def step(self, rate: float, weight_decay: float) -> None:
        while self._looked_up:
            rows, values = self._looked_up.pop()
            if values.grad is None:  # A user's tower may ignore the context.
                continue
            square = values.grad.square().mean(dim=1)
            self._mean_square[rows] = mean_square = square.lerp(
                self._mean_square[rows], SQUARE_DECAY
            )
            self._updates[rows] = updates = self._updates[rows] + 1
            scale = (mean_square / (1 - SQUARE_DECAY**updates)).sqrt() + 1e-8
            values.mul_(1 - rate * weight_decay).addcdiv_(values.grad, scale[:, None], value=-rate)
            self.weights.index_copy_(0, rows, values)

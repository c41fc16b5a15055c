"""A user tower in the style of GRU4Rec.

shortlist train events.csv --tower examples/gru_tower.py:GruTower
"""

from torch import Tensor, nn

RECENT = 20


class GruTower(nn.Module):
    """A GRU over the latest items, added to the mean of the whole history."""

    def __init__(self, dim: int, length: int) -> None:
        super().__init__()
        self.gru = nn.GRU(dim, dim, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(dim, dim))

    def forward(self, history: Tensor, mask: Tensor, context: Tensor | None) -> Tensor:
        # history is [batch, length, dim], padded on the left, so the last step is the latest item.
        states, _ = self.gru(history[:, -RECENT:])
        mean = history.sum(dim=1) / mask.sum(dim=1, keepdim=True).clamp(min=1)
        user: Tensor = mean + self.head(states[:, -1])
        return user if context is None else user + context

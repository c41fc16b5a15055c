"""The attention tower: causal self-attention over the history, trained on all positions at once.

Its layers are gated attention with a learned bias for each distance, as in HSTU (Zhai et al. 2024).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from shortlist_models.two_tower.examples import PADDING, Batch
from shortlist_models.two_tower.loss import MASKED
from shortlist_models.two_tower.options import Hyperparameters
from shortlist_models.two_tower.towers import Dropout, UserTower, gather

_HEADS, _KEY_WIDTH = 4, 16
_INPUT_SCALE = 4
_MOST_LOG_CONFIDENCE = 0.7


class AttentionTower(UserTower):
    """A sequence model. Its `mask` holds each event's weight, which tells the event's type."""

    reads_gaps = True

    def __init__(self, dim: int, hparams: Hyperparameters) -> None:
        super().__init__()
        self.weights = PiecewiseLinear(-2.5, 2.5, 10, dim)
        self.gaps = PiecewiseLinear(0, 18, 9, dim)
        self.dropout = Dropout(hparams.attention_dropout)
        self.blocks = nn.ModuleList(Block(dim, hparams) for _ in range(hparams.attention_layers))
        self.output = nn.Linear(dim, dim)
        self.confidence_weights = nn.Parameter(torch.zeros(dim + 1, 1))
        with torch.no_grad():  # Start from the latest item's own direction.
            self.output.weight.copy_(torch.eye(dim) / _INPUT_SCALE)

    def forward(
        self, history: Tensor, mask: Tensor, context: Tensor | None, gaps: Tensor | None = None
    ) -> Tensor:
        """`gaps` [batch, length] holds the seconds between each event and the one before it."""
        gaps = torch.zeros_like(mask) if gaps is None else gaps
        states = self._states(history, mask, gaps, count=1)[:, 0]
        return self._output(states * (mask[:, -1:] > 0), context)

    def encode(self, vectors: Tensor, batch: Batch, context: Tensor | None) -> Tensor:
        """One pass over a stretch of the log encodes the history of every example in it."""
        source, user, latest = batch.packed()
        history, _ = gather(vectors, batch.history.take(source))
        weights = torch.as_tensor(batch.history_weights.take(source) * (source != PADDING))
        gaps, is_apart = torch.as_tensor(batch.gaps.take(source)), user[..., None] != user[:, None]
        states = self._states(history, weights, gaps, source.shape[1], torch.as_tensor(is_apart))
        chosen = states.flatten(0, 1).index_select(0, torch.as_tensor(latest))
        return self._output(chosen * torch.as_tensor(batch.history_weights[:, -1:] > 0), context)

    def confidence(self, encoded: Tensor) -> Tensor:
        """Some moments of a sequence are far easier to predict than others."""
        log = encoded @ self.confidence_weights[1:] + self.confidence_weights[0]
        return (_MOST_LOG_CONFIDENCE * (log / _MOST_LOG_CONFIDENCE).tanh()).exp()

    def _states(
        self,
        history: Tensor,
        weights: Tensor,
        gaps: Tensor,
        count: int,
        is_apart: Tensor | bool = False,
    ) -> Tensor:
        """The states [batch, count, dim] of the last `count` positions.

        `is_apart` [batch, length, length] marks the pairs of events that are not one user's.
        """
        log_weights = weights.clamp(min=1e-9).log()
        events = self.weights(log_weights) + self.gaps(gaps.log1p())
        states = self.dropout(events.add(history, alpha=_INPUT_SCALE))
        emphasis = torch.where((weights[:, None] <= 0) | is_apart, MASKED, log_weights[:, None])
        for block in self.blocks:
            states = block(
                states, emphasis[:, None], count if block is self.blocks[-1] else gaps.shape[1]
            )
        return states

    def _output(self, states: Tensor, context: Tensor | None) -> Tensor:
        output: Tensor = self.output(states if context is None else states + _INPUT_SCALE * context)
        return output


class Block(nn.Module):
    """One residual layer of gated, causal attention."""

    def __init__(self, dim: int, hparams: Hyperparameters) -> None:
        super().__init__()
        self._widths = [_HEADS * _KEY_WIDTH, _HEADS * -(-dim // _HEADS)]
        self.norm, self.dropout = nn.LayerNorm(dim), Dropout(hparams.attention_dropout)
        self.query_and_gate = nn.Linear(dim, sum(self._widths))
        self.key_and_value = nn.Linear(dim, sum(self._widths))
        self.output = nn.Linear(self._widths[1], dim, bias=False)
        nn.init.zeros_(self.output.weight)
        log_distance = torch.arange(hparams.history_length).log1p()
        self.distance_bias = nn.Parameter(-torch.linspace(2, 0.5, _HEADS)[:, None] * log_distance)

    def forward(self, states: Tensor, emphasis: Tensor, count: int) -> Tensor:
        """The new states of the last `count` positions. `emphasis` adds to each key's logit."""
        normed, positions = self.norm(states), torch.arange(states.shape[1])
        query, gate = self.query_and_gate(normed[:, -count:]).split(self._widths, dim=-1)
        key, value = self.key_and_value(normed).split(self._widths, dim=-1)
        query, key, value = (
            part.unflatten(-1, (_HEADS, -1)).transpose(1, 2) for part in (query, key, value)
        )
        distance = positions[-count:, None] - positions
        bias = self.distance_bias[:, distance.clamp(min=0)] + (distance < 0) * MASKED
        attention = ((query * _KEY_WIDTH**-0.5) @ key.mT + (bias + emphasis)).softmax(dim=-1)
        mixed = (attention @ value).transpose(1, 2).flatten(2)
        changed: Tensor = self.dropout(self.output(mixed * functional.silu(gate)))
        return states[:, -count:] + changed


class PiecewiseLinear(nn.Module):
    """An embedding of a number, which is zero at 0. So a log that has only zeros teaches none."""

    def __init__(self, low: float, high: float, pieces: int, dim: int) -> None:
        super().__init__()
        self.starts = nn.Buffer(torch.linspace(low, high, pieces + 1)[:-1], persistent=False)
        self._width = (high - low) / pieces
        self.steps = nn.Parameter(torch.zeros(pieces, dim))

    def forward(self, values: Tensor) -> Tensor:
        climbed = ((values[..., None] - self.starts) / self._width).clamp(0, 1)
        return (climbed - (-self.starts / self._width).clamp(0, 1)) @ self.steps

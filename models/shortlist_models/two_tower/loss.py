"""Sampled softmax with the logQ correction (Yi et al. 2019) and mixed negatives."""

import torch
from torch import Tensor

MASKED = -1e4
"""A logit that adds nothing to a softmax. Minus infinity would give NaN when all are masked."""


def log_inclusion(share: Tensor, batch_size: int, uniform_count: int, item_count: int) -> Tensor:
    """Log of each item's probability q of being among a step's candidates, by either draw.

    `share` is its part of all targets. A candidate counts once however often it is drawn.
    """
    log_missed = batch_size * torch.log1p(-share.double())
    log_missed += torch.special.xlog1py(uniform_count, share.new_tensor(-1 / item_count))
    return torch.log(-torch.expm1(log_missed)).float()


def correct_for_sampling(logits: Tensor, log_q: Tensor, target: Tensor) -> Tensor:
    """A negative that is drawn with probability q stands for 1/q items like it.

    Each row's `target` column is always present, so it stays as it is. This works in place.
    """
    return logits.sub_(log_q).scatter_add_(1, target[:, None], log_q[target, None])

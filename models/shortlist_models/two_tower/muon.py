"""The Muon optimiser (Jordan et al. 2024), which orthogonalises each matrix's update.

PyTorch's own always multiplies in bfloat16. On a CPU without that type, its step takes 108 ms
instead of 6, which would triple the time of training.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_MOMENTUM = 0.95
_QUINTIC = 3.4445, -4.775, 2.0315
_ITERATIONS = 5


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Sequence[Tensor], weight_decay: float) -> None:
        """Matrices of one shape form a group, and are multiplied as one batch."""
        shapes = dict.fromkeys(matrix.shape for matrix in matrices)
        groups = [{"params": [own for own in matrices if own.shape == shape]} for shape in shapes]
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            matrices = group["params"]
            gradients = torch.stack([matrix.grad for matrix in matrices])
            momentum = group.setdefault("momentum", torch.zeros_like(gradients))
            updates = gradients.lerp(momentum.lerp_(gradients, 1 - _MOMENTUM), _MOMENTUM)
            rate = group["lr"] * max(1, updates.shape[1] / updates.shape[2]) ** 0.5
            for matrix, update in zip(matrices, _orthogonalised(updates), strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=rate)


def _orthogonalised(matrices: Tensor) -> Tensor:
    """With their singular values moved near to 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalised(matrices.mT).mT
    linear, cubic, quintic = _QUINTIC
    matrices = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        polynomial = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic)
        matrices = matrices.baddbmm(polynomial, matrices, beta=linear)
    return matrices

"""What a user can choose about training."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TrainOptions:
    seed: int = 0
    epochs: int | None = None
    """Passes over the log. None picks a number that suits its size, and may stop early."""
    dim: int = 128
    """The width of the item and query vectors."""
    layers: tuple[int, ...] = (256,)
    """The user tower's hidden layers."""
    uniform_negatives: int = 512
    logq: bool = True
    device: Literal["cpu", "cuda"] = "cpu"

"""What a user can choose about training."""

from dataclasses import dataclass
from typing import Literal

from shortlist_index.errors import InputError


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
    batch_size: int = 512
    """The most examples in a step, over all ranks."""
    logq: bool = True
    device: Literal["cpu", "cuda"] = "cpu"

    def __post_init__(self) -> None:
        if self.dim < 2 or min(self.layers, default=0) < 1:
            raise InputError("`dim` takes 2 or more, and `layers` one or more positive sizes.")
        if min(self.seed, self.uniform_negatives) < 0:
            raise InputError("`seed` and `uniform_negatives` cannot be negative.")
        if self.batch_size < 1 or (self.epochs is not None and self.epochs < 1):
            raise InputError("`batch_size` and `epochs` take 1 or more.")

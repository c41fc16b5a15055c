"""What a user can choose about training."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TrainOptions:
    seed: int = 0
    epochs: int | None = None
    """Passes over the log. None picks a number that suits its size."""
    dim: int = 128
    """The width of the item and query vectors."""

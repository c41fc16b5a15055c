"""The training options that a user can set, and the fixed hyperparameters."""

from dataclasses import dataclass
from typing import Literal

from shortlist_index.errors import InputError


@dataclass(frozen=True)
class TrainOptions:
    """The options of `train` and `evaluate` that shape the two-tower model."""

    seed: int = 0
    epochs: int | None = None
    """Passes over the log. None picks a number that suits its size, and may stop early."""
    dim: int = 128
    """The width of the item and query vectors."""
    layers: tuple[int, ...] = (256,)
    """The built-in user tower's hidden layers."""
    uniform_negatives: int = 512
    batch_size: int = 512
    """The most examples in a step, over all ranks."""
    logq: bool = True
    device: Literal["cpu", "cuda"] = "cpu"
    tower: str | None = None
    """A user tower to train in place of the built-in one: `file.py:Class` or `module:Class`.

    It names code to run, so a release must not store it.
    """
    text_model: str | None = None
    """A sentence encoder in ONNX: a name on Hugging Face, or a folder. By default the live
    release's is kept, and "none" drops it."""

    def __post_init__(self) -> None:
        if self.dim < 2 or min(self.layers, default=0) < 1:
            raise InputError("`dim` takes 2 or more, and `layers` one or more positive sizes.")
        if min(self.seed, self.uniform_negatives) < 0:
            raise InputError("`seed` and `uniform_negatives` cannot be negative.")
        if self.batch_size < 1 or (self.epochs is not None and self.epochs < 1):
            raise InputError("`batch_size` and `epochs` take 1 or more.")
        if self.tower and self.layers != TrainOptions.layers:
            raise InputError("`layers` shapes the built-in user tower, so `tower` excludes it.")


MIN_STEPS = 30
MAX_USUAL_STEPS = 6_000


@dataclass(frozen=True)
class Hyperparameters:
    """The settings of training that no option changes."""

    history_length: int = 100
    pools: int = 3
    pool_dropout: float = 0.15
    hidden_dropout: float = 0.3
    id_dropout: float = 0.1
    context_dropout: float = 0.1
    initial_scale: float = 0.1

    temperature: float = 0.1

    usual_epochs: int = 6
    learning_rate: float = 6e-3
    table_learning_rate: float = 1e-2
    weight_decay: float = 0.05
    warm_up_share: float = 0.05

    final_passes: int = 2
    final_replay: float = 1.0
    """Older examples that the final passes mix in, for each one that was held out."""
    final_lr_scale: float = 0.5
    incremental_lr_scale: float = 0.3

    def step_count(self, steps_per_epoch: int, epochs: int | None) -> int:
        """By default a small log gets more passes, and a large one fewer, but at least one."""
        if epochs is not None:
            return epochs * steps_per_epoch
        usual = min(self.usual_epochs * steps_per_epoch, MAX_USUAL_STEPS)
        return max(usual, steps_per_epoch, MIN_STEPS)

    def lr_scale(self, step: int, step_count: int) -> float:
        """The learning rates' multiplier: a linear warm-up, then a linear decay to zero."""
        return min((step + 1) / (self.warm_up_share * step_count + 1), 1 - step / step_count)

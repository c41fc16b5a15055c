"""The training options that a user can set, and the fixed hyperparameters."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from shortlist_index.errors import InputError

BuiltInTower = Literal["pooled", "attention"]


@dataclass(frozen=True)
class TrainOptions:
    """The options of `train` and `evaluate` that shape the two-tower model."""

    seed: int = 0
    epochs: int | None = None
    """Passes over the log. None picks a number that suits its size, and may stop early."""
    dim: int = 128
    """The width of the item and query vectors."""
    layers: tuple[int, ...] = (256,)
    """The pooled tower's hidden layers."""
    uniform_negatives: int = 512
    batch_size: int | None = None
    """The most examples in a step, over all ranks. None is 512, or 1,024 for attention."""
    logq: bool = True
    device: Literal["cpu", "cuda"] = "cpu"
    tower: str | None = None
    """The user tower: `pooled`, `attention`, or your own as `file.py:Class` or `module:Class`.
    By default it is chosen to suit the log."""
    text_model: str | None = None
    """A sentence encoder in ONNX: a name on Hugging Face, or a folder. By default the live
    release's is kept, and "none" drops it."""

    def __post_init__(self) -> None:
        if self.dim < 2 or min(self.layers, default=0) < 1:
            raise InputError("`dim` takes 2 or more, and `layers` one or more positive sizes.")
        if min(self.seed, self.uniform_negatives) < 0:
            raise InputError("`seed` and `uniform_negatives` cannot be negative.")
        if any(count is not None and count < 1 for count in (self.batch_size, self.epochs)):
            raise InputError("`batch_size` and `epochs` take 1 or more.")
        if self.tower not in (None, "pooled") and self.layers != TrainOptions.layers:
            raise InputError("`layers` shapes the pooled user tower, so `tower` excludes it.")

    @property
    def own_tower(self) -> str | None:
        """The class of the user's own tower. It names code to run, so no release may store it."""
        return None if self.tower in get_args(BuiltInTower) else self.tower


MIN_STEPS = 30
_LINES_OF_A_BASKET, _BASKET_PASSES, _LEAST_BASKET_STEPS = 2, 18, 750


class LogShape(NamedTuple):
    """How a log's training examples are spread. The lines of a basket share one history."""

    examples_per_user: float
    examples_per_history: float

    def most_passes(self) -> int | None:
        """A history of many baskets names its user. Given more passes, the towers learn by heart
        what that user has never bought, which is the very thing that they will be asked to predict.
        """
        if self.examples_per_history < _LINES_OF_A_BASKET:
            return None
        return max(round(_BASKET_PASSES / self.examples_per_user**0.5), 1)


@dataclass(frozen=True)
class Hyperparameters:
    """The settings of training that no option changes."""

    history_length: int = 100
    pools: int = 3
    pool_dropout: float = 0.15
    hidden_dropout: float = 0.3
    attention_layers: int = 3
    attention_dropout: float = 0.15
    id_dropout: float = 0.1
    context_dropout: float = 0.1
    initial_scale: float = 0.1

    temperature: float = 0.1

    bfloat16: bool = True
    """Whether to use mixed precision on a processor where that is quicker."""
    batch_size: int = 512
    window: int = 1
    """A batch holds all the examples of each of its stretches of this many events."""
    usual_epochs: int = 6
    max_usual_steps: int = 6_000
    learning_rate: float = 6e-3
    muon_learning_rate: float = 0
    """If set, Muon trains the user tower's matrices. It halves the steps that attention needs."""
    table_learning_rate: float = 1e-2
    weight_decay: float = 0.05
    warm_up_share: float = 0.05

    final_passes: int = 2
    final_replay: float = 1.0
    """Older examples that the final passes mix in, for each one that was held out."""
    final_lr_scale: float = 0.5
    incremental_lr_scale: float = 0.3

    @classmethod
    def of(cls, tower: str | None) -> "Hyperparameters":
        if tower != "attention":
            return cls()
        return cls(
            temperature=0.06,
            muon_learning_rate=0.01,
            batch_size=1024,
            history_length=64,
            window=64,
        )

    def step_count(self, steps_per_epoch: int, epochs: int | None, shape: LogShape) -> int:
        """By default a small log gets more passes, and a large one fewer, but at least one."""
        if epochs is not None:
            return epochs * steps_per_epoch
        usual = min(self.usual_epochs * steps_per_epoch, self.max_usual_steps)
        if passes := shape.most_passes():
            usual = min(usual, max(passes * steps_per_epoch, _LEAST_BASKET_STEPS))
        return max(usual, steps_per_epoch, MIN_STEPS)

    def final_schedule(self, shape: LogShape) -> tuple[int, float]:
        """The passes over the held-out events, and the multiplier of their learning rates."""
        if shape.most_passes() == 1:
            return 1, self.final_lr_scale / 3
        return self.final_passes, self.final_lr_scale

    def lr_scale(self, step: int, step_count: int) -> float:
        """The learning rates' multiplier: a linear warm-up, then a linear decay to zero."""
        return min((step + 1) / (self.warm_up_share * step_count + 1), 1 - step / step_count)

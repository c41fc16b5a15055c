"""The settings of the one default recipe. docs/training.md gives the reasons."""

from dataclasses import dataclass

MIN_STEPS = 30
AMPLE_STEPS = 6_000


@dataclass(frozen=True)
class Recipe:
    history_length: int = 100
    pools: int = 3
    pool_dropout: float = 0.15
    hidden_dropout: float = 0.3
    id_dropout: float = 0.1
    circumstance_dropout: float = 0.1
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
    final_pace: float = 0.5
    incremental_pace: float = 0.3

    def step_count(self, steps_per_epoch: int, epochs: int | None) -> int:
        """Unless told, give a small log more passes, and a large one fewer, but at least one."""
        if epochs is not None:
            return epochs * steps_per_epoch
        usual = min(self.usual_epochs * steps_per_epoch, AMPLE_STEPS)
        return max(usual, steps_per_epoch, MIN_STEPS)

    def pace(self, step: int, step_count: int) -> float:
        """The share of the learning rates in use: a short rise, then a straight fall to zero."""
        return min((step + 1) / (self.warm_up_share * step_count + 1), 1 - step / step_count)

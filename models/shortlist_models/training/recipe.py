"""The settings of the one default recipe. docs/training.md says what each is worth."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    history_length: int = 100
    pools: int = 4
    hidden_units: int = 256
    dropout: float = 0.3
    id_dropout: float = 0.1
    initial_scale: float = 0.05

    batch_size: int = 512
    uniform_negatives: int = 512
    later_targets: int = 4
    later_weight: float = 0.5
    temperature: float = 0.07

    rate: float = 3e-3
    table_rate: float = 1e-2
    weight_decay: float = 0.05
    table_weight_decay: float = 0.05
    epochs: int = 8

"""Fits the two towers to a log."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from shortlist_models.data.dataset import Dataset
from shortlist_models.examples import Examples
from shortlist_models.features import item_features
from shortlist_models.training.launch import Progress
from shortlist_models.training.model import TwoTowers
from shortlist_models.training.options import TrainOptions
from shortlist_models.training.recipe import Recipe
from shortlist_models.training.towers import ItemTower, UserTower


def fit(
    dataset: Dataset, options: TrainOptions, progress: Progress, recipe: Recipe
) -> tuple[ItemTower, UserTower]:
    torch.set_num_threads(1)  # So that a seed's result does not depend on the number of cores.
    torch.manual_seed(options.seed)
    random = np.random.default_rng(options.seed)
    item_count = len(dataset.items)
    examples = Examples(dataset.events, item_count)
    model = TwoTowers(examples, item_features(dataset.items), options.dim, recipe)
    dense = [*model.users.parameters(), *model.trend.parameters()]
    optimiser = torch.optim.AdamW(dense, weight_decay=recipe.weight_decay, fused=True)

    batches = examples.batches(recipe.batch_size, recipe.history_length, random)
    step_count = recipe.step_count(len(examples), options.epochs)
    with _fast_products():
        for step in range(step_count):
            uniform = random.integers(item_count, size=recipe.uniform_negatives, dtype=np.int32)
            loss = model.loss(next(batches), uniform)
            loss.backward()
            pace = recipe.pace(step, step_count)
            optimiser.param_groups[0]["lr"] = pace * recipe.learning_rate
            optimiser.step()
            optimiser.zero_grad()
            for table in (model.items.ids, model.items.tokens):
                table.step(pace * recipe.table_learning_rate, recipe.weight_decay)
            progress(step + 1, step_count, loss.item())
    model.prepare_to_serve()
    return model.items, model.users


@contextmanager
def _fast_products() -> Iterator[None]:
    """Multiply matrices in bfloat16 on a CPU that has it. Export needs full precision again."""
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")

"""Fits the two towers to a log."""

import math

import numpy as np
import torch
from torch import Tensor

from shortlist_models.data.dataset import Dataset
from shortlist_models.examples import PADDING, Batch, Examples
from shortlist_models.features import item_features
from shortlist_models.training import loss
from shortlist_models.training.launch import Progress
from shortlist_models.training.options import TrainOptions
from shortlist_models.training.recipe import Recipe
from shortlist_models.training.towers import ItemTower, UserTower

MIN_STEPS = 100
WARM_UP_SHARE = 0.05


def fit(
    dataset: Dataset, options: TrainOptions, progress: Progress, recipe: Recipe | None = None
) -> tuple[ItemTower, UserTower]:
    recipe = recipe or Recipe()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(options.seed)
    random = np.random.default_rng(options.seed)
    examples = Examples(dataset.events, len(dataset.items))
    items = ItemTower(item_features(dataset.items), examples.has_events, options.dim, recipe)
    users = UserTower(options.dim, recipe)
    optimiser = torch.optim.AdamW(users.parameters(), weight_decay=recipe.weight_decay, fused=True)

    size = min(recipe.batch_size, len(examples))
    total = math.ceil((options.epochs or recipe.epochs) * len(examples) / size)
    if options.epochs is None:
        total = max(total, MIN_STEPS)
    log_q = loss.log_inclusion(
        torch.from_numpy(examples.target_share), size, recipe.uniform_negatives, len(dataset.items)
    )
    batches = examples.batches(size, recipe.history_length, recipe.later_targets, random)
    for step in range(total):
        uniform = random.integers(len(dataset.items), size=recipe.uniform_negatives, dtype=np.int32)
        value = batch_loss(items, users, next(batches), uniform, log_q, recipe)
        value.backward()
        pace = min((step + 1) / (WARM_UP_SHARE * total + 1), 1 - step / total)
        optimiser.param_groups[0]["lr"] = pace * recipe.rate
        optimiser.step()
        optimiser.zero_grad()
        for table in (items.ids, items.tokens):
            table.step(pace * recipe.table_rate, recipe.table_weight_decay)
        progress(step + 1, total, value.item())
    return items, users.eval()


def batch_loss(
    items: ItemTower,
    users: UserTower,
    batch: Batch,
    uniform: np.ndarray,
    log_q: Tensor,
    recipe: Recipe,
) -> Tensor:
    candidates = np.union1d(batch.targets[:, 0], uniform)
    own = np.hstack([batch.history, batch.targets])
    is_real = own != PADDING
    rows, inverse = np.unique(np.concatenate([candidates, own[is_real]]), return_inverse=True)
    vectors = items.vectors(rows, recipe.id_dropout)
    candidate_places = torch.from_numpy(inverse[: len(candidates)])
    places = torch.zeros(own.shape, dtype=torch.long)
    mask = torch.from_numpy(is_real)
    places[mask] = torch.from_numpy(inverse[len(candidates) :])
    length = recipe.history_length

    pools = []
    for group_places, group_mask in zip(
        places[:, :length].chunk(4), mask[:, :length].chunk(4), strict=True
    ):
        width = max(int(group_mask[-1].sum()), 1)
        pools.append(users.pool(_gather(vectors, group_places[:, -width:]), group_mask[:, -width:]))
    queries = users.mix(torch.cat(pools)) / recipe.temperature

    column = torch.full((len(rows),), -1)
    column[candidate_places] = torch.arange(len(candidates))
    negative = queries @ _gather(vectors, candidate_places).T
    negative = loss.correct_for_sampling(negative, log_q[torch.from_numpy(candidates)])
    negative = loss.mask_own_items(negative, torch.where(mask, column[places], -1))
    positive = (_gather(vectors, places[:, length:]) * queries[:, None]).sum(dim=2)
    losses = loss.sampled_softmax_loss(positive, negative)
    return torch.lerp(losses[:, 0].mean(), losses[:, 1:].mean(), recipe.later_weight)


def _gather(vectors: Tensor, places: Tensor) -> Tensor:
    return vectors.index_select(0, places.flatten()).unflatten(0, places.shape)

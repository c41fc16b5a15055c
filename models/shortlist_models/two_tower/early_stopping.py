"""Watching the held-out events, to stop before the towers learn the log by heart."""

import numpy as np
import torch
from numpy.typing import NDArray

from shortlist_index.arrays import Mask
from shortlist_models.data.dataset import Dataset
from shortlist_models.two_tower.examples import Examples, in_batches
from shortlist_models.two_tower.loss import mask_own_items
from shortlist_models.two_tower.model import TwoTowers
from shortlist_models.two_tower.options import Hyperparameters

MOST_EXAMPLES = 4096
MOST_RIVALS = 16_384


class EarlyStopping:
    def __init__(self, dataset: Dataset, held: Mask, recipe: Hyperparameters) -> None:
        random, item_count = np.random.default_rng(0), len(dataset.items)
        examples = Examples(dataset.events, item_count)
        chosen = random.permutation(np.flatnonzero(held[examples.event]))[:MOST_EXAMPLES]
        batches = [examples.batch(it, recipe.history_length) for it in in_batches(chosen, 1024)]
        # As they would be served: with the newest trend.
        self._batches = [it._replace(weeks_ago=np.zeros_like(it.weeks_ago)) for it in batches]
        self._rivals = random.permutation(item_count)[:MOST_RIVALS].astype(np.int32)
        self._best: NDArray[np.float64] | None = None

    def has_worsened(self, model: TwoTowers) -> bool:
        """Whether the targets rank lower than at the best look so far, by more than chance."""
        if not self._batches:
            return False
        gains = self._gains(model)
        if self._best is None or gains.mean() > self._best.mean():
            self._best = gains
        change = gains - self._best
        return bool(change.mean() < -change.std() / np.sqrt(len(change)))

    @torch.no_grad()
    def _gains(self, model: TwoTowers) -> NDArray[np.float64]:
        """Each target's NDCG among the rivals."""
        model.users.eval()
        ranks = []
        for batch in self._batches:
            logits, own = model.logits(batch, np.union1d(self._rivals, batch.target))
            ranks.append((mask_own_items(logits, own) > logits.gather(1, own[:, -1:])).sum(dim=1))
        model.users.train()
        return 1 / np.log2(torch.cat(ranks).cpu().numpy() + 2)

"""How widely each item is liked."""

import numpy as np

from shortlist_index.arrays import Floats
from shortlist_models.data.dataset import Events
from shortlist_models.timeline import is_discovery


def popularity(events: Events, item_count: int) -> Floats:
    """Count the users with a positive event for each item, so no single user can make a hit."""
    discovered = events.item[is_discovery(events, item_count)]
    return np.bincount(discovered, minlength=item_count).astype(np.float32)

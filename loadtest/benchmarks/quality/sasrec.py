"""RecTools' SASRec on the split by `last`, with a fixed time to train."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from shortlist_models.data.dataset import Dataset
from shortlist_models.data.timeline import hold_out
from shortlist_models.metrics import Estimate, hit_rate, ndcg
from shortlist_models.tokens import Vocabulary

SECONDS = 20 * 60
_KEPT_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**31), "MALLOC_MMAP_THRESHOLD_": str(2**31)}
"""Or else each step would ask the kernel again for the memory of its logits."""
_PEER = Path(__file__).with_name("rectools_peer.py")


def progress(
    dataset: Dataset, python: Path, settings: Mapping[str, float], seconds: float = SECONDS
) -> Iterator[tuple[float, list[Estimate]]]:
    """The seconds that it has trained for, and its HR@10 and NDCG@10 by then.

    Like our towers, it learns from all but each user's last two items, and from the items' tokens.
    """
    events, item_count = dataset.events, len(dataset.items)
    is_tested = hold_out(events, item_count, "last")
    known, targets = events.where(~is_tested), events.where(is_tested)
    attributes = dataset.items.drop_columns("id")
    bags = Vocabulary().grown(attributes).encode(attributes)
    with TemporaryDirectory() as folder:
        np.savez(
            file := Path(folder, "log.npz"),
            user=known.user,
            item=known.item,
            is_learned=~hold_out(known, item_count, "last"),
            tested=targets.user,
            owner=np.repeat(np.arange(item_count), np.diff(bags.offsets)),
            token=bags.tokens,
        )
        command = [python, "-I", "-Wignore", _PEER, file, str(seconds), json.dumps(settings)]
        with subprocess.Popen(
            [*map(str, command)], stdout=subprocess.PIPE, env=os.environ | _KEPT_MEMORY
        ) as peer:
            assert peer.stdout
            for answer in map(json.loads, peer.stdout):
                hits = np.array(answer["items"]) == targets.item[:, None]
                figures = hit_rate(hits), ndcg(hits, np.ones(len(hits), np.int32))
                yield answer["seconds"], [*map(Estimate.of, figures)]
    if peer.returncode:
        sys.exit("RecTools failed. Its error is printed above.")

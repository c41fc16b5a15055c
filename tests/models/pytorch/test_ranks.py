"""This process is rank 0, and starts this module again as rank 1."""

import os
import pickle
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pytest
from torch import distributed

from shortlist_index.errors import ShortlistError
from shortlist_models.two_tower.checkpoint import save_checkpoint
from shortlist_models.two_tower.launch import CHECKPOINT_FILE, TrainingJob, WarmStart, send
from shortlist_models.two_tower.loop import fit
from shortlist_models.two_tower.options import Hyperparameters, TrainOptions
from shortlist_models.two_tower.ranks import Ranks
from tests.models.logs import ignore_progress, make_dataset, make_events, shop

NO_DROPOUT = Hyperparameters(4, pool_dropout=0, hidden_dropout=0, id_dropout=0, context_dropout=0)
NO_DROPOUT = replace(NO_DROPOUT, bfloat16=False)  # Its rounding would hide a real difference.
ONE_PASS = TrainOptions(epochs=1, dim=16, uniform_negatives=5)


def varied_shop():
    """With weights, and users' attributes, so that all three tables learn."""
    dataset = shop()
    weight = np.random.default_rng(0).uniform(1, 5, len(dataset.events)).astype(np.float32)
    users = dataset.users.append_column("country", pa.array(["de", "fr"] * 40))
    return replace(dataset, users=users, events=replace(dataset.events, weight=weight))


def learned(job, folder, ranks):
    """The losses, and all that a checkpoint holds."""
    losses = []
    ranks.broadcast(job)
    save_checkpoint(fit(job, lambda *step: losses.append(step[2]), NO_DROPOUT, ranks), folder)
    with np.load(folder / CHECKPOINT_FILE) as saved:
        return {"losses": np.array(losses), **saved}


@pytest.fixture(scope="module")
def pair(pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with pytest.MonkeyPatch.context() as patch:
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2, "RANK": 0}
        for name, value in meeting.items():
            patch.setenv(name, str(value))
        patch.setenv("LOCAL_WORLD_SIZE", "2")
        command = [sys.executable, "-m", __name__]
        with subprocess.Popen(
            command,
            stdout=subprocess.PIPE,
            cwd=pytestconfig.rootpath,
            env=os.environ | {"RANK": "1"},
        ) as other:
            try:
                yield Ranks.join(), other
            finally:
                other.kill()
        distributed.destroy_process_group()


@pytest.mark.parametrize("case", ["one step", "odd batches", "one example", "from a checkpoint"])
def test_two_ranks_take_the_steps_that_one_takes(pair, tmp_path, case):
    ranks, other = pair
    job = TrainingJob(varied_shop(), ONE_PASS)
    if case == "odd batches":
        job = job._replace(options=replace(ONE_PASS, batch_size=71))
    elif case == "one example":
        job = TrainingJob(make_dataset(make_events([0, 0], [0, 1]), 9), ONE_PASS)
    elif case == "from a checkpoint":
        (before := tmp_path / "before").mkdir()
        learned(job, before, Ranks())
        job = job._replace(
            warm_start=WarmStart(before, np.arange(320) % 4 == 3, in_time_order=True)
        )

    alone, together = learned(job, tmp_path, Ranks()), learned(job, tmp_path, ranks)
    assert pickle.load(other.stdout) == (tmp_path / CHECKPOINT_FILE).read_bytes()
    for name, expected in alone.items():
        if name.startswith("frequency."):
            np.testing.assert_equal(together[name], expected)
        else:  # Adam's moments are among these, and they hold the gradients at their own scale.
            error = np.linalg.norm(together[name].astype(float) - expected)
            assert error <= 0.005 * np.linalg.norm(expected) + 1e-9, name


def test_a_rank_that_dies_between_steps_fails_the_other(pair):
    ranks, other = pair
    ranks.broadcast(job := TrainingJob(shop(), replace(ONE_PASS, epochs=10**9)))
    with pytest.raises(ShortlistError, match="lost touch with another rank"):
        fit(job, lambda *_: other.kill(), NO_DROPOUT, ranks)


if __name__ == "__main__":
    ranks = Ranks.join()
    for job in ranks.jobs():
        with TemporaryDirectory() as folder:
            save_checkpoint(fit(job, ignore_progress, NO_DROPOUT, ranks), Path(folder))
            send(Path(folder, CHECKPOINT_FILE).read_bytes(), sys.stdout.buffer)

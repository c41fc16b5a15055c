"""What one rank sends another."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from shortlist_models.data.dataset import Dataset
from shortlist_models.two_tower.launch import CHECKPOINT_FILE, LAYOUT_FILE, TrainingJob, WarmStart
from shortlist_models.two_tower.options import TrainOptions
from shortlist_models.two_tower.ranks import pack, unpack
from tests.models.logs import make_events


@pytest.fixture
def job(tmp_path):
    for name in (CHECKPOINT_FILE, LAYOUT_FILE):
        (tmp_path / name).write_text(name)
    events = replace(make_events([0, 0, 1], [1, 0, 1]), context=pa.table({"hour": [1, None, 3]}))
    items, users = pa.table({"id": ["a", "b"], "tags": [["x"], None]}), pa.table({"id": ["u", "v"]})
    warm_start = WarmStart(tmp_path, np.array([True, False, True]), in_time_order=True)
    return TrainingJob(Dataset(items, users, events), TrainOptions(layers=(8, 4)), None, warm_start)


def test_a_job_arrives_whole(job, tmp_path):
    (folder := tmp_path / "received").mkdir()
    received = unpack(pack(job), folder)
    assert repr(received) == repr(job._replace(warm_start=job.warm_start._replace(folder=folder)))
    assert all(path.read_text() == path.name for path in folder.iterdir())
    assert len([*folder.iterdir()]) == 2


def test_a_sender_cannot_ask_for_python_objects(job, tmp_path):
    *parts, header = pack(job)
    header = np.frombuffer(header.tobytes().replace(b"<i4", b"O"), np.uint8)
    with pytest.raises(ValueError, match="references"):
        unpack([*parts, header], tmp_path)

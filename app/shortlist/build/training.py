"""`train`: learn the towers from the log."""

from pathlib import Path

from shortlist.build.assemble import Model
from shortlist.build.towers import TowerOptions, describe_tower
from shortlist_models.data.dataset import Dataset
from shortlist_models.training.launch import TOWER_FILE, Progress, train_towers
from shortlist_models.training.options import TrainOptions


def train_model(folder: Path, dataset: Dataset, options: TrainOptions, progress: Progress) -> Model:
    vectors = train_towers(dataset, options, folder, progress)
    return Model(vectors, describe_tower(folder / TOWER_FILE, TowerOptions(), dataset))

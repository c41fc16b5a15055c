"""The checkpoint that a warm start loads: weights, optimisers, estimator and the items' keys.

It is plain arrays and JSON, so opening one runs no code.
"""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from shortlist_index.arrays import Offsets
from shortlist_models.two_tower.examples import WEEK_US, WEEKS
from shortlist_models.two_tower.frequency import FrequencyEstimator
from shortlist_models.two_tower.launch import CHECKPOINT_FILE, LAYOUT_FILE
from shortlist_models.two_tower.model import Layout, TwoTowers

Arrays = Mapping[str, NDArray[Any]]

_MOMENTS = ("exp_avg", "exp_avg_sq")


def save_checkpoint(model: TwoTowers, folder: Path) -> None:
    tensors = {
        f"{name}.{part}": values
        for name, table in model.tables.items()
        for part, values in table.state().items()
    }
    tensors |= model.dense.state_dict()
    for name, parameter in model.dense.named_parameters():
        # Empty for one that has had no gradient, and for Muon's, whose momentum soon comes back.
        state = model.optimiser.state.get(parameter, {})
        tensors |= {f"{name}.{part}": values for part, values in state.items()}
    arrays: dict[str, Any] = {name: values.cpu().numpy() for name, values in tensors.items()}
    arrays |= {f"frequency.{name}": values for name, values in vars(model.frequency).items()}
    np.savez(folder / CHECKPOINT_FILE, keys=model.keys, has_events=model.items.has_events, **arrays)
    (folder / LAYOUT_FILE).write_bytes(msgspec.json.encode(model.layout))


def saved_layout(folder: Path) -> Layout:
    return msgspec.json.decode((folder / LAYOUT_FILE).read_bytes(), type=Layout)


@torch.no_grad()
def restore(model: TwoTowers, before: Layout, folder: Path) -> bool:
    """Load a checkpoint into a model whose items, vocabularies and user tower may have changed.

    Returns whether the user tower was restored. One with other parameters is left as it is.
    """
    with np.load(folder / CHECKPOINT_FILE) as saved:
        _restore_ids(model, saved)
        for name, old, new in [
            ("tokens", before.items, model.layout.items),
            ("told", before.context, model.layout.context),
        ]:
            model.tables[name].weights.zero_()  # A new value must not move its items at random.
            places = old.places_in(new)
            _copy_rows(model, saved, name, np.arange(len(places)), places)
        is_same_tower = _has_same_shapes(model, saved)
        _restore_dense(model, saved, before.week_end, is_same_tower)
        frequency = FrequencyEstimator(
            *(saved[f"frequency.{field.name}"] for field in fields(FrequencyEstimator))
        )
    if 2 * frequency.gap.size >= model.frequency.gap.size:  # Or else the catalogue outgrew it.
        model.frequency = frequency
    return is_same_tower


def _restore_ids(model: TwoTowers, saved: Arrays) -> None:
    """An item that had no events starts from its content, or as it was if it has none."""
    items = model.items
    _, old, new = np.intersect1d(saved["keys"], model.keys, return_indices=True)
    had_events = saved["has_events"][old]
    items.has_events[new[had_events]] = True
    is_trained = had_events | ~items.has_content[new]
    _copy_rows(model, saved, "ids", old[is_trained], new[is_trained])


def _copy_rows(model: TwoTowers, saved: Arrays, table: str, old: Offsets, new: Offsets) -> None:
    for part, values in model.tables[table].state().items():
        values[torch.as_tensor(new)] = torch.as_tensor(saved[f"{table}.{part}"][old])


def _restore_dense(model: TwoTowers, saved: Arrays, week_end: int | None, with_tower: bool) -> None:
    weeks = np.arange(WEEKS + 1)
    if week_end is not None and model.layout.week_end is not None:
        # Each week has grown older, and the new ones start as the newest was.
        weeks = np.clip(weeks - (model.layout.week_end - week_end) // WEEK_US, 0, WEEKS)
    modules = model.dense if with_tower else nn.ModuleDict({"trend": model.trend})
    for name, values in modules.state_dict(keep_vars=True).items():
        rows = weeks if values is model.trend.shifts else ...
        values.copy_(torch.as_tensor(saved[name][rows]))
        if f"{name}.step" in saved:
            moments = {part: torch.as_tensor(saved[f"{name}.{part}"][rows]) for part in _MOMENTS}
            step = torch.as_tensor(saved[f"{name}.step"])
            model.optimiser.state[values] = {"step": step, **moments}


def _has_same_shapes(model: TwoTowers, saved: Arrays) -> bool:
    """Whether the saved user tower has exactly the parameters and buffers of this one."""
    shapes = {f"users.{name}": values.shape for name, values in model.users.state_dict().items()}
    return shapes == {
        name: saved[name].shape
        for name in saved
        if name.startswith("users.") and name.rpartition(".")[0] not in saved  # Not Adam's state.
    }

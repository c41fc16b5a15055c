"""Matching an ONNX tower's inputs to feeds, and copying it into a release."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import onnx

from shortlist_index.catalogue.filters import field_kind
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import Dataset
from shortlist_models.runtime.feeds import (
    FEEDS,
    HISTORY_FEEDS,
    NAMED_FEEDS,
    Numbering,
    TowerSettings,
)
from shortlist_models.runtime.session import open_session

_USUAL_HISTORY_LENGTH = 50


@dataclass(frozen=True)
class TowerOptions:
    feeds: Mapping[str, str] = field(default_factory=dict)
    """By input, for those that are not named as a feed is."""
    defaults: Mapping[str, str] = field(default_factory=dict)
    """By feed or input."""
    history_length: int | None = None
    padding_side: Literal["left", "right"] | None = None
    item_rows: Numbering = field(default_factory=Numbering)
    user_rows: Numbering = field(default_factory=Numbering)


def describe_tower(path: Path, options: TowerOptions, dataset: Dataset) -> TowerSettings:
    inputs = open_session(path).get_inputs()
    names = [it.name for it in inputs]
    for name in options.feeds.keys() - set(names):
        raise InputError(f"--feed names {name!r}, but the tower's inputs are: {', '.join(names)}.")
    feeds = {name: options.feeds.get(name, name) for name in names}
    for name, feed in feeds.items():
        _check_feed(name, feed, dataset)
    defaults = {feeds.get(name, name): value for name, value in options.defaults.items()}
    for feed in defaults.keys() - set(feeds.values()):
        raise InputError(
            f"--default names {feed!r}, but the feeds are: {', '.join(feeds.values())}."
        )
    histories = [it for it in inputs if feeds[it.name] in HISTORY_FEEDS]
    return TowerSettings(
        feeds,
        _history_length(histories, options.history_length),
        options.padding_side or "left",
        options.item_rows,
        options.user_rows,
        dict(defaults),
    )


def copy_tower(source: Path, target: Path) -> None:
    """Gather its weights, wherever they were, into one file that workers map and share."""
    weights = f"{target.name}.data"
    onnx.save(onnx.load(source), target, save_as_external_data=True, location=weights)


def _check_feed(name: str, feed: str, dataset: Dataset) -> None:
    if feed not in FEEDS and not feed.startswith(NAMED_FEEDS):
        raise InputError(
            f"The tower's input {name!r} has no feed. Pass --feed {name}=FEED, with one of: "
            f"{', '.join(FEEDS)}, user.NAME, context.NAME."
        )
    if feed == "user_row" and not dataset.listed_users:
        raise InputError(f"The tower's input {name!r} is a row of the users file. Pass --users.")
    if feed.startswith("user."):
        usable = [
            it.name for it in dataset.users.schema if field_kind(it.type) not in ("list", "time")
        ]
        if feed.removeprefix("user.") not in usable:
            raise InputError(
                f"The tower's input {name!r} is fed {feed}, but the text, number and boolean "
                f"columns of --users are: {', '.join(usable)}."
            )


def _history_length(histories: list[Any], given: int | None) -> int:
    for it in histories:
        if len(it.shape) < 2:
            raise InputError(f"The tower's input {it.name!r} needs the shape [batch, length, ...].")
    fixed = {it.shape[1] for it in histories if isinstance(it.shape[1], int)}
    if given and fixed - {given}:
        raise InputError(f"--history-length is {given}, but the tower takes {min(fixed)}. Drop it.")
    return given or min(fixed, default=_USUAL_HISTORY_LENGTH)

"""Matching the inputs of an ONNX tower or ranker to feeds, and copying it into a release."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import pyarrow as pa
from onnx.external_data_helper import set_external_data

from shortlist_index.catalogue.filters import field_kind
from shortlist_index.errors import InputError
from shortlist_models.data.dataset import Dataset
from shortlist_models.onnx.feeds import (
    FEEDS,
    HISTORY_FEEDS,
    ID_FEEDS,
    NAMED_FEEDS,
    VECTOR_FEEDS,
    Input,
    Numbering,
    TowerSettings,
)
from shortlist_models.onnx.session import numpy_type, open_session
from shortlist_models.ranker.model import CANDIDATE_FEEDS, Features, RankerSettings

_USUAL_HISTORY_LENGTH = 50
_LARGEST_INLINE_BYTES = 1024
_VALUES_AT_ONCE = 100_000


@dataclass(frozen=True)
class TowerOptions:
    """How the inputs of an ONNX tower or ranker are fed."""

    feeds: Mapping[str, str] = field(default_factory=dict)
    """By input, for those that are not named as a feed is."""
    defaults: Mapping[str, str] = field(default_factory=dict)
    """By feed or input."""
    history_length: int | None = None
    padding_side: Literal["left", "right"] | None = None
    row_offset: int | None = None
    padding_row: int | None = None
    unknown_row: int | None = None
    user_row_offset: int | None = None
    unknown_user_row: int | None = None


def describe_tower(path: Path, options: TowerOptions, dataset: Dataset) -> TowerSettings:
    return _describe_inputs(open_session(path).get_inputs(), options, dataset)


def describe_ranker(path: Path, options: TowerOptions, dataset: Dataset) -> RankerSettings:
    inputs = open_session(path).get_inputs()
    feeds = {spec.name: options.feeds.get(spec.name, spec.name) for spec in inputs}
    computed = {name: feed for name, feed in feeds.items() if feed in Features._fields}
    listed = {
        name: CANDIDATE_FEEDS[feed] for name, feed in feeds.items() if feed in CANDIDATE_FEEDS
    }
    own = [spec for spec in inputs if spec.name not in computed | listed]
    named = {name: feed for name, feed in options.feeds.items() if name not in computed | listed}
    # Candidates are never padded, so nothing can be taken for padding.
    unpadded = replace(options, feeds=listed, defaults={}, history_length=None)
    unpadded = replace(unpadded, padding_row=options.padding_row or 0)
    try:
        return RankerSettings(
            _describe_inputs(own, replace(options, feeds=named), dataset),
            _describe_inputs([spec for spec in inputs if spec.name in listed], unpadded, dataset),
            computed,
        )
    except InputError as error:
        more = ", ".join([*CANDIDATE_FEEDS, *Features._fields])
        raise InputError(f"--ranker is fed as a tower is, and also takes {more}. {error}") from None


def options_for(path: Path | None, options: TowerOptions, other: Path | None) -> TowerOptions:
    """One model's share of the options, when a tower and a ranker are imported together."""
    if other is None:
        return options
    if path is None:
        return TowerOptions()
    own, others = (_input_names(file, options) for file in (path, other))

    def share(given: Mapping[str, str]) -> dict[str, str]:
        return {name: value for name, value in given.items() if name in own or name not in others}

    return replace(options, feeds=share(options.feeds), defaults=share(options.defaults))


def _input_names(path: Path, options: TowerOptions) -> set[str]:
    names = {spec.name for spec in open_session(path).get_inputs()}
    return names | {options.feeds.get(name, name) for name in names}


def _describe_inputs(inputs: list[Any], options: TowerOptions, dataset: Dataset) -> TowerSettings:
    """Raises InputError unless every input can be fed, for every item and user."""
    names = [spec.name for spec in inputs]
    for name in options.feeds.keys() - set(names):
        raise InputError(f"--feed names {name!r}, but the tower's inputs are: {', '.join(names)}.")
    feeds = {name: options.feeds.get(name, name) for name in names}
    for spec in inputs:
        _check_feed(spec.name, feeds[spec.name], dataset)
        _check_batch(spec.name, spec.shape)
    histories = [spec for spec in inputs if feeds[spec.name] in HISTORY_FEEDS]
    settings = TowerSettings(
        feeds,
        _history_length(histories, options.history_length),
        # A model that is told the length reads that many entries from the start.
        options.padding_side or ("right" if "history_length" in feeds.values() else "left"),
        _item_rows(options, feeds.values()),
        _user_rows(options, feeds.values()),
        _defaults(options.defaults, feeds),
    )
    for spec in inputs:
        fed = Input(spec.name, feeds[spec.name], numpy_type(spec), len(spec.shape), settings)
        _check_default(fed)
        if fed.feed in ID_FEEDS:
            _check_ids(fed, dataset)
        elif fed.feed.startswith("user."):
            _check_values(fed, dataset.users)
    return settings


def check_width(path: Path, settings: TowerSettings, width: int) -> None:
    for spec in open_session(path).get_inputs():
        taken = spec.shape[-1]
        if settings.feeds[spec.name] in VECTOR_FEEDS and isinstance(taken, int) and taken != width:
            raise InputError(
                f"The tower's input {spec.name!r} takes vectors of width {taken}, but the item "
                f"vectors have width {width}. Export both from one model."
            )


def copy_onnx(source: Path, target: Path) -> None:
    """Copy a model, and gather its weights into one file that workers map and share."""
    try:
        model = onnx.load(source, format="protobuf")
    except Exception as error:  # Protobuf's errors and ONNX's share no narrower base.
        raise InputError(f"{source} cannot be read with its weights: {error}") from None
    # Not `save_as_external_data`, which fails if the working folder has a file of that name.
    weights = target.with_name(f"{target.name}.data")
    for tensor in model.graph.initializer:
        if len(tensor.raw_data) > _LARGEST_INLINE_BYTES:
            set_external_data(tensor, weights.name)
    weights.touch()  # ONNX would make it unreadable to a server that runs as another user.
    onnx.save(model, target)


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
            column.name
            for column in dataset.users.schema
            if field_kind(column.type) not in ("list", "time", "vector")
        ]
        if feed.removeprefix("user.") not in usable:
            raise InputError(
                f"The tower's input {name!r} is fed {feed}, but the text, number and boolean "
                f"columns of --users are: {', '.join(usable)}."
            )


def _check_batch(name: str, shape: list[int | str | None]) -> None:
    if not shape or (isinstance(shape[0], int) and shape[0] != 1):
        raise InputError(
            f"The tower's input {name!r} has the shape {shape}, but its first axis must be the "
            "batch, and either dynamic or 1. In PyTorch, export it with `dynamic_shapes`."
        )


def _check_default(fed: Input) -> None:
    try:
        _ = fed.default
    except (ValueError, OverflowError):
        raise InputError(
            f"--default {fed.feed} is {fed.settings.defaults[fed.feed]!r}, but the tower's input "
            f"{fed.name!r} takes {fed.dtype}."
        ) from None


def _check_ids(fed: Input, dataset: Dataset) -> None:
    if fed.dtype == "O":
        return
    if fed.dtype == np.bool_:
        raise InputError(f"The tower's input {fed.name!r} takes booleans, so it can't be fed ids.")
    noun, table = ("user", dataset.users) if fed.feed == "user_id" else ("item", dataset.items)
    for id in _each(table["id"]):
        if fed.cast_id(id) is None:
            raise InputError(
                f"The tower's input {fed.name!r} takes ids as {fed.dtype}, and the {noun} {id!r} "
                f"is no plain integer of that size. If the model knows each {noun} by its place "
                "in the file, --feed that input history_rows, seed_row or user_row."
            )


def _check_values(fed: Input, users: pa.Table) -> None:
    name = fed.feed.removeprefix("user.")
    column = users[name]
    if fed.dtype == "O" and column.type not in (pa.string(), pa.int64()):
        raise InputError(
            f"The tower's input {fed.name!r} takes text, but {name!r} of --users was read as "
            f"{column.type}. Pass --text-cols {name} to keep it as written."
        )
    for value in _each(column.unique().drop_null()):
        try:
            fed.cast(value)
        except (ValueError, OverflowError):
            raise InputError(
                f"The tower's input {fed.name!r} takes {fed.dtype}, but {name!r} of --users holds "
                f"{value!r}. Give the file the values that the model was trained on."
            ) from None


def _each(values: pa.Array | pa.ChunkedArray) -> Iterator[Any]:
    for start in range(0, len(values), _VALUES_AT_ONCE):
        yield from values.slice(start, _VALUES_AT_ONCE).to_pylist()


def _defaults(given: Mapping[str, str], feeds: Mapping[str, str]) -> dict[str, Any]:
    defaults = {feeds.get(name, name): value for name, value in given.items()}
    open_to = [feed for feed in feeds.values() if feed in ID_FEEDS or feed.startswith(NAMED_FEEDS)]
    for feed in defaults.keys() - set(open_to):
        raise InputError(
            f"--default names {feed!r}, but this tower's feeds that take a default are: "
            f"{', '.join(open_to) or 'none'}."
        )
    return defaults


def _item_rows(options: TowerOptions, feeds: Collection[str]) -> Numbering:
    knows_padding = "history_mask" in feeds or "history_length" in feeds
    unmasked = "seed_row" in feeds or ("history_rows" in feeds and not knows_padding)
    if unmasked and options.row_offset is None and options.padding_row is None:
        raise InputError(
            "Row 0 would stand for both padding and the first item. Say how training numbered "
            "them, with --row-offset (often 1) or --padding-row."
        )
    padding = options.padding_row or 0
    unknown = padding if options.unknown_row is None else options.unknown_row
    return Numbering(options.row_offset or 0, padding, unknown)


def _user_rows(options: TowerOptions, feeds: Collection[str]) -> Numbering:
    if "user_row" in feeds and not options.user_row_offset and options.unknown_user_row is None:
        raise InputError(
            "Row 0 would stand for both the first user and everyone whom --users does not list. "
            "Say how training numbered them, with --user-row-offset or --unknown-user-row."
        )
    return Numbering(options.user_row_offset or 0, unknown=options.unknown_user_row or 0)


def _history_length(histories: list[Any], given: int | None) -> int:
    for spec in histories:
        if len(spec.shape) < 2:
            raise InputError(
                f"The tower's input {spec.name!r} needs the shape [batch, length, ...]."
            )
    fixed = {spec.shape[1] for spec in histories if isinstance(spec.shape[1], int)}
    if given and fixed - {given}:
        raise InputError(f"--history-length is {given}, but the tower takes {min(fixed)}. Drop it.")
    return given or min(fixed, default=_USUAL_HISTORY_LENGTH)

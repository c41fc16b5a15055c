"""Feeds: the values that can fill a model's inputs, as `import --feed` names them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import NO_HITS, NO_ROWS, Floats, Rows, Times
from shortlist_index.kernels.compiler import kernel
from shortlist_index.times import SECOND

Scalar = str | int | float | bool
TOWER_FILE = "user_tower.onnx"

PADDING = -1
_NO_TIMES = np.zeros(0, np.int64)

HISTORY_FEEDS = (
    "history_ids",
    "history_rows",
    "history_vectors",
    "history_mask",
    "history_weights",
    "history_gaps",
)
FEEDS = (
    *HISTORY_FEEDS,
    "history_length",
    "seed_id",
    "seed_row",
    "seed_vector",
    "user_id",
    "user_row",
)
NAMED_FEEDS = ("user.", "context.")
ID_FEEDS = ("history_ids", "seed_id", "user_id")
VECTOR_FEEDS = ("history_vectors", "seed_vector")


class Numbering(msgspec.Struct, frozen=True):
    """The row numbers that a model gave to the lines of a file in training."""

    offset: int = 0
    padding: int = 0
    unknown: int = 0


class TowerSettings(msgspec.Struct, frozen=True):
    """How each of an ONNX model's inputs is fed."""

    feeds: dict[str, str]
    """The feed of each input."""
    history_length: int
    padding_side: Literal["left", "right"] = "left"
    item_rows: Numbering = Numbering()
    user_rows: Numbering = Numbering()
    defaults: dict[str, Scalar] = {}
    """By feed: what stands for a missing value, and for padding among ids."""

    def takes_seed(self) -> bool:
        return any(feed.startswith("seed") for feed in self.feeds.values())


class UserState(NamedTuple):
    """The user, history and context of one request, as a model may read them."""

    history: Rows
    """The items of the user's positive events, oldest first."""
    seeds: Rows = NO_ROWS
    id: str | None = None
    row: int = -1
    """Negative for a user that the release doesn't know."""
    written: Mapping[str, Any] = {}
    """The user's fields that are newer than the release."""
    context: Mapping[str, Scalar] = {}
    weights: Floats = NO_HITS.scores
    """How much each item of the history counts, as `damped` gives it."""
    times: Times = _NO_TIMES
    """Of the history's events, or 0 where there is none."""

    def history_then_seeds(self, length: int) -> Rows:
        """The latest items, if the seeds follow the history."""
        own = self.history[-length:]
        return np.concatenate([own, self.seeds])[-length:] if len(self.seeds) else own

    def weights_then_seeds(self, length: int) -> Floats:
        """The latest weights, if the seeds follow the history. A seed gets the history's mean."""
        own = self.weights[-length:]
        if not len(self.seeds):
            return own
        usual = np.full(len(self.seeds), own.mean() if len(own) else 1, np.float32)
        return np.concatenate([own, usual])[-length:]

    def gaps_then_seeds(self, length: int) -> Floats:
        """The latest gaps between events, if the seeds follow the history at once."""
        own = gaps_of(self.times[-length - 1 :])
        return np.concatenate([own, np.zeros(len(self.seeds), np.float32)])[-length:]


@kernel
def damped(weights: Floats) -> Floats:
    """Events' weights as a history counts them, so that one huge order does not drown the rest."""
    return np.minimum(np.maximum(np.sqrt(weights), np.float32(0.1)), np.float32(10))


@kernel
def gaps_of(times: Times) -> Floats:
    """The seconds since the event before, or 0 if either has no time."""
    gaps = np.zeros(len(times), np.float32)
    for event in range(1, len(times)):
        if times[event] and times[event - 1]:
            gaps[event] = max(times[event] - times[event - 1], 0) / SECOND
    return gaps


class Tables(Protocol):
    """Look-ups by the rows of a release. A negative row gives zeros, None or -1."""

    def item_vectors(self, rows: Rows) -> Floats: ...
    def item_ids(self, rows: Rows) -> list[str | None]: ...
    def item_lines(self, rows: Rows) -> Rows:
        """Where each item was in the items file."""

    def user_lines(self, rows: Rows) -> Rows: ...
    def user_values(self, users: Sequence[UserState], name: str) -> list[Scalar | None]: ...


class Batch(msgspec.Struct, frozen=True):
    """A batch of requests, with the tables that their feeds are looked up in."""

    users: Sequence[UserState]
    history: Rows
    """[B, L], padded."""
    tables: Tables

    def seed(self) -> Rows:
        return np.array([p.seeds[-1] if len(p.seeds) else PADDING for p in self.users], np.int32)

    def user(self) -> Rows:
        return np.array([user.row for user in self.users], np.int32)


@dataclass(frozen=True)
class Input:
    """One input of an ONNX model, and the feed that fills it."""

    name: str
    feed: str
    dtype: np.dtype[Any]
    rank: int
    settings: TowerSettings
    item_lengths: Floats | None = None
    """By line, where the release keeps at unit length the vectors that the model knew unscaled."""

    @cached_property
    def default(self) -> Scalar:
        return self.cast(self.settings.defaults.get(self.feed, "" if self.dtype == "O" else 0))

    def fill(self, batch: Batch) -> NDArray[Any]:
        values = np.asarray(self._source(batch), self.dtype)
        if self.feed in HISTORY_FEEDS:
            values = values.reshape(batch.history.shape + values.shape[1:])
        return values[..., None] if values.ndim < self.rank else values

    def cast(self, value: Scalar) -> Scalar:
        """The value in this input's type. Raises ValueError if it has no such form."""
        if self.dtype.kind == "O":
            return value if isinstance(value, str) else msgspec.json.encode(value).decode()
        kind: Callable[..., Any] = {"f": float, "b": bool}.get(self.dtype.kind, int)
        plain = int(value) if isinstance(value, bool) else value
        number: Scalar = msgspec.convert(plain, kind, strict=False)
        if kind is not bool and not self._limits[0] <= float(number) <= self._limits[1]:
            raise ValueError(f"out of range for {self.dtype}")
        return number

    def cast_id(self, id: str) -> Scalar | None:
        """None if this input takes numbers and the id is none: 007 must not be taken for 7."""
        if self.dtype.kind == "O":
            return id
        with suppress(ValueError):
            number = int(id)
            if str(number) == id and self._limits[0] <= number <= self._limits[1]:
                return number
        return None

    @cached_property
    def _limits(self) -> tuple[float, float]:
        if self.dtype.kind != "f":
            return np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        floats = np.finfo(self.dtype)
        # Past 2 ** 24, a float32 would give two ids one value.
        largest = 2 ** (floats.nmant + 1) if self.feed in ID_FEEDS else float(floats.max)
        return -largest, largest

    @cached_property
    def _source(self) -> Callable[[Batch], Any]:
        """What gives the feed's values. For the history, they are laid end to end."""
        subject, _, name = self.feed.partition(".")
        sources: dict[str, Callable[[Batch], Any]] = {
            "history_ids": lambda batch: self._item_ids(batch, batch.history.ravel()),
            "history_rows": lambda batch: self._item_rows(batch, batch.history.ravel()),
            "history_vectors": lambda batch: self._item_vectors(batch, batch.history.ravel()),
            "history_mask": lambda batch: batch.history.ravel() != PADDING,
            "history_weights": partial(self._laid_out, UserState.weights_then_seeds),
            "history_gaps": partial(self._laid_out, UserState.gaps_then_seeds),
            "history_length": lambda batch: np.count_nonzero(batch.history != PADDING, axis=1),
            "seed_id": lambda batch: self._item_ids(batch, batch.seed()),
            "seed_row": lambda batch: self._item_rows(batch, batch.seed()),
            "seed_vector": lambda batch: self._item_vectors(batch, batch.seed()),
            "user_id": lambda batch: self._ids([user.id for user in batch.users]),
            "user_row": self._user_rows,
            "user": lambda batch: self._or_default(batch.tables.user_values(batch.users, name)),
            "context": lambda batch: self._or_default([u.context.get(name) for u in batch.users]),
        }
        return sources[subject]

    def _item_ids(self, batch: Batch, rows: Rows) -> list[Scalar]:
        return self._ids(batch.tables.item_ids(rows))

    def _item_rows(self, batch: Batch, rows: Rows) -> NDArray[np.int64]:
        numbering = self.settings.item_rows
        numbers = _numbered(batch.tables.item_lines(rows), numbering)
        return np.where(rows == PADDING, numbering.padding, numbers)

    def _item_vectors(self, batch: Batch, rows: Rows) -> Floats:
        vectors = batch.tables.item_vectors(rows)
        if self.item_lengths is None:
            return vectors
        return vectors * self.item_lengths[batch.tables.item_lines(rows), None]

    def _user_rows(self, batch: Batch) -> NDArray[np.int64]:
        return _numbered(batch.tables.user_lines(batch.user()), self.settings.user_rows)

    def _laid_out(self, latest: Callable[[UserState, int], Floats], batch: Batch) -> Floats:
        """A value for each event, laid out as the history is."""
        values, length = np.zeros(batch.history.size, np.float32), batch.history.shape[1]
        for index, user in enumerate(batch.users):
            is_apart = len(user.seeds) and self.settings.takes_seed()
            own = latest(user._replace(seeds=NO_ROWS) if is_apart else user, length)
            start = index * length + (length - len(own)) * (self.settings.padding_side == "left")
            values[start : start + len(own)] = own
        return values

    def _ids(self, ids: Sequence[str | None]) -> list[Scalar]:
        values = (None if id is None else self.cast_id(id) for id in ids)
        return [self.default if value is None else value for value in values]

    def _or_default(self, values: Sequence[Scalar | None]) -> list[Scalar]:
        return [self.default if value is None else self.cast(value) for value in values]


def _numbered(lines: Rows, numbering: Numbering) -> NDArray[np.int64]:
    return np.where(lines < 0, numbering.unknown, lines.astype(np.int64) + numbering.offset)

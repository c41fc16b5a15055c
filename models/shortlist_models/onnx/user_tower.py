"""The user towers at serving time, which turn a request into a query vector."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from shortlist_index.arrays import Matrix, Rows
from shortlist_index.errors import InputError
from shortlist_index.store.files import load_array
from shortlist_models.onnx.feeds import PADDING, Batch, Input, Tables, TowerSettings, UserState
from shortlist_models.onnx.session import Inputs, ModelError, Session, numpy_type, open_session

ITEM_LENGTHS_FILE = "item_lengths.npy"
"""Beside a tower that needs it: see `Input.item_lengths`."""


class UserTower(Protocol):
    """A user tower, as the request path calls it."""

    history_length: int

    def check(self, user: UserState) -> None:
        """Refuse a request whose context the tower cannot take."""

    def knows(self, user: UserState) -> bool:
        """Whether the request holds anything, beyond seeds, that this tower is made to read."""

    def embed(self, users: Sequence[UserState], tables: Tables) -> Matrix:
        """One query vector each. Raises ModelError if any of them makes the model fail."""


class MeanTower:
    """The tower for vectors that came without one: a weighted mean that favours the latest."""

    history_length = 50
    _HALF_LIFE_EVENTS = 10

    def __init__(self) -> None:
        ages = np.arange(self.history_length, dtype=np.float32)[::-1]
        self._weights = 0.5 ** (ages / self._HALF_LIFE_EVENTS)

    def check(self, user: UserState) -> None:
        pass

    def knows(self, user: UserState) -> bool:
        return len(user.history) > 0

    def embed(self, users: Sequence[UserState], tables: Tables) -> Matrix:
        means = []
        for user in users:
            rows = user.history_then_seeds(self.history_length)
            weights = self._weights[-len(rows) :] * user.weights_then_seeds(self.history_length)
            means.append(weights @ tables.item_vectors(rows) / weights.sum())
        return np.array(means, np.float32)


class FedModel:
    """An ONNX model whose inputs are fed by name."""

    def __init__(self, path: Path, settings: TowerSettings) -> None:
        self.history_length = settings.history_length
        self._pads_left = settings.padding_side == "left"
        self._session = open_session(path)
        self._output = [self._session.get_outputs()[0].name]
        lengths_file = path.with_name(ITEM_LENGTHS_FILE)
        self._lengths = load_array(lengths_file) if lengths_file.exists() else None
        self._inputs = self._inputs_for(settings)
        self._takes_batches = all(node.shape[0] != 1 for node in self._session.get_inputs())
        self._takes_seed = settings.takes_seed()
        self._context = {
            input.feed.removeprefix("context."): input
            for input in self._inputs
            if input.feed.startswith("context.")
        }

    def check(self, user: UserState) -> None:
        for name in self._context.keys() & user.context.keys():
            try:
                self._context[name].cast(user.context[name])
            except (ValueError, OverflowError):
                raise InputError(
                    f"`context.{name}` is {user.context[name]!r}, but the model takes "
                    f"{self._context[name].dtype} there."
                ) from None

    def call_for(self, users: Sequence[UserState], tables: Tables) -> tuple[list[str], Inputs]:
        """The arguments of the session's `run`, for as many of them as it takes at once."""
        users = users if self._takes_batches else users[:1]
        batch = Batch(users, self._padded_histories(users), tables)
        return self._output, {input.name: input.fill(batch) for input in self._inputs}

    def _inputs_for(self, settings: TowerSettings) -> list[Input]:
        return [
            Input(node.name, feed, numpy_type(node), len(node.shape), settings, self._lengths)
            for node in self._session.get_inputs()
            if (feed := settings.feeds.get(node.name))
        ]

    def _padded_histories(self, users: Sequence[UserState]) -> Rows:
        length = self.history_length
        padded = np.empty((len(users), length), np.int32)
        padded.fill(PADDING)  # Quicker than np.full.
        for index, user in enumerate(users):
            # To a tower with no input for it, the item on screen is the latest of the history.
            rows = user.history[-length:] if self._takes_seed else user.history_then_seeds(length)
            start = length - len(rows) if self._pads_left else 0
            padded[index, start : start + len(rows)] = rows
        return padded


class OnnxTower(FedModel):
    """A user tower in an ONNX file, trained by Shortlist or imported."""

    def __init__(self, path: Path, settings: TowerSettings) -> None:
        super().__init__(path, settings)
        feeds = settings.feeds.values()
        self._takes_user = any(feed.startswith("user") for feed in feeds)
        self._takes_user_id = "user_id" in feeds

    def knows(self, user: UserState) -> bool:
        return (
            len(user.history) > 0
            or (self._takes_seed and len(user.seeds) > 0)
            or (self._takes_user and (user.row >= 0 or bool(user.written)))
            or (self._takes_user_id and user.id is not None)
            or not self._context.keys().isdisjoint(user.context)
        )

    def embed(self, users: Sequence[UserState], tables: Tables) -> Matrix:
        if len(users) > 1 and not self._takes_batches:
            return np.concatenate([self.embed([user], tables) for user in users])
        try:
            vectors = self._session.run(*self.call_for(users, tables))[0]
            return np.ascontiguousarray(vectors, np.float32)
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise ModelError(f"The user tower failed: {error}") from error

    def run_through(self, wrap: Callable[[Session], Session]) -> None:
        """Use a session that wraps this one, such as one that tries a GPU first."""
        self._session = wrap(self._session)

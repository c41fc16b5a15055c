"""The ranker at serving time, built-in or imported. One call scores all the candidates."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from shortlist_index.arrays import Floats, Matrix, Rows
from shortlist_models.metrics import Estimate
from shortlist_models.onnx.feeds import Batch, Tables, TowerSettings, UserState
from shortlist_models.onnx.session import ModelError, numpy_type
from shortlist_models.onnx.user_tower import FedModel

RANKER_FILE = "ranker.onnx"

CANDIDATE_FEEDS = {f"candidate_{form}": f"history_{form}" for form in ("ids", "rows", "vectors")}
"""Each is filled as that feed of a tower is, with the candidates for a history."""


class RankerSettings(msgspec.Struct, frozen=True):
    """How each of a ranker's inputs is fed."""

    fed: TowerSettings
    """For the inputs that a tower could have too."""
    candidates: TowerSettings
    """For those of CANDIDATE_FEEDS."""
    computed: dict[str, str]
    """For those that take a field of `Features`."""
    offsets: list[float] = []
    """The position tower, which serving leaves out: what each slot adds to the log-odds."""


class RankerReport(msgspec.Struct, frozen=True):
    """A comparison of the build's own ranker with the blend, on the latest impressions."""

    outcome: Literal["used", "no better", "too few", "no times"]
    impressions: int = 0
    loss_saved: Estimate | None = None
    gauc: float | None = None
    blend_gauc: float | None = None
    attention: dict[int, float] = {}
    """By position: the clicks that an item gets there, as a share of those at the top."""


class Features(NamedTuple):
    """The features that retrieval computes for a ranker, named as their feeds are."""

    candidate_features: Matrix
    """[candidates, features]."""
    user_features: Floats
    query_vector: Floats


class Ranker(FedModel):
    """An ONNX model that gives each candidate a probability of being clicked."""

    def __init__(self, path: Path, settings: RankerSettings) -> None:
        super().__init__(path, settings.fed)
        self.settings = settings
        self._of_candidates = self._inputs_for(settings.candidates)
        self._computed = [
            (node.name, Features._fields.index(settings.computed[node.name]), numpy_type(node))
            for node in self._session.get_inputs()
            if node.name in settings.computed
        ]

    def probabilities(
        self, user: UserState, rows: Rows, features: Features, tables: Tables
    ) -> Floats:
        """The probability of a click on each row, in the first position. Raises ModelError."""
        try:
            inputs: dict[str, NDArray[Any]] = {
                name: np.ascontiguousarray(features[field][None], dtype)
                for name, field, dtype in self._computed
            }
            if self._inputs:
                inputs |= self.call_for([user], tables)[1]
            for input in self._of_candidates:
                inputs[input.name] = input.fill(Batch([user], rows[None], tables))
            probabilities = np.asarray(
                self._session.run(self._output, inputs)[0], np.float32
            ).ravel()
        except Exception as error:  # ONNX Runtime's errors share no narrower base.
            raise ModelError(f"The ranker failed: {error}") from error
        if len(probabilities) != len(rows):
            raise ModelError(
                f"The ranker gave {len(probabilities)} values for {len(rows)} candidates."
            )
        if not 0 <= probabilities.min() <= probabilities.max() <= 1:
            raise ModelError(
                f"The ranker gave values from {probabilities.min():.4g} "
                f"to {probabilities.max():.4g}, "
                "which are not probabilities."
            )
        return probabilities

"""Running a ranker, Shortlist's own or an imported one: one call for all of a request's items."""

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

CANDIDATE_FEEDS = {f"candidate_{it}": f"history_{it}" for it in ("ids", "rows", "vectors")}
"""Each is filled as that feed of a tower is, with the candidates for a history."""


class RankerSettings(msgspec.Struct, frozen=True):
    fed: TowerSettings
    """For the inputs that a tower could have too."""
    candidates: TowerSettings
    """For those of CANDIDATE_FEEDS."""
    computed: dict[str, str]
    """For those that take a field of `Features`."""
    offsets: list[float] = []
    """The position tower, which serving leaves out: what each slot adds to the log-odds."""


class RankerReport(msgspec.Struct, frozen=True):
    """How a build's own ranker did against the blend, on the latest impressions."""

    outcome: Literal["used", "no better", "too few", "no times"]
    impressions: int = 0
    loss_saved: Estimate | None = None
    gauc: float | None = None
    blend_gauc: float | None = None
    attention: dict[int, float] = {}
    """By position: the clicks that an item gets there, as a share of those at the top."""


class Features(NamedTuple):
    """What retrieval works out for a ranker, under the names of their feeds."""

    candidate_features: Matrix
    """[candidates, features]."""
    user_features: Floats
    query_vector: Floats


class Ranker(FedModel):
    def __init__(self, path: Path, settings: RankerSettings) -> None:
        super().__init__(path, settings.fed)
        self.settings = settings
        self._of_candidates = self._inputs_for(settings.candidates)
        self._computed = [
            (it.name, Features._fields.index(settings.computed[it.name]), numpy_type(it))
            for it in self._session.get_inputs()
            if it.name in settings.computed
        ]

    def probabilities(
        self, user: UserState, rows: Rows, features: Features, tables: Tables
    ) -> Floats:
        """Of a click on each row, in the first position. Raises ModelError."""
        try:
            inputs: dict[str, NDArray[Any]] = {
                name: np.ascontiguousarray(features[at][None], dtype)
                for name, at, dtype in self._computed
            }
            if self._inputs:
                inputs |= self.call_for([user], tables)[1]
            for it in self._of_candidates:
                inputs[it.name] = it.fill(Batch([user], rows[None], tables))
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

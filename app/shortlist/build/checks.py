"""Trying a user's own ONNX tower and ranker on real requests before they are published."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.compute as pc

from shortlist.api.schema import Request
from shortlist.build.writer import sample_requests
from shortlist.retrieval.pipeline import Pipeline
from shortlist.retrieval.query import Query
from shortlist.state.view import View
from shortlist_index.arrays import Floats, Hits
from shortlist_index.catalogue.catalogue import Catalogue
from shortlist_index.errors import InputError
from shortlist_index.kernels.magnitude import is_usable
from shortlist_models.onnx.feeds import TowerSettings
from shortlist_models.onnx.session import ModelError

_TOLERANCE = 1e-3
_USUAL_REQUESTS = 64
_TOWER_ADVICE = "Check --padding-side, --row-offset, --padding-row, --history-length and --default."
_RANKER_ADVICE = (
    "It is given one request at a time, with any number of candidates on its inputs' second axis, "
    "and its first output must be the probability of a click on each."
)


class _Case(msgspec.Struct, forbid_unknown_fields=True):
    """A line of the --check file."""

    request: Request
    vector: list[float]


def check_tower(view: View, cases: Path | None) -> None:
    """Refuse a tower that fails, or that differs from the vectors its own framework gave."""
    if not view.release.metadata.tower:
        if cases:
            raise InputError("--check compares a tower with your model, but there is no --tower.")
        return
    decode = Pipeline(view).decoder.decode
    requests = _test_requests(view, view.release.metadata.tower)
    queries = [query for query in map(decode, requests) if view.tower.knows(query.user)]
    _check_batch(view, queries, [_embed(view, query) for query in queries])
    for number, case in enumerate(_read_cases(cases) if cases else [], 1):
        try:
            _check_case(view, decode(case.request), case)
        except InputError as error:
            raise InputError(f"--check {cases}, case {number}: {error}") from None


def check_ranker(view: View) -> None:
    """Refuse a user's ranker that fails on real requests, or on the last line of the items file."""
    if not (view.release.metadata.own_ranker and (ranker := view.ranker)):
        return
    last = np.array([view.release.item_lines.argmax()], np.int32)
    requests = _test_requests(view, ranker.settings.fed)
    pipeline = Pipeline(view)
    retrievals = pipeline.retrieve([*map(pipeline.decoder.decode, requests)])
    for request, (query, proposals, ranked) in zip(requests, retrievals, strict=True):
        page = Hits(ranked.rows, ranked.scores)
        for hits in (page, Hits(last, np.zeros(1, np.float32))) if len(page.rows) else ():
            try:
                features = pipeline.ranker.features(query, proposals, hits, hits.scores[0])
                ranker.probabilities(query.user, hits.rows, features, view)
            except ModelError as error:
                shown = msgspec.json.encode(request).decode()
                raise InputError(f"--ranker, for {shown}: {error}\n{_RANKER_ADVICE}") from None


def _test_requests(view: View, settings: TowerSettings) -> list[Request]:
    return [*sample_requests(view, _USUAL_REQUESTS), *_boundary_requests(view, settings)]


def _boundary_requests(view: View, settings: TowerSettings) -> list[Request]:
    """Requests for the last lines and the highest ids, which expose a short embedding table."""
    metadata, feeds = view.release.metadata, set(settings.feeds.values())
    items = view.items.ids.ids(
        [int(view.item_lines(np.arange(len(view.items.ids), dtype=np.int32)).argmax())]
    )
    users = view.users.ids.ids([metadata.listed_users - 1]) if metadata.listed_users else []
    if feeds & {"history_ids", "seed_id"}:
        items.append(_highest_id(view.release.items))
    if "user_id" in feeds and len(view.users.ids):
        users.append(_highest_id(view.users.catalogue))
    return [Request(history=[item], seed=item) for item in items] + [
        Request(user=user) for user in users
    ]


def _highest_id(catalogue: Catalogue) -> str:
    """Of integers written as text, that is the last of the longest."""
    ids = catalogue.column("id")
    lengths = pc.binary_length(ids)
    return pc.max(ids.filter(pc.equal(lengths, pc.max(lengths)))).as_py()


def _embed(view: View, query: Query) -> Floats:
    shown = msgspec.json.encode(query.request).decode()
    try:
        vectors = view.tower.embed([query.user], view)
    except ModelError as error:
        raise InputError(
            f"The tower fails for {shown}: {error.__cause__}\n{_TOWER_ADVICE}"
        ) from None
    if vectors.shape != (1, view.items.width):
        raise InputError(
            f"For one request the tower's first output has shape {vectors.shape}, but the item "
            f"vectors have width {view.items.width}, which needs (1, {view.items.width}). "
            "Export both from one model, with the query vector as its first output."
        )
    if not is_usable(vectors):
        raise InputError(f"The tower gives NaN or infinity for {shown}. {_TOWER_ADVICE}")
    return vectors[0]


def _check_batch(view: View, queries: Sequence[Query], alone: Sequence[Floats]) -> None:
    advice = "Export it in evaluation mode, with an example batch of 2 as its first axis."
    try:
        together = view.tower.embed([query.user for query in queries], view)
    except ModelError as error:
        raise InputError(
            f"The tower takes one request, but fails for a batch: {error.__cause__}\n{advice}"
        ) from None
    if not _agree(together, np.array(alone)):
        raise InputError(
            f"The tower's answer for one request depends on the others in its batch. {advice}"
        )


def _check_case(view: View, query: Query, case: _Case) -> None:
    found, expected = _embed(view, query), np.array(case.vector)
    if len(found) != len(expected):
        raise InputError(f"`vector` has {len(expected)} values, but the tower gives {len(found)}.")
    if not _agree(found, expected):
        worst = np.abs(found - expected).argmax()
        raise InputError(
            f"The tower gives {found[worst]:.4g} where your model gave {expected[worst]:.4g} "
            f"(dimension {worst}). {_TOWER_ADVICE}"
        )


def _agree(found: Floats, expected: Floats) -> bool:
    """Whether every vector is the expected one, but for rounding."""
    if found.shape != expected.shape:
        return False
    distances = np.linalg.norm(found - expected, axis=-1)
    return bool((distances <= _TOLERANCE * np.linalg.norm(expected, axis=-1)).all())


def _read_cases(path: Path) -> list[_Case]:
    form = 'Each line must be {"request": {...}, "vector": [...]}.'
    try:
        cases = msgspec.json.Decoder(_Case).decode_lines(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"--check {path} cannot be read: {error}. {form}") from None
    if not cases:
        raise InputError(f"--check {path} is empty. {form}")
    return cases

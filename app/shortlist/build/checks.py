"""Running an imported tower before it is published."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from shortlist.build.assemble import sample_requests
from shortlist.retrieval.query import Query, decode
from shortlist.schema import Request
from shortlist.state.view import View
from shortlist_index.arrays import Matrix, is_usable
from shortlist_index.errors import InputError

_TOLERANCE = 1e-3
_ADVICE = "Check --padding-side, --row-offset, --padding-row, --history-length and --default."


class _Case(msgspec.Struct, forbid_unknown_fields=True):
    request: Request
    vector: list[float]


def check_tower(view: View, cases: Path | None) -> None:
    """Refuse a tower that fails, or that differs from the vectors its own framework gave."""
    if not view.release.about.tower:
        return
    # The last item finds a look-up table that is too short.
    last_item = view.items.ids.ids([int(view.release.item_lines.argmax())])
    requests = [*sample_requests(view, 64), Request(history=[*last_item], seed=[*last_item])]
    queries = [it for it in (decode(view, it) for it in requests) if view.release.tower.knows(it)]
    together, alone = _embed(view, queries), _embed(view, queries[-1:])
    if _difference(together[-1], alone[0]) > _TOLERANCE:
        raise InputError(
            "The tower's answer for one request depends on the others in its batch. "
            "Export it in evaluation mode, with the batch as its first axis."
        )
    for line, case in enumerate(_read_cases(cases) if cases else [], 1):
        (found,) = _embed(view, [decode(view, case.request)])
        expected = np.array(case.vector)
        if found.shape != expected.shape or _difference(found, expected) > _TOLERANCE:
            raise InputError(
                f"--check {cases}, case {line}: the tower gives {found[:3].round(4)}... where "
                f"your model gave {expected[:3].round(4)}... {_ADVICE}"
            )


def _embed(view: View, queries: Sequence[Query]) -> Matrix:
    vectors = view.release.tower.embed(queries, view)
    if vectors.shape != (len(queries), view.items.width):
        raise InputError(
            f"For {len(queries)} requests the tower's first output has shape {vectors.shape}, but "
            f"the item vectors have {view.items.width} dimensions. Export both from one model."
        )
    if not is_usable(vectors).all():
        request = queries[int(is_usable(vectors).argmin())].request
        shown = msgspec.json.encode(request).decode()
        raise InputError(f"The tower gives NaN or infinity for {shown}. {_ADVICE}")
    return vectors


def _difference(found: Matrix, expected: Matrix) -> float:
    return float(np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-12))


def _read_cases(path: Path) -> list[_Case]:
    form = 'Each line must be {"request": {...}, "vector": [...]}.'
    try:
        cases = msgspec.json.Decoder(_Case).decode_lines(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"--check {path} cannot be read: {error}. {form}") from None
    if not cases:
        raise InputError(f"--check {path} is empty. {form}")
    return cases

"""Users' own sources, as shortlist.toml names them: making, fitting and guarding them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np

from shortlist.config import SourceConfig
from shortlist.release import Release
from shortlist.retrieval.query import Proposal, Query
from shortlist.retrieval.sources.protocol import Interactions, Source
from shortlist.state.items import Items
from shortlist_index.arrays import NO_HITS
from shortlist_index.errors import InputError
from shortlist_models.plugins import describe, load_class

logger = logging.getLogger(__name__)

ENTRY_POINTS = "shortlist.sources"
_INCLUDED = {"generative": "shortlist.retrieval.sources.generative:Generative"}
"""The sources that come with Shortlist, but that cost nothing until shortlist.toml names them."""
_FOLDER = "sources"
_FAILED = Proposal(*NO_HITS, is_degraded=True)


def fit_plugins(
    configs: Mapping[str, SourceConfig], interactions: Interactions, release_folder: Path
) -> tuple[str, ...]:
    """Returns the names of those that had something to fit."""
    fitted = []
    for name, config in configs.items():
        if _needs_fitting(source := _make(name, config)):
            (folder := release_folder / _FOLDER / name).mkdir(parents=True)
            with _blaming(name, "be fitted"):
                source.fit(interactions, folder)
            fitted.append(name)
    return tuple(fitted)


def load_plugins(
    configs: Mapping[str, SourceConfig], release: Release, items: Items
) -> dict[str, Source]:
    """One that needs fitting is left out until a release has been built with it."""
    loaded: dict[str, Source] = {}
    for name, config in configs.items():
        source = _make(name, config)
        if name in release.metadata.fitted_sources or not _needs_fitting(source):
            with _blaming(name, "be loaded"):
                source.item_vectors = items.vectors
                source.load(release.folder / _FOLDER / name, items.ids)
                loaded[name] = GuardedSource(name, source)
    return loaded


class GuardedSource(Source):
    """A user's source, whose faults degrade the answers that meet them and nothing more."""

    def __init__(self, name: str, source: Source) -> None:
        self._name, self._source, self._has_logged = name, source, False
        self.backfill, self.needs_vector = source.backfill, source.needs_vector
        self.score_scale = "count" if source.score_scale == "count" else "similarity"

    def propose(self, queries: Sequence[Query]) -> list[Proposal]:
        for query in queries:  # The later stages trust these arrays.
            for array in (query.history, query.seeds, query.vector):
                if array is not None:
                    array.flags.writeable = False
        try:
            proposals = [*(self._source.propose([*queries]) or ())]
            if [isinstance(given, Proposal) for given in proposals] != [True] * len(queries):
                raise InputError("`propose` must return one `query.best(...)` for each query.")
            return [*map(self._checked, queries, proposals)]
        except (Exception, SystemExit) as error:  # The other sources must still answer.
            if len(queries) > 1:
                return [proposal for query in queries for proposal in self.propose([query])]
            # Another error's message may quote a request, so only its type and place are logged.
            self._log_once(f"failed. {error}" if isinstance(error, InputError) else "failed.", True)
            return [_FAILED]

    def _checked(self, query: Query, given: Proposal) -> Proposal:
        proposal = query.best(given.scores, given.rows)
        eligible = np.count_nonzero(query.eligible.holds(np.asarray(given.rows)))
        if eligible == len(given.rows) and len(proposal.rows) == min(eligible, query.limit):
            return proposal
        self._log_once("gave rows that are ineligible or repeated, or scores that are not finite.")
        return Proposal(proposal.rows, proposal.scores, is_degraded=True)

    def _log_once(self, fault: str, exc_info: bool = False) -> None:
        """Once for each release, since it may fail on every request."""
        if not self._has_logged:
            self._has_logged = True
            logger.error("The source `%s` %s", self._name, fault, exc_info=exc_info)


def _make(name: str, config: SourceConfig) -> Source:
    if not (path := config.class_path or _entry_point(name)):
        raise InputError(
            f"`sources.{name}` has no `class`, and no installed package has an entry point of that "
            f'name in the group {ENTRY_POINTS}. Give one, such as class = "{name}.py:MySource".'
        )
    with _blaming(name, "be made"):
        return load_class(path, Path(config.home), Source)(**config.options)


def _entry_point(name: str) -> str | None:
    installed = {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}
    return (_INCLUDED | installed).get(name)


def _needs_fitting(source: Source) -> bool:
    return type(source).fit is not Source.fit


@contextmanager
def _blaming(name: str, action: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # A user's code may raise anything.
        raise InputError(f"The source `{name}` could not {action}: {describe(error)}") from error

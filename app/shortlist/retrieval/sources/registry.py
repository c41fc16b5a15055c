"""The sources that one View serves, by name, and the stage that asks them for candidates."""

from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter

import numpy as np

from shortlist.config import CONFIG_FILE, ResolvedRequest
from shortlist.retrieval.intents import INTENTS, Intent
from shortlist.retrieval.query import Proposal, Query
from shortlist.retrieval.sources import builtin
from shortlist.retrieval.sources.plugins import load_plugins
from shortlist.retrieval.sources.protocol import Source
from shortlist.retrieval.sources.search import TextQuery
from shortlist.state.recent_events import UserHistory
from shortlist.state.view import View
from shortlist_index.arrays import Rows
from shortlist_index.errors import InputError
from shortlist_models.blend.model import BlendModel

_sources_of = attrgetter("sources")


class SourceRegistry:
    """Any list of its names keeps their order here, so `ann` is first wherever it is asked."""

    def __init__(self, view: View, has_learned_blend: bool) -> None:
        release, items, configs = view.release, view.items, view.config.sources
        plugins = load_plugins(configs, release, items)
        self.by_name: dict[str, Source] = {
            "ann": builtin.Ann(items.vectors),
            "related": builtin.Related(release.neighbours, has_learned_blend),
            "popular": builtin.Popular(items.popular),
            "trending": builtin.Trending(view.trends),
            "fresh": builtin.Fresh(items),
            "following": builtin.Following(items),
            "again": builtin.Again(view.users),
            "basket": builtin.Basket(release.baskets),
            "content": builtin.Content(release.content_index),
            "history": builtin.History(),
            "query": TextQuery(items, view.trends),
            **plugins,
        }
        self.names, self.plugins = tuple(self.by_name), tuple(plugins)
        joining = [name for name in plugins if configs[name].default]
        self.defaults = {
            name: _default_sources(intent, joining, release.metadata.blends.get(name))
            for name, intent in INTENTS.items()
        }
        """By intent."""
        self._with_vector = {name for name in self.names if self.by_name[name].needs_vector}
        self._unfitted = configs.keys() - plugins.keys()

    def named(self, request: ResolvedRequest) -> tuple[str, ...]:
        """The sources that a request names. Raises InputError if one of them cannot answer it."""
        asked = [*(request.sources or ()), *["query"] * bool(request.query.strip())]
        for name in asked:
            if name in self._unfitted:
                raise InputError(
                    f"The source `{name}` of {CONFIG_FILE} has not been fitted for this release. "
                    "Build a new one, as with `shortlist train`."
                )
            if name not in self.by_name:
                raise InputError(
                    f"`sources` names {name!r:.80}. The sources are: {', '.join(self.names)}."
                )
            self.by_name[name].check(request)
        return tuple(filter(asked.__contains__, self.names))

    def without_repeatable(
        self, seen: Rows, names: Sequence[str], events: UserHistory | None
    ) -> Rows:
        for name in names:
            if len(seen) and len(repeatable := self.by_name[name].repeatable(events)):
                seen = seen[~np.isin(seen, repeatable)]
        return seen

    def within_budget(
        self, intent: Intent, names: tuple[str, ...], budget_spent: float
    ) -> tuple[str, ...]:
        """Those that a request which has waited can still afford.

        A source beyond the default ones says what the answer is about, so then none is left out.
        """
        if "ann" not in names or not {*names} <= {*self.defaults[intent.name]}:
            return names
        return tuple(name for name in names if budget_spent < self.by_name[name].cut_at)

    def need_vector(self, names: Sequence[str]) -> bool:
        return not self._with_vector.isdisjoint(names)

    def allow_backfill(self, names: Sequence[str]) -> bool:
        return len(names) > 1 or self.by_name[names[0]].backfill

    def propose(
        self, queries: Sequence[Query], lap: Callable[[str], None] = lambda _: None
    ) -> list[dict[str, Proposal]]:
        """Call each source once, with all the queries that name it. `lap` is told its stage."""
        proposals: list[dict[str, Proposal]] = [{} for _ in queries]
        is_mixed, stage = len({*map(_sources_of, queries)}) != 1, ""
        asking, answered = queries, proposals
        for name in self.names if is_mixed else queries[0].sources:
            if is_mixed:
                asks = [name in query.sources for query in queries]
                if not any(asks):
                    continue
                asking, answered = [*compress(queries, asks)], [*compress(proposals, asks)]
            source = self.by_name[name]
            if stage and stage != source.stage:
                lap(stage)
            stage = source.stage
            for place, proposal in enumerate(source.propose(asking)):
                answered[place][name] = proposal
        lap(stage or Source.stage)
        return proposals


def _default_sources(intent: Intent, own: list[str], blend: BlendModel | None) -> tuple[str, ...]:
    # A learned blend would give no weight to a source that it has never met.
    met = [name for name in own if not blend or f"{name}.rank" in blend.features]
    return (*intent.sources, *met) if intent.takes_own_sources else intent.sources

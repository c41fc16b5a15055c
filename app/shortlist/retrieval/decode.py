"""Decode: a request's ids become rows. From here until `encode` there are only arrays."""

from array import array
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from shortlist.api.schema import Request
from shortlist.config import Config, ResolvedRequest
from shortlist.retrieval.cursors import Cursor
from shortlist.retrieval.intents import INTENTS, SEARCH, Intent, intent_of
from shortlist.retrieval.memo import NO_MEMO, Memo
from shortlist.retrieval.query import Query
from shortlist.retrieval.sources.protocol import LATE_FROM
from shortlist.retrieval.sources.registry import SourceRegistry
from shortlist.retrieval.variables import value_of
from shortlist.state.items import Items
from shortlist.state.recent_events import UserHistory
from shortlist.state.users import NOBODY, User, Users
from shortlist_index.arrays import LARGEST_VALUE, NO_ROWS, Floats, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.errors import InputError
from shortlist_index.kernels.magnitude import is_usable
from shortlist_index.limits import MAX_ID_BYTES
from shortlist_index.text.fields import check_searchable
from shortlist_models.onnx.feeds import UserState
from shortlist_models.onnx.user_tower import UserTower
from shortlist_models.ranker.model import Ranker

_RULES_DEPTH = 100


class Decoder:
    """Makes a Query of a request, or raises InputError if the request does not suit the release."""

    def __init__(
        self,
        config: Config,
        items: Items,
        users: Users,
        sources: SourceRegistry,
        tower: UserTower,
        ranker: Ranker | None,
    ) -> None:
        self._config, self._items, self._users = config, items, users
        self._sources, self._tower, self._ranker = sources, tower, ranker

    def decode(
        self,
        request: Request | ResolvedRequest,
        budget_spent: float = 0,
        events: UserHistory | None = None,
        memo: Memo = NO_MEMO,
    ) -> Query:
        """`budget_spent` is the share of its budget that the request has waited.

        `events` take the place of the user's stored ones, to replay an earlier moment.
        """
        if isinstance(request, Request):
            request = self._config.resolve(request)
        users, user = self._users, NOBODY
        if request.user is not None:
            user = memo(users.find, as_id(request.user))
            request.access.check_user(request.user, user.id)
        events = memo(users.standing, user if events is None else User(events=events))
        seeds = NO_ROWS if request.seed == [] else self._rows(_seed_ids(request))
        intent = intent_of(request, len(seeds) > 0)
        exclude_seen = intent.exclude_seen if request.exclude_seen is None else request.exclude_seen
        history, weights, times, blocked = memo(users.past, events, exclude_seen)
        sources = self._sources.defaults[intent.name]
        if request.sources:
            sources = self._sources.named(request)
        if len(blocked) and (request.sources or request.intent):
            blocked = self._sources.without_repeatable(blocked, sources, events)
        if request.history or request.exclude or len(seeds):
            added = self._rows(request.history)
            if len(added):  # They have no time or type, so each counts as the user's usual event.
                usual = weights.mean() if len(weights) else 1
                history = np.concatenate([history, added])
                weights = np.concatenate([weights, np.full(len(added), usual, np.float32)])
                times = np.concatenate([times, np.zeros(len(added), np.int64)])
            just_seen = added if exclude_seen is True else NO_ROWS
            blocked = np.concatenate([blocked, just_seen, seeds, self._rows(request.exclude)])
        cursor = None if request.cursor is None else Cursor.read(request.cursor)
        if cursor:
            blocked = np.concatenate([blocked, self._items.ids.rows_with(cursor.shown)])

        state = UserState(
            history, seeds, user.id, user.row, user.written, request.context, weights, times
        )
        is_blended = _is_blended(request, intent, sources)
        query = Query(
            request,
            intent,
            state,
            UserState(NO_ROWS, seeds) if intent.subject == "seed" else state,
            events,
            user.follows,
            Eligible(self._allowed(request.filter, request, user), blocked),
            sources,
            request.k,
            max(request.k, intent.candidates_per_source) if is_blended else request.k,
            is_blended=is_blended,
            cursor=cursor,
            memo=memo,
        )
        if intent is SEARCH:
            query = self._with_match(query, blocked)
        elif request.intent and INTENTS[request.intent].subject != intent.subject:
            query = replace(query, flags=("cold_start",))  # None of its seeds is known.
        if request.vector is not None:
            query = replace(query, vector=as_vector(request.vector, self._items.width))
        if request.fields or request.search_fields or request.context:
            self._check_names(query)
        if budget_spent >= LATE_FROM:
            query = self._hurried(query, budget_spent)
        return self._with_later_stages(query, user) if request.has_later_stages else query

    def _with_match(self, query: Query, blocked: Rows) -> Query:
        request, text, access = query.request, self._items.text, query.request.access
        fields = access.search_fields(request.search_fields, text.fields)
        wanted = request.k + bool(query.cursor)  # One more shows whether there is a next page.
        match = text.match(request.query, fields, query.eligible, wanted, access.readable)
        request = replace(request, search_fields=fields)
        return replace(query, request=request, match=match, eligible=Eligible(match.rows, blocked))

    def _hurried(self, query: Query, budget_spent: float) -> Query:
        """A request that has waited loses ranking work, but never its filters or its count."""
        intent, kept, flags = query.intent, query.sources, query.flags
        if len(query.recent) or query.vector is not None:
            kept = self._sources.within_budget(intent, kept, budget_spent)
        if self._rank_count(query) or kept != query.sources:
            flags = (*flags, "degraded")
        query = replace(query, sources=kept, flags=flags, is_late=True)
        if _is_blended(query.request, intent, kept):
            return query
        return replace(query, is_blended=False, limit=query.depth)

    def _with_later_stages(self, query: Query, user: User) -> Query:
        """It builds the caps' tables too, so that a check of the config warms them."""
        request, key = query.request, "cap"
        try:
            for name in request.cap:
                self._items.attributes.labels(name)
            key = "boost"
            boosted = [self._allowed(boost.filter, request, user) for boost in request.boost]
        except InputError as error:
            raise InputError(f"In `{key}`: {error}") from None
        rank_count, reorders = (
            self._rank_count(query),
            request.cap or request.boost or request.diversity,
        )
        depth = max(request.k, rank_count, max(2 * request.k, _RULES_DEPTH) if reorders else 0)
        limit = max(query.limit, depth)
        return replace(query, depth=depth, limit=limit, rank_count=rank_count, boosted=boosted)

    def _rank_count(self, query: Query) -> int:
        is_ranked = self._ranker and len(query.sources) > 1 and not query.intent.tier
        return query.request.rank if is_ranked and not query.is_late else 0

    def _allowed(self, filter: dict[str, Any], request: ResolvedRequest, user: User) -> Bitmap:
        if not filter:
            return self._items.filters.present
        look_up = partial(value_of, self._items, self._users, _seed_ids(request), user)
        try:
            return self._items.filters.allowed(filter, look_up)
        except InputError as error:
            raise request.access.filter_error(error) from None

    def _rows(self, ids: Sequence[str | int]) -> Rows:
        texts = [*map(str, ids)]
        if max(map(len, texts), default=0) > MAX_ID_BYTES // 4:
            texts = [*map(as_id, texts)]
        return self._items.ids.known_rows(texts)

    def _check_names(self, query: Query) -> None:
        request = query.request
        for name in request.fields:
            self._items.attributes.check(name)
        if request.search_fields:
            check_searchable(request.search_fields, self._items.attributes.fields)
        if request.context:
            self._tower.check(query.user)
            if self._ranker and self._rank_count(query):
                self._ranker.check(query.user)


def _is_blended(request: ResolvedRequest, intent: Intent, sources: tuple[str, ...]) -> bool:
    return len(sources) > 1 or (sources == intent.sources and not request.sources)


def _seed_ids(request: ResolvedRequest) -> Sequence[str | int]:
    return request.seed if isinstance(request.seed, list) else [request.seed]


def as_id(given: str | int) -> str:
    text = str(given)
    if len(text) > MAX_ID_BYTES // 4 and len(text.encode()) > MAX_ID_BYTES:
        raise InputError(f"The id {text[:20]!r}... is past the limit of {MAX_ID_BYTES} bytes.")
    return text


def as_vector(values: list[float], width: int) -> Floats:
    if len(values) != width:
        raise InputError(f"`vector` has {len(values)} values, but this release's have {width}.")
    vector = np.frombuffer(array("f", values), np.float32)  # NumPy would warn of an overflow.
    if not is_usable(vector):
        raise InputError(f"`vector` must hold finite values, of size at most {LARGEST_VALUE:g}.")
    return vector

"""Decode: a request's ids become rows. From here until `encode` there are only arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace

from shortlist.api.errors import AliasedTokenError
from shortlist.api.schema import MAX_ID_BYTES, Flag, Request
from shortlist.config import Config, ResolvedRequest
from shortlist.retrieval.cursors import Cursor
from shortlist.retrieval.intents import INTENTS, SEARCH, intent_of
from shortlist.retrieval.memo import NO_MEMO, Memo
from shortlist.retrieval.query import Query
from shortlist.retrieval.sources.protocol import LATE_FROM
from shortlist.retrieval.sources.registry import SourceRegistry
from shortlist.retrieval.variables import value_of
from shortlist.state.items import Items
from shortlist.state.recent_events import UserHistory
from shortlist.state.users import NOBODY, User, Users
from shortlist_index.arrays import LARGEST_VALUE, NO_ROWS, Floats, Rows, is_usable
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.catalogue.eligibility import Eligible
from shortlist_index.catalogue.filters import LookUp
from shortlist_index.errors import InputError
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
            user = memo.call(request.user, users.find, as_id(request.user))
        if request.token_fields is not None:
            request = self._within_token(request, request.token_fields, user)
        events = memo.call(user.id, users.standing, user if events is None else User(events=events))
        seed_ids = request.seed if isinstance(request.seed, list) else [request.seed]
        seeds = self._rows(seed_ids) if seed_ids else NO_ROWS
        intent = intent_of(request, len(seeds) > 0)
        exclude_seen = intent.exclude_seen if request.exclude_seen is None else request.exclude_seen
        past = memo.call((user.id, repr(exclude_seen)), users.past, events, exclude_seen)
        history, weights, times, blocked = past
        sources = self._sources.defaults[intent.name]
        if request.sources:
            sources = self._sources.named(request)
        if request.sources or request.intent:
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

        look_up = partial(value_of, self._items, users, seed_ids, user)
        eligible = Eligible(self._allowed(request.filter, request, look_up), blocked)
        match = None
        if intent is SEARCH:
            wanted = request.k + bool(cursor)  # One more shows whether there is a next page.
            match = self._items.text.match(
                request.query, request.search_fields, eligible, wanted, request.token_fields
            )
            eligible = Eligible(match.rows, blocked)
        vector = None if request.vector is None else as_vector(request.vector, self._items.width)
        state = UserState(
            history, seeds, user.id, user.row, user.written, request.context, weights, times
        )
        subject = UserState(NO_ROWS, seeds) if intent.subject == "seed" else state
        lacks_seed = (
            request.intent and not match and INTENTS[request.intent].subject != intent.subject
        )
        flags: tuple[Flag, ...] = ("cold_start",) if lacks_seed else ()
        rank_count = request.rank if self._ranker and len(sources) > 1 and not intent.tier else 0
        self._check_names(request, state, rank_count)

        # A request that has waited loses ranking work, but never its filters or its count.
        if is_late := budget_spent >= LATE_FROM:
            has_lead = len(history) > 0 or len(seeds) > 0 or vector is not None
            kept = (
                self._sources.within_budget(intent, sources, budget_spent) if has_lead else sources
            )
            flags += ("degraded",) if rank_count or kept != sources else ()
            sources, rank_count = kept, 0
        depth = _depth(request, rank_count) if request.has_later_stages else request.k
        is_blended = len(sources) > 1 or (sources == intent.sources and not request.sources)
        return Query(
            request,
            intent,
            state,
            subject,
            events,
            user.follows,
            eligible,
            sources,
            depth,
            limit=max(depth, intent.candidates_per_source) if is_blended else depth,
            vector=vector,
            match=match,
            flags=flags,
            is_blended=is_blended,
            rank_count=rank_count,
            is_late=is_late,
            boosted=self._ready_rules(request, look_up) if request.has_later_stages else (),
            cursor=cursor,
            memo=memo,
        )

    def _within_token(
        self, request: ResolvedRequest, readable: frozenset[str], user: User
    ) -> ResolvedRequest:
        """The limits of a browser token that depend on the journal and on the release."""
        if user.id != request.user:
            raise AliasedTokenError
        if not request.query:
            return request
        searched = filter(readable.__contains__, self._items.text.fields(request.search_fields))
        return replace(request, search_fields=[*searched])

    def _allowed(self, filter: dict[str, Any], request: ResolvedRequest, look_up: LookUp) -> Bitmap:
        try:
            return self._items.filters.allowed(filter, look_up)
        except InputError:
            if request.token_fields is None:
                raise
            # The token's own filter has been checked already, and this error lists every attribute.
            raise InputError(
                "The scenario's filter cannot be applied. Send this request with a key to see why."
            ) from None

    def _rows(self, ids: Sequence[str | int]) -> Rows:
        texts = [*map(str, ids)]
        if max(map(len, texts), default=0) > MAX_ID_BYTES // 4:
            texts = [*map(as_id, texts)]
        return self._items.ids.known_rows(texts)

    def _check_names(self, request: ResolvedRequest, user: UserState, rank_count: int) -> None:
        for name in request.fields:
            self._items.attributes.check(name)
        if request.search_fields:
            check_searchable(request.search_fields, self._items.attributes.fields)
        if request.context:
            self._tower.check(user)
            if rank_count and self._ranker:
                self._ranker.check(user)

    def _ready_rules(self, request: ResolvedRequest, look_up: LookUp) -> list[Bitmap]:
        """Returns what each boost matches. It builds the caps' tables, so a check warms them."""
        key = "cap"
        try:
            for name in request.cap:
                self._items.attributes.labels(name)
            key = "boost"
            return [self._allowed(boost.filter, request, look_up) for boost in request.boost]
        except InputError as error:
            raise InputError(f"In `{key}`: {error}") from None


def _depth(request: ResolvedRequest, rank_count: int) -> int:
    reorders = request.cap or request.boost or request.diversity
    return max(request.k, rank_count, max(2 * request.k, _RULES_DEPTH) if reorders else 0)


def as_id(given: str | int) -> str:
    text = str(given)
    if len(text) > MAX_ID_BYTES // 4 and len(text.encode()) > MAX_ID_BYTES:
        raise InputError(f"The id {text[:20]!r}... is past the limit of {MAX_ID_BYTES} bytes.")
    return text


def as_vector(values: list[float], width: int) -> Floats:
    if len(values) != width:
        raise InputError(f"`vector` has {len(values)} values, but this release's have {width}.")
    vector = np.array(values)
    if not is_usable(vector):
        raise InputError(f"`vector` must hold finite values, of size at most {LARGEST_VALUE:g}.")
    return vector.astype(np.float32)
